"""Opens a sweep's output folder: one sweep at a time, and only with the baseline it began with."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stoker.errors import InputError
from stoker.settings import PRICE_KEY
from stoker.sweep.record import RECORD_FILE, Record, load_record
from stoker.sweep.results import BEST_FILE, TABLE_FILE
from stoker.sweep.spec import Candidate, Mode, Spec

BASELINE = Candidate("baseline", {})


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Holds the folder, and yields a descriptor with which child processes hold it too."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        sweep_lock, trials_lock = ((folder / name).open("w") for name in (".lock", ".trials.lock"))
    except OSError as error:
        raise InputError(f"cannot write to --out {folder}: {error.strerror}") from error
    with sweep_lock, trials_lock:
        if not _acquire(sweep_lock.fileno(), seconds=0):
            raise InputError(f"another sweep is running in {folder}; stop it or use a new --out")
        # The trials of a sweep that was just killed are still saving their checkpoints.
        if not _acquire(trials_lock.fileno(), seconds=120):
            raise InputError(f"trials of an earlier sweep still run in {folder}; end them first")
        yield trials_lock.fileno()


def _acquire(descriptor: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
        else:
            return True


def open_record(spec: Spec, folder: Path, retry_crashes: bool = False) -> Record:
    """The folder's record brought up to date with the sweep file, or a new one."""
    if not (folder / RECORD_FILE).exists():
        for name in (TABLE_FILE, BEST_FILE, "trials", "metrics.jsonl"):
            if (folder / name).exists():
                raise InputError(f"{folder / name} is not from a sweep; move it or use a new --out")
        return Record(spec.base, spec.data, spec.noise, [BASELINE], mode=spec.mode or Mode.COMPARE)
    record = load_record(folder)
    if spec.mode not in (None, record.mode) and len(record.candidates) > 1:
        raise InputError(
            f'{folder} holds a sweep that did not begin with mode = "{spec.mode}"; leave mode out '
            f"to go on as it began, or use a new --out with its {BEST_FILE} as base"
        )
    record.mode = spec.mode or record.mode
    if differences := _differences(record, spec):
        if record.finished:
            raise InputError(
                f"{folder} holds a sweep with another {', '.join(differences)}, "
                "so its scores cannot be compared; undo the change or use a new --out"
            )
        record.candidates, record.origin, retry_crashes = [BASELINE], None, True
    record.base, record.data, record.noise = spec.base, spec.data, spec.noise
    reworded = {record.proposal(candidate): candidate for candidate in reversed(spec.listed)}
    record.candidates[1:] = [
        reworded.get(record.proposal(candidate), candidate) for candidate in record.candidates[1:]
    ]
    # Nothing can be judged without the baseline, so it always gets another chance.
    baseline = record.trials_of(BASELINE)
    for trial in record.trials.values():
        if trial.failed and (retry_crashes or trial.is_set_aside or trial in baseline):
            trial.retry()
    return record


def _differences(record: Record, spec: Spec) -> list[str]:
    keys = sorted((record.base.keys() | spec.base.keys()) - {PRICE_KEY})
    # Compared as text, because 1 and 1.0 give trials different names.
    changed = [key for key in keys if repr(record.base.get(key)) != repr(spec.base.get(key))]
    # Local data may have moved, and is told by its contents.
    on_s3 = record.data.startswith("s3://") or spec.data.startswith("s3://")
    return changed + (["data"] if on_s3 and record.data != spec.data else [])
