"""A forward pass as a list of PyTorch's own operators, none of which changes a tensor in place."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx.node import map_aggregate

from stoker.capture.shapes import AutocastOfParts, Form, Shapes

Node = TypeVar("Node")

# These read only the shape and type of their operand.
_SHAPED_LIKE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}


class Unsupported(Exception):
    """The compiler cannot do something, so PyTorch will. The message says why."""


@dataclass(frozen=True)
class Place:
    """Where in the user's code something was computed."""

    file: str = ""
    line: int = 0
    layer: int = -1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "an unknown line"


@dataclass(frozen=True)
class Modes:
    """PyTorch's state when an operator was called."""

    place: Place = Place()
    has_gradients: bool = True
    device_type: str = "cpu"
    autocast: torch.dtype | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        with (
            torch.autocast(self.device_type, self.autocast, self.autocast is not None, False),
            torch.set_grad_enabled(self.has_gradients),
        ):
            yield


@dataclass(eq=False)
class Value:
    """A tensor that is made once."""

    meta: Tensor  # has the shape, strides, type and device, and no data
    op: "Op | None" = None
    known: Tensor | None = None  # the data, if it is the same in every call
    learns: bool = False
    is_weight: bool = False  # it follows from parameters and buffers alone

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.meta.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.meta.dtype


@dataclass(eq=False)
class Op:
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    modes: Modes
    name: str
    results: list[Value] = field(default_factory=list)

    @property
    def operands(self) -> list[Value]:
        return found_in((self.args, self.kwargs), Value)

    @property
    def is_aten(self) -> bool:
        return isinstance(self.target, OpOverload) and self.target.namespace == "aten"

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in getattr(self.target, "tags", ())

    def arguments(self) -> dict[str, Any]:
        """Each argument by its name in the operator's schema."""
        assert isinstance(self.target, OpOverload)
        schema = self.target._schema.arguments
        given = {entry.name: value for entry, value in zip(schema, self.args, strict=False)}
        return {entry.name: entry.default_value for entry in schema} | given | self.kwargs

    def run(self, tensor_of: Callable[[Value], Tensor]) -> Any:
        args, kwargs = replaced((self.args, self.kwargs), Value, tensor_of)
        with self.modes.applied():
            return self.target(*args, **kwargs)


def replaced(tree: Any, kind: type[Node], change: Callable[[Node], Any]) -> Any:
    """Nested tuples, lists and dicts, with each leaf of one kind changed."""
    return map_aggregate(tree, lambda leaf: change(leaf) if isinstance(leaf, kind) else leaf)


def found_in(tree: Any, kind: type[Node]) -> list[Node]:
    found: list[Node] = []
    replaced(tree, kind, found.append)
    return found


def in_order(roots: Iterable[Node], needs: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """The roots and all that they need, each after its needs. Models are too deep to recurse on."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((need, False) for need in reversed(needs(node)))
    return order


def name_of(target: Callable[..., Any]) -> str:
    if not isinstance(target, OpOverload):
        return str(getattr(target, "__qualname__", None) or getattr(target, "__name__", target))
    name = target._schema.name
    return str(name.removeprefix("aten::"))


class Program:
    """Operators whose operands are all known are run at once, which folds masks and tables."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.inputs: list[Value] = []
        self.ops: list[Op] = []
        self.outputs: Any = ()
        self.effects: list[Op] = []  # these run even if nothing reads their results
        self.written: dict[Value, Value] = {}  # the inputs that it changes, with their new contents
        self._shapes = Shapes()

    @property
    def results(self) -> list[Value]:
        return found_in(self.outputs, Value) + list(self.written.values())

    def value_like(self, tensor: Tensor) -> Value:
        return Value(self._shapes.fake(Form.of(tensor)))

    def constant(self, tensor: Tensor) -> Value:
        value = self.value_like(tensor)
        value.known, value.is_weight = tensor, True
        return value

    def call(self, modes: Modes, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Records the call, and gives its results with Values in place of tensors."""
        op = Op(target, args, kwargs, modes, name_of(target))
        # The text tells 1 from 1.0, which give different types.
        forms = repr(replaced((args, kwargs), Value, lambda value: Form.of(value.meta)))
        metas = self._shapes.results(
            lambda: _run_on_fakes(op),
            [value.meta for value in op.operands],
            (target, modes.autocast, forms) if op.is_aten else None,
        )
        results = replaced(metas, Tensor, lambda meta: Value(meta, op))
        op.results = found_in(results, Value)
        self.ops.append(op)

        operands = [] if op.name in _SHAPED_LIKE else op.operands
        learns = isinstance(target, torch.nn.Module) or any(value.learns for value in operands)
        is_fixed = op.is_aten and not op.is_random
        for result in op.results:
            is_smooth = result.dtype.is_floating_point or result.dtype.is_complex
            result.learns = learns and is_smooth and modes.has_gradients and op.name != "detach"
            result.is_weight = is_fixed and all(value.is_weight for value in operands)
        if is_fixed and all(value.known is not None for value in operands):
            for result, data in zip(op.results, found_in(op.run(_data), Tensor), strict=True):
                result.known = data
        return results


def _run_on_fakes(op: Op) -> Any:
    kind, dtype = op.modes.device_type, op.modes.autocast
    with AutocastOfParts(kind, dtype) if dtype and op.is_aten else nullcontext():
        return op.run(lambda value: value.meta)


def _data(value: Value) -> Tensor:
    if value.known is not None:
        return value.known
    return torch.empty((), dtype=value.dtype, device=value.meta.device).expand(value.shape)
