"""The rules by their operators' names."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

from stoker.capture.sheets import Sheet

Rule: TypeAlias = Callable[..., Sheet | list[Sheet]]
SomeRule = TypeVar("SomeRule", bound=Rule)

RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[SomeRule], SomeRule]:
    def register(function: SomeRule) -> SomeRule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
