"""Operators that only move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from stoker.capture import terms
from stoker.capture.program import Unsupported, Value, found_in
from stoker.capture.rules.table import rule
from stoker.capture.sheets import Layout, Sheet, counted, joined_along_sequence, varying

if TYPE_CHECKING:
    from stoker.capture.lowering import Lowering

RESHAPES = ("reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
_ALIASES = ("alias", "detach")
_STRIDED = (
    "slice",
    "select",
    "permute",
    "transpose",
    "t",
    "expand",
    "split",
    "split_with_sizes",
    "chunk",
    "unbind",
)
_COPIES = ("clone", "contiguous", "lift_fresh", "lift_fresh_copy")
CASTS = ("to", "_to_copy", "type_as")

VIEWS = {*RESHAPES, *_ALIASES, *_STRIDED}
MOVES = {
    *VIEWS,
    *_COPIES,
    *CASTS,
    "cat",
    "pad",
    "constant_pad_nd",
    "flip",
    "roll",
    "repeat",
    "repeat_interleave",
}


@rule(*RESHAPES, *_ALIASES, *_COPIES)
def _reshape(at: Lowering, x: Value, *_: Any, **_options: Any) -> Sheet:
    return at.sheet(x).reshaped(at.result.shape)


@rule(*_STRIDED)
def _view(at: Lowering, x: Value, *args: Any, **options: Any) -> list[Sheet]:
    return at.sheet(x).viewed(lambda t: found_in(at.op.target(t, *args, **options), torch.Tensor))


@rule("flip")
def _flip(at: Lowering, x: Value, dims: Sequence[int]) -> Sheet:
    sheet = at.sheet(x)
    for dim in dims:
        sheet = sheet.picked(dim, np.arange(x.shape[dim])[::-1])
    return sheet


@rule("roll")
def _roll(at: Lowering, x: Value, shifts: Sequence[int], dims: Sequence[int]) -> Sheet:
    sheet = at.sheet(x)
    for by, dim in zip(shifts, dims, strict=True):
        sheet = sheet.picked(dim, np.roll(np.arange(x.shape[dim]), by))
    return sheet


@rule("repeat")
def _repeat(at: Lowering, x: Value, _counts: Sequence[int]) -> Sheet:
    sheet = at.sheet(x).with_rank(len(at.result.shape))
    for dim, size in enumerate(at.result.shape):
        sheet = sheet.picked(dim, np.arange(size) % sheet.shape[dim])
    return sheet


@rule("repeat_interleave")
def _repeat_interleave(at: Lowering, x: Value, count: Any, dim: int, **_options: Any) -> Sheet:
    if not isinstance(count, int):
        raise Unsupported("its counts are a tensor")
    return at.sheet(x).picked(dim, np.arange(x.shape[dim]).repeat(count))


@rule("cat")
def _cat(at: Lowering, parts: Sequence[Value], dim: int = 0) -> Sheet:
    parts = [part for part in parts if part.meta.numel()]
    dim %= len(at.result.shape)
    lowered = [at.sheet(part) for part in parts if at.mode or part in at.computed]
    lowered = lowered or [at.sheet(max(parts, key=lambda x: (not x.is_weight, x.meta.numel())))]
    if any(sheet.rows.shape[dim] > 1 for sheet in lowered):
        return _joined(at, [at.sheet(part) for part in parts], dim)
    return _joined(at, at.together(parts)[1], dim)


def _joined(at: Lowering, parts: Sequence[Sheet], dim: int) -> Sheet:
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    if at.result.dtype.is_floating_point:
        parts = [replace(x, sources=tuple(map(terms.to_float, x.sources))) for x in parts]
    elif at.result.dtype != torch.bool and any(x.is_int for part in parts for x in part.sources):
        parts = [replace(x, sources=tuple(map(terms.to_index, x.sources))) for x in parts]
    if any(part.rows.shape[dim] > 1 for part in parts):
        if any(part.cols.shape[dim] > 1 for part in parts):
            raise Unsupported("it joins tokens and weights")
        return joined_along_sequence(parts, dim, tuple(shape))

    layout = Layout.of(parts)
    spanned = {dim}.union(*(varying(part.cols.shape) for part in parts))
    pieces, cols, first = [], [], 0
    for part in parts:
        col_shape = tuple(size if d in spanned else 1 for d, size in enumerate(part.shape))
        pieces.append(layout.term(part, col_shape))
        cols.append(first + counted(col_shape))
        first += math.prod(col_shape)
    whole = terms.concat(pieces)
    return Sheet(
        tuple(shape), (whole,), layout.space, layout.rows, np.concatenate(cols, dim)
    ).checked()


@rule("constant_pad_nd")
def _pad_with(at: Lowering, x: Value, widths: Sequence[int], value: float = 0) -> Sheet:
    return _pad(at, x, widths, "constant", value)


@rule("pad")
def _pad(
    at: Lowering, x: Value, widths: Sequence[int], mode: str = "constant", value: float | None = 0
) -> Sheet:
    sheet = at.sheet(x)
    is_int = sheet.sources[0].is_int
    filler = terms.number(int(value or 0) if is_int else float(value or 0))
    if not is_int and not x.dtype.is_floating_point and filler.detail < 0:
        filler = terms.number(int(filler.detail))
    for pair in range(len(widths) // 2):
        dim = len(x.shape) - 1 - pair
        before, after = widths[2 * pair : 2 * pair + 2]
        size = sheet.shape[dim]
        if mode != "constant":
            how: Any = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
            if min(before, after) < 0:
                raise Unsupported("it crops")
            sheet = sheet.picked(dim, np.pad(np.arange(size), (before, after), how))
            continue
        kept = np.arange(max(-before, 0), size + min(after, 0))
        if not len(kept):
            raise Unsupported("it crops everything")
        sheet = sheet.picked(dim, kept)
        nowhere = counted((1,) * len(x.shape))
        left, right = (
            [
                Sheet(
                    (*sheet.shape[:dim], width, *sheet.shape[dim + 1 :]),
                    (filler,),
                    None,
                    nowhere,
                    nowhere,
                )
            ]
            * (width > 0)
            for width in (before, after)
        )
        if left or right:
            sheet = _joined(at, [*left, sheet, *right], dim)
    return sheet
