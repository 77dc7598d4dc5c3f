"""Runs trials on this machine: a process each, one to a GPU."""

import ctypes
import os
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.binary import find_binary
from stoker.errors import InputError
from stoker.files import write_atomically
from stoker.runs import read_summary
from stoker.settings import Settings, last_error, plan_refusal, to_toml
from stoker.sweep.record import Trial
from stoker.sweep.spec import Spec

_LOG_FILE = "train.log"
_POLL_SECONDS = 0.05
_SECONDS_TO_SAVE = 100
_PR_SET_PDEATHSIG = 1
# A trial is one process. With these, it would wait for the other ranks of the sweep's own launch.
_LAUNCHER_VARIABLES = {"RANK", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"}


@dataclass
class _Job:
    trial: Trial
    folder: Path
    gpu: str | None
    process: subprocess.Popen[bytes]
    started: float
    earlier_seconds: float
    timed_out: bool = False

    def update_seconds(self) -> float:
        seconds = time.monotonic() - self.started
        self.trial.seconds = self.earlier_seconds + seconds
        return seconds


class LocalRunner:
    def __init__(self, spec: Spec, lock: int | None = None) -> None:
        """Trials inherit the descriptor `lock`, so the folder is held until the last has gone."""
        if not Path(spec.data).exists():
            raise InputError(
                f"the sweep's data, {spec.data}, does not exist; "
                "`data` names one local folder or file, relative to the sweep file. Write a "
                "mixture or a pattern in a mixture's .toml file, and name that"
            )
        self._spec = spec
        self._inherited = () if lock is None else (lock,)
        picks_a_gpu = spec.base.get("train.device", "auto") in ("auto", "cuda")
        gpus = visible_gpus() if picks_a_gpu else []
        self._gpus: list[str | None] = [*gpus] or [None]
        self._jobs: list[_Job] = []

    @property
    def slots(self) -> int:
        return len(self._gpus)

    @property
    def running(self) -> list[Trial]:
        return [job.trial for job in self._jobs]

    def refusal(self, settings: Settings) -> str | None:
        return plan_refusal(settings, ["--data", self._spec.data], _environment(self._free_gpu()))

    def start(self, trial: Trial, settings: Settings, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        config = folder / "trial.toml"
        write_atomically(config, to_toml(settings))
        gpu = self._free_gpu()
        prctl = ctypes.CDLL(None).prctl
        started = time.monotonic()
        with (folder / _LOG_FILE).open("ab") as log:
            process = subprocess.Popen(
                [find_binary(), "train", config, "--data", self._spec.data, "--out", folder],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=_environment(gpu),
                pass_fds=self._inherited,
                # Ctrl-C reaches the sweep alone, which then knows the exit for a stop, not a crash.
                start_new_session=True,
                # If the sweep is killed outright, the trial saves and frees its GPU.
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
            )
        self._jobs.append(_Job(trial, folder, gpu, process, started, trial.seconds))

    def poll(self) -> list[Trial]:
        time.sleep(_POLL_SECONDS)
        ended = []
        for job in list(self._jobs):
            seconds = job.update_seconds()
            if job.process.poll() is not None:
                self._jobs.remove(job)
                job.trial.finish(_summary(job.folder), self._failure(job))
                ended.append(job.trial)
                if not job.trial.failed:  # they are several times the model's size, and spent
                    shutil.rmtree(job.folder / "checkpoints", ignore_errors=True)
            elif seconds > 60 * self._spec.limits.trial_minutes:
                job.timed_out = True
                job.process.kill()
        return ended

    def stop(self) -> None:
        for job in self._jobs:
            job.process.terminate()
        for job in self._jobs:
            try:
                job.process.wait(_SECONDS_TO_SAVE)
            except subprocess.TimeoutExpired:
                job.process.kill()
                job.process.wait()
            job.update_seconds()
        self._jobs.clear()

    def leave(self) -> None:
        self.stop()

    def _free_gpu(self) -> str | None:
        free = list(self._gpus)
        for job in self._jobs:
            free.remove(job.gpu)
        return free[0]

    def _failure(self, job: _Job) -> str | None:
        status = job.process.returncode
        if status == 0:
            return None
        if job.timed_out:
            return f"it ran for over trial_minutes = {self._spec.limits.trial_minutes:g}"
        if status < 0 or status > 128:
            number = -status if status < 0 else status - 128
            hint = ", as when the system runs out of memory" if number == signal.SIGKILL else ""
            return f"it was ended by signal {number} ({signal.strsignal(number)}){hint}"
        log = (job.folder / _LOG_FILE).read_text(encoding="utf-8", errors="replace")
        return last_error(log) or f"exit status {status}"


def visible_gpus() -> list[str]:
    """Values for CUDA_VISIBLE_DEVICES, one a GPU. None on a machine without a driver."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in chosen.split(",") if name.strip() not in ("", "-1")]
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        listing = subprocess.run(query, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return [str(index) for index in range(len(listing.stdout.split()))]


def _environment(gpu: str | None) -> dict[str, str]:
    own = {name: value for name, value in os.environ.items() if name not in _LAUNCHER_VARIABLES}
    return own | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})


def _summary(folder: Path) -> dict[str, Any]:
    try:
        return read_summary(folder)
    except InputError:  # one trial's damaged file must not end the night's work
        return {}
