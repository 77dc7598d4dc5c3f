"""Where each element of a tensor with any number of dimensions lies in the IR's matrices.

Views only rearrange two arrays of numbers. Nothing moves until an operator needs its operands in
one order: then rows are shifted along the sequence, and columns are taken.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch

from stoker.capture import terms
from stoker.capture.program import Unsupported
from stoker.capture.terms import Array, Space, Term

Shape: TypeAlias = tuple[int, ...]

_MOST_SHIFTS = 8
_MOST_NUMBERS = 1 << 23
_MIXED = "it mixes tokens and channels in one dimension"


def counted(shape: Sequence[int]) -> Array:
    return np.arange(math.prod(shape)).reshape(shape)


def only(shape: Sequence[int], dims: Sequence[int]) -> Shape:
    return tuple(size if dim in dims else 1 for dim, size in enumerate(shape))


def varying(shape: Sequence[int]) -> list[int]:
    return [dim for dim, size in enumerate(shape) if size > 1]


@dataclass(frozen=True)
class Sheet:
    """Element i of the tensor is at row `rows[i]` and column `cols[i]` of a term.

    Both arrays broadcast to the shape. Only a view may have a dimension that is long in both.
    Tensors that were joined along the sequence have several sources, whose rows are numbered one
    after the other.
    """

    shape: Shape
    sources: tuple[Term, ...]
    space: Space | None
    rows: Array
    cols: Array

    @property
    def mixed_dims(self) -> set[int]:
        return set(varying(self.rows.shape)) & set(varying(self.cols.shape))

    def checked(self) -> "Sheet":
        if self.mixed_dims:
            raise Unsupported(_MIXED)
        return self

    def _mapped(self, shape: Sequence[int], change: Callable[[Array], Array]) -> "Sheet":
        return replace(self, shape=tuple(shape), rows=change(self.rows), cols=change(self.cols))

    def detached(self) -> "Sheet":
        return replace(self, sources=tuple(map(terms.detach, self.sources)))

    def with_rank(self, rank: int) -> "Sheet":
        ones = (1,) * (rank - len(self.shape))
        return self._mapped(ones + self.shape, lambda array: array.reshape(ones + array.shape))

    def permuted(self, order: Sequence[int]) -> "Sheet":
        return self._mapped([self.shape[dim] for dim in order], lambda x: x.transpose(order))

    def picked(self, dim: int, indices: Array) -> "Sheet":
        shape = list(self.shape)
        shape[dim] = len(indices)
        return self._mapped(shape, lambda x: x.take(indices, dim) if x.shape[dim] > 1 else x)

    def viewed(self, view: Callable[[torch.Tensor], list[torch.Tensor]]) -> list["Sheet"]:
        """Applies an operator that only changes strides, which leaves broadcast dimensions so."""
        rows, cols = (
            view(torch.from_numpy(x.copy()).expand(self.shape)) for x in (self.rows, self.cols)
        )
        return [
            replace(
                self, shape=tuple(r.shape), rows=unbroadcast(r).numpy(), cols=unbroadcast(c).numpy()
            )
            for r, c in zip(rows, cols, strict=True)
        ]

    def reshaped(self, shape: Shape) -> "Sheet":
        groups = _matching_dims(self.shape, shape)

        def change(array: Array) -> Array:
            varies = [pair for pair in groups if any(array.shape[dim] > 1 for dim in pair[0])]
            old, new = ([dim for pair in varies for dim in pair[side]] for side in (0, 1))
            if math.prod(only(shape, new)) > _MOST_NUMBERS:
                raise Unsupported(_MIXED)
            array = np.broadcast_to(array, only(self.shape, old)).reshape(only(shape, new))
            for dim in varying(array.shape) if self.mixed_dims else ():
                first = array.take([0], dim)
                array = first if (array == first).all() else array
            return array

        return self._mapped(shape, change)


def unbroadcast(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _matching_dims(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions that hold the same elements before and after a reshape."""
    remaining = [varying(old), varying(new)]
    groups = []
    while remaining[0]:
        group: tuple[list[int], list[int]] = ([], [])
        sizes = [1, 1]
        while sizes[0] == 1 or sizes[0] != sizes[1]:
            side = int(sizes[1] < sizes[0])
            group[side].append(remaining[side].pop(0))
            sizes[side] *= (old, new)[side][group[side][-1]]
        groups.append(group)
    return groups


@dataclass(frozen=True)
class Layout:
    """The row in which an operator works on each of a tensor's tokens."""

    space: Space | None
    rows: Array

    @staticmethod
    def of(sheets: Sequence[Sheet]) -> "Layout":
        """The one that moves these the least. They have one rank."""
        spaces = {sheet.checked().space for sheet in sheets} - {None}
        if len(spaces) > 1:
            raise Unsupported("its operands belong to different batches of tokens")
        space = spaces.pop() if spaces else None
        shape = np.broadcast_shapes(*(sheet.rows.shape for sheet in sheets))
        own = [
            Layout(space, sheet.rows)
            for sheet in sheets
            if sheet.space == space and len(sheet.sources) == 1 and sheet.rows.shape == shape
        ]
        if distinct := [layout for layout in own if not layout.has_repeats]:
            # The latest rows, so that the other operands are shifted from the past.
            return max(distinct, key=lambda layout: (layout.is_plain, layout.rows.min()))
        assert space is not None
        if own and not (space.is_tokens and math.prod(shape) == space.count):
            return own[0]
        return Layout.from_start(space, shape)

    @staticmethod
    def from_start(space: Space, shape: Shape) -> "Layout":
        """The first positions of each sequence, in order."""
        length, rest = divmod(math.prod(shape), space.batch)
        if rest or length > space.length:
            raise Unsupported("it works on more or fewer sequences, or longer ones, than the batch")
        rows = counted((space.batch, space.length))[:, :length]
        is_time_first = [shape[dim] for dim in varying(shape)] == [length, space.batch]
        return Layout(
            space, (rows.T if is_time_first and length != space.batch else rows).reshape(shape)
        )

    @cached_property
    def is_plain(self) -> bool:
        """Whether the tensor has every row once, in order."""
        count = self.space.count if self.space else 1
        return self.rows.size == count and bool((self.rows.ravel() == np.arange(count)).all())

    @cached_property
    def has_repeats(self) -> bool:
        return not self.is_plain and len(np.unique(self.rows)) < self.rows.size

    @cached_property
    def covered(self) -> Term | None:
        """1 at the positions that the tensor has, or None if it has them all."""
        if self.space is None or not self.space.is_tokens or self.is_plain:
            return None
        has = np.isin(np.arange(self.space.length), self.rows % self.space.length)
        return None if has.all() else terms.fixed(has[:, None].astype(np.float32), self.space)

    def require_whole_batch(self) -> None:
        """Before summing over tokens: each sequence has the same positions, once."""
        if self.space is None or self.is_plain:
            return
        counts = np.bincount(self.rows.ravel(), minlength=self.space.count)
        counts = counts.reshape(self.space.batch, -1)
        if (
            counts.max() > 1
            or (counts != counts[0]).any()
            or not (self.space.is_tokens or counts.all())
        ):
            raise Unsupported("it sums over a part of the batch")

    def by_position(self, values: Array) -> Array:
        """A row for each position, from `values`, which has one for each of the layout's tokens."""
        assert self.space is not None
        positions = self.rows.ravel() % self.space.length
        present, first = np.unique(positions, return_index=True)
        nearest = np.searchsorted(present, np.arange(self.space.length)).clip(max=len(present) - 1)
        table: Array = values[first[nearest]]
        if not np.array_equal(table[positions], values):
            raise Unsupported("it treats the batch's sequences differently")
        return table

    def term(self, sheet: Sheet, col_shape: Shape) -> Term:
        """The sheet in these rows, with a column for each element of `col_shape`."""
        return terms.take(self._moved(sheet), np.broadcast_to(sheet.cols, col_shape).ravel())

    def sheet(self, term: Term, shape: Shape, col_shape: Shape) -> Sheet:
        cols = counted(col_shape) // (math.prod(col_shape) // term.cols)
        return Sheet(shape, (term,), self.space, self.rows, cols).checked()

    def _moved(self, sheet: Sheet) -> Term:
        if len(sheet.sources) == 1 and (
            sheet.space is None
            or (sheet.space == self.space and np.array_equal(sheet.rows, self.rows))
        ):
            return sheet.sources[0]
        space = self.space
        if space is None or sheet.space != space or not space.is_tokens:
            raise Unsupported("its operands have different rows")
        if np.broadcast_shapes(sheet.rows.shape, self.rows.shape) != self.rows.shape:
            raise Unsupported("it pairs each token with several others")
        source, row = np.divmod(np.broadcast_to(sheet.rows, self.rows.shape).ravel(), space.count)
        wanted = self.rows.ravel()
        sees_tokens = np.array([x.sees_tokens and x.space is not None for x in sheet.sources])
        if (sees_tokens[source] & (row // space.length != wanted // space.length)).any():
            raise Unsupported("it mixes the batch's sequences")
        has_rows = np.array([x.space is not None for x in sheet.sources])
        distance = (wanted % space.length - row % space.length) * has_rows[source]
        moves = self.by_position(np.stack([source, distance], 1))
        different = np.unique(moves, axis=0)
        if len(different) > _MOST_SHIFTS:
            raise Unsupported("it moves tokens by many different distances")
        result: Any = None
        for move in different:
            shifted = terms.shift(sheet.sources[move[0]], int(move[1]))
            holds = terms.fixed((moves == move).all(1, keepdims=True).astype(np.float32), space)
            result = shifted if result is None else terms.where(holds, shifted, result)
        return terms.spread(result, sheet.sources[0].cols)


def joined_along_sequence(parts: Sequence[Sheet], dim: int, shape: Shape) -> Sheet:
    spaces = {part.checked().space for part in parts} - {None}
    space = spaces.pop()
    if spaces or space is None or not space.is_tokens:
        raise Unsupported("it joins different batches of tokens")
    col_shape = np.broadcast_shapes(*(part.cols.shape for part in parts))
    token_dims = {dim}.union(*(varying(part.rows.shape) for part in parts))
    sources: list[Term] = []
    rows = []
    for part in parts:
        own = np.broadcast_to(part.rows, only(part.shape, list(token_dims)))
        rows.append(own + len(sources) * space.count)
        sources += [
            terms.take(x, np.broadcast_to(part.cols, col_shape).ravel()) for x in part.sources
        ]
    return Sheet(
        shape, tuple(sources), space, np.concatenate(rows, dim), counted(col_shape)
    ).checked()
