"""Brings the channels that are summed or normalised together next to each other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from stoker.capture import terms
from stoker.capture.program import Unsupported, Value
from stoker.capture.sheets import Layout, Shape, Sheet, counted, only, varying
from stoker.capture.terms import Term

if TYPE_CHECKING:
    from stoker.capture.lowering import Lowering

Dims: TypeAlias = Sequence[int] | int | None


def listed_dims(x: Value, dims: Dims) -> list[int]:
    given = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return sorted(dim % len(x.shape) for dim in given) if x.shape else []


@dataclass(frozen=True)
class Groups:
    """A tensor in which the channels that belong together are neighbouring columns."""

    layout: Layout
    term: Term
    size: int
    shape: Shape
    dims: list[int]
    cols: terms.Array

    @staticmethod
    def of(at: Lowering, x: Value, dims: Dims, spares_tokens: bool = False) -> Groups:
        """With `spares_tokens`, those of `dims` that hold tokens are left for the caller."""
        listed = listed_dims(x, dims)
        is_last = listed == list(range(len(x.shape) - len(listed), len(x.shape)))
        sheet = at.sheet(x, len(listed) if is_last and not spares_tokens else None)
        layout = at.working_in(Layout.of([sheet]))
        inner = [dim for dim in listed if layout.rows.shape[dim] == 1]
        if inner != listed and not spares_tokens:
            raise Unsupported("it works across tokens")
        order = [dim for dim in range(len(x.shape)) if dim not in inner] + inner
        col_shape = only(x.shape, varying(sheet.cols.shape) + inner)
        moved = [col_shape[dim] for dim in order]
        term = layout.term(sheet, col_shape)
        term = terms.take(term, counted(col_shape).transpose(order).ravel())
        cols = counted(moved).transpose(np.argsort(order))
        return Groups(layout, term, math.prod(x.shape[dim] for dim in inner), x.shape, inner, cols)

    def wide(self, term: Term) -> Sheet:
        term = terms.spread(term, self.term.cols)
        return Sheet(self.shape, (term,), self.layout.space, self.layout.rows, self.cols)

    def narrow(self, term: Term) -> Sheet:
        """`term` has a column for each group. The groups' dimensions stay, with one element."""
        sheet = Sheet(
            self.shape, (term,), self.layout.space, self.layout.rows, self.cols // self.size
        )
        for dim in self.dims:
            sheet = sheet.picked(dim, np.zeros(1, int))
        return sheet

    def row(self, at: Lowering, value: Value) -> Term:
        """A gain or a bias for each member of a group."""
        sheet = at.beside(value, self.layout) if at.mode is None else at.sheet(value)
        return self.layout.term(sheet.with_rank(len(self.shape)), self.cols.shape)
