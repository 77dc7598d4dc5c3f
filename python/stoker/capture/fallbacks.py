"""What stays with PyTorch, and how the user is told."""

import linecache
from collections.abc import Iterable
from dataclasses import dataclass

from stoker.capture.program import Place
from stoker.errors import InputError


class FallbackWarning(UserWarning):
    """Part of a compiled model runs in PyTorch. The results are right, and may come slower."""


class CompileError(InputError):
    """A model that must be compiled whole has a part that stoker cannot compile."""


@dataclass(frozen=True)
class Fallback:
    op: str
    place: Place
    reason: str

    @property
    def key(self) -> tuple[str, str]:
        """The same in every layer."""
        return self.op, str(self.place)

    def __str__(self) -> str:
        code = linecache.getline(self.place.file, self.place.line).strip()
        return f"{self.op} at {self.place}: {self.reason}" + (f"\n      {code}" if code else "")


class Untraceable(Exception):
    """A whole graph has to run in PyTorch."""

    def __init__(self, cause: Fallback) -> None:
        super().__init__(str(cause))
        reason = f"{cause.reason}, so the code around it runs in PyTorch too"
        self.cause, self.fallback = cause, Fallback(cause.op, cause.place, reason)


def distinct(fallbacks: Iterable[Fallback]) -> list[Fallback]:
    return list({fallback.key: fallback for fallback in fallbacks}.values())


def listed(fallbacks: Iterable[Fallback]) -> str:
    return "".join(f"\n  {fallback}" for fallback in distinct(fallbacks))


def refusal(fallbacks: Iterable[Fallback], fix: str) -> CompileError:
    return CompileError(f"stoker cannot compile{listed(fallbacks)}\n{fix}")
