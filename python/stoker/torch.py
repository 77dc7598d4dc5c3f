"""For PyTorch: stoker's attention, which is called as FlashAttention-3 is, and its optimizers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stoker.attention.arguments import scale_and_window
from stoker.attention.library import Call, HeadTensor

if TYPE_CHECKING:
    from stoker.optimizers import AdamW, Muon
else:

    def __getattr__(name: str) -> object:
        """The optimizers load the engine, which attention does without."""
        if name not in __all__:
            raise AttributeError(f"module 'stoker.torch' has no attribute '{name}'")
        from stoker import optimizers

        return getattr(optimizers, name)


__all__ = ["AdamW", "Muon", "flash_attn_func"]

_ALIGNMENT_BYTES = 16


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = True,
    window_size: Sequence[int] = (-1, -1),
    deterministic: bool = False,
) -> Tensor:
    """Causal self-attention of bf16 (batch, length, heads, head size) tensors on one GPU.

    k and v may have fewer heads than q, and q and k narrower ones than v. With
    `window_size=(left, 0)`, query i sees keys i - left to i; a negative `left` means all earlier
    keys.
    """
    scale, window = scale_and_window(
        (q.shape, k.shape, v.shape), softmax_scale, causal, window_size
    )
    for tensor in (q, k, v):
        if tensor.dtype != torch.bfloat16 or tensor.device != q.device or tensor.is_cpu:
            raise ValueError(
                f"q, k and v must be bfloat16 on one GPU; one is {tensor.dtype} on {tensor.device}"
            )
    out: Tensor = _forward(q, k, v, scale, window, deterministic)[0]
    return out


def _addressable(tensor: Tensor) -> Tensor:
    """The tensor itself if the kernels can read it in place, as a slice of a packed QKV."""
    *outer, channel_stride = tensor.stride()
    steps = [
        stride * tensor.itemsize
        for stride, size in zip(outer, tensor.shape[:3], strict=True)
        if size > 1
    ]
    if channel_stride == 1 and all(
        step > 0 and step % _ALIGNMENT_BYTES == 0 for step in (*steps, tensor.data_ptr())
    ):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _as_wide_as(v: Tensor, *tensors: Tensor) -> list[Tensor]:
    """With zeros after each head, since the library's calls have one head size."""
    missing = v.size(3) - tensors[0].size(3)
    return [torch.nn.functional.pad(x, (0, missing)) if missing else x for x in tensors]


def _view(tensor: Tensor) -> HeadTensor:
    # PyTorch leaves the stride of a dimension of size one arbitrary, and cuDNN reads the layout
    # from the strides' order.
    strides = list(tensor.stride()[:3])
    extent = tensor.shape[3]
    for i in (2, 1, 0):
        if tensor.shape[i] == 1:
            strides[i] = extent
        extent = max(extent, strides[i] * tensor.shape[i])
    return HeadTensor(tensor.data_ptr(), *strides)


def _call(
    tensors: Sequence[Tensor], log_sum_exp: Tensor, scale: float, window: int, deterministic: bool
) -> Call:
    q, k, *_ = tensors
    batch, length, heads, head_size = q.shape
    return Call(
        q.device.index,
        torch.cuda.current_stream(q.device).cuda_stream,
        *(batch, length, heads, k.shape[2], head_size, min(window, length), deterministic),
        scale,
        log_sum_exp.data_ptr(),
        *map(_view, tensors),
    )


def _forward_results(q: Tensor, _k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, length, heads, _head_size = q.shape
    out = q.new_empty((batch, length, heads, v.shape[3]))
    return out, q.new_empty((batch, heads, length), dtype=torch.float32)


def _backward_results(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@torch.library.custom_op("stoker::attention", mutates_args=(), device_types="cuda")
def _forward(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, deterministic: bool
) -> tuple[Tensor, Tensor]:
    q, k = _as_wide_as(v, q, k)
    out, log_sum_exp = _forward_results(q, k, v)
    if q.numel() > 0:
        tensors = [*map(_addressable, (q, k, v)), out]
        with torch.cuda.device(q.device):
            _call(tensors, log_sum_exp, scale, window, deterministic).run("forward")
    return out, log_sum_exp


@torch.library.custom_op("stoker::attention_backward", mutates_args=(), device_types="cuda")
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sum_exp: Tensor,
    d_out: Tensor,
    scale: float,
    window: int,
    deterministic: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    key_size = q.size(3)
    q, k = _as_wide_as(v, q, k)
    d_q, d_k, d_v = _backward_results(q, k, v)
    if q.numel() > 0:
        tensors = [*map(_addressable, (q, k, v, out, d_out)), d_q, d_k, d_v]
        log_sum_exp = log_sum_exp.contiguous()
        deterministic |= torch.are_deterministic_algorithms_enabled()
        with torch.cuda.device(q.device):
            call = _call(tensors, log_sum_exp, scale, window, deterministic)
            call.run("size_workspace")
            workspace = q.new_empty(call.workspace_bytes, dtype=torch.uint8)
            call.workspace = workspace.data_ptr()
            call.run("backward")
    return d_q[..., :key_size].contiguous(), d_k[..., :key_size].contiguous(), d_v


def _remember(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[3:]


def _differentiate(ctx: Any, d_out: Tensor, _d_log_sum_exp: None) -> tuple[Tensor | None, ...]:
    return *_backward(*ctx.saved_tensors, d_out, *ctx.options), None, None, None


_forward.register_fake(_forward_results)
_backward.register_fake(_backward_results)
_forward.register_autograd(_differentiate, setup_context=_remember)
