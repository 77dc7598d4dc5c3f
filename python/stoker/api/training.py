"""Training, with callbacks."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from stoker.api.config import Config, Overrides
from stoker.api.engine import StrPath, native
from stoker.api.model import Model, load
from stoker.errors import InputError
from stoker.paths import engine_path, local_path
from stoker.runs import read_summary

if TYPE_CHECKING:
    import torch

    from stoker.own_module import OwnModule


class StopTraining(Exception):
    """Raised in a callback, it saves the run and makes `train` return."""


@dataclass(frozen=True)
class Step:
    """A training line of metrics.jsonl. `model` can be read only during the callback."""

    model: Model
    step: int
    loss: float
    grad_norm: float
    lr: float
    step_ms: float
    tokens: int
    seconds: float
    tokens_per_second: float
    mfu_percent: float | None = None


@dataclass(frozen=True)
class Validation:
    """A validation line of metrics.jsonl. `model` can be read only during the callback."""

    model: Model
    step: int
    tokens: int
    seconds: float
    val_loss: float
    val_bpb: float | None = None
    hellaswag: float | None = None
    core: float | None = None


@dataclass(frozen=True)
class Result:
    folder: Path
    summary: Mapping[str, Any]  # summary.json
    earlier: bool = False  # the run had finished before this call, which trained nothing

    @property
    def finished(self) -> bool:
        """False after StopTraining; the same call to `train` then goes on."""
        return bool(self.summary["status"] == "done")

    def model(self) -> Model:
        return load(self.folder)


def train(
    config: "Config | StrPath | torch.nn.Module | None" = None,
    *,
    data: StrPath,
    out: StrPath,
    init: StrPath = "",
    hellaswag: StrPath = "",
    core: StrPath = "",
    on_step: Callable[[Step], object] | None = None,
    on_validation: Callable[[Validation], object] | None = None,
    progress: bool = True,
    branch_from: StrPath = "",
    keep_recipe: bool = False,
    force: bool = False,
    settings: Config | Overrides | None = None,
    groups: Iterable[Mapping[str, Any]] = (),
) -> Result:
    """Trains, or resumes the run in `out`, as `stoker train` does. `branch_from` is its --from.

    `settings` go over `config`. In its place may stand a PyTorch module whose forward(tokens,
    targets) gives the loss. That starts from its present weights, is trained in its parameter
    `groups`, and has the trained weights when this returns.

    The callbacks' time is left out of the budget. Ctrl-C, or an exception in a callback, saves a
    checkpoint and is then raised here. So does SIGTERM, as SystemExit(143).
    """
    module: Any = None
    if not isinstance(config, Config | str | bytes | os.PathLike | None):
        module, config = config, None
    elif groups:
        raise InputError("groups are for a PyTorch module; a model file has groups(model)")
    own: list[OwnModule] = []

    def capture(config_toml: str) -> native.StoredModel:
        from stoker.own_module import OwnModule

        own.append(OwnModule(module, config_toml))
        return own[0].stored(groups, {})

    arguments = (
        *(config if isinstance(config, Config) else Config(config)).arguments,
        *(settings if isinstance(settings, Config) else Config(None, settings)).arguments,
    )
    paths = (
        engine_path(data),
        engine_path(out),
        engine_path(init),
        engine_path(hellaswag),
        engine_path(core),
    )
    callbacks = _adapted(on_step, Step), _adapted(on_validation, Validation)
    parent = engine_path(branch_from)
    earlier = False
    with _sigterm_as_exit(), suppress(StopTraining):
        earlier = native.train(
            arguments,
            *paths,
            *callbacks,
            progress,
            parent,
            keep_recipe,
            force,
            None if module is None else capture,
        )
    result = Result(local_path(out), read_summary(local_path(out)), earlier)
    if own and (result.finished or any(result.folder.glob("checkpoints/*.safetensors"))):
        own[0].take_weights(native.load_model(engine_path(out)))
    return result


@contextmanager
def _sigterm_as_exit() -> Iterator[None]:
    """By default the signal ends the process at once, and the run cannot save."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


_Record = TypeVar("_Record", Step, Validation)


def _adapted(
    callback: Callable[[_Record], object] | None, kind: type[_Record]
) -> Callable[[dict[str, Any], native.StoredModel], None] | None:
    if callback is None:
        return None
    names = {field.name for field in fields(kind)}

    def call(figures: dict[str, Any], stored: native.StoredModel) -> None:
        callback(kind(Model(stored), **{name: figures[name] for name in names & figures.keys()}))

    return call
