"""Dropout, and other operators that draw a number for each element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stoker.capture import terms
from stoker.capture.program import Unsupported, Value
from stoker.capture.rules.table import rule
from stoker.capture.sheets import Sheet
from stoker.capture.terms import Term, apply

if TYPE_CHECKING:
    from stoker.capture.lowering import Lowering


def _drawn(at: Lowering, formula: Callable[..., Term], *operands: Value) -> Sheet:
    """`formula` gets a source of numbers from 0 to 1, and the operands."""
    lowered = [x for x in at.op.operands if x in at.computed]
    lowered += [x for x in operands if not x.is_weight]
    layout = at.together(lowered)[0] if lowered else at.layout_like(at.result)
    if layout.space is None or layout.has_repeats:
        raise Unsupported("it draws numbers for something other than tokens")
    pairs = zip(layout.rows.shape, at.result.shape, strict=True)
    col_shape = tuple(1 if rows > 1 else size for rows, size in pairs)

    def draw() -> Term:
        return terms.make("random", [], layout.space, math.prod(col_shape), object())

    given = [layout.term(at.beside(x, layout), col_shape) for x in operands]
    return layout.sheet(formula(draw, *given), at.result.shape, col_shape)


@rule("dropout")
def _dropout(at: Lowering, x: Value, share: float, _is_training: bool) -> Sheet:
    """The tracer leaves out those that drop nothing."""
    gain = 1 / (1 - share) if share < 1 else 0.0
    return _drawn(at, lambda draw, term: term * terms.where(draw() < share, 0.0, gain), x)


@rule("bernoulli")
def _bernoulli(at: Lowering, x: Value, chance: float | Value | None = None) -> Sheet:
    if isinstance(chance, int | float):
        return _drawn(at, lambda draw: draw() < chance)
    return _drawn(at, lambda draw, term: draw() < term, chance or x)


@rule("rand", "rand_like")
def _uniform(at: Lowering, _shape: Any, **options: Any) -> Sheet:
    _require_default_generator(options)
    return _drawn(at, lambda draw: draw())


@rule("randn", "randn_like")
def _normal(at: Lowering, _shape: Any, **options: Any) -> Sheet:
    def box_muller(draw: Callable[[], Term]) -> Term:
        return apply("sqrt", apply("log", 1 - draw()) * -2) * apply("cos", draw() * math.tau)

    _require_default_generator(options)
    return _drawn(at, box_muller)


def _require_default_generator(options: dict[str, Any]) -> None:
    if options.get("generator") is not None:
        raise Unsupported("it has a generator of its own")
