"""Turns changes in place into new values, also for the tensors that share the changed memory."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from stoker.capture.program import Modes, Op, Program, Unsupported, Value, found_in, replaced
from stoker.capture.rules import RESHAPES
from stoker.capture.shapes import shares_memory

aten: Any = torch.ops.aten


@dataclass(eq=False)
class _Handle:
    """A tensor as the traced code holds it."""

    tensor: Tensor
    value: Value
    base: "_Handle | None" = None  # what it is a view of
    base_value: Value | None = None  # as it was when `value` was made


class Aliases:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._handles: dict[int, _Handle] = {}

    def hand_out(self, value: Value, operands: list[Tensor]) -> Tensor:
        """The tensor that stands for `value`, which an operator has just made from `operands`."""
        handle = _Handle(value.meta, value)
        for operand in operands:
            base = self._handle(operand)
            if base.value.meta is value.meta:
                return operand
            if shares_memory(value.meta, base.value.meta):
                handle.base, handle.base_value = base, base.value
        self._handles[id(value.meta)] = handle
        return value.meta

    def read(self, tensor: Tensor) -> Value:
        return self._current(self._handle(tensor))

    def write(self, tensor: Tensor, value: Value, modes: Modes) -> None:
        handle = self._handle(tensor)
        is_hidden = not modes.has_gradients
        while handle.base is not None:
            view = self._current(handle)
            assert view.op is not None
            is_hidden |= view.op.name == "detach"
            value = self._put_back(view, self._current(handle.base), value, modes)
            handle = handle.base
        if is_hidden and handle.value.learns:
            raise Unsupported("it changes a tensor in place without telling autograd")
        # Which later reshapes are views depends on the strides, and those do not change.
        value.meta = self._program.value_like(handle.tensor).meta
        value.learns &= not is_hidden
        if first := next((x for x in self._program.inputs if x.meta is handle.tensor), None):
            self._program.written[first] = value
        handle.value = value

    def _handle(self, tensor: Tensor) -> _Handle:
        if id(tensor) not in self._handles:
            if type(tensor) is not Tensor:
                raise Unsupported("one of its operands was made where the tracer cannot see")
            self._handles[id(tensor)] = _Handle(tensor, self._program.constant(tensor))
        return self._handles[id(tensor)]

    def _current(self, handle: _Handle) -> Value:
        """Makes a view again if its base has changed."""
        if handle.base is not None and (base := self._current(handle.base)) != handle.base_value:
            op = handle.value.op
            assert op is not None
            if not op.is_aten:
                raise Unsupported(f"the result of {op.name} shares memory with a changed tensor")
            args = replaced(op.args, Value, lambda x: base if x is handle.base_value else x)
            again = self._program.call(op.modes, op.target, *args, **op.kwargs)
            handle.value = found_in(again, Value)[op.results.index(handle.value)]
            handle.base_value = base
        return handle.value

    def _put_back(self, view: Value, base: Value, new: Value, modes: Modes) -> Value:
        """`base` with `new` in the place of `view`."""
        op = view.op
        assert op is not None

        def call(target: Any, *args: Any) -> Value:
            result: Value = self._program.call(replace(modes, autocast=None), target, *args)
            return result

        if op.name in (*RESHAPES, "alias", "detach"):
            return call(aten.reshape.default, new, base.shape)
        if op.name in ("transpose", "t"):
            return call(op.target, new, *op.args[1:])
        if op.name == "slice" and (given := op.arguments())["step"] > 1:
            dim, size = given["dim"], base.shape[given["dim"]]
            order = list(range(size))
            order[given["start"] : given["end"] : given["step"]] = range(
                size, size + new.shape[dim]
            )
            picks = self._program.constant(torch.tensor(order, device=base.meta.device))
            return call(
                aten.index_select.default, call(aten.cat.default, [base, new], dim), dim, picks
            )
        dim, first = _range_of(op, view, base)
        if op.name == "select":
            new = call(aten.unsqueeze.default, new, dim)
        before = call(aten.slice.Tensor, base, dim, 0, first)
        after = call(aten.slice.Tensor, base, dim, first + new.shape[dim])
        return call(aten.cat.default, [before, new, after], dim)


def _range_of(op: Op, view: Value, base: Value) -> tuple[int, int]:
    """The dimension in which a view is a run of its base, and where that starts."""
    given = op.arguments() if op.is_aten else {}
    if op.name == "select":
        return given["dim"] % len(base.shape), given["index"] % base.shape[given["dim"]]
    if op.name == "slice":
        return given["dim"], range(base.shape[given["dim"]])[given["start"] :].start
    if op.name in ("split", "chunk", "split_with_sizes"):
        earlier = op.results[: op.results.index(view)]
        return given["dim"], sum(part.shape[given["dim"]] for part in earlier)
    raise Unsupported(f"it changes the result of {op.name} in place")
