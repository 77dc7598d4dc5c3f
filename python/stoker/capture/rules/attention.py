"""Any of the spellings of attention, as the IR's op."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker.capture import terms
from stoker.capture.program import Unsupported, Value
from stoker.capture.sheets import Layout, Sheet
from stoker.capture.terms import Term

if TYPE_CHECKING:
    from stoker.capture.lowering import Lowering

_SIZES_OF_EVERY_CARD = (32, 64, 80, 96, 128, 256)


def _by_heads(at: Lowering, value: Value, axes: str) -> Sheet:
    """As (batch, time, head, channel)."""
    sheet = at.with_tokens_in(value, [axes.index("b"), axes.index("t")])
    if "h" not in axes:  # any heads are part of the batch
        batch = sheet.space.batch if sheet.space and sheet.mixed_dims else sheet.shape[0]
        if sheet.shape[0] % batch:
            raise Unsupported("it does not run along the batch's sequences")
        sheet = sheet.reshaped((batch, sheet.shape[0] // batch, *sheet.shape[1:]))
        axes = "bh" + axes[1:]
    return sheet.permuted([axes.index(axis) for axis in "bthc"])


def _without_repeats(k: Sheet, v: Sheet) -> list[Sheet]:
    """The kernels share keys among heads by themselves."""
    both = [np.broadcast_to(x.cols, (1, 1, *x.shape[2:]))[0, 0] for x in (k, v)]
    heads = np.unique(np.concatenate(both, 1), axis=0, return_inverse=True)[1].ravel()
    return [x.picked(2, np.arange(0, len(heads), terms.run_length(heads))) for x in (k, v)]


def _head_sizes(of_keys: int, of_values: int) -> tuple[int, int]:
    """What the two are padded to. The IR takes no keys that are wider than their values."""
    if of_keys == of_values or (of_keys < of_values and of_values in _SIZES_OF_EVERY_CARD):
        return of_keys, of_values
    wide = 1 << (max(32, of_keys, of_values) - 1).bit_length()
    return of_keys if of_keys < of_values else wide, wide


def _widened(x: Term, size: int, wide: int) -> Term:
    """With zeros after each head."""
    if size == wide:
        return x
    zeros = terms.spread(terms.number(0.0), wide - size)
    heads = (terms.take(x, np.arange(first, first + size)) for first in range(0, x.cols, size))
    return terms.concat([part for head in heads for part in (head, zeros)])


def _without_hidden(keys: Term, visible: Term) -> Term:
    """The mean of the visible keys so far stands in, since it cannot outscore them all."""
    seen = terms.detach(terms.where(visible, keys, 0.0))
    sums, count = (terms.make("scan_sum", [x], x.space, x.cols) for x in (seen, visible))
    return terms.where(visible, keys, sums / terms.apply("max", count, 1))


def attend(at: Lowering, *_: Any, **_options: Any) -> Sheet:
    call, keys = at.attentions[at.op], at.keys[at.op]
    if call.refusal or keys is None:
        raise Unsupported(call.refusal or "its mask is not causal, or it adds a bias to the scores")
    if any(value.is_weight for value in call.tensors):
        raise Unsupported("its queries, keys or values are weights")
    q, k, v = (_by_heads(at, *pair) for pair in zip(call.tensors, call.axes, strict=True))
    batch, length, _heads, size = q.shape
    if (
        k.shape[:3] != v.shape[:3]
        or (*k.shape[:2], k.shape[3]) != (batch, length, size)
        or q.shape[2] % k.shape[2]
    ):
        raise Unsupported("its queries, keys and values differ in more than their heads")
    space = q.space
    if space is None or space.batch != batch or any(x.cols.shape[:2] != (1, 1) for x in (q, k, v)):
        raise Unsupported("it does not run along the batch's sequences")
    layout = at.working_in(Layout.from_start(space, (batch, length, 1, 1)))
    key_size, wide = _head_sizes(size, v.shape[3])
    queries, shared_keys, values = (
        terms.on_tokens(_widened(layout.term(x, (1, 1, *x.shape[2:])), x.shape[3], to), space)
        for x, to in zip((q, *_without_repeats(k, v)), (key_size, key_size, wide), strict=True)
    )

    def per_token(value: Value) -> Term:
        if value.shape[0] not in (1, batch):
            raise Unsupported("its heads have masks of their own")
        rows = Layout(space, layout.rows[:, :, 0, 0])
        return terms.on_tokens(rows.term(at.beside(value, rows), (1, 1)), space)

    gain = math.sqrt(key_size / size) if call.scale is None else call.scale * math.sqrt(key_size)
    queries = queries if math.isclose(gain, 1, rel_tol=1e-7) else queries * gain
    first_keys = [] if keys.first is None else [per_token(keys.first)]
    detail = (wide, min(keys.window, space.length))

    def attention(k: Term, v: Term) -> Term:
        return terms.make(
            "attention", [queries, k, v, *first_keys], space, q.shape[2] * wide, detail
        )

    if keys.visible is None:
        result = attention(shared_keys, values)
    else:  # Hidden keys bring no value, and the share that the others got is divided out.
        visible = per_token(keys.visible)
        shared_keys = _without_hidden(shared_keys, visible)
        share = attention(shared_keys, terms.spread(visible, values.cols))
        result = attention(shared_keys, terms.where(visible, values, 0.0)) / terms.where(
            share > 0, share, 1.0
        )

    sheet = layout.sheet(result, (*q.shape[:3], wide), (1, 1, q.shape[2], wide))
    sheet = sheet.picked(3, np.arange(v.shape[3]))
    axes = call.axes[0] if "h" in call.axes[0] else "bhtc"
    return sheet.permuted(["bthc".index(axis) for axis in axes]).reshaped(at.result.shape)
