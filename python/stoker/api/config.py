"""A run's settings."""

import tomllib
from collections.abc import Mapping

from stoker.api.engine import StrPath, native
from stoker.paths import engine_path
from stoker.settings import Settings, flatten

Overrides = Mapping[str, bool | int | float | str]


class Config:
    """A preset's name or a TOML file, with settings such as {"train.steps": 100} over it.

    Unknown keys and bad values raise InputError at once.
    """

    def __init__(self, base: StrPath | None = None, settings: Overrides | None = None) -> None:
        self.arguments = (*([] if base is None else [engine_path(base)]), *as_arguments(settings))
        native.check_settings(self.arguments)

    def resolve(self, *, data: StrPath = "", init: StrPath = "") -> Settings:
        """Every key's value, as a run on that data and from those weights would have it."""
        text = native.resolve(self.arguments, engine_path(data), engine_path(init))
        return flatten(tomllib.loads(text))

    def __repr__(self) -> str:
        return f"<stoker.Config {' '.join(self.arguments)}>"


def as_arguments(settings: Overrides | None) -> list[str]:
    return [f"{key}={value}" for key, value in (settings or {}).items()]
