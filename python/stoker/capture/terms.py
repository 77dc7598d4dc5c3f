"""The IR's matrices, held in Python until it is known which region computes each of them.

Besides the IR's own ops there are a few that later passes spell out: `take` picks any columns,
`fixed` holds known numbers, and `logsumexp`, `pick` and `cross_entropy` may belong to a head.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from stoker.capture.program import Place, Value, in_order

Array: TypeAlias = np.ndarray[Any, Any]
Operand: TypeAlias = "Term | float"

_KEEP_INTEGERS = {
    "add",
    "sub",
    "mul",
    "max",
    "min",
    "select",
    "bit_xor",
    "bit_and",
    "shift_right",
    "mod",
}
_SINGULAR_OPERAND = {"div": 1, "log": 0, "sqrt": 0, "rsqrt": 0, "exp2": 0, "expm1": 0}
_LARGEST_INDEX = 2**31 - 1
_MOST_ADDED = 16


@dataclass(frozen=True)
class Space:
    """What a matrix's rows stand for: tokens, sequence after sequence, or a weight's rows."""

    batch: int
    length: int
    is_tokens: bool = True

    @property
    def count(self) -> int:
        return self.batch * self.length


@dataclass(eq=False, repr=False)
class Term:
    """Equal terms exist once. Operators broadcast as the IR's do."""

    op: str
    operands: tuple["Term", ...]
    detail: Any
    space: Space | None  # None for a single row
    cols: int
    is_int: bool
    place: Place
    learns: bool
    sees_tokens: bool  # otherwise it follows from weights and positions
    is_fixed: bool  # it follows from known numbers

    def __add__(self, other: Operand) -> "Term":
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> "Term":
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> "Term":
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Term":
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> "Term":
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Term":
        return apply("div", other, self)

    def __neg__(self) -> "Term":
        return self * -1

    def __lt__(self, other: Operand) -> "Term":
        return apply("less", self, other)

    def __gt__(self, other: Operand) -> "Term":
        return apply("less", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass
class Scope:
    """The terms of one program, and what new ones get to know."""

    place: Place = field(default_factory=Place)
    # 1 in the rows that a tensor has, where it lacks some of each sequence's positions.
    covered: Term | None = None
    is_coarse: bool = False  # some of the program's numbers have 16 bits
    terms: dict[Any, Term] = field(default_factory=dict)


_scope: ContextVar[Scope] = ContextVar("scope")


def scope() -> Scope:
    return _scope.get()


@contextmanager
def new_scope() -> Iterator[None]:
    token = _scope.set(Scope())
    try:
        yield
    finally:
        _scope.reset(token)


def make(
    op: str,
    operands: Sequence[Term],
    space: Space | None,
    cols: int,
    detail: Any = None,
    is_int: bool = False,
) -> Term:
    as_key = (detail.shape, detail.tobytes()) if isinstance(detail, np.ndarray) else detail
    key = (op, *operands, space, cols, is_int, as_key)
    if (known := scope().terms.get(key)) is not None:
        return known
    learns = detail.learns if op == "input" else any(x.learns for x in operands)
    learns &= not is_int and op not in ("detach", "less", "equal")
    sees_tokens = any(x.sees_tokens for x in operands)
    rows = operands[0].space if op == "total" else space
    sees_tokens |= op in ("input", "random", "total") and rows is not None and rows.is_tokens
    is_fixed = op in ("number", "fixed") or (
        op in ("take", "concat", "mul", "add", "sub") and all(x.is_fixed for x in operands)
    )
    term = Term(
        op,
        tuple(operands),
        detail,
        space,
        cols,
        is_int,
        scope().place,
        learns,
        sees_tokens,
        is_fixed,
    )
    scope().terms[key] = term
    return term


def walk(roots: Iterable[Term]) -> list[Term]:
    return in_order(roots, lambda term: term.operands)


def rewritten(
    roots: Sequence[Term], rule: Callable[[Term, dict[Term, Term]], Term | None]
) -> list[Term]:
    """`rule` gets each old term and the new forms of those before it, and may give its new form."""
    new: dict[Term, Term] = {}
    for old in walk(roots):
        scope().place = old.place
        operands = [new[x] for x in old.operands]
        new[old] = rule(old, new) or make(
            old.op, operands, old.space, old.cols, old.detail, old.is_int
        )
    return [new[root] for root in roots]


def number(value: float) -> Term:
    return make("number", [], None, 1, value, not isinstance(value, float))


def as_term(x: Operand) -> Term:
    return x if isinstance(x, Term) else number(float(x) if isinstance(x, bool) else x)


def given(value: Value, space: Space | None, cols: int) -> Term:
    """A tensor that PyTorch hands over, with its elements in the matrix's order."""
    return make("input", [], space, cols, value, not value.dtype.is_floating_point)


def fixed(data: Array, space: Space | None = None) -> Term:
    """`data` has one row, or one for each position in a sequence."""
    if (data == data[:1]).all():
        data, space = data[:1], None
    if (data == data.flat[0]).all():
        return take(number(data.item(0)), np.zeros(data.shape[1], int))
    return make("fixed", [], space, data.shape[1], data, data.dtype.kind == "i")


def position(space: Space) -> Term:
    return make("position", [], space, 1, None, True)


def column(count: int) -> Term:
    return make("column", [], None, count, None, True)


def _space_of(operands: Iterable[Term]) -> Space | None:
    return next((x.space for x in operands if x.space), None)


def run_length(columns: Array) -> int:
    """The largest size of groups in which neighbours are equal."""
    return math.gcd(len(columns), *(np.flatnonzero(np.diff(columns)) + 1).tolist())


def period(values: Array) -> int:
    """The fewest columns that `values` repeats."""
    width = values.shape[-1]
    sizes = (size for size in range(1, width) if width % size == 0)
    first = values.reshape(-1, width)[-1]
    for size in sizes:
        if (first[size:] == first[:-size]).all() and (
            values[..., size:] == values[..., :-size]
        ).all():
            return size
    return int(width)


def take(x: Term, columns: Array) -> Term:
    columns = np.asarray(columns, np.int64)
    if x.op == "take":
        return take(x.operands[0], x.detail[columns])
    if len(columns) == x.cols and (columns == np.arange(x.cols)).all():
        return x
    if x.op == "concat":
        first = 0
        for part in x.operands:
            if first <= columns.min() and columns.max() < first + part.cols:
                return take(part, columns - first)
            first += part.cols
    return make("take", [x], x.space, len(columns), columns, x.is_int)


def spread(x: Term, cols: int) -> Term:
    """Each column repeated for its neighbours."""
    return take(x, np.arange(cols) // (cols // x.cols))


def tile(x: Term, cols: int) -> Term:
    return take(x, np.arange(cols) % x.cols)


def concat(parts: Sequence[Term]) -> Term:
    if len(parts) == 1:
        return parts[0]
    sources = {part.operands[0] if part.op == "take" else part for part in parts}
    if len(sources) == 1:
        columns = [part.detail if part.op == "take" else np.arange(part.cols) for part in parts]
        return take(sources.pop(), np.concatenate(columns))
    is_int = all(part.is_int for part in parts)
    return make("concat", parts, _space_of(parts), sum(part.cols for part in parts), None, is_int)


def _narrowed(x: Term) -> Term:
    return take(x.operands[0], x.detail[:: run_length(x.detail)]) if x.op == "take" else x


def _simplified(op: str, x: Term, y: Term) -> Term | None:
    if op in ("add", "mul") and x.op == "number" and y.op != "number":
        return apply(op, y, x)
    if y.op != "number" or x.is_int:
        return None
    if op == "div" and y.detail != 0:
        return x * float(1 / y.detail)
    if (op, y.detail) in (("mul", 1), ("add", 0), ("sub", 0)):
        return x
    if op == "mul" and x.op == "number":
        return number(x.detail * y.detail)
    if op == "mul" and x.op == "mul" and x.operands[1].op == "number":
        return to_float(x.operands[0]) * float(x.operands[1].detail * y.detail)
    # The backward pass needs only a norm's result, if that goes straight into a heavy op.
    if op == "mul" and x.op == "mul" and x.operands[1].op == "rsqrt" and 2**-8 < y.detail < 2**8:
        return x.operands[0] * apply("rsqrt", x.operands[1].operands[0] / float(y.detail**2))
    return None


def apply(op: str, *given_operands: Operand) -> Term:
    """A scalar op of the IR, computed on as few columns as its operands differ in."""
    operands = [as_term(x) for x in given_operands]
    cols = max(x.cols for x in operands)
    operands = [_narrowed(x) for x in operands]
    if len(operands) == 2 and (simpler := _simplified(op, *operands)):
        return spread(simpler, cols)
    # The gradient in a row that the tensor lacks is zero times a slope, which must be finite.
    covered, singular = scope().covered, _SINGULAR_OPERAND.get(op)
    if (
        covered
        and singular is not None
        and operands[singular].sees_tokens
        and operands[singular].space
    ):
        operands[singular] = where(covered, operands[singular], 1.0)
    needed = math.lcm(*(x.cols for x in operands))
    if all(x.cols != needed for x in operands):
        operands[-1] = spread(operands[-1], needed)
    is_int = op in _KEEP_INTEGERS and all(x.is_int for x in operands[op == "select" :])
    if not all(x.is_int for x in operands[op == "select" :]):
        operands = [to_float(x) if x.op == "number" else x for x in operands]
    return spread(make(op, operands, _space_of(operands), needed, None, is_int), cols)


def where(holds: Term, x: Operand, y: Operand) -> Term:
    return apply("select", holds, x, y)


def equal(x: Operand, y: Operand) -> Term:
    return apply("equal", x, y)


def exp(x: Term) -> Term:
    return apply("exp2", x * math.log2(math.e))


def detach(x: Term) -> Term:
    return apply("detach", x) if x.learns else x


def to_float(x: Term) -> Term:
    if not x.is_int:
        return x
    if x.op == "number":
        return number(float(x.detail))
    return apply("to_float", x)


def to_index(x: Term) -> Term:
    """Truth values and counts are held as floats. This drops a fraction, and makes negatives 0."""
    if x.is_int:
        return x
    if x.op == "number":
        return number(max(int(x.detail), 0))
    return make("index", [x], x.space, x.cols, _LARGEST_INDEX, True)


def reduced(op: str, x: Term, group: int) -> Term:
    return to_float(x) if group == 1 else make(op, [x], x.space, x.cols // group, group)


def sum_of(x: Term, group: int) -> Term:
    # Adding a few slices is cheaper than first bringing their columns together.
    if (
        x.op == "take"
        and 1 < group <= _MOST_ADDED < x.cols // group
        and x.detail[1] > x.detail[0] + 1
    ):
        parts = [to_float(take(x, np.arange(first, x.cols, group))) for first in range(group)]
        return sum(parts[1:], parts[0])
    return reduced("row_sum", x, group)


def mean_of(x: Term, group: int) -> Term:
    return sum_of(x, group) * (1 / group)


def total(x: Term) -> Term:
    return make("total", [to_float(x)], None, x.cols)


def shift(x: Term, by: int) -> Term:
    return make("shift", [x], x.space, x.cols, by, x.is_int) if by and x.space else x


def gather(table: Term, rows: Term) -> Term:
    return make("gather", [table, rows], rows.space, table.cols)


def matmul(x: Term, weight: Term) -> Term:
    return make("matmul", [x, weight], x.space, weight.space.count if weight.space else 1)


def on_tokens(x: Term, space: Space) -> Term:
    """With a row for each token, even if those are all the same."""
    return x if x.space else make("copy", [x], space, x.cols, None, x.is_int)
