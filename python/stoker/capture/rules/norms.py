"""Norms and softmaxes over channels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from stoker.capture import terms
from stoker.capture.program import Value
from stoker.capture.rules.groups import Dims, Groups
from stoker.capture.rules.table import rule
from stoker.capture.sheets import Sheet
from stoker.capture.terms import Term, apply, mean_of, sum_of

if TYPE_CHECKING:
    from stoker.capture.lowering import Lowering


def _with_gain(
    at: Lowering, groups: Groups, term: Term, gain: Value | None, bias: Value | None
) -> Sheet:
    term = term if gain is None else term * groups.row(at, gain)
    return groups.wide(term if bias is None else term + groups.row(at, bias))


@rule("rms_norm")
def _rms_norm(
    at: Lowering,
    x: Value,
    shape: Sequence[int],
    gain: Value | None = None,
    eps: float | None = None,
) -> Sheet:
    groups = Groups.of(at, x, range(-len(shape), 0))
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    scale = apply("rsqrt", mean_of(apply("square", groups.term), groups.size) + eps)
    return _with_gain(at, groups, groups.term * scale, gain, None)


@rule("layer_norm")
def _layer_norm(
    at: Lowering,
    x: Value,
    shape: Sequence[int],
    gain: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Sheet:
    """Both sums are of x itself, so a kernel takes them in one sweep."""
    groups = Groups.of(at, x, range(-len(shape), 0))
    centre = mean_of(groups.term, groups.size)
    variance = mean_of(apply("square", groups.term), groups.size) - apply("square", centre)
    rounding_error = terms.detach(apply("max", -variance, 0))
    term = (groups.term - centre) * apply("rsqrt", variance + rounding_error + eps)
    return _with_gain(at, groups, term, gain, bias)


@rule("softmax", "_softmax")
def _softmax(at: Lowering, x: Value, dim: int, _dtype: Any = None) -> Sheet:
    groups = Groups.of(at, x, dim)
    odds = terms.exp(groups.term - terms.reduced("row_max", terms.detach(groups.term), groups.size))
    return groups.wide(odds / sum_of(odds, groups.size))


@rule("log_softmax", "_log_softmax")
def _log_softmax(at: Lowering, x: Value, dim: int, _dtype: Any = None) -> Sheet:
    groups = Groups.of(at, x, dim)
    return groups.wide(groups.term - terms.reduced("logsumexp", groups.term, groups.size))


@rule("logsumexp")
def _logsumexp(at: Lowering, x: Value, dims: Dims, _keeps: bool = False) -> Sheet:
    groups = Groups.of(at, x, dims)
    return groups.narrow(terms.reduced("logsumexp", groups.term, groups.size)).reshaped(
        at.result.shape
    )
