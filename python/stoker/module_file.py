"""Runs the file of `stoker train model.py`, and saves the model that it builds."""

import contextlib
import inspect
import math
import random
import sys
import tomllib
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from stoker.errors import InputError, StokerError
from stoker.own_module import OwnModule

Setting = bool | int | float | str

_SWITCHES = {"true": True, "false": False}


def save_module(file: str, config_toml: str, out: str) -> None:
    config = tomllib.loads(config_toml)
    seed = config["train"]["seed"]
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    # What the file prints must not pass for this task's result.
    with contextlib.redirect_stdout(sys.stderr), _blaming(file):
        code = _executed(Path(file))
        if not callable(build := getattr(code, "build", None)):
            raise InputError("it needs a function build(config) that returns an nn.Module")
        groups = getattr(code, "groups", lambda _: ())
        settings = _settings(_keywords(groups) | _keywords(build), config["module"])

        def call(function: Callable[..., Any], argument: object) -> Any:
            return function(argument, **{name: settings[name] for name in _keywords(function)})

        module = call(build, SimpleNamespace(**config["model"]))
        if not isinstance(module, torch.nn.Module):
            raise InputError(f"build(config) must return an nn.Module, and gave {module!r:.60}")
        texts = {name.lower(): _text(value) for name, value in settings.items()} | {"file": file}
        model = OwnModule(module, config_toml).stored(call(groups, module), texts)
    model.export("safetensors", out, None, False)


@contextlib.contextmanager
def _blaming(file: str) -> Iterator[None]:
    try:
        yield
    except StokerError as error:
        raise InputError(f"{file}: {error}") from None
    except (Exception, SystemExit) as error:
        report = traceback.TracebackException.from_exception(error)
        frames = [
            frame for frame in report.stack if frame.filename not in (__file__, contextlib.__file__)
        ]
        lines = [*traceback.format_list(frames), *report.format_exception_only()]
        raise InputError(f"{file} failed:\n{''.join(lines).rstrip()}") from None


def _executed(path: Path) -> ModuleType:
    # Cached bytecode would miss an edit of the same size within the same second.
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(path.parent))
    code = sys.modules["stoker_model"] = ModuleType("stoker_model")
    code.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), code.__dict__)
    return code


def _keywords(function: Callable[..., Any]) -> dict[str, Setting]:
    """The arguments after the first whose default is a number, a switch or text."""
    arguments = [*inspect.signature(function).parameters.values()][1:]
    return {one.name: one.default for one in arguments if isinstance(one.default, Setting)}


def _settings(defaults: dict[str, Setting], given: Mapping[str, Setting]) -> dict[str, Setting]:
    names = {name.lower(): name for name in defaults}
    if "file" in names:
        raise InputError("module.file names the file itself; give that argument another name")
    settings = dict(defaults)
    for key in sorted(given.keys() - {"file"}):
        if key not in names:
            known = ", ".join(f"module.{name}" for name in names) or "none"
            raise InputError(
                f"module.{key} is no keyword argument of build or groups; its settings are {known}"
            )
        settings[names[key]] = _converted(key, _text(given[key]), defaults[names[key]])
    return settings


def _converted(key: str, text: str, default: Setting) -> Setting:
    with contextlib.suppress(KeyError, ValueError):
        value: Setting = (
            _SWITCHES[text.lower()] if isinstance(default, bool) else type(default)(text)
        )
        if not isinstance(value, float) or math.isfinite(value):
            return value
    need = {bool: "true or false", int: "a whole number"}.get(type(default), "a number")
    raise InputError(f"module.{key} is {text!r}; like its default, {default}, it must be {need}")


def _text(value: Setting) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
