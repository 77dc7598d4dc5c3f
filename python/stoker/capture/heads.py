"""Turns losses on a matmul's result into the fused loss, so that the logits never exist at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from stoker.capture import terms
from stoker.capture.terms import Term, apply

# In place of a largest element of -inf, which cannot be subtracted.
_LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Head:
    """The logits are offset + cap * tanh(x @ weight[:vocab].T / cap), or with no cap."""

    x: Term
    weight: Term
    vocab: int
    cap: float = 0
    offset: float = 0

    def loss(self, targets: Term) -> Term:
        operands = [self.x, self.weight, targets]
        return terms.make("head_loss", operands, self.x.space, 1, (self.cap, self.vocab))

    def logit(self, ids: Term) -> Term:
        plain = terms.sum_of(self.x * terms.gather(self.weight, ids), self.x.cols)
        return (apply("tanh", plain / self.cap) * self.cap if self.cap else plain) + self.offset


def _peeled(logits: Term) -> tuple[Term, float, float]:
    """The term, scale and offset that these are the first columns of."""
    scale, offset = 1.0, 0.0
    while True:
        last = logits.operands[-1] if logits.operands else logits
        if logits.op == "mul" and last.op == "number":
            scale *= last.detail
        elif logits.op in ("add", "sub") and last.op == "number":
            offset += scale * last.detail * (1 if logits.op == "add" else -1)
        elif logits.op != "take" or (logits.detail != np.arange(logits.cols)).any():
            return logits, scale, offset
        logits = logits.operands[0]


def _head(logits: Term, vocab: int, gain: float = 1) -> Head | None:
    """Of `logits * gain`."""
    inner, scale, offset = _peeled(logits)
    scale, offset = scale * gain, offset * gain
    if inner.op == "matmul":
        x, weight = inner.operands
        return Head(x if math.isclose(scale, 1) else x * scale, weight, vocab, 0, offset)
    if inner.op in ("tanh", "sigmoid") and scale > 0:
        # sigmoid(z) is (tanh(z / 2) + 1) / 2.
        half = 0.5 if inner.op == "sigmoid" else 1
        head = _head(inner.operands[0], vocab, scale * half * half)
        if head and not head.cap and not head.offset:
            return replace(head, cap=scale * half, offset=offset + scale * (1 - half))
    if inner.op in ("mul", "div"):  # a temperature, learned or for each token
        wide, narrow = inner.operands[
            :: -1 if inner.op == "mul" and inner.operands[0].cols == 1 else 1
        ]
        head = _head(wide, vocab, scale) if narrow.cols == 1 else None
        if head and not head.cap and not head.offset:
            return replace(head, x=apply(inner.op, head.x, narrow), offset=offset)
    return None


def _plain_logsumexp(x: Term, group: int) -> Term:
    largest = apply("max", terms.reduced("row_max", terms.detach(x), group), _LOWEST)
    odds = terms.sum_of(terms.exp(x - largest), group)
    is_empty = terms.equal(odds, 0)
    return terms.where(is_empty, -math.inf, largest + apply("log", odds + is_empty))


def _plain_pick(x: Term, ids: Term) -> Term:
    return terms.sum_of(terms.where(terms.equal(terms.column(x.cols), ids), x, 0.0), x.cols)


def fuse_heads(roots: Sequence[Term]) -> list[Term]:
    everything = terms.walk(roots)
    normalised = {x.operands[0] for x in everything if x.op == "logsumexp"}
    targets = {
        x.operands[0]: x.operands[1] for x in everything if x.op in ("pick", "cross_entropy")
    }

    def rule(old: Term, new: dict[Term, Term]) -> Term | None:
        if old.op not in ("logsumexp", "pick", "cross_entropy", "row_sum"):
            return None
        source = old.operands[0]
        logits = new[source]
        head = _head(logits, logits.cols) if old.cols == 1 and logits.space else None
        if old.op == "row_sum":
            is_linear = (
                head
                and not head.cap
                and head.weight.space
                and head.weight.space.count == head.vocab
            )
            if not (head and is_linear and source in normalised):
                return None
            return (
                terms.sum_of(head.x * terms.total(head.weight), head.x.cols)
                + head.offset * head.vocab
            )
        if old.op == "logsumexp":
            if not head or source not in targets or targets[source] not in new:
                return _plain_logsumexp(logits, old.detail)
            ids = apply("max", new[targets[source]], 0)
            return head.loss(ids) + head.logit(ids)
        ids = new[old.operands[1]]
        if not head:
            picked = _plain_pick(logits, ids)
            return (
                picked
                if old.op == "pick"
                else (_plain_logsumexp(logits, logits.cols) - picked) * (ids > -1)
            )
        if old.op == "cross_entropy" and source not in normalised:
            return head.loss(ids)
        # One run of the head serves the loss and the log of the sum, which every token needs.
        return (head.logit if old.op == "pick" else head.loss)(apply("max", ids, 0)) * (ids > -1)

    # The targets come first, since the log of the sum may be wanted before any loss.
    early = [ids for source, ids in targets.items() if source in normalised]
    return terms.rewritten([*early, *roots], rule)[len(early) :]
