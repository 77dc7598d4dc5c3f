"""Turns text into a data folder."""

import os
import subprocess
import sys
from collections.abc import Iterable

from stoker.api.engine import StrPath
from stoker.binary import find_binary
from stoker.errors import InputError, RunError
from stoker.paths import expanded, system_text

_ERROR_PREFIX = "error: "


def prepare(
    *inputs: StrPath,
    out: StrPath,
    vocab: int | None = None,
    tokenizer: StrPath | None = None,
    val: StrPath | Iterable[StrPath] | None = None,
    column: str | None = None,
    shards: int | None = None,
    recipe: str | None = None,
) -> dict[str, int]:
    """Runs `stoker prepare`, and returns its counts of documents, bytes and tokens."""
    if not inputs:
        raise InputError("prepare needs at least one input")
    options: dict[str, object] = {"vocab": vocab, "column": column, "shards": shards}
    options |= {"recipe": recipe, "out": expanded(out)}
    options["tokenizer"] = None if tokenizer is None else expanded(tokenizer)
    # A path that starts with a dash must not be read as an option.
    names = [expanded(path) for path in inputs]
    paths = [f"./{name}" if name.startswith("-") else name for name in names]
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    held_out = [val] if isinstance(val, str | os.PathLike) else val or []
    flags += [f"--val={expanded(path)}" for path in held_out]
    with subprocess.Popen(
        [find_binary(), "prepare", *map(system_text, paths + flags)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        env={"STOKER_PYTHON": sys.executable, **os.environ},
    ) as process:
        assert process.stdout and process.stderr
        try:
            message = ""
            for line in process.stderr:
                if message or line.startswith(_ERROR_PREFIX):
                    message += line
                else:
                    sys.stderr.write(line)
            counts = process.stdout.read()
        except BaseException:
            process.terminate()
            raise
    if process.returncode != 0:
        message = message.removeprefix(_ERROR_PREFIX).strip()
        kind = InputError if process.returncode == 2 else RunError
        raise kind(message or f"`stoker prepare` ended with status {process.returncode}")
    return {name: int(count) for name, count in (line.split(": ") for line in counts.splitlines())}
