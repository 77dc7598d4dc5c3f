"""Pre-trains GPT language models on an NVIDIA GPU or a CPU."""

import importlib
from typing import TYPE_CHECKING

from stoker.errors import InputError, RunError, StokerError

if TYPE_CHECKING:
    from stoker.api import (
        Config,
        Model,
        Result,
        Step,
        StopTraining,
        Validation,
        evaluate,
        load,
        prepare,
        sample,
        train,
    )
    from stoker.capture import CompileError as CompileError
    from stoker.capture import Explanation as Explanation
    from stoker.capture import FallbackWarning as FallbackWarning
    from stoker.capture import compile as compile
    from stoker.capture import explain as explain
else:

    def __getattr__(name: str) -> object:
        """The engine loads at first use, so that commands which do not need it start fast."""
        if name in _NEED_PYTORCH:
            return getattr(importlib.import_module("stoker.capture"), name)
        if name not in __all__:
            raise AttributeError(f"module 'stoker' has no attribute '{name}'")
        return getattr(importlib.import_module("stoker.api"), name)


# `from stoker import *` leaves these out: it works without PyTorch, and hides no built-in function.
_NEED_PYTORCH = ("CompileError", "Explanation", "FallbackWarning", "compile", "explain")

__all__ = [
    "Config",
    "InputError",
    "Model",
    "Result",
    "RunError",
    "Step",
    "StokerError",
    "StopTraining",
    "Validation",
    "evaluate",
    "load",
    "prepare",
    "sample",
    "train",
]
