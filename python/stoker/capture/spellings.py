"""Finds attention in a program, however it is spelt."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

from stoker.attention.arguments import ALL_KEYS
from stoker.capture.masks import HIDDEN
from stoker.capture.program import Op, Program, Value, replaced

aten: Any = torch.ops.aten

_UNCHANGED = {"to", "_to_copy", "type_as", "clone", "contiguous", "alias", "reshape", "flatten"}
_FLASH_EXTRAS = (
    "dropout_p",
    "softcap",
    "alibi_slopes",
    "attention_chunk",
    "k_new",
    "qv",
    "cu_seqlens_q",
    "seqused_k",
    "page_table",
    "rotary_cos",
    "q_descale",
    "cum_seq_q",
    "s_aux",
)


@dataclass(frozen=True)
class Attention:
    tensors: tuple[Value, Value, Value]  # queries, keys and values
    axes: tuple[str, str, str]  # the order of (b)atch, (h)ead, (t)ime and (c)hannel in each
    scale: float | None
    is_causal: bool
    window: int = ALL_KEYS
    mask: Value | None = None  # true where a key is seen, or what is added to the scores
    refusal: str = ""

    @property
    def length(self) -> int:
        return self.tensors[0].shape[self.axes[0].index("t")]


def is_flash_attention(target: object) -> bool:
    """FlashAttention's own op, in whichever namespace its build has put it."""
    is_op = isinstance(target, OpOverload | OpOverloadPacket)
    return is_op and str(target).split(".")[1] in ("_flash_attn_forward", "flash_attn_forward")


def is_attention(op: Op) -> bool:
    names = ("scaled_dot_product_attention", "stoker::attention")
    return op.name in names or is_flash_attention(op.target)


def find_attention(program: Program) -> dict[Op, Attention]:
    found = {}
    for op in list(program.ops):
        call = _from_op(op) if is_attention(op) else _written_out(program, op)
        if call and all(
            len(x.shape) == len(axes) for x, axes in zip(call.tensors, call.axes, strict=True)
        ):
            found[op] = call
    return found


def _from_op(op: Op) -> Attention:
    given, tensors = op.arguments(), (op.args[0], op.args[1], op.args[2])
    if op.name == "stoker::attention":
        return Attention(tensors, ("bthc",) * 3, given["scale"], True, given["window"])
    if op.name == "scaled_dot_product_attention":
        axes = "btc" if len(tensors[0].shape) == 3 else "bhtc"
        refusal = "it drops out some of its weights" if given["dropout_p"] else ""
        return Attention(
            tensors,
            (axes,) * 3,
            given["scale"],
            given["is_causal"],
            ALL_KEYS,
            given["attn_mask"],
            refusal,
        )
    sides = given.get("window_size") or [
        given.get(f"window_size_{side}", -1) for side in ("left", "right")
    ]
    extras = [name for name in _FLASH_EXTRAS if given.get(name)]
    return Attention(
        tensors,
        ("bthc",) * 3,
        given.get("softmax_scale"),
        bool(given.get("causal")) or sides[1] == 0,
        ALL_KEYS if sides[0] < 0 else sides[0],
        refusal=f"it uses {extras[0]}" if extras else "",
    )


def _changes_nothing(op: Op) -> bool:
    if op.name not in _UNCHANGED and (op.name != "permute" or op.args[1] != sorted(op.args[1])):
        return False
    old, new = op.args[0], op.results[0]
    return (old.shape, old.learns) == (new.shape, new.learns) and old.dtype.is_floating_point


def _source(value: Value) -> Op | None:
    """The operator that made the value, before any casts and copies."""
    while value.op and _changes_nothing(value.op):
        value = value.op.args[0]
    return value.op


def _number(x: Any) -> float | None:
    if isinstance(x, Value):
        return float(x.known) if x.known is not None and x.known.numel() == 1 else None
    return float(x)


def _written_out(program: Program, last: Op) -> Attention | None:
    """softmax(q @ k, scaled and masked) @ v."""
    if last.name not in ("matmul", "bmm") or not last.is_aten:
        return None
    weights, v = last.args
    op = _source(weights)
    if op is None or op.name != "softmax" or op.args[1] not in (-1, len(weights.shape) - 1):
        return None
    scale, steps = 1.0, []
    scores = op.args[0]
    while (op := _source(scores)) and op.name not in ("matmul", "bmm", "baddbmm"):
        same = [
            x
            for x in op.operands
            if x.shape == weights.shape and x.dtype.is_floating_point and x.known is None
        ]
        same = [x for x in same if x.learns == weights.learns]
        if not same or op.kwargs or op.name not in ("mul", "div", "add", "masked_fill", "where"):
            return None
        scores = max(same, key=lambda x: x.op is not None and x.op.name in ("matmul", "mul", "div"))
        if op.operands.count(scores) > 1:
            return None
        if op.name in ("masked_fill", "where"):
            filler = _number(op.args[1] if op.args[2] is scores else op.args[2])
            if filler is None or filler > HIDDEN:
                return None
        if op.name in ("mul", "div"):
            factor = _number(op.args[1] if op.args[0] is scores else op.args[0])
            if not factor or (op.name == "div" and op.args[0] is not scores):
                return None
            scale *= factor if op.name == "mul" else 1 / factor
        steps.append((op, scores))
    if (
        op is None
        or scale <= 0
        or scores.learns != weights.learns
        or weights.learns != last.results[0].learns
    ):
        return None

    # What those steps make of scores that are all zero is what they add.
    modes = replace(last.modes, autocast=None)
    shape = [1] * (len(weights.shape) - 2) + list(weights.shape[-2:])
    mask = program.call(modes, aten.zeros.default, shape, device=v.meta.device)
    if op.name == "baddbmm":
        if op.kwargs:
            return None
        mask = program.call(modes, aten.add.Tensor, mask, op.args[0])
    for step, old in reversed(steps):
        args = replaced(
            step.args, Value, {x: mask if x is old else x for x in step.operands}.__getitem__
        )
        mask = program.call(modes, step.target, *args)
    axes = ("btc", "bct", "btc") if len(weights.shape) == 3 else ("bhtc", "bhct", "bhtc")
    return Attention((op.args[-2], op.args[-1], v), axes, scale, False, ALL_KEYS, mask)
