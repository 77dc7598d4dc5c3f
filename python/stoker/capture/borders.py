"""The PyTorch operators that turn a tensor into a region's matrix, and a matrix into a tensor."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from stoker.capture import terms
from stoker.capture.program import Modes, Op, Unsupported, Value
from stoker.capture.sheets import Layout, Shape, Sheet, counted, varying

BORDER = "border"

_HELD_AS = {
    **dict.fromkeys((torch.float32, torch.float16, torch.bool), torch.float32),
    **dict.fromkeys((torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8), torch.int64),
    torch.bfloat16: torch.bfloat16,
}


def held_as(dtype: torch.dtype) -> torch.dtype:
    if dtype not in _HELD_AS:
        raise Unsupported(f"it works on {dtype}")
    return _HELD_AS[dtype]


def placeholder(dtype: torch.dtype, learns: bool) -> Value:
    """A matrix that crosses a border. Its term knows its shape."""
    return Value(torch.empty((), dtype=dtype, device="meta"), learns=learns)


def _made_by(function: Callable[[Tensor], Tensor], operand: Value, result: Value) -> Op:
    return Op(function, (operand,), {}, Modes(), BORDER, [result])


def _row_numbers(layout: Layout, device: torch.device) -> Tensor | None:
    return None if layout.is_plain else torch.from_numpy(layout.rows.flatten()).to(device)


def imported(value: Value, layout: Layout, device: torch.device) -> Sheet:
    """`value` has a row for each token of the layout, or is broadcast to have that."""
    row_shape = layout.rows.shape
    shape = (1,) * (len(row_shape) - len(value.shape)) + value.shape
    col_shape = tuple(1 if rows > 1 else size for rows, size in zip(row_shape, shape, strict=True))
    order = varying(row_shape) + varying(col_shape)
    is_whole = all(shape[dim] == row_shape[dim] for dim in varying(row_shape))
    dtype = held_as(value.dtype)
    matrix = value
    if not (
        layout.is_plain
        and is_whole
        and order == sorted(order)
        and (dtype, device) == (value.dtype, value.meta.device)
    ):
        if layout.has_repeats:
            raise Unsupported("it pairs each token with several others")
        matrix = placeholder(dtype, value.learns)
        count = layout.space.count if layout.space else 1
        pack = functools.partial(
            _pack, row_shape, col_shape, _row_numbers(layout, device), count, dtype, device
        )
        matrix.op = _made_by(pack, value, matrix)
    term = terms.given(matrix, layout.space, math.prod(col_shape))
    return Sheet(shape, (term,), layout.space, layout.rows, counted(col_shape))


def _pack(
    row_shape: Shape,
    col_shape: Shape,
    rows: Tensor | None,
    count: int,
    dtype: torch.dtype,
    device: torch.device,
    tensor: Tensor,
) -> Tensor:
    whole = tensor.to(device, dtype).expand(np.broadcast_shapes(row_shape, col_shape))
    token_dims = varying(row_shape)
    matrix = whole.movedim(token_dims, list(range(len(token_dims)))).reshape(
        math.prod(row_shape), -1
    )
    return (
        matrix
        if rows is None
        else matrix.new_zeros(count, matrix.size(1)).index_copy(0, rows, matrix)
    )


def exported(value: Value, sheet: Sheet) -> tuple[Op, terms.Term]:
    """An operator that makes `value` from its one operand, and the term that this stands for."""
    layout = Layout.of([sheet])
    term = layout.term(sheet, sheet.cols.shape)
    if not term.sees_tokens or term.op == "input":
        raise Unsupported("no region has tokens for it")
    if layout.space is not None:
        term = terms.on_tokens(term, layout.space)
    dtype = (
        torch.int64
        if term.is_int
        else torch.bfloat16
        if value.dtype == torch.bfloat16
        else torch.float32
    )
    rows = _row_numbers(layout, value.meta.device)
    like = (value.shape, value.meta.stride(), value.dtype, value.learns)
    unpack = functools.partial(_unpack, layout.rows.shape, sheet.cols.shape, rows, *like)
    return _made_by(unpack, placeholder(dtype, term.learns), value), term


def _unpack(
    row_shape: Shape,
    col_shape: Shape,
    rows: Tensor | None,
    shape: Shape,
    strides: Shape,
    dtype: torch.dtype,
    learns: bool,
    matrix: Tensor,
) -> Tensor:
    matrix = matrix if learns else matrix.detach()
    matrix = matrix if rows is None else matrix.index_select(0, rows)
    token_dims = varying(row_shape)
    others = [size for dim, size in enumerate(col_shape) if dim not in token_dims]
    tensor = matrix.view([row_shape[dim] for dim in token_dims] + others)
    if token_dims != list(range(len(token_dims))):
        tensor = tensor.movedim(list(range(len(token_dims))), token_dims)
    tensor = tensor.to(dtype) if tensor.shape == shape else tensor.to(dtype).expand(shape)
    # The user's code may view the result in ways that only PyTorch's strides allow.
    if any(tensor.stride(dim) != strides[dim] for dim in varying(shape)):
        return torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device).copy_(tensor)
    return tensor
