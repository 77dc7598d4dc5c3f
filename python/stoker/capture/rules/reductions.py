"""Sums over channels or tokens, and the norms and softmaxes that are made of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch

from stoker.capture import terms
from stoker.capture.program import Unsupported, Value
from stoker.capture.rules.formulas import FORMULAS
from stoker.capture.rules.pointwise import mapped
from stoker.capture.rules.table import rule
from stoker.capture.sheets import Layout, Shape, Sheet, counted, only, varying
from stoker.capture.terms import Term, apply, mean_of, sum_of

if TYPE_CHECKING:
    from stoker.capture.lowering import Lowering

aten: Any = torch.ops.aten

_MOST_NEIGHBOURS = 8

Dims: TypeAlias = Sequence[int] | int | None


def _listed(x: Value, dims: Dims) -> list[int]:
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
        listed = _listed(x, dims)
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


def summed(at: Lowering, x: Value, dims: Dims, each: Callable[[Term], Term] = lambda x: x) -> Sheet:
    groups = Groups.of(at, x, dims, spares_tokens=True)
    if groups.term.is_int:
        raise Unsupported("it sums integers")
    sheet = groups.narrow(sum_of(each(groups.term), groups.size))
    across = [dim for dim in _listed(x, dims) if dim not in groups.dims]
    layout, term = groups.layout, sheet.sources[0]
    if not across:
        return sheet.reshaped(at.result.shape)
    assert layout.space is not None
    if (
        len(across) == 1
        and x.shape[across[0]] <= _MOST_NEIGHBOURS < layout.space.length
        and layout.rows.size > x.shape[across[0]] * layout.space.batch
    ):
        parts = [sheet.picked(across[0], np.array([one])) for one in range(x.shape[across[0]])]
        latest = Layout.of(parts)
        first, *others = (latest.term(part, sheet.cols.shape) for part in parts)
        return latest.sheet(sum(others, first), parts[0].shape, sheet.cols.shape).reshaped(
            at.result.shape
        )
    layout.require_whole_batch()
    term = terms.on_tokens(
        terms.where(layout.covered, term, 0.0) if layout.covered else term, layout.space
    )
    shape = tuple(1 if dim in across else size for dim, size in enumerate(sheet.shape))
    rows = layout.rows.max(tuple(across), keepdims=True)
    if rows.size == 1:
        return Sheet(shape, (terms.total(term),), None, rows * 0, sheet.cols).reshaped(
            at.result.shape
        )
    first = layout.rows.min(tuple(across), keepdims=True)
    sequence = rows // layout.space.length
    if rows.size != layout.space.batch or (first // layout.space.length != sequence).any():
        raise Unsupported("it sums across the batch's sequences, or over parts of them")
    sums = terms.make("scan_sum", [term], layout.space, term.cols)
    return Sheet(shape, (sums,), layout.space, rows, sheet.cols).reshaped(at.result.shape)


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
    listed = _listed(x, dims)
    centre = at.call(aten.mean.dim, x, listed, True)
    count = x.meta.numel() // centre.meta.numel()
    freedom = float(count - (is_unbiased if correction is None else correction))
    squares = summed(at, at.call(aten.sub.Tensor, x, centre), listed, FORMULAS["square"])
    finish = _root if at.op.name.startswith("std") else terms.to_float
    spread = _changed(at, squares, lambda term: finish(term / freedom))
    return [spread, at.sheet(centre).reshaped(at.result.shape)]


def _with_gain(
    at: Lowering, groups: Groups, term: Term, gain: Value | None, bias: Value | None
) -> Sheet:
    term = term if gain is None else term * groups.row(at, gain)
    return groups.wide(term if bias is None else term + groups.row(at, bias))


@rule("rms_norm")
def _rms_norm(
    at: Lowering,
    x: Value,
    shape: Sequence[int],
    gain: Value | None = None,
    eps: float | None = None,
) -> Sheet:
    groups = Groups.of(at, x, range(-len(shape), 0))
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    scale = apply("rsqrt", mean_of(apply("square", groups.term), groups.size) + eps)
    return _with_gain(at, groups, groups.term * scale, gain, None)


@rule("layer_norm")
def _layer_norm(
    at: Lowering,
    x: Value,
    shape: Sequence[int],
    gain: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Sheet:
    """Both sums are of x itself, so a kernel takes them in one sweep."""
    groups = Groups.of(at, x, range(-len(shape), 0))
    centre = mean_of(groups.term, groups.size)
    variance = mean_of(apply("square", groups.term), groups.size) - apply("square", centre)
    rounding_error = terms.detach(apply("max", -variance, 0))
    term = (groups.term - centre) * apply("rsqrt", variance + rounding_error + eps)
    return _with_gain(at, groups, term, gain, bias)


@rule("softmax", "_softmax")
def _softmax(at: Lowering, x: Value, dim: int, _dtype: Any = None) -> Sheet:
    groups = Groups.of(at, x, dim)
    odds = terms.exp(groups.term - terms.reduced("row_max", terms.detach(groups.term), groups.size))
    return groups.wide(odds / sum_of(odds, groups.size))


@rule("log_softmax", "_log_softmax")
def _log_softmax(at: Lowering, x: Value, dim: int, _dtype: Any = None) -> Sheet:
    groups = Groups.of(at, x, dim)
    return groups.wide(groups.term - terms.reduced("logsumexp", groups.term, groups.size))


@rule("logsumexp")
def _logsumexp(at: Lowering, x: Value, dims: Dims, _keeps: bool = False) -> Sheet:
    groups = Groups.of(at, x, dims)
    return groups.narrow(terms.reduced("logsumexp", groups.term, groups.size)).reshaped(
        at.result.shape
    )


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
