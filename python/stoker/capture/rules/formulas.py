"""PyTorch's elementwise functions in the IR's scalar ops, with the arguments of their schemas."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from stoker.capture.program import Unsupported
from stoker.capture.terms import (
    Operand,
    Term,
    apply,
    as_term,
    detach,
    equal,
    exp,
    to_float,
    to_index,
    where,
)

_NATIVE = (
    "square",
    "abs",
    "exp2",
    "expm1",
    "log",
    "tanh",
    "sigmoid",
    "erf",
    "rsqrt",
    "sin",
    "cos",
)
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _times(x: Operand, factor: float) -> Operand:
    return x if factor == 1 else x * factor


def wrapped(x: Term, dtype: torch.dtype) -> Term:
    """The IR's integers have 64 bits."""
    if dtype == torch.int64 or not x.is_int:
        return x
    limits = torch.iinfo(dtype)
    return apply("bit_and", x - limits.min, limits.max - limits.min) + limits.min


def truncated(x: Term) -> Term:
    return to_index(x) - to_index(-x)


def _floor(x: Term) -> Term:
    return x if x.is_int else apply("floor", detach(x))


def _round(x: Term) -> Term:
    """Halves go to the even neighbour."""
    up = _floor(x + 0.5)
    return x if x.is_int else up - equal(up - x, 0.5) * (up - _floor(up * 0.5) * 2)


def _shift_right(x: Term, by: Operand) -> Term:
    signs = where(x < 0, -1, 0)
    return apply("bit_xor", apply("shift_right", apply("bit_xor", x, signs), by), signs)


def _shift_left(x: Term, by: Operand) -> Term:
    if not isinstance(by, int):
        raise Unsupported("it shifts by a tensor")
    return x * _signed(1 << by)


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _floor_divide(x: Operand, y: Operand) -> Term:
    x, y = as_term(x), as_term(y)
    if not (x.is_int and y.is_int):
        return _floor(apply("div", x, apply("detach", to_float(y))))  # not times a rounded 1 / y
    if y.op != "number" or y.detail <= 0:
        raise Unsupported("it divides integers by a tensor")
    # A multiple of an odd number is divided exactly by that number's inverse modulo 2^64.
    twos = (y.detail & -y.detail).bit_length() - 1
    return _shift_right(x - apply("mod", x, y), twos) * _signed(pow(y.detail >> twos, -1, 2**64))


def _divide(x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Term:
    if rounding_mode == "trunc":
        return (
            _floor_divide(_abs(as_term(x)), y) * _sign(as_term(x)) if _is_positive(y) else _refuse()
        )
    return _floor_divide(x, y) if rounding_mode else apply("div", _as_float(x), y)


def _as_float(x: Operand) -> Operand:
    return x if isinstance(x, Term) else float(x)


def _is_positive(x: Operand) -> bool:
    return not isinstance(x, Term) and x > 0


def _refuse() -> Term:
    raise Unsupported("stoker has no rule for these arguments")


def _remainder(x: Operand, y: Operand) -> Term:
    x, y = as_term(x), as_term(y)
    return apply("mod", x, y) if x.is_int and y.is_int else x - _floor_divide(x, y) * y


def _abs(x: Term) -> Term:
    return apply("max", x, -x) if x.is_int else apply("abs", x)


def _sign(x: Term) -> Term:
    return where(x > 0, 1, where(x < 0, -1, 0)) if x.is_int else (x > 0) - (x < 0)


def _sqrt(x: Term) -> Term:
    """Its slope at 0 must be finite, as the engine multiplies it by the 0 of a relu or a mask."""
    has_epsilon = x.op == "add" and x.operands[1].op == "number" and x.operands[1].detail > 0
    if has_epsilon or not x.learns:
        return apply("sqrt", x)
    return where(equal(x, 0), 0.0, apply("sqrt", x + equal(x, 0)))


def _power(x: Operand, y: Operand) -> Term:
    if not isinstance(x, Term):
        return (
            apply("exp2", as_term(y) * math.log2(x))
            if x > 0 and not as_term(y).is_int
            else _refuse()
        )
    if isinstance(y, Term):
        return _refuse() if x.is_int else _general_power(x, y)
    if y < 0 and y != -0.5:
        return 1.0 / _power(x, -y)
    if y in (-0.5, 0.5):
        return _sqrt(x) if y > 0 else apply("rsqrt", x)
    if y != int(y):
        return where(equal(x, 0), 0.0, exp(apply("log", where(equal(x, 0), 1.0, x)) * y))
    if y < 2:
        return x if y else as_term(1)
    half = _power(x, int(y) // 2)
    square = half * half if x.is_int else apply("square", half)
    return square * x if y % 2 else square


def _general_power(x: Term, y: Term) -> Term:
    is_zero = equal(x, 0)
    size = exp(apply("log", where(is_zero, 1.0, apply("abs", x))) * y)
    of_negative = where(equal(y, _floor(y)), 1 - 2 * _remainder(detach(y), 2.0), math.nan)
    of_zero = where(y > 0, 0.0, where(y < 0, math.inf, 1.0))
    return where(is_zero, of_zero, size * where(x < 0, of_negative, 1.0))


def _extreme(op: str, x: Operand, y: Operand) -> Term:
    """PyTorch gives each half the gradient where they are equal."""
    if as_term(x).learns or as_term(y).learns:
        return (apply(op, x, y) + apply(op, y, x)) * 0.5
    return apply(op, x, y)


@functools.cache
def _clamp_passes_ties() -> bool:
    """Versions of PyTorch differ in whether a value at the bound gets a gradient."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(min=0), x)[0])


def _clamp(x: Term, low: "Operand | None" = None, high: "Operand | None" = None) -> Term:
    """At a tie the IR's gradient goes to the second operand."""
    for op, bound in (("max", low), ("min", high)):
        if bound is not None:
            x = apply(op, bound, x) if _clamp_passes_ties() else apply(op, x, bound)
    return x


def _relu(x: Term) -> Term:
    return apply("max", x, 0)


def _hardtanh(x: Term, low: float = -1, high: float = 1) -> Term:
    return apply("min", apply("max", x, low), high)


def _gelu(x: Term, *, approximate: str = "none") -> Term:
    if approximate == "none":
        return x * (0.5 * apply("erf", x * math.sqrt(0.5)) + 0.5)
    linear = math.sqrt(2 / math.pi)
    return x * (0.5 * apply("tanh", x * (linear + 0.044715 * linear * apply("square", x))) + 0.5)


def _log1p(x: Term) -> Term:
    """Adding 1 would round small numbers away."""
    return where(apply("abs", x) < 0.01, x * (1 - x * (0.5 - x * (1 / 3))), apply("log", x + 1))


def _atan(x: Term) -> Term:
    """Halving the angle twice leaves one whose series is short."""
    for _ in range(2):
        x = x / (1 + apply("sqrt", 1 + apply("square", x)))
    series: Operand = 0.0
    for power in range(15, 0, -2):
        series = 1 / power - apply("square", x) * series
    return 4 * x * series


def _asinh(x: Term) -> Term:
    sign = where(x < 0, -1.0, 1.0)
    return sign * _log1p(x * sign + x * x / (1 + apply("sqrt", 1 + x * x)))


def _copysign(x: Term, y: Operand) -> Term:
    """The reciprocal tells -0 from 0."""
    return _abs(x) * (
        where(1.0 / y + y < 0, -1.0, 1.0) if isinstance(y, Term) else math.copysign(1, y)
    )


def _xlogy(x: Operand, y: Operand) -> Term:
    return apply("log", where(equal(x, 0) * equal(y, 0), 1.0, y)) * x


def _softplus(x: Term, beta: float = 1, threshold: float = 20) -> Term:
    smooth = _log1p(exp(apply("min", x * beta, min(threshold, 80)))) / beta
    return where(x * beta > min(threshold, 80), x, smooth)


def _elu(x: Term, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    return where(x > 0, x, apply("expm1", apply("min", 0, x) * input_scale) * alpha) * scale


def _truth(x: Operand) -> Term:
    x = as_term(x)
    return x if x.op in ("less", "equal") else 1 - equal(x, 0)


def _or(x: Term, y: Operand) -> Term:
    return apply("bit_xor", apply("bit_xor", x, y), apply("bit_and", x, y))


def _is_nan(x: Term) -> Term:
    return 1 - equal(x, x)


def _named(names: str, formula: Callable[..., Term]) -> dict[str, Callable[..., Term]]:
    return dict.fromkeys(names.split(), formula)


def _unary(op: str, x: Any) -> Term:
    return apply(op, x)


FORMULAS: dict[str, Callable[..., Term]] = {
    **{name: functools.partial(_unary, name) for name in _NATIVE},
    "square": lambda x: _power(x, 2),
    "abs": _abs,
    "sqrt": _sqrt,
    "add": lambda x, y, alpha=1: apply("add", x, _times(y, alpha)),
    "sub": lambda x, y, alpha=1: apply("sub", x, _times(y, alpha)),
    "rsub": lambda x, y, alpha=1: apply("sub", y, _times(x, alpha)),
    "mul": lambda x, y: apply("mul", x, y),
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1.0 / x,
    "pow": _power,
    "exp": exp,
    "log2": lambda x: apply("log", x) / math.log(2),
    "log10": lambda x: apply("log", x) / math.log(10),
    "log1p": _log1p,
    "erfc": lambda x: 1 - apply("erf", x),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "atan": _atan,
    "asinh": _asinh,
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) * 0.5,
    "xlogy": _xlogy,
    "hypot": lambda x, y: _sqrt(_power(x, 2) + _power(y, 2)),
    "copysign": _copysign,
    "logaddexp": lambda x, y: where(x > y, x + _softplus(y - x), y + _softplus(x - y)),
    "sinh": lambda x: (apply("expm1", x) - apply("expm1", -x)) * 0.5,
    "cosh": lambda x: (exp(x) + exp(-x)) * 0.5,
    **_named("sign sgn", _sign),
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "round": _round,
    "trunc": lambda x: _floor(_abs(x)) * _sign(x),
    "frac": lambda x: x - _floor(_abs(x)) * _sign(x),
    "lerp": lambda x, y, weight: x + (y - x) * weight,
    "addcmul": lambda x, y, z, *, value=1: x + y * z * value,
    "addcdiv": lambda x, y, z, *, value=1: x + y / z * value,
    "maximum": lambda x, y: _extreme("max", x, y),
    "minimum": lambda x, y: _extreme("min", x, y),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "where": lambda holds, x, y: where(holds, x, y),
    "masked_fill": lambda x, holds, y: where(holds, y, x),
    # Activations.
    "relu": _relu,
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "hardtanh": _hardtanh,
    "leaky_relu": lambda x, slope=0.01: x * where(x > 0, 1.0, float(slope)),
    "_prelu_kernel": lambda x, slope: x * where(x > 0, 1.0, slope),
    "threshold": lambda x, limit, value: where(x > limit, x, value),
    "gelu": _gelu,
    "silu": lambda x: x * apply("sigmoid", x),
    "mish": lambda x: x * apply("tanh", _softplus(x)),
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
    "elu": _elu,
    "selu": lambda x: _elu(x, _SELU_ALPHA, _SELU_SCALE),
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "softshrink": lambda x, limit=0.5: _relu(x - limit) - _relu(-x - limit),
    "hardshrink": lambda x, limit=0.5: where(apply("abs", x) > limit, x, 0.0),
    # Truth values, which are floats.
    "eq": equal,
    "ne": lambda x, y: 1 - equal(x, y),
    "lt": lambda x, y: x < y,
    "gt": lambda x, y: x > y,
    "le": lambda x, y: (x < y) + equal(x, y),
    "ge": lambda x, y: (x > y) + equal(x, y),
    "isnan": _is_nan,
    "isinf": lambda x: equal(_abs(x), math.inf),
    "logical_not": lambda x: equal(x, 0),
    "logical_and": lambda x, y: _truth(x) * _truth(y),
    "logical_or": lambda x, y: apply("max", _truth(x), _truth(y)),
    "logical_xor": lambda x, y: 1 - equal(_truth(x), _truth(y)),
    # Integers.
    "bitwise_not": lambda x: -1 - x,
    **_named("bitwise_and __and__", lambda x, y: apply("bit_and", x, y)),
    **_named("bitwise_or __or__", _or),
    **_named("bitwise_xor __xor__", lambda x, y: apply("bit_xor", x, y)),
    **_named("bitwise_left_shift __lshift__", _shift_left),
    **_named("bitwise_right_shift __rshift__", _shift_right),
}
