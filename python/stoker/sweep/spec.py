"""Reads and checks a sweep file."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeAlias

from stoker.errors import InputError
from stoker.files import read_toml
from stoker.paths import expanded
from stoker.settings import (
    BUDGET_KEYS,
    PRICE_KEY,
    SEED_KEY,
    Settings,
    Value,
    checked_settings,
    describe,
    flatten,
    load_settings,
    overridden,
    preset_of,
)

# Trials that differed in these could not be compared.
_COMMON_KEYS = BUDGET_KEYS | {PRICE_KEY, "eval.tokens", "train.device", "train.untimed_steps"}


class Mode(StrEnum):
    COMPARE = "compare"  # candidates change the baseline, and the winners are then tried together
    CLIMB = "climb"  # candidates change the best so far
    KNOCKOUT = "knockout"  # formats 1 and 2: they change the baseline, and must beat the best


class Source(StrEnum):
    LIST = "list"
    GRID = "grid"
    SEARCH = "search"
    COMBINATION = "combination"


@dataclass(frozen=True)
class Candidate:
    description: str
    changes: Settings
    source: Source = Source.LIST


@dataclass(frozen=True)
class Range:
    """Whole numbers if both ends are whole."""

    low: float
    high: float
    log: bool = False
    step: float | None = None


SearchSpace: TypeAlias = dict[str, Range | list[Value]]


@dataclass(frozen=True)
class Noise:
    seeds: int = 3
    sigmas: float = 2.0


@dataclass(frozen=True)
class Limits:
    trials: float = math.inf
    hours: float = math.inf
    dollars: float = math.inf
    trial_minutes: float = math.inf


@dataclass(frozen=True)
class Spec:
    base: Settings
    data: str
    listed: list[Candidate]
    grid: dict[str, list[Value]]
    search: SearchSpace
    noise: Noise
    limits: Limits
    mode: Mode | None = None  # a new sweep then compares, and a stored one goes on as it began

    def fixed_candidates(self) -> Iterator[Candidate]:
        """The list, then the grid with its last key changing fastest."""
        yield from self.listed
        if self.grid:
            for values in itertools.product(*self.grid.values()):
                changes = dict(zip(self.grid, values, strict=True))
                yield Candidate(describe(changes), changes, Source.GRID)


def read_spec(path: Path) -> Spec:
    file = read_toml(path)
    _expect_keys(
        file,
        {"base": str, "data": str, "mode": str, "candidate": list}
        | dict.fromkeys(("config", "grid", "search", "noise", "limits"), dict),
        str(path),
    )
    if "data" not in file:
        raise InputError(f'{path}: say what to train on, as in data = "data/shakespeare"')
    base = overridden(
        load_settings([expanded(file["base"])], path.parent) if "base" in file else {},
        checked_settings(file.get("config", {}), f"{path}, [config]"),
    )
    if preset_of(base) == "nanochat" and not BUDGET_KEYS & base.keys():
        raise InputError(
            f"{path}: nanochat's budget follows from the model's size, so candidates would get "
            "different ones; set train.tokens or train.seconds under [config]"
        )
    data = expanded(file["data"])
    spec = Spec(
        base=base,
        data=data if data.startswith("s3://") else str((path.parent / data).resolve()),
        listed=[
            _read_candidate(table, base, f"{path}, candidate {number}")
            for number, table in enumerate(file.get("candidate", []), 1)
        ],
        grid={
            key: _read_choices(key, values, base, f"{path}, [grid]")
            for key, values in flatten(file.get("grid", {})).items()
        },
        search={
            key: _read_dimension(key, values, base, f"{path}, [search]")
            for key, values in flatten(file.get("search", {}), leaf_marker="low").items()
        },
        noise=_read_noise(file.get("noise", {}), f"{path}, [noise]"),
        limits=_read_limits(file.get("limits", {}), f"{path}, [limits]"),
        mode=_read_mode(file.get("mode"), path),
    )
    _check_whole(spec, path)
    return spec


_NUMBER = (int, float)
_TYPE_NAMES: dict[type | tuple[type, ...], str] = {
    bool: "true or false",
    dict: "a table",
    int: "a whole number",
    list: "a list of tables, each headed [[candidate]]",
    str: "text in quotes",
    _NUMBER: "a number",
}


def _expect_keys(
    table: Mapping[str, Any], types: Mapping[str, type | tuple[type, ...]], where: str
) -> None:
    for key, value in table.items():
        if key not in types:
            raise InputError(f"{where}: unknown key {key!r}; it takes {', '.join(types)}")
        is_stray_bool = isinstance(value, bool) and types[key] is not bool
        if is_stray_bool or not isinstance(value, types[key]):
            raise InputError(f"{where}: {key} must be {_TYPE_NAMES[types[key]]}")


def _read_changes(table: Mapping[str, Any], base: Settings, where: str) -> Settings:
    changes = checked_settings(table, where)
    if common := sorted(_COMMON_KEYS & changes.keys()):
        raise InputError(f"{where}: {common[0]} is the same for every trial; set it under [config]")
    if "preset" in changes and not (BUDGET_KEYS & base.keys() and "eval.tokens" in base):
        raise InputError(
            f"{where}: presets have different budgets; to compare them, "
            "set eval.tokens and one of train.steps, .tokens or .seconds under [config]"
        )
    return changes


def _read_candidate(table: object, base: Settings, where: str) -> Candidate:
    if not isinstance(table, dict):
        raise InputError(f"{where} must be a table headed [[candidate]]")
    description = table.pop("description", "")
    if not isinstance(description, str):
        raise InputError(f"{where}: description must be text in quotes")
    changes = _read_changes(table, base, where)
    if not changes:
        raise InputError(f"{where} changes nothing; the baseline runs without being listed")
    return Candidate(description or describe(changes), changes)


def _read_choices(key: str, values: object, base: Settings, where: str) -> list[Value]:
    if not isinstance(values, list) or not values:
        raise InputError(f"{where}: {key} must be a list of one or more values")
    _read_changes({key: values}, base, where)
    return values


def _read_dimension(key: str, table: object, base: Settings, where: str) -> Range | list[Value]:
    if isinstance(table, list):
        return _read_choices(key, table, base, where)
    if not isinstance(table, dict) or "high" not in table:
        raise InputError(f"{where}: {key} must be a list, or a range as in {{low = 1, high = 8}}")
    numbers = dict.fromkeys(("low", "high", "step"), _NUMBER)
    _expect_keys(table, numbers | {"log": bool}, f"{where}, {key}")
    _read_changes({key: list(table.values())}, base, where)
    span = Range(**table)
    if span.low >= span.high:
        raise InputError(f"{where}: {key} needs low under high")
    if span.log and (span.low <= 0 or span.step is not None):
        raise InputError(f"{where}: {key} has log = true, which needs low over 0 and no step")
    if span.step is not None and span.step <= 0:
        raise InputError(f"{where}: {key} needs a step over 0")
    return span


def _read_mode(text: str | None, path: Path) -> Mode | None:
    if text not in (None, Mode.COMPARE, Mode.CLIMB):
        raise InputError(f'{path}: mode is {text!r}; it should be "compare" or "climb"')
    return None if text is None else Mode(text)


def _read_noise(table: Mapping[str, Any], where: str) -> Noise:
    _expect_keys(table, {"seeds": int, "sigmas": _NUMBER}, where)
    noise = Noise(**table)
    if noise.seeds < 2:
        raise InputError(f"{where}: a spread needs seeds = 2 or more")
    if not 1 <= noise.sigmas < math.inf:
        raise InputError(f"{where}: sigmas must be 1 or more, or lucky seeds would be kept")
    return noise


def _read_limits(table: Mapping[str, Any], where: str) -> Limits:
    numbers = dict.fromkeys(("hours", "dollars", "trial_minutes"), _NUMBER)
    _expect_keys(table, {"trials": int} | numbers, where)
    for key, value in table.items():
        if not value > 0:
            raise InputError(f"{where}: {key} must be over 0; leave it out for no limit")
    return Limits(**table)


def _check_whole(spec: Spec, path: Path) -> None:
    limits = spec.limits
    price = spec.base.get(PRICE_KEY, 0)
    if not isinstance(price, _NUMBER) or price < 0:
        raise InputError(f"{path}: {PRICE_KEY} must be a number, 0 or more")
    if not isinstance(spec.base.get(SEED_KEY, 0), int):
        raise InputError(f"{path}: {SEED_KEY} must be a whole number")
    if limits.dollars < math.inf and not price:
        raise InputError(f"{path}: a limit in dollars needs {PRICE_KEY} under [config]")
    if spec.search and min(limits.trials, limits.hours, limits.dollars) == math.inf:
        raise InputError(f"{path}: a search has no end; set trials, hours or dollars in [limits]")
