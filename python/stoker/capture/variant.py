"""One of Dynamo's graphs, compiled for one set of shapes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from stoker.capture.masks import Keys, SeenKeys, describe
from stoker.capture.plan import Plan
from stoker.capture.program import Op, Program, Value, found_in, in_order
from stoker.capture.spellings import Attention, find_attention
from stoker.capture.tracer import trace
from stoker.capture.watch import Watch


def _described(call: Attention, mask: Tensor) -> SeenKeys[Tensor] | None:
    return describe(mask, call.length, "h" in call.axes[0], call.is_causal)


def _mask_key(call: Attention) -> object:
    return call.mask, call.length, call.axes[0], call.is_causal


def fixed_keys(program: Program, attentions: dict[Op, Attention]) -> dict[Op, Keys | None]:
    """What each attention sees. It is None where that is not causal, or not known before a call."""
    keys: dict[Op, Keys | None] = {}
    by_mask: dict[object, Keys | None] = {}
    for op, call in attentions.items():
        if call.mask is None:
            keys[op] = SeenKeys(call.window) if call.is_causal else None
            continue
        if _mask_key(call) not in by_mask:
            seen = None if call.mask.known is None else _described(call, call.mask.known)
            by_mask[_mask_key(call)] = seen.with_values(program.constant) if seen else None
        keys[op] = by_mask[_mask_key(call)]
    return keys


def _making(mask: Value) -> list[Op] | None:
    """The operators that make a mask from the arguments, unless that is real work."""
    ops = in_order(
        [mask.op] if mask.op else [],
        lambda op: [x.op for x in op.operands if x.op and x.known is None],
    )
    values = [mask, *(x for op in ops for x in op.operands)]
    is_weighty = any(
        x.learns or (x.is_weight and x.known is None and x.dtype.is_floating_point) for x in values
    )
    return None if is_weighty or any(op.is_random or not op.is_aten for op in ops) else ops


class Variant:
    """A mask that depends on the arguments is made first, and its form picks the plan."""

    def __init__(
        self,
        graph: fx.GraphModule,
        args: Sequence[Any],
        fixed: set[int],
        precision: str,
        kernels: str,
    ) -> None:
        program = trace(graph, args, fixed)
        numbers = [number for number, arg in enumerate(args) if isinstance(arg, Tensor)]
        if written := fixed & {
            x for x, value in zip(numbers, program.inputs, strict=True) if value in program.written
        }:
            fixed = fixed - written
            program = trace(graph, args, fixed)
        self._numbers = dict(zip(program.inputs, numbers, strict=True))
        self.watch = Watch(args, fixed)
        self._program, self._settings = program, (precision, kernels)
        self._attentions = find_attention(program)
        self._keys = fixed_keys(program, self._attentions)
        self._open: dict[object, list[Op]] = {}
        mask_ops: dict[Op, None] = {}
        for op, call in self._attentions.items():
            if call.mask and call.mask.known is None and (ops := _making(call.mask)) is not None:
                self._open.setdefault(_mask_key(call), []).append(op)
                mask_ops |= dict.fromkeys(ops)
        self._mask_ops = list(mask_ops)
        self._plans: dict[object, tuple[Plan, list[Keys | None]]] = {}

    def plan_for(self, args: Sequence[Any]) -> tuple[Plan, dict[Value, Tensor]]:
        given = {value: args[number] for value, number in self._numbers.items()}
        seen = self._seen_keys(given)
        forms = tuple(keys and keys.form for keys in seen)
        if forms not in self._plans:
            self._plans[forms] = self._planned(seen)
        plan, stand_ins = self._plans[forms]
        for keys, stand_in in zip(seen, stand_ins, strict=True):
            if keys and stand_in:
                given.update(zip(stand_in.parts, keys.parts, strict=True))
        return plan, given

    def _seen_keys(self, given: dict[Value, Tensor]) -> list[SeenKeys[Tensor] | None]:
        made = dict(given) if self._open else given

        def tensor_of(value: Any) -> Tensor:
            tensor: Tensor = made.get(value, value.known)
            return tensor

        for op in self._mask_ops:
            made.update(zip(op.results, found_in(op.run(tensor_of), Tensor), strict=True))
        calls = [self._attentions[ops[0]] for ops in self._open.values()]
        return [_described(call, tensor_of(call.mask)) for call in calls]

    def _planned(self, seen: list[SeenKeys[Tensor] | None]) -> tuple[Plan, list[Keys | None]]:
        stand_ins = [x.with_values(self._program.value_like) if x else None for x in seen]
        keys = self._keys | {
            op: x for ops, x in zip(self._open.values(), stand_ins, strict=True) for op in ops
        }
        plan = Plan(self._program, self._attentions, keys, *self._settings)
        if not self._open:  # no other plan will follow, and folded masks can be large
            for op in self._program.ops:
                for result in op.results:
                    result.known = None
        return plan, stand_ins
