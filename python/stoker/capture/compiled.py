"""`stoker.compile`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch._dynamo
from torch import nn

from stoker.capture.backend import (
    DYNAMO_SETTINGS,
    STRICT_FIX,
    Backend,
    Listener,
    checked_kernels,
    checked_precision,
    listening,
    warn_of_new,
)
from stoker.capture.fallbacks import CompileError
from stoker.errors import InputError

Model = TypeVar("Model", bound=Callable[..., Any])


def compile(
    model: Model, precision: str = "auto", strict: bool = False, kernels: str = "auto"
) -> Model:
    """Runs a PyTorch module's or function's forward and backward passes in stoker's kernels.

    The result shares its parameters, buffers, mode and `state_dict` with `model`. `precision` and
    `kernels` take the values of those train.* keys. What stoker cannot compile runs in PyTorch
    after one warning, or with `strict` raises a CompileError.
    """
    if isinstance(model, type):  # PyTorch would change the class itself
        raise InputError(f"{model.__name__} is a class; give stoker.compile an instance of it")
    if not callable(model):
        raise InputError(
            f"stoker.compile takes a module or a function, and not {type(model).__name__}"
        )
    backend = Backend(checked_precision(precision), bool(strict), checked_kernels(kernels))
    if isinstance(model, nn.Module):
        return cast(Model, CompiledModule(getattr(model, "_orig_mod", model), backend))
    return cast(Model, functools.wraps(model)(_compiled_call(model, backend)))


def is_compiled(model: object) -> bool:
    return any(
        hasattr(model, mark) for mark in ("_orig_mod", "_stoker_backend", "get_compiler_config")
    )


def _compiled_call(model: Callable[..., Any], backend: Backend) -> Callable[..., Any]:
    compiled = torch.compile(model, backend=backend, fullgraph=backend.strict)
    told: set[tuple[str, str]] = set()

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # as a part of a larger compiled model
            return model(*args, **kwargs)
        listener = Listener()
        with listening(listener), torch._dynamo.config.patch(DYNAMO_SETTINGS):
            try:
                results = compiled(*args, **kwargs)
            except torch._dynamo.exc.Unsupported as error:
                raise CompileError(
                    f"PyTorch cannot capture the model as one graph: {error}\n{STRICT_FIX}"
                ) from None
        warn_of_new(listener.fallbacks, told)
        return results

    call.__dict__["_stoker_backend"] = backend
    return call


class CompiledModule(nn.Module):
    """Has the very attributes of the module that it was made from, so no name gets a prefix."""

    __slots__ = ("_backend", "_call", "_orig_mod")
    _backend: Backend
    _call: Callable[..., Any]
    _orig_mod: nn.Module  # as torch.compile names it

    def __init__(self, model: nn.Module, backend: Backend) -> None:
        own = {"_backend": backend, "_call": _compiled_call(model, backend), "_orig_mod": model}
        for name, value in {"__dict__": model.__dict__, **own}.items():
            object.__setattr__(self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._orig_mod, name, value)

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __len__(self) -> int:
        return len(cast(nn.Sequential, self._orig_mod))

    def __getitem__(self, key: Any) -> Any:
        return cast(nn.Sequential, self._orig_mod)[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledModule, (self._orig_mod, self._backend)

    def train(self, mode: bool = True) -> "CompiledModule":
        self._orig_mod.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod.load_state_dict(*args, **kwargs)
