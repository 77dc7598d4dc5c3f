"""How each of PyTorch's operators is written in the IR.

A rule takes the Lowering and the operator's arguments. It gives a Sheet for each result, or raises
Unsupported.
"""

from stoker.capture.program import Op
from stoker.capture.rules import (
    attention,
    losses,
    moves,
    noise,
    norms,
    pairs,
    pointwise,
    products,
    reductions,
)
from stoker.capture.rules.moves import MOVES, RESHAPES, VIEWS
from stoker.capture.rules.table import RULES, Rule
from stoker.capture.spellings import is_attention

__all__ = [
    "MOVES",
    "RESHAPES",
    "VIEWS",
    "attention",
    "has_rule",
    "losses",
    "moves",
    "noise",
    "norms",
    "pairs",
    "pointwise",
    "products",
    "reductions",
    "rule_for",
]


def rule_for(op: Op, ends_attention: bool) -> Rule | None:
    if ends_attention:
        return attention.attend
    return RULES.get(op.name) if op.is_aten else None


def has_rule(op: Op) -> bool:
    return rule_for(op, is_attention(op)) is not None
