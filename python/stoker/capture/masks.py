"""Recognises an attention mask by its values, whatever code made it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

import torch
from torch import Tensor

from stoker.attention.arguments import ALL_KEYS
from stoker.capture.program import Value
from stoker.capture.sheets import unbroadcast

Data = TypeVar("Data", Tensor, Value)

# After a softmax in fp32, nothing is left of a score this far below the others.
HIDDEN = -1e4


@dataclass(frozen=True)
class SeenKeys(Generic[Data]):
    """Query i sees keys i - window to i. Both tensors are (batch, length)."""

    window: int
    first: Data | None = None  # but none before this one, as with documents
    visible: Data | None = None  # and only these, as with padding

    @property
    def form(self) -> tuple[int, bool, bool]:
        """All that the compiled code depends on."""
        return self.window, self.first is None, self.visible is None

    @property
    def parts(self) -> list[Data]:
        return [part for part in (self.first, self.visible) if part is not None]

    def with_values(self, value_of: Callable[[Data], Value]) -> "SeenKeys[Value]":
        first, visible = (None if x is None else value_of(x) for x in (self.first, self.visible))
        return SeenKeys(self.window, first, visible)


Keys: TypeAlias = SeenKeys[Value]


def describe(
    mask: Tensor, length: int, has_heads: bool, is_causal: bool
) -> SeenKeys[Tensor] | None:
    """None for a mask that the kernels cannot apply."""
    seen = _seen(mask, has_heads)
    if seen is None or not {*seen.shape[1:]} <= {1, length}:
        return None
    position = torch.arange(length, device=mask.device, dtype=torch.int32)
    distance = position[:, None] - position
    seen = seen.expand(-1, length, length)
    seen = seen & (distance >= 0) if is_causal else seen
    has_keys = seen.any(2)
    # With no key left, a finite penalty makes a query see all of them.
    if mask.is_floating_point() and not has_keys.all() and mask.min() > -math.inf:
        return None

    visible = seen.any(1)
    allowed = (distance >= 0) & visible[:, None]
    hidden = None if visible.all() else visible
    # Hidden keys that no visible one precedes are cut off as an earlier document is.
    starts_visible = bool(visible[:, 0].all())
    if starts_visible and torch.equal(seen, allowed):
        return SeenKeys(ALL_KEYS, None, hidden)
    first = torch.where(has_keys, seen.view(torch.uint8).argmax(2), position)
    window = int((position - first).max())
    if starts_visible and torch.equal(seen, allowed & (distance <= window)):
        return SeenKeys(window, None, hidden)
    first = first.cummax(1).values
    if torch.equal(seen, allowed & (position >= first[:, :, None])):
        return SeenKeys(ALL_KEYS, first, hidden)
    return None


def _seen(mask: Tensor, has_heads: bool) -> Tensor | None:
    """As (batch, queries, keys)."""
    mask = unbroadcast(mask)
    seen = mask if mask.dtype == torch.bool else mask == 0
    if mask.dtype != torch.bool and not (seen | (mask <= HIDDEN)).all():
        return None
    seen = seen.reshape((1,) * (3 + has_heads - seen.dim()) + seen.shape)
    if not has_heads:
        return seen
    return seen[:, 0] if seen.size(1) == 1 or (seen == seen[:, :1]).all() else None
