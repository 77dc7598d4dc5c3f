"""Cross-entropy and its parts. `heads.py` later finds those that follow from a matmul."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stoker.capture import terms
from stoker.capture.program import Unsupported, Value
from stoker.capture.rules.groups import Groups
from stoker.capture.rules.table import rule
from stoker.capture.sheets import Layout, Sheet, counted
from stoker.capture.terms import Term

if TYPE_CHECKING:
    from stoker.capture.lowering import Lowering

_NONE, _MEAN = 0, 1


def _pick(x: Term, index: Term) -> Term:
    """Each row's element in the column `index`, or 0 if that is negative."""
    if (
        x.op == "sub"
        and x.operands[1].op == "logsumexp"
        and x.operands[1].operands[0] is x.operands[0]
    ):
        return -terms.make("cross_entropy", [x.operands[0], index], index.space, 1)
    return terms.make("pick", [x, index], index.space, 1)


def _classes(at: Lowering, x: Value, dim: int) -> Groups:
    groups = Groups.of(at, x, dim)
    space = groups.layout.space
    if groups.term.cols != groups.size or space is None or not space.is_tokens:
        raise Unsupported("it needs one row of scores for each token")
    return groups


def _targets(at: Lowering, targets: Value, layout: Layout) -> Term:
    sheet = at.beside(targets, layout)
    if sheet.cols.size != 1 or layout.space is None:
        raise Unsupported("it picks several elements for each token")
    return terms.on_tokens(terms.to_index(layout.term(sheet, sheet.cols.shape)), layout.space)


@rule("gather")
def _gather(at: Lowering, x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Sheet:
    groups = _classes(at, x, dim)
    if index.meta.numel() * groups.size != x.meta.numel() or index.shape[dim] != 1:
        raise Unsupported("it picks several elements for each token")
    return groups.narrow(_pick(groups.term, _targets(at, index, groups.layout)))


@rule("cross_entropy_loss", "nll_loss_nd", "nll_loss")
def _cross_entropy(
    at: Lowering,
    x: Value,
    targets: Value,
    class_weights: Value | None = None,
    reduction: int = _MEAN,
    ignored: int = -100,
    smoothing: float = 0,
) -> Sheet:
    if targets.dtype.is_floating_point or len(x.shape) < 2 or (smoothing and class_weights):
        raise Unsupported("stoker has no rule for these arguments")
    groups = _classes(at, x, 1)
    layout = Layout(groups.layout.space, groups.layout.rows.squeeze(1))
    ids = _targets(at, targets, layout)
    if ignored >= 0:
        ids = terms.where(terms.equal(ids, ignored), -1, ids)
    if layout.covered:
        ids = terms.where(layout.covered, ids, -1)
    weights = ids > -1

    if at.op.name != "cross_entropy_loss":
        losses = -_pick(groups.term, ids)
    else:
        losses = terms.make("cross_entropy", [groups.term, ids], layout.space, 1)
    if smoothing:
        even = terms.reduced("logsumexp", groups.term, groups.size) - terms.mean_of(
            groups.term, groups.size
        )
        losses = losses * (1 - smoothing) + even * weights * smoothing
    if class_weights is not None:
        row = at.sheet(class_weights)
        weights = _pick(layout.term(row, class_weights.shape), ids)
        losses = losses * weights

    if reduction == _NONE:
        return layout.sheet(losses, targets.shape, (1,) * len(targets.shape))
    layout.require_whole_batch()
    loss = terms.total(losses) / terms.total(weights) if reduction == _MEAN else terms.total(losses)
    return Sheet((), (loss,), None, counted(()), counted(()))
