"""Finds rotary embeddings by what they compute, and writes them as the kernels run them fastest.

A rotation mixes each column with one partner, with weights that depend on the position. Kernels
read the partner in place, and compute the weights instead of loading them.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stoker.capture import terms
from stoker.capture.terms import Array, Space, Term, apply


@dataclass(frozen=True)
class _Mix:
    """The sum, over its parts, of `source[:, columns] * weights`."""

    source: Term
    parts: tuple[tuple[Array, Term], ...]


def _whole(term: Term) -> _Mix:
    return _Mix(term, ((np.arange(term.cols), terms.spread(terms.number(1.0), term.cols)),))


def _mix_of(term: Term, known: dict[Term, _Mix]) -> _Mix:
    mixes = [known[x] for x in term.operands]
    if term.is_int or term.is_fixed or not term.space:
        return _whole(term)
    if term.op == "take":
        parts = (
            (at[term.detail], terms.take(weights, term.detail)) for at, weights in mixes[0].parts
        )
        return _Mix(mixes[0].source, tuple(parts))
    if term.op == "mul" and any(x.is_fixed for x in term.operands):
        factor, other = sorted(term.operands, key=lambda x: not x.is_fixed)
        if (other.cols == term.cols and not factor.is_int) or factor.op == "number":
            mix = known[other]
            return _Mix(mix.source, tuple((at, weights * factor) for at, weights in mix.parts))
    if not mixes or any(mix.source is not mixes[0].source for mix in mixes):
        return _whole(term)
    if term.op in ("add", "sub") and all(
        len(known[x].parts) == 1 and x.cols == term.cols for x in term.operands
    ):
        at, weights = mixes[1].parts[0]
        return _Mix(
            mixes[0].source, (mixes[0].parts[0], (at, weights if term.op == "add" else -weights))
        )
    if term.op == "concat":
        count = max(len(mix.parts) for mix in mixes)
        padded = [(*mix.parts, (mix.parts[0][0], mix.parts[0][1] * 0.0))[:count] for mix in mixes]
        joined = [
            (
                np.concatenate([at for at, _ in pieces]),
                terms.concat([weights for _, weights in pieces]),
            )
            for pieces in zip(*padded, strict=True)
        ]
        return _Mix(mixes[0].source, tuple(joined))
    return _whole(term)


def _numbers(term: Term) -> Array:
    """The value of a fixed term."""
    if term.op in ("number", "fixed"):
        return np.array(term.detail, np.float32, ndmin=2)
    operands = [_numbers(x) for x in term.operands]
    if term.op == "take":
        return operands[0][:, np.asarray(term.detail)]
    if term.op == "concat":
        rows = max(len(x) for x in operands)
        return np.concatenate([np.broadcast_to(x, (rows, x.shape[1])) for x in operands], 1)
    x, y = (x.repeat(term.cols // x.shape[1], 1) if x.shape[1] > 1 else x for x in operands)
    result: Array = {"mul": np.multiply, "add": np.add, "sub": np.subtract}[term.op](x, y)
    return result


@dataclass(frozen=True)
class _Tables:
    """The weights of each column itself and of its partner, without repeats from head to head."""

    cos: Term
    sin: Term
    gain: float | None = None  # if they only turn each pair, what the result is multiplied by

    def applied(self, x: Term, half: int) -> Term:
        partners = terms.make("roll", [x], x.space, x.cols, (2 * half, half))
        return x * terms.tile(self.cos, x.cols) + partners * terms.tile(self.sin, x.cols)


def _as_waves(cos: Array, sin: Array, half: int, space: Space) -> _Tables | None:
    """Terms for the tables, if those turn each pair of columns by a fixed angle a position."""
    positions = np.arange(space.length, dtype=np.float64)[:, None]
    signs = np.where(np.arange(cos.shape[1]) % (2 * half) < half, 1, -1).astype(np.float32)
    size = cos[:1]
    angles = np.unwrap(np.arctan2(sin * signs, cos), axis=0)
    rates = ((angles * positions).sum(0) / np.square(positions).sum()).astype(np.float32)[None]
    exact = positions * rates
    # The user's tables are rounded, and so were their angles.
    slack = (2.0**-8 if terms.scope().is_coarse else 2.0**-21) + 2.0**-22 * np.abs(exact).max()
    errors = np.maximum(
        np.abs(size * np.cos(exact) - cos), np.abs(size * signs * np.sin(exact) - sin)
    )
    if not (errors <= slack * size).all():
        return None
    turned = terms.position(space) * terms.fixed(rates[:, : terms.period(rates)])
    cosines, sines = (terms.tile(apply(wave, turned), cos.shape[1]) for wave in ("cos", "sin"))
    sines = sines * terms.fixed(signs[None])
    pairs = rates.reshape(-1, 2, half)
    if (size == size[0, 0]).all() and (pairs[:, 0] == pairs[:, 1]).all():
        return _Tables(cosines, sines, size.item(0))
    return _Tables(cosines * terms.fixed(size), sines * terms.fixed(size))


def _tables(first: Term, second: Term, is_first_own: bytes, is_still: bytes, half: int) -> _Tables:
    own, still = (np.frombuffer(flags, bool) for flags in (is_first_own, is_still))
    x, y = np.broadcast_arrays(_numbers(first), _numbers(second))
    cos, sin = np.where(still, x + y, np.where(own, x, y)), np.where(still, 0, np.where(own, y, x))
    width = np.lcm.reduce([terms.period(cos), terms.period(sin), 2 * half])
    cos, sin = cos[:, :width], sin[:, :width]
    space = first.space or second.space
    assert space is not None
    return _as_waves(cos, sin, half, space) or _Tables(
        terms.fixed(cos, space), terms.fixed(sin, space)
    )


def _turned(x: Term, tables: _Tables, half: int) -> Term:
    """A turn keeps a head's norm, so that can come last: then only its result need be saved."""
    if x.op == "mul" and x.operands[1].op == "rsqrt":
        plain, steps = x.operands[0], [x.operands[1]]
        while (step := steps[-1].operands[0]).op in ("add", "mul") and step.operands[
            1
        ].op == "number":
            steps.append(step)
        is_norm = step.op == "row_sum" and step.operands[0] is apply("square", plain)
        if is_norm and step.detail % (2 * half) == 0:
            turned = tables.applied(plain, half)
            scale = terms.sum_of(apply("square", turned), step.detail)
            for step in reversed(steps):
                scale = apply(step.op, scale, *step.operands[1:])
            return turned * scale
    return tables.applied(x, half)


def find_rotations(roots: Sequence[Term]) -> list[Term]:
    mixes: dict[Term, _Mix] = {}
    tables = functools.cache(_tables)  # every layer has the same

    def rule(old: Term, new: dict[Term, Term]) -> Term | None:
        mix = mixes[old] = _mix_of(old, mixes)
        if len(mix.parts) != 2 or not any(weights.space for _, weights in mix.parts):
            return None
        (first_at, first), (second_at, second) = mix.parts
        used, ranks = np.unique(np.stack([first_at, second_at]), return_inverse=True)
        ranks, own = ranks.reshape(2, -1), np.arange(old.cols)
        partner = ranks.sum(0) - own
        half = int(np.abs(partner - own).max())
        if (
            len(used) != old.cols
            or not (ranks == own).any(0).all()
            or not half
            or old.cols % (2 * half)
        ):
            return None
        rolled = own - own % (2 * half) + (own + half) % (2 * half)
        if not ((partner == rolled) | (partner == own)).all():
            return None
        found = tables(first, second, (ranks[0] == own).tobytes(), (partner == own).tobytes(), half)
        x = terms.take(new[mix.source], used)
        return (
            found.applied(x, half) if found.gain is None else _turned(x, found, half) * found.gain
        )

    return terms.rewritten(roots, rule)
