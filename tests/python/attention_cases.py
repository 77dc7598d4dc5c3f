"""Shapes and a float64 truth for the PyTorch and JAX ops."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from stoker.attention.library import library_path
from stoker.errors import InputError

# bf16 keeps 8 bits: rounding the result gives about 2e-3, and the probabilities as much again.
MOST_ERROR = 6e-3


def library_is_built():
    try:
        return library_path().is_file()
    except InputError:
        return False


needs_library = pytest.mark.skipif(not library_is_built(), reason="built without CUDA")
needs_gpu = pytest.mark.skipif(
    not (library_is_built() and Path("/dev/nvidiactl").exists()), reason="no GPU"
)


class Case(NamedTuple):
    batch: int
    length: int
    heads: int
    kv_heads: int
    head_size: int
    left: int = -1
    scale: float | None = None
    key_size: int | None = None  # where q and k are narrower than v

    def options(self):
        return {"causal": True, "window_size": (self.left, 0), "softmax_scale": self.scale}

    def draw(self):
        """q, k, v and the output's gradient."""
        chance = np.random.default_rng(self.length)
        heads = (self.heads, self.kv_heads, self.kv_heads, self.heads)
        sizes = [self.key_size or self.head_size] * 2 + [self.head_size] * 2
        return [
            chance.standard_normal((self.batch, self.length, *last), np.float32)
            for last in zip(heads, sizes, strict=True)
        ]


CASES = [
    Case(1, 2048, 1, 1, 128, 1024),
    Case(2, 333, 6, 2, 128),
    Case(3, 200, 4, 1, 64, 17, 0.2),
    Case(1, 129, 2, 2, 96, 64),
    Case(2, 150, 4, 2, 64, 40, key_size=24),
]


def truth(case, q, k, v, d_out):
    """The output, and the gradients of q, k and v."""
    q, k, v, d_out = (np.asarray(x, np.float64).swapaxes(1, 2) for x in (q, k, v, d_out))
    group = case.heads // case.kv_heads
    k, v = k.repeat(group, 1), v.repeat(group, 1)
    scale = case.scale or q.shape[3] ** -0.5
    behind = np.arange(case.length)[:, None] - np.arange(case.length)
    visible = (behind >= 0) & ((behind <= case.left) | (case.left < 0))
    weights = np.exp(scale * q @ k.swapaxes(2, 3)) * visible
    weights /= weights.sum(-1, keepdims=True)
    out = weights @ v
    d_scores = scale * weights * (d_out @ v.swapaxes(2, 3) - (d_out * out).sum(-1, keepdims=True))
    d_k, d_v = (
        x.reshape(case.batch, case.kv_heads, group, case.length, -1).sum(2)
        for x in (d_scores.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ d_out)
    )
    return [x.swapaxes(1, 2) for x in (out, d_scores @ k, d_k, d_v)]


def assert_matches_truth(case, inputs, results):
    errors = [
        float(np.linalg.norm(np.asarray(ours, np.float64) - true) / np.linalg.norm(true))
        for ours, true in zip(results, truth(case, *inputs), strict=True)
    ]
    print(tuple(case), "relative errors of out, dq, dk, dv:", *(f"{e:.2e}" for e in errors))
    assert all(error < MOST_ERROR for error in errors)
