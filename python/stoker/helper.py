"""Tasks that the engine has Python do for it; src/core/python.h is the other end.

A task prints its result. One that fails prints a zero byte and then its message.
"""

import io
import json
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from stoker.conversations import HoldsConversationsError
from stoker.errors import InputError, StokerError, missing_library


def main(arguments: list[str]) -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    output = sys.stdout.buffer
    try:
        for line in _run(*arguments):
            output.write(line.encode(errors="surrogateescape") + b"\n")
            if arguments[0] == "encode":
                output.flush()
    except StokerError as error:
        output.write(b"\0" + str(error).encode(errors="replace"))
        return error.exit_status
    finally:
        output.flush()
    return 0


def _log_to_wandb(folder: str, steps_done: str) -> Iterator[str]:
    try:
        from stoker.wandb_log import follow
    except ModuleNotFoundError as error:
        raise missing_library("train.wandb", error, "wandb") from error
    return follow(Path(folder), int(steps_done))


def _for_nanochat(task: str, source: str, *details: str) -> Iterator[str]:
    try:
        if task == "core":
            from stoker.core_bundle import read_bundle

            return read_bundle(source, int(details[0]))
        from stoker.nanochat_files import read_checkpoint, write_checkpoint
    except ModuleNotFoundError as error:
        subject = "CORE" if task == "core" else "a checkpoint of nanochat's"
        raise missing_library(subject, error, "nanochat") from error
    if task == "read-nanochat":
        return read_checkpoint(source, *details)
    write_checkpoint(source, *details)
    return iter(())


def _save_module(file: str, config: str, out: str) -> None:
    try:
        from stoker.module_file import save_module
    except ModuleNotFoundError as error:
        raise missing_library(file, error, "torch") from error
    save_module(file, config, out)


def _run(task: str, source: str, *details: str) -> Iterator[str]:
    if task == "module":
        _save_module(source, *details)
        return
    if task == "wandb":
        yield from _log_to_wandb(source, *details)
        return
    if task in ("core", "read-nanochat", "write-nanochat"):
        yield from _for_nanochat(task, source, *details)
        return
    try:
        if task in ("parquet", "arrow", "table"):
            yield from _text_records(task, source, *details)
            return
        if task == "records":
            from stoker.parquet import read_records

            yield from (
                json.dumps(record, default=str) for record in read_records(source, *details)
            )
            return
        if task == "numpy":
            from stoker.arrays import find_ids

            for path in sys.stdin.buffer.read().split(b"\0")[:-1]:
                yield " ".join(map(str, find_ids(os.fsdecode(path))))
            return
        if task in ("encode", "convert-tokenizer"):
            from stoker.tokenizer_library import convert, serve

            yield from serve(source) if task == "encode" else [convert(source)]
            return
        from stoker import hub

        if task == "data":
            most_files, *excluded = details
            yield from map(str, hub.download_data(source, int(most_files), excluded))
        elif task in ("model", "tokenizer"):
            yield str(hub.download_model(source, weights=task == "model"))
        else:
            raise InputError(f"this package has no task '{task}'; install it again")
    except ModuleNotFoundError as error:
        extra = "parquet" if task in ("parquet", "arrow", "records") else "hub"
        raise missing_library(source, error, extra) from error


def _text_records(task: str, source: str, *details: str) -> Iterator[str]:
    try:
        yield from (json.dumps({"text": text}) for text in _texts(task, source, *details))
    except HoldsConversationsError:
        yield json.dumps({"messages": []})  # from which the engine knows them


def _texts(task: str, source: str, *details: str) -> Iterator[str | None]:
    if task == "table":
        from stoker.tables import read_cells

        lines = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8", newline="")
        return read_cells(lines, source, *details)
    from stoker import parquet

    return (parquet.read_texts if task == "parquet" else parquet.read_arrow_texts)(source, *details)
