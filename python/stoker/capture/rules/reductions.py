"""Sums and maxima over channels, along the sequence, or over all tokens."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from stoker.capture import terms
from stoker.capture.program import Unsupported, Value
from stoker.capture.rules.formulas import FORMULAS
from stoker.capture.rules.groups import Dims, Groups, listed_dims
from stoker.capture.rules.pointwise import mapped
from stoker.capture.rules.table import rule
from stoker.capture.sheets import Layout, Sheet, counted, only
from stoker.capture.terms import Term, apply, sum_of

if TYPE_CHECKING:
    from stoker.capture.lowering import Lowering

aten: Any = torch.ops.aten

_MOST_NEIGHBOURS = 8


def summed(at: Lowering, x: Value, dims: Dims, each: Callable[[Term], Term] = lambda x: x) -> Sheet:
    groups = Groups.of(at, x, dims, spares_tokens=True)
    if groups.term.is_int:
        raise Unsupported("it sums integers")
    sheet = groups.narrow(sum_of(each(groups.term), groups.size))
    across = [dim for dim in listed_dims(x, dims) if dim not in groups.dims]
    if across:
        sheet = _over_tokens(sheet, groups.layout, across)
    return sheet.reshaped(at.result.shape)


def _over_tokens(sheet: Sheet, layout: Layout, dims: list[int]) -> Sheet:
    space, count = layout.space, math.prod(sheet.shape[dim] for dim in dims)
    assert space is not None
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(sheet.shape))
    if len(dims) == 1 and count <= _MOST_NEIGHBOURS and layout.rows.size > count * space.batch:
        parts = [sheet.picked(dims[0], np.array([one])) for one in range(count)]
        latest = Layout.of(parts)
        added = [latest.term(part, sheet.cols.shape) for part in parts]
        return latest.sheet(sum(added[1:], added[0]), shape, sheet.cols.shape)

    layout.require_whole_batch()
    term = sheet.sources[0]
    term = terms.on_tokens(
        terms.where(layout.covered, term, 0.0) if layout.covered else term, space
    )
    first, last = (end(layout.rows, tuple(dims), keepdims=True) for end in (np.min, np.max))
    if last.size == 1:
        return Sheet(shape, (terms.total(term),), None, last * 0, sheet.cols)
    if last.size != space.batch or (first // space.length != last // space.length).any():
        raise Unsupported("it sums across the batch's sequences, or over parts of them")
    sums = terms.make("scan_sum", [term], space, term.cols)
    return Sheet(shape, (sums,), space, last, sheet.cols)


def _changed(at: Lowering, sheet: Sheet, formula: Callable[[Term], Term]) -> Sheet:
    layout = at.working_in(Layout.of([sheet]))
    return layout.sheet(
        formula(layout.term(sheet, sheet.cols.shape)), sheet.shape, sheet.cols.shape
    )


@rule("sum")
def _sum(
    at: Lowering, x: Value, dims: Dims = None, _keeps: bool = False, *, dtype: Any = None
) -> Sheet:
    return summed(at, x, dims)


@rule("mean")
def _mean(
    at: Lowering, x: Value, dims: Dims = None, _keeps: bool = False, *, dtype: Any = None
) -> Sheet:
    count = x.meta.numel() // at.result.meta.numel()
    return _changed(at, summed(at, x, dims), lambda term: term * (1 / count))


@rule("any")
def _any(at: Lowering, x: Value, dims: Dims = None, _keeps: bool = False) -> Sheet:
    return _changed(at, summed(at, x, dims, lambda term: apply("abs", term)), lambda term: term > 0)


@rule("all")
def _all(at: Lowering, x: Value, dims: Dims = None, _keeps: bool = False) -> Sheet:
    return _changed(at, summed(at, x, dims, FORMULAS["logical_not"]), FORMULAS["logical_not"])


def _root(x: Term) -> Term:
    """PyTorch gives a norm no gradient at zero."""
    return terms.where(x > 0, apply("sqrt", terms.where(x > 0, x, 1.0)), 0.0)


@rule("linalg_vector_norm", "norm")
def _norm(
    at: Lowering,
    x: Value,
    order: Any = 2,
    dims: Dims = None,
    _keeps: bool = False,
    *,
    dtype: Any = None,
) -> Sheet:
    if order == 1:
        return summed(at, x, dims, FORMULAS["abs"])
    if order == math.inf:
        return _largest(at, at.call(aten.abs.default, x), dims, 1)
    if order in (2, None):
        return _changed(at, summed(at, x, dims, FORMULAS["square"]), _root)
    if order < 1:
        raise Unsupported(f"it is a norm of order {order}")
    power = FORMULAS["pow"]
    sums = summed(at, x, dims, lambda term: power(apply("abs", term), order))
    return _changed(at, sums, lambda term: power(term, 1 / order))


def _largest(at: Lowering, x: Value, dims: Dims, sign: int) -> Sheet:
    groups = Groups.of(at, x, dims)
    if groups.term.is_int:
        raise Unsupported("it compares integers")
    largest = terms.reduced("row_max", groups.term * sign, groups.size) * sign
    return groups.narrow(largest).reshaped(at.result.shape)


@rule("amax", "amin")
def _amax(at: Lowering, x: Value, dims: Dims = None, _keeps: bool = False) -> Sheet:
    return _largest(at, x, dims, 1 if at.op.name == "amax" else -1)


@rule("max", "min")
def _max(at: Lowering, x: Value, other: Value | int | None = None, _keeps: bool = False) -> Sheet:
    if isinstance(other, Value):
        return mapped(at, [x, other], FORMULAS[at.op.name + "imum"])
    return _largest(at, x, other, 1 if at.op.name == "max" else -1)


@rule("var", "std", "var_mean", "std_mean")
def _spread(
    at: Lowering,
    x: Value,
    dims: Dims = None,
    is_unbiased: bool = True,
    _keeps: bool = False,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> list[Sheet]:
    if isinstance(dims, bool):
        is_unbiased, dims = dims, []
    listed = listed_dims(x, dims)
    centre = at.call(aten.mean.dim, x, listed, True)
    count = x.meta.numel() // centre.meta.numel()
    freedom = float(count - (is_unbiased if correction is None else correction))
    squares = summed(at, at.call(aten.sub.Tensor, x, centre), listed, FORMULAS["square"])
    finish = _root if at.op.name.startswith("std") else terms.to_float
    spread = _changed(at, squares, lambda term: finish(term / freedom))
    return [spread, at.sheet(centre).reshaped(at.result.shape)]


def _is_small(term: Term) -> bool:
    """Whether floats hold these numbers exactly."""
    if term.op in ("number", "fixed"):
        return bool(0 <= np.min(term.detail) <= np.max(term.detail) < 2**24)
    return term.op in ("select", "take") and all(
        map(_is_small, term.operands[term.op == "select" :])
    )


@rule("cumsum", "cummax")
def _scan(at: Lowering, x: Value, dim: int, *, dtype: Any = None) -> Sheet:
    sheet, op = at.sheet(x).checked(), "scan_" + at.op.name.removeprefix("cum")
    if op == "scan_max" and at.result.learns:
        raise Unsupported("stoker has no gradient for it")
    is_exact = all(not x.is_int or (op == "scan_max" and _is_small(x)) for x in sheet.sources)
    if sheet.space is None or not sheet.space.is_tokens or not is_exact:
        raise Unsupported("it works on integers or weights")
    layout = Layout.from_start(sheet.space, sheet.rows.shape)
    positions = counted(only(x.shape, [dim % len(x.shape)]))
    if sheet.rows.shape[dim] == 1 or (layout.rows % sheet.space.length != positions).any():
        raise Unsupported("it does not run along the sequence")
    term = terms.on_tokens(layout.term(sheet, sheet.cols.shape), sheet.space)
    return layout.sheet(terms.make(op, [term], sheet.space, term.cols), x.shape, sheet.cols.shape)
