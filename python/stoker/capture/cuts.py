"""Cuts a lowered program into as few regions as PyTorch's share of the work allows."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from stoker.capture import borders
from stoker.capture.columns import spell_columns
from stoker.capture.heads import fuse_heads
from stoker.capture.lowering import Lowering
from stoker.capture.program import Op, Unsupported, Value, in_order
from stoker.capture.rotary import find_rotations
from stoker.capture.rules import VIEWS
from stoker.capture.tables import spell_tables
from stoker.capture.terms import Space, Term

Node: TypeAlias = Op | Value | Term

# As in the engine, narrower values cost little to keep in fp32.
_NARROWEST_ROUNDED = 32


@dataclass(eq=False)
class Piece:
    """What one region computes."""

    space: Space
    outputs: dict[Value, Term] = field(default_factory=dict)
    from_others: dict[Term, Value] = field(default_factory=dict)


def cut(lowering: Lowering) -> list[Op | Piece]:
    """The steps, in an order in which they can run."""
    return _Cutter(lowering).steps()


def finished(roots: list[Term], device: torch.device) -> list[Term]:
    """With nothing left but the IR's own ops."""
    return spell_columns(spell_tables(find_rotations(fuse_heads(roots)), device))


def _is_free(term: Term) -> bool:
    """Whether each region that needs it makes its own."""
    return term.op == "input" or not term.sees_tokens


class _Cutter:
    def __init__(self, lowering: Lowering) -> None:
        self._lowering, self._program = lowering, lowering.program
        self._makers: dict[Value, Op | None] = {}
        self._exports: dict[Value, Term] = {}
        self._homes: dict[Term, Space] = {}
        self._stages: dict[Node, int] = {}

    def steps(self) -> list[Op | Piece]:
        roots: list[Node] = [*self._program.effects, *self._program.results]
        in_order(roots, self._needs)
        done = finished(list(self._exports.values()), self._program.device)
        self._exports = dict(zip(self._exports, done, strict=True))
        nodes = in_order(roots, self._needs)
        for node in nodes:
            self._place_early(node)
        computed = [x for x in nodes if isinstance(x, Term) and not _is_free(x)]
        self._place_late(computed)
        steps: list[tuple[int, Op | Piece]] = [
            (self._stages[x], x) for x in nodes if isinstance(x, Op)
        ]
        steps += [(stage, piece) for (stage, _), piece in self._pieces(computed).items()]
        return [step for _, step in sorted(steps, key=lambda pair: pair[0])]

    def _needs(self, node: Node) -> list[Node]:
        if isinstance(node, Term):
            return [node.detail] if node.op == "input" else [*node.operands]
        if isinstance(node, Op):
            return [*node.operands]
        if node in self._exports:
            return [self._exports[node]]
        if node not in self._makers:
            self._makers[node] = self._maker(node)
        maker = self._makers[node]
        return [maker] if maker else []

    def _maker(self, value: Value) -> Op | None:
        if value.op is None or value.known is not None:
            return None
        # Views stay views, so that results share memory as they do in PyTorch.
        if value in self._lowering.computed and value.op.name not in VIEWS:
            with contextlib.suppress(Unsupported):
                op, term = borders.exported(value, self._lowering.computed[value])
                self._exports[op.operands[0]] = term
                return op
        return value.op

    def _place_early(self, node: Node) -> None:
        """In each stage, PyTorch's operators run first and then the regions."""
        needs = self._needs(node)
        if isinstance(node, Term) and not _is_free(node):
            spaces = [x.space for x in (node, *node.operands) if x.space and x.space.is_tokens]
            self._homes[node] = (
                spaces or [self._homes[x] for x in node.operands if x in self._homes]
            )[0]
        self._stages[node] = max((self._stages[x] + self._waits(node, x) for x in needs), default=0)

    def _waits(self, node: Node, need: Node) -> bool:
        """Whether `need` comes out of another region."""
        if not isinstance(need, Term) or need not in self._homes:
            return False
        return not isinstance(node, Term) or self._homes[node] != self._homes[need]

    def _place_late(self, computed: list[Term]) -> None:
        """Work that can wait moves to the region that reads it, so that less is handed over."""
        latest = {term: self._stages[term] for term in self._exports.values()}
        for term in reversed(computed):
            stage = self._stages[term] = latest[term]
            for x in term.operands:
                latest[x] = min(latest.get(x, stage), stage - self._waits(term, x))

    def _pieces(self, computed: list[Term]) -> dict[tuple[int, Space], Piece]:
        pieces: dict[tuple[int, Space], Piece] = {}

        def piece_of(term: Term) -> Piece:
            home = self._homes[term]
            return pieces.setdefault((self._stages[term], home), Piece(home))

        for value, term in self._exports.items():
            piece_of(term).outputs[value] = term
        readers: dict[Term, list[Piece]] = defaultdict(list)
        for term in computed:
            for x in term.operands:
                if not _is_free(x) and piece_of(x) is not piece_of(term):
                    readers[x].append(piece_of(term))
        for term, others in readers.items():
            value = borders.placeholder(self._handed_over_as(term), term.learns)
            piece_of(term).outputs[value] = term
            for piece in others:
                piece.from_others[term] = value
        return pieces

    def _handed_over_as(self, term: Term) -> torch.dtype:
        if term.is_int:
            return torch.int64
        is_wide = term.space is not None and term.cols >= _NARROWEST_ROUNDED
        return torch.bfloat16 if is_wide and self._program.device.type == "cuda" else torch.float32
