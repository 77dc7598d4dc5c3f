"""Applies the rules to a program's operators. Those that no rule can handle stay with PyTorch.

Work on tokens is lowered in order. Work on weights alone is lowered when something needs it,
because only that shows whether it is a row of gains, a matrix, or a table by position.
"""

import contextlib
import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from stoker.capture import borders, terms
from stoker.capture.masks import Keys
from stoker.capture.program import Op, Program, Unsupported, Value, in_order
from stoker.capture.rules import MOVES, RESHAPES, rule_for
from stoker.capture.sheets import Layout, Shape, Sheet, counted, only, unbroadcast, varying
from stoker.capture.spellings import Attention
from stoker.capture.terms import Array, Space, Term

_WIDEST_ROW = 1 << 16
_LARGEST_TABLE = 1 << 24


class Weights(enum.Enum):
    AS_ROW = enum.auto()
    AS_MATRIX = enum.auto()


# None is for work on tokens, and a Space for tables that are read at its positions.
Mode: TypeAlias = Weights | Space | None


class Lowering:
    def __init__(
        self, program: Program, attentions: Mapping[Op, Attention], keys: Mapping[Op, Keys | None]
    ) -> None:
        self.program = program
        self.attentions = attentions
        self.keys = keys
        self.computed: dict[Value, Sheet] = {}
        self.refusals: dict[Op, str] = {}
        self.op: Op
        self.mode: Mode = None
        self._spaces: list[Space] = []
        self._guessed: dict[Value, Sheet] = {}
        self._imports: dict[Any, Sheet] = {}
        self._weights: dict[tuple[Value, Mode], Sheet] = {}
        self._numbers: dict[Value, Array] = {}

    def run(self) -> None:
        program = self.program
        roots = program.results
        live = set(in_order([x.op for x in roots if x.op] + program.effects, self._needs))
        read = set(roots).union(*(op.operands for op in live))
        for op in program.ops:
            if op not in live or all(result.is_weight for result in op.results):
                continue
            # Nothing is gained by taking over a view, or a number for each sequence.
            few = max((space.batch for space in self._spaces), default=1)
            is_cheap = op.name in MOVES or all(
                x.meta.numel() <= few for x in op.operands + op.results
            )
            if is_cheap and not self._reads_lowered(op):
                continue
            try:
                sheets = self._apply(op, None)
                if read.intersection(op.results[len(sheets) :]):
                    raise Unsupported("stoker cannot compute one of its results")
                self.computed.update(zip(op.results, sheets, strict=False))
            except Unsupported as refusal:
                self.refusals[op] = str(refusal)

    def _needs(self, op: Op) -> list[Op]:
        operands = self.attentions[op].tensors if op in self.attentions else op.operands
        return [value.op for value in operands if value.op and value.known is None]

    def _apply(self, op: Op, mode: Mode) -> list[Sheet]:
        rule = rule_for(op, op in self.attentions)
        if rule is None:
            raise Unsupported("stoker has no rule for it")
        for result in op.results:
            borders.held_as(result.dtype)
            if result.meta.device != self.program.device or not result.meta.numel():
                raise Unsupported("its result is empty or on another device")
        scope = terms.scope()
        before = getattr(self, "op", op), self.mode, scope.place, scope.covered
        self.op, self.mode, scope.place, scope.covered = op, mode, op.modes.place, None
        scope.is_coarse |= op.modes.autocast is not None
        try:
            made = rule(self, *op.args, **op.kwargs)
            sheets = made if isinstance(made, list) else [made]
            pairs = zip(sheets, op.results, strict=False)
            return [sheet if result.learns else sheet.detached() for sheet, result in pairs]
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            # Rules take the arguments that they know, and every version of PyTorch adds some.
            raise Unsupported(f"stoker has no rule for these arguments ({error})") from error
        finally:
            self.op, self.mode, scope.place, scope.covered = before

    def call(self, target: Callable[..., Any], *args: Any) -> Value:
        """For rules that are written with other operators."""
        value: Value = self.program.call(self.op.modes, target, *args)
        assert value.op is not None
        if not value.is_weight and (value.op.name not in MOVES or self._reads_lowered(value.op)):
            (self.computed[value],) = self._apply(value.op, None)
        return value

    def _reads_lowered(self, op: Op) -> bool:
        return any(map(self._lowered, op.operands))

    @property
    def result(self) -> Value:
        return self.op.results[0]

    def _lowered(self, value: Value) -> Sheet | None:
        return self.computed.get(value) or self._guessed.get(value)

    def sheet(self, value: Value, channels: int | None = None) -> Sheet:
        """`channels` counts the last dimensions that should not be taken for tokens."""
        if value.is_weight:
            return self._weight(value, self.mode or Weights.AS_ROW)
        return self._lowered(value) or self.with_tokens_in(value, self._token_dims(value, channels))

    def with_tokens_in(self, value: Value, dims: Sequence[int]) -> Sheet:
        """The dimensions of the batch and the sequence count only if PyTorch makes the value."""
        if value not in self.computed:
            sizes = [1, 1, *(value.shape[dim] for dim in dims)]
            space = Space(sizes[-2], sizes[-1])
            if len(dims) == 1:
                space = next((x for x in self._spaces if x.count == space.count), space)
            self.assume(
                value, self._imported(value, Layout(space, counted(only(value.shape, dims))))
            )
        return self.computed.get(value) or self._guessed[value]

    def layout_like(self, value: Value) -> Layout:
        """For a tensor that is made from nothing, if it has the shape of some tokens."""
        for space in self._spaces:
            if dims := _dims_of(space, value.shape):
                return Layout(space, counted(only(value.shape, dims)))
        raise Unsupported("its result does not have a row for each token")

    def assume(self, value: Value, sheet: Sheet) -> None:
        self._guessed[value] = sheet
        if sheet.space and sheet.space not in self._spaces:
            self._spaces.append(sheet.space)

    def _token_dims(self, value: Value, channels: int | None) -> list[int]:
        """A guess. A wrong one only leaves more to PyTorch."""
        shape = value.shape[: len(value.shape) - (channels or 0)]
        for space in self._spaces:
            if dims := _dims_of(space, shape):
                return dims
        if channels is None and value.dtype.is_floating_point and len(shape) > 1:
            shape = shape[:-1]
        return list(range(min(len(shape), 2)))

    def _imported(self, value: Value, layout: Layout) -> Sheet:
        key = (value, layout.space, layout.rows.shape, layout.is_plain or layout.rows.tobytes())
        if key not in self._imports:
            if not value.meta.numel():
                raise Unsupported("one of its operands is empty")
            self._imports[key] = borders.imported(value, layout, self.program.device)
        return self._imports[key]

    def together(self, values: Sequence[Value]) -> tuple[Layout, list[Sheet]]:
        """Values that broadcast against each other, with the rows in which they meet."""
        rank = max(len(value.shape) for value in values)
        leading = list(values)
        if self.mode is None:
            leading = [value for value in values if value in self.computed]
            loose = [
                x
                for x in values
                if not x.is_weight and x not in self.computed and x.meta.numel() > 1
            ]
            if loose and not any(self.computed[value].space for value in leading):
                leading.append(max(loose, key=lambda value: value.meta.numel()))
            leading = leading or [value for value in values if not value.is_weight]
        if not leading:
            raise Unsupported("none of its operands has a row for each token")
        sheets = {value: self.sheet(value).with_rank(rank) for value in leading}
        layout = self.working_in(Layout.of(list(sheets.values())))
        return layout, [sheets.get(value) or self.beside(value, layout) for value in values]

    def working_in(self, layout: Layout) -> Layout:
        terms.scope().covered = layout.covered
        return layout

    def beside(self, value: Value, layout: Layout) -> Sheet:
        """A value that is broadcast against a tensor with this layout."""
        rank = layout.rows.ndim
        if value in self.computed:
            return self.computed[value].with_rank(rank)
        if value.known is not None:
            with contextlib.suppress(Unsupported):  # it may differ from sequence to sequence
                return self._known_beside(value, layout)
        token_dims = set(varying(layout.rows.shape))
        if value.is_weight and value.known is None:
            spans = [
                dim + rank - len(value.shape) for dim in varying(unbroadcast(value.meta).shape)
            ]
            mode = layout.space if token_dims & set(spans) else None
            sheet = self._weight(value, mode or Weights.AS_ROW).with_rank(rank)
            if not token_dims & set(varying(sheet.cols.shape)):
                return sheet
        return self._imported(value, layout if value.meta.numel() > 1 else _one_row(rank))

    def _data(self, value: Value) -> Array:
        """A known value, with the dimensions in which it does not change cut to one element."""
        if value not in self._numbers:
            assert value.known is not None
            if value.known.is_complex() or not value.known.numel():
                raise Unsupported("one of its operands is complex or empty")
            data = unbroadcast(value.known)
            for dim in varying(data.shape):
                first = data.narrow(dim, 0, 1)
                data = first if torch.equal(data, first.expand_as(data)) else data
            if data.numel() > _LARGEST_TABLE:
                raise Unsupported("it reads a large constant")
            terms.scope().is_coarse |= data.dtype in (torch.bfloat16, torch.float16)
            is_float = data.is_floating_point() or data.dtype == torch.bool
            self._numbers[value] = data.to(
                "cpu", torch.float32 if is_float else torch.int64
            ).numpy()
        return self._numbers[value]

    def _known_beside(self, value: Value, layout: Layout) -> Sheet:
        data = self._data(value)
        ones = (1,) * (layout.rows.ndim - data.ndim)
        data, shape = data.reshape(ones + data.shape), ones + value.shape
        token_dims = varying(layout.rows.shape)
        col_shape = tuple(1 if dim in token_dims else size for dim, size in enumerate(data.shape))
        if col_shape == data.shape:
            return _one_row(data.ndim).sheet(terms.fixed(data.reshape(1, -1)), shape, col_shape)
        assert layout.space is not None
        # Where all the sequences are alike, one of them is enough.
        positions = layout.rows % layout.space.length
        for dim in token_dims:
            if data.shape[dim] == 1 and (positions == positions.take([0], dim)).all():
                positions = positions.take([0], dim)
        data = np.broadcast_to(data, np.broadcast_shapes(data.shape, positions.shape))
        rows = np.moveaxis(data, token_dims, range(len(token_dims))).reshape(positions.size, -1)
        table = Layout(layout.space, positions).by_position(rows)
        return layout.sheet(terms.fixed(table, layout.space), shape, col_shape)

    def matrix(self, value: Value) -> Term:
        """A weight of two dimensions."""
        space = Space(1, value.shape[0], is_tokens=False) if value.shape[0] > 1 else None
        layout = Layout(space, counted(only(value.shape, [0])))
        if value.is_weight and value.known is None:
            sheet = self._weight(value, Weights.AS_MATRIX)
            cols = counted(only(value.shape, [1]))
            is_whole = np.array_equal(sheet.rows, layout.rows) and np.array_equal(sheet.cols, cols)
            if is_whole and sheet.space == space and sheet.sources[0].cols == cols.size:
                return sheet.sources[0]
        return self._imported(value, layout).sources[0]

    def _weight(self, value: Value, mode: Mode) -> Sheet:
        if (
            mode is Weights.AS_ROW
            and value.known is None
            and unbroadcast(value.meta).numel() > _WIDEST_ROW
        ):
            mode = Weights.AS_MATRIX
        if (value, mode) not in self._weights:
            self._weights[value, mode] = self._from_operands(value, mode) or self._leaf(value, mode)
        return self._weights[value, mode]

    def _from_operands(self, value: Value, mode: Mode) -> Sheet | None:
        op = value.op
        if op is None or value.known is not None:
            return None
        # PyTorch's own view says best which of a parameter's dimensions are its rows.
        picks_rows = isinstance(mode, Space) or (mode is Weights.AS_MATRIX and op.name in RESHAPES)
        if picks_rows and _is_moved_input(value):
            return None
        try:
            sheet = self._apply(op, mode)[op.results.index(value)]
            if mode is not Weights.AS_MATRIX and sheet.space and not sheet.space.is_tokens:
                raise Unsupported("it works on the rows of a large weight")
        except Unsupported as refusal:
            if op.name not in MOVES:
                self.refusals[op] = str(refusal)
            return None
        return sheet

    def _leaf(self, value: Value, mode: Mode) -> Sheet:
        shape = value.shape
        layout = _one_row(len(shape))
        if mode is Weights.AS_MATRIX and math.prod(shape[:-1]) > 1:
            return self._imported(value, _weight_rows(only(shape, range(len(shape) - 1))))
        if isinstance(mode, Space) and mode.length in shape:
            layout = Layout(mode, counted(only(shape, [shape.index(mode.length)])))
        if value.known is not None:
            return self._known_beside(value, layout)
        if layout.space is None:
            return self._imported(value, layout)
        table = self._imported(value, _weight_rows(layout.rows.shape))
        rows = terms.gather(table.sources[0], terms.position(layout.space))
        return layout.sheet(rows, shape, table.cols.shape)


def _dims_of(space: Space, shape: Shape) -> list[int]:
    for dims in ([0, 1], [0, 2], [0]):
        sizes = [shape[dim] for dim in dims if dim < len(shape)]
        if sizes == ([space.count] if dims == [0] else [space.batch, space.length]):
            return dims
    return []


def _one_row(rank: int) -> Layout:
    return Layout(None, counted((1,) * rank))


def _weight_rows(shape: Shape) -> Layout:
    return Layout(Space(1, math.prod(shape), is_tokens=False), counted(shape))


def _is_moved_input(value: Value) -> bool:
    op = value.op
    return op is None or (op.name in MOVES and all(map(_is_moved_input, op.operands)))
