"""Spells out known numbers: as arithmetic on positions and columns where that is enough."""

from collections.abc import Sequence

import numpy as np
import torch

from stoker.capture import borders, terms
from stoker.capture.terms import Array, Space, Term

# Tables that are read by position may be kept in bf16, which holds a byte exactly.
_DIGIT_BITS = 8


def _by_arithmetic(values: Array, index: Term) -> Term | None:
    first, last = values.item(0), values.item(-1)
    changes = np.flatnonzero(values[1:] != values[:-1])
    if len(changes) == 1:
        return terms.where(index < int(changes[0]) + 1, first, last)
    step = values.item(1) - first
    if np.isfinite(step) and (values == first + step * np.arange(len(values))).all():
        return (
            index
            if (first, step, index.is_int) == (0, 1, isinstance(first, int))
            else index * step + first
        )
    return None


def _spelt(data: Array, space: Space | None, device: torch.device) -> Term:
    cols = data.shape[1]
    if (simpler := terms.fixed(data, space)).op != "fixed":
        return simpler
    space = simpler.space
    data = simpler.detail
    if (size := terms.period(data)) < cols:
        return terms.tile(_spelt(data[:, :size], space, device), cols)
    if space is None or cols == 1:
        index = terms.position(space) if space else terms.column(cols)
        if arithmetic := _by_arithmetic(data.ravel(), index):
            return arithmetic
    if data.dtype.kind == "i":
        low = int(data.min())
        above = (data - low).view(np.uint64)
        total = terms.number(low)
        for bit in range(0, int(above.max()).bit_length(), _DIGIT_BITS):
            digits = (above >> np.uint64(bit)) % np.uint64(1 << _DIGIT_BITS)
            total = (
                terms.to_index(_spelt(digits.astype(np.float32), space, device)) * (1 << bit)
                + total
            )
        return terms.spread(total, cols)
    if space is None:
        return terms.make("table", [], None, cols, data)
    table = borders.placeholder(torch.float32, learns=False)
    table.known = torch.from_numpy(data.copy()).to(device)
    rows = Space(1, space.length, is_tokens=False)
    return terms.gather(terms.given(table, rows, cols), terms.position(space))


def spell_tables(roots: Sequence[Term], device: torch.device) -> list[Term]:
    return terms.rewritten(
        roots, lambda old, _: _spelt(old.detail, old.space, device) if old.op == "fixed" else None
    )
