"""A training config as a flat dictionary, such as {"preset": "tiny", "model.layers": 2}.

Only the binary knows which keys exist and what they may hold. `load_settings`,
`check_key_names` and `plan_refusal` ask it.
"""

import hashlib
import json
import math
import re
import subprocess
import tempfile
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from stoker.binary import find_binary
from stoker.errors import InputError

Value: TypeAlias = "bool | int | float | str | list[Value]"
Settings: TypeAlias = dict[str, Value]

# Reports read a sweep without the binary, so these repeat its groups; a test keeps them equal.
BUDGET_KEYS = frozenset({"train.steps", "train.tokens", "train.seconds"})
_WARMUP_KEYS = frozenset({"train.warmup", "optim.warmup_steps"})
PRICE_KEY = "train.dollars_per_hour"
SEED_KEY = "train.seed"

_KEY = re.compile(r"preset|[a-z0-9_]+(\.[a-z0-9_]+)+")


def flatten(table: Mapping[str, Any], leaf_marker: str | None = None) -> dict[str, Any]:
    """Joins nested tables' keys with dots. A table that has the key `leaf_marker` stays whole."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict) and leaf_marker not in value:
            flat |= {f"{key}.{inner}": leaf for inner, leaf in flatten(value, leaf_marker).items()}
        else:
            flat[key] = value
    return flat


def checked_settings(table: Mapping[str, Any], where: str) -> Settings:
    settings = flatten(table)
    for key, value in settings.items():
        if not _KEY.fullmatch(key):
            raise InputError(f"{where}: {key!r} is not a config key; those look like model.layers")
        if not _is_value(value):
            raise InputError(f"{where}: {key} must be a finite number, text, true or false")
    return settings


def _is_value(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_value, value))
    return isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))


def load_settings(arguments: Sequence[str], folder: Path) -> Settings:
    """Reads `[PRESET|FILE.toml] [section.key=value ...]` as `stoker train` would in `folder`."""
    return _planned_settings(["--given", "--", *arguments], folder)


def check_key_names(keys: Iterable[str], where: str) -> None:
    known = _planned_settings(["--config"], Path())
    for key in keys:
        if key not in known:
            try:
                load_settings([f"{key}=0"], Path())  # the binary names the nearest key
            except InputError as error:
                raise InputError(f"{where}: {error}") from error


def _planned_settings(arguments: Sequence[str], folder: Path) -> Settings:
    plan = subprocess.run(
        [find_binary(), "plan", *arguments], capture_output=True, cwd=folder, check=False
    )
    if plan.returncode != 0:
        raise InputError(last_error(plan.stderr.decode(errors="replace")))
    return flatten(tomllib.loads(plan.stdout.decode()))


def overridden(base: Settings, changes: Settings) -> Settings:
    """Applies `changes`. As on the command line, a budget or a warm-up replaces the earlier."""
    replaced = {
        key for keys in (BUDGET_KEYS, _WARMUP_KEYS) if keys & changes.keys() for key in keys
    }
    return {key: value for key, value in base.items() if key not in replaced} | changes


def preset_of(settings: Settings) -> str:
    return str(settings.get("preset", "tiny")).strip().lower()


def value_text(value: Value) -> str:
    """The value in TOML. JSON spells these types the same way, but for leaving DEL unescaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def to_toml(settings: Settings) -> str:
    keys = sorted(settings, key=lambda key: (key != "preset", key))
    return "".join(f"{key} = {value_text(settings[key])}\n" for key in keys)


def describe(settings: Settings) -> str:
    return " ".join(
        f"{key}={value if isinstance(value, str) else value_text(value)}"
        for key, value in settings.items()
    )


def fingerprint(settings: Settings) -> str:
    """Seven hex digits that name what is trained. The price has no part in that."""
    trained = {key: value for key, value in settings.items() if key != PRICE_KEY}
    return hashlib.sha256(to_toml(trained).encode()).hexdigest()[:7]


def plan_refusal(
    settings: Settings, options: Sequence[str], environment: Mapping[str, str] | None = None
) -> str | None:
    """Why `stoker plan` finds the config impossible or too large, if it does."""
    with tempfile.TemporaryDirectory(prefix="stoker-plan-") as folder:
        config = Path(folder) / "config.toml"
        config.write_text(to_toml(settings), encoding="utf-8")
        plan = subprocess.run(
            [find_binary(), "plan", config, "--json", *options],
            capture_output=True,
            env=environment,
            start_new_session=True,  # Ctrl-C must not look like an answer
            check=False,
        )
    if plan.returncode != InputError.exit_status:
        return None
    return last_error(plan.stderr.decode(errors="replace")).replace(str(config), config.name)


def last_error(log: str) -> str:
    """The binary's last error message, or failing that its last line, as one line."""
    errors = re.findall(r"^error: (.*(?:\n .*)*)", log, flags=re.MULTILINE)
    lines = log.strip().splitlines()
    return " ".join((errors[-1] if errors else "".join(lines[-1:])).split())
