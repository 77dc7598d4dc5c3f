"""The counts of tokens that a module's loss is divided by, in stoker's own training loop."""

import numpy as np

from stoker.capture import terms
from stoker.capture.fallbacks import Fallback, refusal
from stoker.capture.program import Unsupported
from stoker.capture.terms import Array, Term

_NOT_A_COUNT = (
    "it is over the whole batch, which a step splits into passes, and it is not a count of tokens "
    "that the loss is divided by"
)
_LEAVES_OUT_TARGETS = (
    "it leaves some targets out in evaluation too, which would make val_bpb too low; "
    "leave them out only under `if self.training:`"
)


def with_plain_counts(loss: Term, is_training: bool, fix: str) -> Term:
    """The engine takes each sum over the batch that has no gradient for the number of tokens."""
    divisors = [x.operands[1] for x in terms.walk([loss]) if x.op == "div"]
    in_divisors = set(terms.walk(divisors))

    def rule(old: Term, new: dict[Term, Term]) -> Term | None:
        if old.space is None and old.sees_tokens:  # it follows counts only as floats
            if old.op in ("index", "to_float"):
                return terms.to_float(new[old.operands[0]])
            if old.is_int and old.op in ("add", "mul", "max"):
                return terms.apply(old.op, *(terms.to_float(new[x]) for x in old.operands))
        if old.op != "total" or old.learns or not old.sees_tokens:
            return None
        try:
            if old not in in_divisors:
                raise Unsupported(_NOT_A_COUNT)
            share = float(_by_position(old.operands[0]).mean())
            if not is_training and _varies(old):
                raise Unsupported(_LEAVES_OUT_TARGETS)
            return old * share
        except Unsupported as error:
            raise refusal([Fallback("a sum", old.place, str(error))], fix) from None

    return terms.rewritten([loss], rule)[0]


def _is_test(x: Term) -> bool:
    """Whether it is a comparison, or the `formulas` made it of those."""
    match x.op, x.operands:
        case "sub", (one, test):
            return one.op == "number" and one.detail == 1 and _is_test(test)
        case "add", (less, equal):
            is_alike = {*less.operands} == {*equal.operands}
            return (less.op, equal.op) == ("less", "equal") and is_alike
        case "max" | "mul" | "shift", _:
            return all(map(_is_test, x.operands))
    return x.op in ("less", "equal")


def _is_target(ids: Term) -> Array:
    """False at the positions that cross-entropy always ignores."""
    match ids.op, ids.operands:
        case "number" | "fixed", _:
            return np.asarray(ids.detail > -1)
        case "select", (holds, first, second) if holds.op == "fixed":
            return np.where(holds.detail, _is_target(first), _is_target(second))
        case "select", (_, first, second):
            return np.asarray(_is_target(first) | _is_target(second))
    return np.ones((), bool)


def _by_position(x: Term) -> Array:
    """What each position adds to a count, if every target counts."""
    match x.op, x.operands:
        case "number" | "fixed", _:
            return np.asarray(x.detail)
        case "less", (low, ids) if low.op == "number" and low.detail == -1:
            return _is_target(ids)
        case "to_float" | "index" | "copy", (only,):
            return _by_position(only)
        case "mul", (first, second):
            return np.asarray(_by_position(first) * _by_position(second))
        case "select", (holds, first, second) if holds.op == "fixed":
            return np.where(holds.detail, _by_position(first), _by_position(second))
    if not _is_test(x):
        raise Unsupported(_NOT_A_COUNT)
    return np.ones(())


def _varies(x: Term) -> bool:
    """Whether a part of a count can differ between batches, whose ids are never negative."""
    match x.op, x.operands:
        case "add", (Term(op="less", operands=(low, ids)), _) if _is_test(x) and _is_at_most(
            low, 0
        ):
            return not _is_plain_ids(ids)
        case "less", (ids, high) if _is_at_most(high, 0):
            return not _is_plain_ids(ids)
        case "less" | "equal", (low, ids) if _is_at_most(low, -1):
            return not _is_plain_ids(ids)
        case "equal", (ids, low) if _is_at_most(low, -1):
            return not _is_plain_ids(ids)
        case "input" | "random", _:
            return x.sees_tokens
    return any(map(_varies, x.operands))


def _is_at_most(x: Term, limit: int) -> bool:
    return x.op == "number" and bool(x.detail <= limit)


def _is_plain_ids(x: Term) -> bool:
    """Whether it is tokens or targets, moved or replaced at positions that every batch shares."""
    match x.op, x.operands:
        case "input", _:
            return x.is_int
        case "select", (holds, first, second):
            return not _varies(holds) and _is_plain_ids(first) and _is_plain_ids(second)
        case "shift" | "copy" | "index" | "to_float", _:
            return all(map(_is_plain_ids, x.operands))
    return not x.sees_tokens
