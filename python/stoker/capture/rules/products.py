"""Matmuls with a weight, and look-ups in one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from stoker.capture import terms
from stoker.capture.program import Unsupported, Value
from stoker.capture.rules.reductions import Groups
from stoker.capture.rules.table import rule
from stoker.capture.sheets import Layout, Sheet, counted
from stoker.capture.terms import Term

if TYPE_CHECKING:
    from stoker.capture.lowering import Lowering

aten: Any = torch.ops.aten

# A weight that each head or each of a token's ids shares costs a kernel for each.
_MOST_REPEATS = 32


def _for_each(x: Term, size: int, make: Callable[[Term], Term]) -> Term:
    if x.cols // size > _MOST_REPEATS:
        raise Unsupported(f"it repeats {x.cols // size} times for each token")
    starts = range(0, x.cols, size)
    return terms.concat([make(terms.take(x, np.arange(first, first + size))) for first in starts])


def _token_space(layout: Layout) -> terms.Space:
    if layout.space is None or not layout.space.is_tokens:
        raise Unsupported("neither of its operands has a row for each token")
    return layout.space


@rule("linear")
def _linear(at: Lowering, x: Value, weight: Value, bias: Value | None = None) -> Sheet:
    if x.is_weight and at.mode is None:
        raise Unsupported("it multiplies a weight by tokens from the left")
    if len(weight.shape) > 2 or not x.dtype.is_floating_point:
        raise Unsupported("it multiplies two batches of matrices")
    if len(weight.shape) == 1:
        weight = at.program.call(at.op.modes, aten.unsqueeze.default, weight, 0)
    elif weight in at.computed:
        raise Unsupported("it multiplies tokens by tokens")
    groups = Groups.of(at, x, -1)
    space, matrix = _token_space(groups.layout), at.matrix(weight)
    product = _for_each(
        groups.term, groups.size, lambda part: terms.matmul(terms.on_tokens(part, space), matrix)
    )
    shape, col_shape = ((*sizes[:-1], weight.shape[0]) for sizes in (x.shape, groups.cols.shape))
    if bias is not None:
        row = at.beside(bias, groups.layout) if at.mode is None else at.sheet(bias)
        product = product + groups.layout.term(row.with_rank(len(shape)), col_shape)
    return groups.layout.sheet(product, shape, col_shape).reshaped(at.result.shape)


@rule("matmul", "mm", "mv")
def _matmul(at: Lowering, x: Value, weight: Value, bias: Value | None = None) -> Sheet:
    if len(weight.shape) == 2:
        if weight in at.computed:
            raise Unsupported("it multiplies tokens by tokens")
        weight = at.program.call(at.op.modes, aten.t.default, weight)
    return _linear(at, x, weight, bias)


@rule("addmm")
def _addmm(at: Lowering, bias: Value, x: Value, weight: Value) -> Sheet:
    return _matmul(at, x, weight, bias)


@rule("embedding")
def _embedding(
    at: Lowering,
    table: Value,
    ids: Value,
    padding: int = -1,
    by_count: bool = False,
    is_sparse: bool = False,
) -> Sheet:
    if by_count or is_sparse:
        raise Unsupported("its gradient is sparse or scaled by counts")

    def rows_at(matrix: Term, numbers: Term) -> Term:
        rows = terms.gather(matrix, numbers)
        if padding < 0 or not rows.learns:
            return rows
        return terms.where(terms.equal(numbers, padding), terms.detach(rows), rows)

    return _looked_up(at, table, ids, rows_at)


def _looked_up(
    at: Lowering, table: Value, ids: Value, rows_at: Callable[[Term, Term], Term]
) -> Sheet:
    if table in at.computed or not table.dtype.is_floating_point:
        raise Unsupported("its table is not a weight of floats")
    sheet = at.sheet(ids)
    layout = Layout.of([sheet])
    space = _token_space(layout)
    width = math.prod(table.shape[1:])
    if len(table.shape) != 2:
        table = at.program.call(at.op.modes, aten.reshape.default, table, [table.shape[0], width])
    matrix = at.matrix(table)
    numbers = terms.on_tokens(terms.to_index(layout.term(sheet, sheet.cols.shape)), space)
    rows = _for_each(numbers, 1, lambda one: rows_at(matrix, one))
    cols = counted((*sheet.cols.shape, width))
    found = Sheet((*ids.shape, width), (rows,), space, layout.rows[..., None], cols)
    return found.reshaped(at.result.shape)


@rule("index_select")
def _index_select(at: Lowering, x: Value, dim: int, ids: Value) -> Sheet:
    return _index(at, x, [None] * (dim % len(x.shape)) + [ids])


@rule("index")
def _index(at: Lowering, x: Value, indices: Sequence[Value | None]) -> Sheet:
    dim, ids = len(indices) - 1, indices[-1]
    if ids is None or any(indices[:-1]) or ids.dtype in (torch.bool, torch.uint8):
        raise Unsupported("it has several indices or a mask")
    if ids.known is not None:
        return at.sheet(x).picked(dim, ids.known.cpu().numpy().ravel()).reshaped(at.result.shape)
    if dim != 0:
        raise Unsupported("it picks by numbers that depend on the data")
    size = x.shape[0]
    return _looked_up(
        at, x, ids, lambda table, at: terms.gather(table, terms.where(at < 0, at + size, at))
    )
