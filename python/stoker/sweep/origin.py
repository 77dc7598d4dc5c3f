"""Notices when new trials could no longer be compared with those that a sweep has finished."""

import json
import os
import subprocess
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stoker.binary import find_binary
from stoker.errors import InputError
from stoker.files import read_toml
from stoker.runs import figure
from stoker.settings import PRICE_KEY, Settings, flatten, last_error, preset_of, to_toml
from stoker.sweep.judge import judge
from stoker.sweep.record import Origin, Record, Trial, trial_folder
from stoker.terminal import note


class OriginWatch:
    """Holds the data, the model's code and the preset's defaults to what the sweep began with."""

    def __init__(self, record: Record, folder: Path, trains_here: bool = True) -> None:
        self._record = record
        self._folder = folder
        self._trains_here = trains_here  # if not, this machine's build has no part in the scores
        self._signs = self._signs_of_change()

    def begin(self) -> None:
        """Raises InputError if the sweep cannot go on. It changes nothing on disk before that."""
        record = self._record
        try:
            now = self._identify({})
        except InputError:
            if record.finished:
                raise
            return  # `plan` will reject the baseline, and say why
        before = record.origin or self._origin_of_earlier_format()
        if before is not None:
            if self._trains_here and not _other_data(before, now):
                now = self._keep_defaults(before, now)
            if change := self._change(before, now):
                if record.finished:
                    raise InputError(change)
                for trial in record.trials.values():
                    trial.set_aside("the data or the model changed", self._folder)
                    trial.retry()
        record.origin = now

    def change(self) -> str | None:
        """What has changed since `begin`, if anything. Cheap while there is no sign of one."""
        signs, before = self._signs_of_change(), self._record.origin
        if signs == self._signs or before is None:
            return None
        self._signs = signs
        try:
            return self._change(before, self._identify({}))
        except InputError as error:
            return str(error)

    def _change(self, before: Origin, now: Origin) -> str | None:
        if _other_data(before, now):
            return data_has_changed(self._record.data)
        if not self._trains_here:
            return None
        if keys := _other_values(before, now):
            return (
                f"stoker was rebuilt with another default for {', '.join(keys)}; the same command "
                "goes on with the defaults that the sweep began with, if this build allows them"
            )
        if before.model_hash not in (None, now.model_hash) or self._best_has_another_model():
            return (
                "stoker was rebuilt with another model since the sweep began, so scores cannot be "
                "compared; go back to the earlier build or use a new --out"
            )
        return None

    def _best_has_another_model(self) -> bool:
        """It may use code that the baseline does not."""
        best = judge(self._record).best
        if best is None or best.number == 0 or "model_hash" not in best.trials[0].summary:
            return False
        now = self._identify(best.candidate.changes)
        return bool(now.model_hash != best.trials[0].summary["model_hash"])

    def _keep_defaults(self, before: Origin, now: Origin) -> Origin:
        """Pins the defaults that this build changed, but none that follows from another."""
        if not (changed := _other_values(before, now)):
            return now
        kept = self._record.kept_defaults.setdefault(preset_of(self._record.base), {})
        kept |= {key: before.settings[key] for key in changed}
        for key in changed:
            del kept[key]
            with suppress(InputError):
                if not _other_values(before, self._identify({})):
                    continue
            kept[key] = before.settings[key]
            note(f"the default of {key} has changed; this sweep keeps {kept[key]}")
        return self._identify({})

    def _origin_of_earlier_format(self) -> Origin | None:
        """Formats 1 and 2 kept none, but a finished trial of the baseline tells most of it."""
        record = self._record
        first = record.trials_of(record.candidates[0])[0]
        if first is None or first not in record.finished or "data_hash" not in first.summary:
            return None
        config = trial_folder(self._folder, first) / "config.toml"
        return Origin(
            data_hash=first.summary["data_hash"],
            tokenizer_hash=None if "val_bpb" in first.summary else "",
            model_hash=first.summary.get("model_hash"),
            settings=flatten(read_toml(config)) if config.is_file() else {},
        )

    def _identify(self, changes: Settings) -> Origin:
        with tempfile.TemporaryDirectory(prefix="stoker-identify-") as folder:
            config = Path(folder) / "config.toml"
            config.write_text(to_toml(self._record.settings_with(changes)), encoding="utf-8")
            answer = subprocess.run(
                [find_binary(), "identify", config, "--data", self._record.data],
                capture_output=True,
                start_new_session=True,  # Ctrl-C must not look like an answer
                check=False,
            )
        if answer.returncode != 0:
            reason = last_error(answer.stderr.decode(errors="replace"))
            raise InputError(f"cannot check the sweep's data and model: {reason}")
        facts = json.loads(answer.stdout)
        return Origin(
            data_hash=facts["data_hash"],
            tokenizer_hash=facts.get("tokenizer_hash", ""),
            model_hash=facts["model_hash"],
            settings=flatten(tomllib.loads(facts["config"])),
        )

    def _signs_of_change(self) -> set[object]:
        """A mixture's sources may lie anywhere, so a failure or a new hash is a sign too."""
        outcomes = (
            trial.name if trial.failed else trial.summary.get("data_hash")
            for trial in self._record.trials.values()
        )
        return {*self._file_stamps(), *outcomes}

    def _file_stamps(self) -> Iterator[tuple[str, int, int]]:
        paths = [find_binary(), Path(self._record.data)]
        own_folder = self._folder.resolve()
        for parent, folders, files in os.walk(self._record.data):
            folders[:] = [name for name in folders if Path(parent, name) != own_folder]
            paths += [Path(parent, name) for name in files]
        for path in paths:
            with suppress(OSError):
                status = path.stat()
                yield str(path), status.st_size, status.st_ctime_ns


def _other_data(before: Origin, now: Origin) -> bool:
    if before.tokenizer_hash is None:  # it had one, and which is not known
        return before.data_hash != now.data_hash or not now.tokenizer_hash
    return (before.data_hash, before.tokenizer_hash) != (now.data_hash, now.tokenizer_hash)


def _other_values(before: Origin, now: Origin) -> list[str]:
    shared = (before.settings.keys() & now.settings.keys()) - {PRICE_KEY}
    return sorted(key for key in shared if before.settings[key] != now.settings[key])


def data_has_changed(data: str) -> str:
    return (
        f"{data} has changed since the sweep began, so scores cannot be compared; restore it or "
        "use a new --out"
    )


def mismatch(record: Record, ended: list[Trial]) -> str | None:
    """What the summaries of trials that have just ended show to differ from earlier ones."""
    settings = record.origin.settings if record.origin else record.base
    earlier = [trial.summary for trial in record.finished if trial not in ended]
    for trial in (each for each in ended if not each.failed):
        own = trial.summary
        # Raw text gives other tokens for each vocabulary, so each may have a hash of its own.
        hashes = {
            each.get("data_hash") for each in earlier if each.get("vocab") == own.get("vocab")
        }
        if hashes and own.get("data_hash") not in hashes:
            return data_has_changed(record.data)
        devices = {each.get("device") for each in earlier}
        if figure(settings, "train.seconds") and devices and own.get("device") not in devices:
            return (
                f"trial {trial.name} ran on {own.get('device')} and earlier ones on "
                f"{devices.pop()}, so equal seconds are not equal work; go on with the same kind "
                "of device, or use a new --out"
            )
        earlier.append(own)
    return None


def builds(record: Record) -> set[str | None]:
    return {trial.summary.get("build") for trial in record.finished}


def other_remote_build(record: Record) -> str | None:
    """An image cannot be asked about its model without paying for a job, so any change counts."""
    if len(builds(record)) < 2:
        return None
    return (
        "the image holds another build of stoker than earlier trials had, so scores cannot be "
        "compared; name the earlier image by its digest, or use a new --out"
    )
