"""FlashAttention's arguments, checked and turned into the kernels' own."""

import math
from collections.abc import Sequence

ALL_KEYS = 1 << 30


def scale_and_window(
    shapes: Sequence[Sequence[int]],
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
) -> tuple[float, int]:
    """`shapes` are those of q, k and v. Raises ValueError for what the kernels do not compute."""
    q, k, v = shapes
    if len(q) != 4 or len(k) != 4 or len(v) != 4 or tuple(k[:3]) != tuple(v[:3]):
        raise ValueError(
            "q must be (batch, length, heads, head size), and k and v both "
            f"(batch, length, KV heads, head size); they are {[tuple(s) for s in shapes]}"
        )
    if (q[0], q[1], q[3]) != (k[0], k[1], k[3]):
        raise ValueError(
            f"this is self-attention: q {tuple(q)} and k {tuple(k)} may differ only in their heads"
        )
    if k[3] > v[3]:
        raise ValueError(f"the heads of q and k ({k[3]}) may not be wider than those of v ({v[3]})")
    if k[2] < 1 or q[2] % k[2] != 0:
        raise ValueError(f"the {k[2]} KV heads must divide the {q[2]} query heads")
    left, right = window_size
    if not causal and right != 0:
        raise ValueError("stoker's attention is causal: pass causal=True, or window_size=(left, 0)")
    scale = 1 / math.sqrt(q[3]) if softmax_scale is None else float(softmax_scale)
    if not scale > 0:
        raise ValueError(f"softmax_scale must be above 0, not {softmax_scale}")
    return scale, ALL_KEYS if left < 0 else left
