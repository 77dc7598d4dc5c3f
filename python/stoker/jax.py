"""stoker's attention for JAX, through XLA's foreign function interface."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stoker.attention import xla
from stoker.attention.arguments import scale_and_window

__all__ = ["flash_attn_func"]


class _Options(NamedTuple):
    scale: float
    window: int
    deterministic: bool


def flash_attn_func(
    q: Array,
    k: Array,
    v: Array,
    *,
    softmax_scale: float | None = None,
    causal: bool = True,
    window_size: Sequence[int] = (-1, -1),
    deterministic: bool = False,
) -> Array:
    """As stoker.torch.flash_attn_func. The keyword arguments must be static under `jit`."""
    scale, window = scale_and_window(
        (q.shape, k.shape, v.shape), softmax_scale, causal, window_size
    )
    if any(array.dtype != jnp.bfloat16 for array in (q, k, v)):
        raise ValueError(f"q, k and v must be bfloat16, not {q.dtype}, {k.dtype} and {v.dtype}")
    if missing := v.shape[3] - q.shape[3]:
        q, k = (jnp.pad(x, [(0, 0)] * 3 + [(0, missing)]) for x in (q, k))
    if q.size == 0:
        return jnp.zeros_like(q)
    xla.register_handlers()
    return _attention(_Options(scale, min(window, q.shape[1]), deterministic), q, k, v)


def _run(
    handler: str, results: Sequence[jax.ShapeDtypeStruct], options: _Options, *arrays: Array
) -> Sequence[Array]:
    return jax.ffi.ffi_call(handler, results, vmap_method="sequential")(
        *arrays,
        scale=np.float64(options.scale),
        window=np.int64(options.window),
        deterministic=np.bool_(options.deterministic),
    )


def _like(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(options: _Options, q: Array, k: Array, v: Array) -> Array:
    return _forward(options, q, k, v)[0]


def _forward(options: _Options, q: Array, k: Array, v: Array) -> tuple[Array, tuple[Array, ...]]:
    batch, length, heads, _ = q.shape
    sums = jax.ShapeDtypeStruct((batch, heads, length), jnp.float32)
    out, log_sum_exp = _run(xla.FORWARD, [_like(q), sums], options, q, k, v)
    return out, (q, k, v, out, log_sum_exp)


def _backward(options: _Options, saved: tuple[Array, ...], d_out: Array) -> tuple[Array, ...]:
    return tuple(_run(xla.BACKWARD, [_like(array) for array in saved[:3]], options, *saved, d_out))


_attention.defvjp(_forward, _backward)
