"""Operators written with simpler ones, where PyTorch's own way would hide the tokens' axis.

Each gives NotImplemented for the cases that it leaves whole.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# Each tap of a window along the sequence is one more read of the activations.
_MOST_TAPS = 16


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
    if not summed or not right or not left:
        order = [*result, *summed]
        product = arranged(x, of_x, order) * arranged(y, of_y, order)
        return product.sum(list(range(len(result), len(order)))) if summed else product
    depth, width = (math.prod(sizes[name] for name in names) for names in (summed, right))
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
    is_depthwise = inputs == 1 and outputs == groups
    if x.dim() != 3 or stride[0] != 1 or taps > _MOST_TAPS or isinstance(padding, str):
        return NotImplemented
    if groups != 1 and not is_depthwise:
        return NotImplemented
    padded = functional.pad(x.transpose(1, 2), (0, 0, padding[0], padding[0]))

    def convolved(first: int, end: int) -> Tensor:
        total = bias
        for tap in range(taps):
            seen = padded[:, first + tap * dilation[0] : end + tap * dilation[0]]
            part = seen * weight[:, 0, tap] if is_depthwise else seen @ weight[:, :, tap].t()
            total = part if total is None else total + part
        assert total is not None
        return total

    # A causal convolution cuts off what is longer than the sequence, which then costs nothing.
    length = padded.size(1) - (taps - 1) * dilation[0]
    starts = range(0, length, x.size(2))
    pieces = [convolved(first, min(first + x.size(2), length)) for first in starts]
    return torch.cat(pieces, 1).transpose(1, 2)


def _unfold(x: Tensor, dim: int, size: int, step: int) -> Any:
    if step != 1 or size > _MOST_TAPS:
        return NotImplemented
    return torch.stack([x.narrow(dim, tap, x.size(dim) - size + 1) for tap in range(size)], -1)


def _avg_pool1d(
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    *_: bool,
) -> Any:
    if list(stride or size) != [1] or padding[0] != 0 or size[0] > _MOST_TAPS:
        return NotImplemented
    taps = [x.narrow(-1, tap, x.size(-1) - size[0] + 1) for tap in range(size[0])]
    return sum(taps[1:], taps[0]) / size[0]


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


def _mse_loss(x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    errors = (x - target).square()
    return errors if reduction == 0 else errors.mean() if reduction == 1 else errors.sum()


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "einsum": _einsum,
    "conv1d": _conv1d,
    "unfold": _unfold,
    "avg_pool1d": _avg_pool1d,
    "group_norm": _group_norm,
    "glu": _glu,
    "mse_loss": _mse_loss,
    "stack": lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
}
