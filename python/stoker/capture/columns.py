"""Spells out `take` and `concat` with the IR's few ways of moving columns."""

from collections.abc import Sequence

import numpy as np

from stoker.capture import terms
from stoker.capture.terms import Array, Term, make

# Beyond this many slices side by side, picking by column number is cheaper.
_MOST_SLICES = 16


def _moved(op: str, x: Term, cols: int, detail: object = None) -> Term:
    return make(op, [x], x.space, cols, detail, x.is_int)


def _select(holds: Term, x: Term, y: Term) -> Term:
    return make(
        "select", [holds, x, y], x.space or y.space, holds.cols, None, x.is_int and y.is_int
    )


def _every(step: int, start: int, cols: int) -> Term:
    """1 in the columns start, start + step and so on."""
    return _moved(
        "tile", make("equal", [terms.column(step), terms.number(start)], None, step), cols
    )


def _interleaved(parts: Sequence[Term]) -> Term:
    result = parts[-1]
    for start, part in enumerate(parts[:-1]):
        result = _select(_every(len(parts), start, len(parts) * part.cols), part, result)
    return result


def _joined(parts: Sequence[Term]) -> Term:
    if all(part.is_int for part in parts):  # the IR's concat would make them floats
        return _interleaved([_taken(x, np.array([col])) for x in parts for col in range(x.cols)])
    space = next((part.space for part in parts if part.space), None)
    whole = [terms.on_tokens(part, space) if space else part for part in parts]
    return make("concat", whole, space, sum(part.cols for part in parts))


def _taken(x: Term, columns: Array) -> Term:
    count, first = len(columns), int(columns.min())
    if (group := terms.run_length(columns)) > 1:
        return _moved("copy", _taken(x, columns[::group]), count)
    if (size := terms.period(columns)) < count:
        return _moved("tile", _taken(x, columns[:size]), count)
    starts = (
        np.cumsum([0, *(part.cols for part in x.operands)]) if x.op == "concat" else np.array([0])
    )
    owners = np.searchsorted(starts, columns, "right") - 1
    if x.op == "concat" and (owners == owners[0]).all():
        return _taken(x.operands[owners[0]], columns - starts[owners[0]])
    if (columns == first + np.arange(count)).all():
        return x if count == x.cols else _moved("slice", x, count, first)

    own, by = np.arange(count), int(columns[0]) - first
    group = by + int(columns.argmin())
    if (
        by
        and count % group == 0
        and (columns - first == own - own % group + (own + by) % group).all()
    ):
        return _moved("roll", _taken(x, first + own), count, (group, by))
    runs = np.split(columns, np.flatnonzero((np.diff(columns) != 1) | (np.diff(owners) != 0)) + 1)
    if len(runs) > _MOST_SLICES:
        step = int(columns[1] - columns[0])
        if step > 1 and (np.diff(columns) == step).all() and not x.is_int:
            base = min(first, x.cols - step * count)
            if base >= 0:
                wide = _taken(x, base + np.arange(step * count))
                kept = _select(_every(step, first - base, wide.cols), wide, terms.number(0.0))
                return terms.sum_of(kept, step)
        for ways in range(2, _MOST_SLICES + 1):
            if count % ways == 0 and np.mean(np.diff(columns.reshape(-1, ways), axis=0) == 1) > 0.5:
                return _interleaved([_taken(x, columns[start::ways]) for start in range(ways)])
    return _joined([_taken(x, run) for run in runs])


def spell_columns(roots: Sequence[Term]) -> list[Term]:
    def rule(old: Term, new: dict[Term, Term]) -> Term | None:
        if old.op == "take":
            return _taken(new[old.operands[0]], old.detail)
        return _joined([new[x] for x in old.operands]) if old.op == "concat" else None

    return terms.rewritten(roots, rule)
