"""sweep.json: everything that a sweep has done. Verdicts and next steps follow from it alone."""

import json
import re
import secrets
import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from stoker.errors import InputError
from stoker.files import read_json_object, write_atomically
from stoker.runs import figure
from stoker.settings import PRICE_KEY, SEED_KEY, Settings, fingerprint, overridden, preset_of
from stoker.sweep.spec import Candidate, Mode, Noise, Source

RECORD_FILE = "sweep.json"
FASTEST_KEY = "train.fastest"
_FORMAT = 3
# Format 1's trials ran with these defaults, and new trials must be comparable with them.
_FORMAT_1_DEFAULTS: Settings = {"train.precision": "auto", "train.fp8_head": False}

_SET_ASIDE = "set aside: "


class State(StrEnum):
    UNFINISHED = "unfinished"  # running, or stopped and able to resume
    DONE = "done"
    CRASHED = "crashed"
    REJECTED = "rejected"  # by `plan`, so it never ran


@dataclass
class Trial:
    """One training run: a candidate at one seed."""

    name: str
    state: State = State.UNFINISHED
    reason: str = ""
    seconds: float = 0.0  # paid for, over all attempts
    attempt: int = 0
    summary: dict[str, Any] = field(default_factory=dict)
    restarts: int = 0  # how often it was set aside, and began again from nothing

    @property
    def is_set_aside(self) -> bool:
        return self.reason.startswith(_SET_ASIDE)

    @property
    def failed(self) -> bool:
        return self.state in (State.CRASHED, State.REJECTED)

    def finish(self, summary: dict[str, Any], failure: str | None) -> None:
        """Success takes a clean exit and a finite score, not one of the two."""
        if failure is None and figure(summary, "val_loss") is None:
            failure = "it ended without a finite validation loss"
        self.summary = summary
        self.state = State.DONE if failure is None else State.CRASHED
        self.reason = failure or ""

    def retry(self) -> None:
        self.state, self.reason, self.summary = State.UNFINISHED, "", {}
        self.attempt += 1

    def set_aside(self, why: str, sweep_folder: Path) -> None:
        """Drops work that cannot be compared, which a retry would otherwise resume or report."""
        shutil.rmtree(trial_folder(sweep_folder, self), ignore_errors=True)
        self.finish({}, _SET_ASIDE + why)
        self.restarts += 1


@dataclass(frozen=True)
class Origin:
    """What the baseline trains, as `stoker identify` tells it. None is not known."""

    data_hash: str
    tokenizer_hash: str | None  # empty for data with no tokenizer
    model_hash: str | None
    settings: Settings  # every key, with the preset's defaults


@dataclass
class Record:
    base: Settings
    data: str
    noise: Noise
    candidates: list[Candidate]  # in the order of judging; the first is the baseline
    trials: dict[str, Trial] = field(default_factory=dict)
    elapsed_seconds: float = 0.0
    token: str = field(default_factory=lambda: secrets.token_hex(4))  # names remote jobs
    # For each preset whose defaults have changed since the sweep began, the earlier ones.
    kept_defaults: dict[str, Settings] = field(default_factory=dict)
    mode: Mode = Mode.COMPARE
    origin: Origin | None = None
    # What `train.precision=fastest` took in the first trial that had a choice.
    fastest: str | None = None

    def proposal(self, candidate: Candidate) -> str:
        """Equal for two candidates that ask the same question."""
        # In a climb, setting a key back to the baseline's value is a question too.
        return fingerprint(candidate.changes) if self.mode is Mode.CLIMB else self.commit(candidate)

    def commit(self, candidate: Candidate) -> str:
        return fingerprint(overridden(self.base, candidate.changes))

    def trial_name(self, candidate: Candidate, repeat: int) -> str:
        return f"{self.commit(candidate)}-{repeat}"

    def trial_settings(self, candidate: Candidate, repeat: int) -> Settings:
        """Repeats use the baseline's seeds whatever the candidate asks, so a seed cannot win."""
        first_seed = self.base.get(SEED_KEY, 0)
        assert isinstance(first_seed, int)
        seed: Settings = {SEED_KEY: first_seed + repeat}
        changes = seed | candidate.changes if repeat == 0 else candidate.changes | seed
        shared: Settings = {} if self.fastest is None else {FASTEST_KEY: self.fastest}
        return shared | self.settings_with(changes)

    def settings_with(self, changes: Settings) -> Settings:
        settings = overridden(self.base, changes)
        return overridden(self.kept_defaults.get(preset_of(settings), {}), settings)

    def trials_of(self, candidate: Candidate) -> list[Trial | None]:
        commit = self.commit(candidate)
        return [self.trials.get(f"{commit}-{repeat}") for repeat in range(self.noise.seeds)]

    @property
    def finished(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.state is State.DONE]

    @property
    def metric(self) -> str:
        """Bits per byte, or the loss for data that has no tokenizer."""
        has_bytes = all(figure(trial.summary, "val_bpb") is not None for trial in self.finished)
        return "val_bpb" if has_bytes else "val_loss"

    @property
    def paid_seconds(self) -> float:
        return sum(trial.seconds for trial in self.trials.values())

    def dollars(self, seconds: float) -> float | None:
        price = figure(self.base, PRICE_KEY)
        return seconds / 3600 * price if price else None

    def save(self, folder: Path) -> None:
        contents = {"format": _FORMAT} | asdict(self)
        write_atomically(folder / RECORD_FILE, json.dumps(contents, indent=1) + "\n")


def trial_folder(sweep_folder: Path, trial: Trial) -> Path:
    return sweep_folder / "trials" / trial.name


def _fastest_before_timing(trials: Iterable[Trial]) -> str | None:
    """It took FP8 on Hopper alone, so new trials on another card must not gain it over old ones."""
    on_gpus = [trial.summary for trial in trials if trial.summary.get("precision") == "bf16"]
    off_hopper = any(not re.search("H[12]00", each.get("device", "")) for each in on_gpus)
    return "bf16" if off_hopper else None


def load_record(folder: Path) -> Record:
    path = folder / RECORD_FILE
    contents = read_json_object(path)
    found = contents.pop("format", None)
    if found == 1:
        contents["kept_defaults"] = dict.fromkeys(("autoresearch", "tiny"), _FORMAT_1_DEFAULTS)
    if found in (1, 2):
        contents["mode"] = Mode.KNOCKOUT
    elif found != _FORMAT:
        raise InputError(f"{path} has format {found}, and this stoker reads formats 1 to {_FORMAT}")
    try:
        contents["noise"] = Noise(**contents["noise"])
        contents["mode"] = Mode(contents["mode"])
        if contents.get("origin") is not None:
            contents["origin"] = Origin(**contents["origin"])
        contents["candidates"] = [
            Candidate(**fields | {"source": Source(fields.get("source", Source.LIST))})
            for fields in contents["candidates"]
        ]
        contents["trials"] = {
            name: Trial(**fields | {"state": State(fields["state"])})
            for name, fields in contents["trials"].items()
        }
        contents.setdefault("fastest", _fastest_before_timing(contents["trials"].values()))
        return Record(**contents)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error!r}); restore it or use a new --out") from error
