"""Matmuls with a weight, and look-ups in one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from stoker.capture import terms
from stoker.capture.program import Unsupported, Value
from stoker.capture.rules.groups import Groups
from stoker.capture.rules.table import rule
from stoker.capture.sheets import Layout, Sheet, counted, varying
from stoker.capture.terms import Term

if TYPE_CHECKING:
    from stoker.capture.lowering import Lowering

aten: Any = torch.ops.aten

# A weight that each head or each of a token's ids shares costs a kernel for each.
_MOST_REPEATS = 32
_MOST_PRODUCTS = 8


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
        weight = at.call(aten.unsqueeze.default, weight, 0)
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


@rule("matmul", "mm", "mv", "bmm", "dot")
def _matmul(at: Lowering, x: Value, y: Value) -> Sheet:
    if len(x.shape) == 1 or (len(y.shape) == 1 and (x.is_weight or not y.is_weight)):
        if len(y.shape) > 1:
            x = at.call(aten.unsqueeze.default, x, -1)
        return at.sheet(
            at.call(aten.sum.dim_IntList, at.call(aten.mul.Tensor, x, y), [-min(len(y.shape), 2)])
        )
    if len(y.shape) == 1:
        return _linear(at, x, y)
    if len(y.shape) == 2 and y not in at.computed and not x.is_weight:
        return _linear(at, x, at.call(aten.t.default, y))
    heads = varying(y.shape[:-2])
    if y.is_weight and not x.is_weight and len(heads) == 1:
        return _for_each_head(at, x, y, heads[0] - len(y.shape))
    # Mixing a token's few streams, or its heads, is a few products of each element.
    products = at.result.meta.numel() * x.shape[-1]
    if products > _MOST_PRODUCTS * max(x.meta.numel(), y.meta.numel()):
        raise Unsupported("it is not a product of each token's channels and a weight")
    left, right = at.call(aten.unsqueeze.default, x, -1), at.call(aten.unsqueeze.default, y, -3)
    return at.sheet(at.call(aten.sum.dim_IntList, at.call(aten.mul.Tensor, left, right), [-2]))


def _for_each_head(at: Lowering, x: Value, weights: Value, dim: int) -> Sheet:
    if weights.shape[dim] > _MOST_REPEATS or x.shape[dim] != weights.shape[dim]:
        raise Unsupported(f"it has {weights.shape[dim]} weights for each token")
    weights = at.call(aten.reshape.default, weights, [-1, *weights.shape[-2:]])
    parts = []
    for head in range(weights.shape[0]):
        part = at.call(aten.slice.Tensor, x, dim, head, head + 1)
        parts.append(at.call(aten.matmul.default, part, at.call(aten.select.int, weights, 0, head)))
    return at.sheet(at.call(aten.cat.default, parts, dim)).reshaped(at.result.shape)


@rule("addmm")
def _addmm(at: Lowering, bias: Value, x: Value, weight: Value) -> Sheet:
    if weight in at.computed:
        raise Unsupported("it multiplies tokens by tokens")
    return _linear(at, x, at.call(aten.t.default, weight), bias)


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
        table = at.call(aten.reshape.default, table, [table.shape[0], width])
    matrix = at.matrix(table)
    numbers = terms.on_tokens(terms.to_index(layout.term(sheet, sheet.cols.shape)), space)
    rows = _for_each(numbers, 1, lambda one: rows_at(matrix, one))
    cols = counted((*sheet.cols.shape, width))
    found = Sheet((*ids.shape, width), (rows,), space, layout.rows[..., None], cols)
    return found.reshaped(at.result.shape)


@rule("index_select")
def _index_select(at: Lowering, x: Value, dim: int, ids: Value) -> Sheet:
    return _index(at, x, [None] * (dim % len(x.shape)) + [ids])


def _counts_rows(ids: Value | None, x: Value) -> bool:
    known = None if ids is None or ids.dtype == torch.bool else ids.known
    return known is not None and known.tolist() == list(range(x.shape[0]))


@rule("scatter")
def _set_one_column(at: Lowering, x: Value, dim: int, ids: Value, value: Any) -> Sheet:
    if (
        isinstance(value, Value)
        or ids.shape != (*x.shape[:-1], 1)
        or dim not in (-1, len(x.shape) - 1)
    ):
        raise Unsupported("it writes to places that depend on the data")
    columns = at.program.constant(torch.arange(x.shape[-1], device=x.meta.device))
    return at.sheet(
        at.call(aten.masked_fill.Scalar, x, at.call(aten.eq.Tensor, ids, columns), value)
    )


@rule("index")
def _index(at: Lowering, x: Value, indices: Sequence[Value | None]) -> Sheet:
    dim, ids = len(indices) - 1, indices[-1]
    if (
        ids
        and len(x.shape) == len(indices) == 2
        and _counts_rows(indices[0], x)
        and ids.shape == x.shape[:1]
    ):
        wrapped = at.call(
            aten.unsqueeze.default, at.call(aten.remainder.Scalar, ids, x.shape[1]), 1
        )
        return at.sheet(at.call(aten.gather.default, x, 1, wrapped)).reshaped(at.result.shape)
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
