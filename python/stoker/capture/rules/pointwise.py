"""Operators that treat each element alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from stoker.capture import terms
from stoker.capture.program import Unsupported, Value, replaced
from stoker.capture.rules.formulas import FORMULAS, truncated, wrapped
from stoker.capture.rules.moves import CASTS
from stoker.capture.rules.table import rule
from stoker.capture.sheets import Layout, Sheet
from stoker.capture.terms import Term

if TYPE_CHECKING:
    from stoker.capture.lowering import Lowering

_CONDITION_AT = {"where": 0, "masked_fill": 1}


def _promoted(term: Term, dtype: torch.dtype) -> Term:
    if dtype == torch.bool:
        return term
    return terms.to_float(term) if dtype.is_floating_point else terms.to_index(term)


def mapped(at: Lowering, values: list[Value], formula: Callable[..., Term]) -> Sheet:
    try:
        layout, sheets = at.together(values)
    except Unsupported:
        if len(values) > 1 or values[0] not in at.computed:
            raise
        return _on_each_source(at, at.computed[values[0]], formula)
    col_shape = np.broadcast_shapes(*(sheet.cols.shape for sheet in sheets))
    result = formula(*(layout.term(sheet, col_shape) for sheet in sheets))
    return layout.sheet(result, at.result.shape, col_shape)


def _on_each_source(at: Lowering, sheet: Sheet, formula: Callable[[Term], Term]) -> Sheet:
    """A function of one tensor works in any arrangement, such as heads within the batch."""
    assert sheet.space is not None
    used, cols = np.unique(sheet.cols, return_inverse=True)
    owners, rows = np.divmod(sheet.rows, sheet.space.count)
    sources = []
    for number, source in enumerate(sheet.sources):
        at.working_in(Layout(sheet.space, rows[owners == number]))
        sources.append(terms.spread(formula(terms.take(source, used)), len(used)))
    return replace(sheet, sources=tuple(sources), cols=cols.reshape(sheet.cols.shape))


@rule(*FORMULAS)
def _pointwise(at: Lowering, *args: Any, **options: Any) -> Sheet:
    formula, dtype, values = FORMULAS[at.op.name], at.result.dtype, at.op.operands
    if dtype == torch.bool and at.op.name.startswith(("__", "bitwise_")):
        formula = FORMULAS["logical_" + at.op.name.strip("_").removeprefix("bitwise_")]

    def on_terms(*operands: Term) -> Term:
        term_of = dict(zip(values, operands, strict=True))
        given, named = replaced((args, options), Value, lambda x: _promoted(term_of[x], dtype))
        if (place := _CONDITION_AT.get(at.op.name)) is not None:
            given = (*given[:place], term_of[args[place]], *given[place + 1 :])
        result = formula(*given, **named)
        if dtype == torch.bool:
            return result > 0 if at.op.name == "add" else result
        return terms.to_float(result) if dtype.is_floating_point else wrapped(result, dtype)

    return mapped(at, values, on_terms)


@rule(*CASTS)
def _cast(at: Lowering, x: Value, *_: Any, **_options: Any) -> Sheet:
    """Kernels compute in fp32, so casts among floats do nothing."""
    old, new = x.dtype, at.result.dtype
    if old in (new, torch.bool) or (old.is_floating_point and new.is_floating_point):
        return at.sheet(x)
    if new == torch.bool:
        return mapped(at, [x], lambda term: FORMULAS["ne"](term, 0))
    if new.is_floating_point:
        return mapped(at, [x], terms.to_float)
    if old.is_floating_point:
        return mapped(at, [x], lambda term: wrapped(truncated(term), new))
    return at.sheet(x) if new == torch.int64 else mapped(at, [x], lambda term: wrapped(term, new))


@rule("index_put")
def _fill_where(
    at: Lowering, x: Value, indices: list[Any], new: Value, adds: bool = False
) -> Sheet:
    mask = indices[0]
    if adds or len(indices) != 1 or mask.dtype != torch.bool or new.meta.numel() != 1:
        raise Unsupported("it writes to places that depend on the data")
    if mask.shape != x.shape:
        raise Unsupported("its mask has another shape than its tensor")
    return mapped(
        at,
        [mask, new, x],
        lambda holds, *both: terms.where(holds, *(_promoted(y, x.dtype) for y in both)),
    )
