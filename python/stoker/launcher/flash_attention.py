"""The functions of FlashAttention 2 and 3 that training scripts call, on any device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import stoker.torch

_EVERY_KEY = (-1, -1)
# These only tune FlashAttention's own kernels.
_IGNORED = ("deterministic", "num_splits", "pack_gqa", "sm_margin")


def _refuse(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _IGNORED and (isinstance(value, Tensor) or value):
            raise NotImplementedError(f"stoker's stand-in for FlashAttention has no {name}")


def _in_pytorch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    causal: bool,
    window: Sequence[int],
    dropout: float = 0,
    key_counts: Tensor | None = None,
) -> Tensor:
    """The last query lines up with the last key."""
    keys = torch.arange(k.size(1), device=q.device)
    ends = k.size(1) if key_counts is None else key_counts.view(-1, 1, 1, 1)
    distance = torch.arange(-q.size(1), 0, device=q.device)[:, None] + ends - keys
    left, right = window[0], 0 if causal else window[1]
    seen = (keys < ends) & ((distance <= left) | (left < 0)) & ((distance >= -right) | (right < 0))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return (
        functional.scaled_dot_product_attention(
            q, k, v, seen, dropout, scale=scale, enable_gqa=q.size(1) != k.size(1)
        )
        .transpose(1, 2)
        .contiguous()
    )


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = _EVERY_KEY,
    **options: Any,
) -> Tensor:
    _refuse(options)
    is_plain = (causal or window_size[1] == 0) and not dropout_p and k.shape == v.shape
    if is_plain and q.is_cuda and q.dtype == torch.bfloat16 and q.size(1) == k.size(1):
        return stoker.torch.flash_attn_func(
            q,
            k.to(q.dtype),
            v.to(q.dtype),
            softmax_scale=softmax_scale,
            window_size=window_size,
            deterministic=options.get("deterministic", False),
        )
    return _in_pytorch(
        q, k.to(q.dtype), v.to(q.dtype), softmax_scale, causal, window_size, dropout_p
    )


def flash_attn_3_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    **options: Any,
) -> Tensor:
    """Version 3 has no dropout among its arguments."""
    return flash_attn_func(q, k, v, 0.0, softmax_scale, causal, **options)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Tensor:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Tensor:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    cache_seqlens: Tensor | int | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = _EVERY_KEY,
    **options: Any,
) -> Tensor:
    """Appends k and v to the caches, in place, and attends to what those then hold."""
    _refuse(options)
    filled = k_cache.size(1) if cache_seqlens is None else cache_seqlens
    counts = torch.as_tensor(filled, device=q.device).long().expand(q.size(0))
    if k is not None and v is not None:
        sequences = torch.arange(q.size(0), device=q.device)[:, None]
        places = counts[:, None] + torch.arange(k.size(1), device=q.device)
        k_cache[sequences, places], v_cache[sequences, places] = k.to(k_cache), v.to(v_cache)
        counts = counts + k.size(1)
    is_filled = (torch.arange(k_cache.size(1), device=q.device) < counts[:, None])[..., None, None]
    keys, values = (
        cache.where(is_filled, 0).to(q) for cache in (k_cache, v_cache)
    )  # the rest may be NaN
    return _in_pytorch(q, keys, values, softmax_scale, causal, window_size, key_counts=counts)
