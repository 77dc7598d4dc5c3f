"""Follows a run's metrics.jsonl and logs it to Weights & Biases, for train.wandb."""

import json
import os
import signal
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import wandb

from stoker.errors import InputError
from stoker.files import read_toml, write_atomically
from stoker.runs import read_summary

_POLL_SECONDS = 0.2
_UPLOAD_SECONDS = 60  # a network that has gone must not keep a finished run waiting


def follow(folder: Path, steps_done: int) -> Iterator[str]:
    """Yields where the log goes as soon as it is open, and ends when the launch does."""
    trainer = os.getppid()
    # These reach the whole process group, and the trainer still has its last lines to write.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    id_file = folder / "wandb" / "id"
    logged_before = id_file.exists()
    run_id = id_file.read_text().strip() if logged_before else uuid.uuid4().hex[:12]
    run = _open(folder, run_id)
    id_file.parent.mkdir(exist_ok=True)
    write_atomically(id_file, run_id + "\n")
    yield run.url or f"offline, in {id_file.parent}"
    sys.stdout.flush()

    for record in _records(folder, trainer):
        step = record.pop("step")
        # A launch repeats the validation that follows its checkpoint, but not that step.
        is_new = (
            not logged_before or step > steps_done or (step == steps_done and "loss" not in record)
        )
        if is_new and step >= run.step:
            run.log(record, step=step)
    summary = read_summary(folder)
    run.summary.update(summary)
    run.finish(exit_code=0 if summary.get("status") in ("done", "stopped") else 1)


def _open(folder: Path, run_id: str) -> wandb.Run:
    try:
        return wandb.init(
            project=os.environ.get("WANDB_PROJECT", "stoker"),
            name=os.environ.get("WANDB_NAME", folder.resolve().name),
            id=run_id,
            resume="allow",
            dir=folder,
            config=read_toml(folder / "config.toml"),
            settings=wandb.Settings(console="off", silent=True, finish_timeout=_UPLOAD_SECONDS),
        )
    except (wandb.Error, ValueError) as error:
        raise InputError(
            f"train.wandb: {error}\n"
            "Run `wandb login`, or set WANDB_MODE=offline or train.wandb=false"
        ) from error


def _records(folder: Path, trainer: int) -> Iterator[dict[str, Any]]:
    """Each whole line, until summary.json marks the launch's end or the trainer dies."""
    with (folder / "metrics.jsonl").open("rb") as file:
        unfinished, ended = b"", False
        while not ended:
            time.sleep(_POLL_SECONDS)
            ended = (folder / "summary.json").exists() or os.getppid() != trainer
            *lines, unfinished = (unfinished + file.read()).split(b"\n")
            yield from map(json.loads, lines)
