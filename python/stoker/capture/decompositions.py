"""Operators written with simpler ones, where PyTorch's own way would hide the tokens' axis.

Each gives NotImplemented for the cases that it leaves whole.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# Each tap of a window along the sequence is one more read of the activations.
_MOST_TAPS = 16
_MOST_STREAMS = 8


def _einsum(equation: str, operands: Sequence[Tensor], *, path: object = None) -> Any:
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow or len(operands) != 2:
        return NotImplemented
    x, y = operands
    of_x, of_y = inputs.split(",")
    if "..." in of_x:
        spare = "0123456789"[: x.dim() - len(of_x) + 3]
        of_x, of_y, result = (names.replace("...", spare) for names in (of_x, of_y, result))
    if (
        len(set(of_x)) != x.dim()
        or len(set(of_y)) != y.dim()
        or set(of_x) ^ set(of_y) > set(result)
    ):
        return NotImplemented
    sizes = dict(zip(of_x, x.shape, strict=True))
    summed = [name for name in of_x if name not in result]
    if any(sizes.setdefault(name, size) != size for name, size in zip(of_y, y.shape, strict=True)):
        return NotImplemented
    if any(name not in of_x or name not in of_y for name in set(of_x + of_y) - set(result)):
        return NotImplemented

    def arranged(tensor: Tensor, names: str, order: Sequence[str]) -> Tensor:
        moved = tensor.permute([names.index(name) for name in order if name in names])
        return moved.reshape([sizes[name] if name in names else 1 for name in order])

    shared = [name for name in result if name in of_x and name in of_y]
    left = [name for name in result if name not in of_y]
    right = [name for name in result if name not in of_x]
    depth, width = (math.prod(sizes[name] for name in names) for names in (summed, right))
    is_small = math.prod(sizes.values()) <= _MOST_STREAMS * max(x.numel(), y.numel())
    if is_small and depth <= _MOST_STREAMS and summed:
        order = [*summed, *result]
        return (arranged(x, of_x, order) * arranged(y, of_y, order)).sum(list(range(len(summed))))
    if not summed or not right or not left:
        order = [*result, *summed]
        product = arranged(x, of_x, order) * arranged(y, of_y, order)
        return product.sum(list(range(len(result), len(order)))) if summed else product
    rows = arranged(x, of_x, shared + left + summed).flatten(len(shared + left))
    columns = arranged(y, of_y, shared + summed + right)
    batch = [sizes[name] for name in shared] + [1] * (len(left) - 1) * bool(shared)
    product = rows @ columns.reshape(*batch, depth, width)
    names = "".join(shared + left + right)
    return arranged(product.reshape([sizes[name] for name in names]), names, result)


def _conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Any:
    outputs, inputs, taps = weight.shape
    if x.dim() != 3 or stride[0] != 1 or taps > _MOST_TAPS or isinstance(padding, str):
        return NotImplemented
    if inputs > 1 and groups > _MOST_STREAMS:
        return NotImplemented
    padded = functional.pad(x.transpose(1, 2), (0, 0, padding[0], padding[0]))

    def weighted(seen: Tensor, matrix: Tensor) -> Tensor:
        if groups == 1:
            return seen @ matrix.t()
        if inputs == 1:
            return seen.repeat_interleave(outputs // groups, -1) * matrix[:, 0]
        pairs = zip(seen.chunk(groups, -1), matrix.chunk(groups), strict=True)
        return torch.cat([part @ own.t() for part, own in pairs], -1)

    def convolved(first: int, end: int) -> Tensor:
        total = bias
        for tap in range(taps):
            seen = padded[:, first + tap * dilation[0] : end + tap * dilation[0]]
            part = weighted(seen, weight[:, :, tap])
            total = part if total is None else total + part
        assert total is not None
        return total

    # A causal convolution cuts off what is longer than the sequence, which then costs nothing.
    length = padded.size(1) - (taps - 1) * dilation[0]
    starts = range(0, length, x.size(2))
    pieces = [convolved(first, min(first + x.size(2), length)) for first in starts]
    return torch.cat(pieces, 1).transpose(1, 2)


def _tensordot(x: Tensor, y: Tensor, of_x: Sequence[int], of_y: Sequence[int]) -> Any:
    left, right = [*"abcdefgh"[: x.dim()]], [*"ijklmnop"[: y.dim()]]
    for one, other in zip(of_x, of_y, strict=True):
        right[other] = left[one]
    kept = [name for name in left + right if (name in left) != (name in right)]
    return _einsum("{},{}->{}".format(*map("".join, (left, right, kept))), [x, y])


def _triangle(keep: Callable[[Tensor, int], Tensor], x: Tensor, diagonal: int = 0) -> Tensor:
    dropped = ~keep(torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device), diagonal)
    return x.masked_fill(dropped, 0)


def _prod(x: Tensor, dim: int | None = None, keeps: bool = False, *, dtype: Any = None) -> Any:
    if dim is None or dtype or not x.is_floating_point() or not 1 < x.shape[dim] <= _MOST_STREAMS:
        return NotImplemented
    return functools.reduce(torch.mul, torch.split(x, 1, dim) if keeps else x.unbind(dim))


def _unfold(x: Tensor, dim: int, size: int, step: int) -> Any:
    if step != 1 or size > _MOST_TAPS:
        return NotImplemented
    return torch.stack([x.narrow(dim, tap, x.size(dim) - size + 1) for tap in range(size)], -1)


def _taps(
    x: Tensor, size: Sequence[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,)
) -> list[Tensor]:
    if list(stride or size) != [1] or padding[0] != 0 or size[0] > _MOST_TAPS:
        return []
    return [x.narrow(-1, tap, x.size(-1) - size[0] + 1) for tap in range(size[0])]


def _avg_pool1d(*args: Any) -> Any:
    taps = _taps(*args[:4])
    return functools.reduce(torch.add, taps) / len(taps) if taps else NotImplemented


def _max_pool1d(*args: Any) -> Any:
    """The first of equal elements gets the gradient."""
    taps = _taps(*args) if len(args) <= 4 else []
    return functools.reduce(lambda x, y: y.where(y > x, x), taps) if taps else NotImplemented


def _cosine_similarity(x: Tensor, y: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    if x.size(dim) != y.size(dim) or x.dim() != y.dim():
        return NotImplemented
    return (
        functional.normalize(x, dim=dim, eps=eps) * functional.normalize(y, dim=dim, eps=eps)
    ).sum(dim)


def _one_hot(ids: Tensor, classes: int = -1) -> Any:
    if classes < 0:
        return NotImplemented
    return (ids.unsqueeze(-1) == torch.arange(classes, device=ids.device)).long()


def _weight_norm(direction: Tensor, size: Tensor, dim: int = 0) -> Any:
    if dim != 0 or direction.dim() != 2:
        return NotImplemented
    return direction * (size * direction.square().sum(1, keepdim=True).rsqrt())


def _group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Any:
    if x.dim() != 2:
        return NotImplemented
    parts = torch.unflatten(x, 1, (groups, -1))
    result = functional.layer_norm(parts, parts.shape[-1:], eps=eps).flatten(1)
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()


def _huber_loss(x: Tensor, target: Tensor, reduction: int = 1, limit: float = 1) -> Tensor:
    size = (x - target).abs()
    return _reduced((size.square() / 2).where(size < limit, limit * (size - limit / 2)), reduction)


def _smooth_l1_loss(x: Tensor, target: Tensor, reduction: int = 1, limit: float = 1) -> Any:
    return _huber_loss(x, target, reduction, limit) / limit if limit else NotImplemented


def _binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Any = None, positive: Any = None, reduction: int = 1
) -> Any:
    gain = 1 if positive is None else 1 + (positive - 1) * target
    losses = (1 - target) * x - gain * functional.logsigmoid(x)
    return _reduced(losses if weight is None else losses * weight, reduction)


def _soft_cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Any = None,
    reduction: int = 1,
    _ignored: int = 0,
    smoothing: float = 0,
) -> Any:
    if not target.is_floating_point() or weight is not None or x.dim() < 2:
        return NotImplemented
    shares = target * (1 - smoothing) + smoothing / x.size(1)
    return _reduced(-(shares * x.log_softmax(1)).sum(1), reduction)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "einsum": _einsum,
    "conv1d": _conv1d,
    "tensordot": _tensordot,
    "tril": functools.partial(_triangle, torch.tril),
    "triu": functools.partial(_triangle, torch.triu),
    "prod": _prod,
    "unfold": _unfold,
    "avg_pool1d": _avg_pool1d,
    "group_norm": _group_norm,
    "glu": _glu,
    "max_pool1d": _max_pool1d,
    "cosine_similarity": _cosine_similarity,
    "one_hot": _one_hot,
    "_weight_norm": _weight_norm,
    "mse_loss": lambda x, target, reduction=1: _reduced((x - target).square(), reduction),
    "huber_loss": _huber_loss,
    "smooth_l1_loss": _smooth_l1_loss,
    "binary_cross_entropy_with_logits": _binary_cross_entropy_with_logits,
    "cross_entropy_loss": _soft_cross_entropy,
    "stack": lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
}
