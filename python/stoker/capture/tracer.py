"""Runs a graph from TorchDynamo on tensors without data, and records it as a Program."""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import DynamicOutputShapeException
from torch.utils._python_dispatch import TorchDispatchMode

from stoker.capture.aliases import Aliases
from stoker.capture.decompositions import DECOMPOSITIONS
from stoker.capture.dynamo import is_attribute, is_python_float, numbers_from, place_of, start_of
from stoker.capture.fallbacks import Fallback, Untraceable
from stoker.capture.program import (
    Modes,
    Place,
    Program,
    Unsupported,
    Value,
    found_in,
    replaced,
)
from stoker.capture.rules import MOVES, VIEWS, has_rule
from stoker.capture.shapes import is_autocast, shares_memory
from stoker.capture.spellings import is_flash_attention

aten: Any = torch.ops.aten

_PURE_HIGHER_ORDER = {"autograd_function_apply", "flex_attention", "cond"}
_AUTOGRAD_CALLS = {
    "requires_grad_",
    "retain_grad",
    "register_hook",
    "backward",
    "grad",
    "_enter_inference_mode",
}
# Their schemas do not say that they change their running statistics.
_SILENT_WRITERS = {"batch_norm", "native_batch_norm", "instance_norm"}
_SAME_AS = {
    "view": aten.reshape.default,
    "_unsafe_view": aten.reshape.default,
    "empty": aten.zeros.default,
    "empty_like": aten.zeros_like.default,
    "new_empty": aten.new_zeros.default,
}


class _HasOwnGradient(Exception):
    """A function switched gradients off, as an autograd.Function does in its forward pass."""


def trace(graph: fx.GraphModule, args: Sequence[Any], fixed: Collection[int]) -> Program:
    """`fixed` numbers the arguments whose contents the program may rely on."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    program = Program(next((x.device for x in tensors if not x.is_cpu), torch.device("cpu")))
    tracer = _Tracer(program)
    has_gradients = torch.is_grad_enabled() or any(
        node.target is torch._C._set_grad_enabled and node.args[0] for node in graph.graph.nodes
    )
    stand_ins = list(args)
    nodes = graph.graph.find_nodes(op="placeholder")
    for number, (arg, node) in enumerate(zip(args, nodes, strict=True)):
        if isinstance(arg, Tensor):
            if type(arg) not in (Tensor, torch.nn.Parameter) or arg.layout != torch.strided:
                raise Untraceable(
                    Fallback(type(arg).__name__, place_of(node), "it is not a plain tensor")
                )
            value = program.value_like(arg)
            value.known = arg.clone() if number in fixed else None
            value.learns = arg.requires_grad and has_gradients
            value.is_weight = isinstance(arg, torch.nn.Parameter) or is_attribute(node)
            program.inputs.append(value)
            stand_ins[number] = tracer.aliases.hand_out(value, [])
    # The graph switches these, and an error may stop it before it switches them back.
    modes, start = tracer.modes_now(Place()), start_of(graph)
    with modes.applied():
        results = tracer.interpret(graph, stand_ins)
        if tracer.modes_now(Place()) != modes:
            raise Untraceable(
                Fallback("the code", start, "it leaves gradients or autocast switched")
            )
    program.outputs = replaced(results, Tensor, tracer.aliases.read)
    for output in found_in(program.outputs, Value):
        _keep_as_view(output)
    for value, tensor in zip(program.inputs, tensors, strict=True):
        if value in program.written and sum(shares_memory(tensor, x) for x in tensors) > 1:
            raise Untraceable(
                Fallback("the code", start, "it changes memory that two tensors share")
            )
    return program


def _keep_as_view(value: Value) -> bool:
    """Unfolds a result that is a view of a buffer, since the caller may write through it."""
    if value.op is None:
        return True
    is_view = value.op.name in VIEWS and _keep_as_view(value.op.args[0])
    if is_view:
        value.known = None
    return is_view


def _out_of_place(func: OpOverload, name: str) -> Any:
    if func is aten.bernoulli_.float:
        return aten.bernoulli.p
    return getattr(getattr(aten, name, None), func._overloadname, None)


def _of_one_type(args: Any, dtype: torch.dtype) -> Any:
    """PyTorch's decompositions count on autocast to have made their operands agree."""
    if len({x.dtype for x in found_in(args, Tensor) if x.is_floating_point()}) < 2:
        return args
    return replaced(args, Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x)


class _Tracer(TorchDispatchMode):
    """Sees operators above their decompositions, and above autocast, which each op remembers."""

    def __init__(self, program: Program) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.program = program
        self.aliases = Aliases(program)
        self._modes = Modes()
        self._start = 0  # the first of the operators of the current call

    def modes_now(self, place: Place) -> Modes:
        kind = self.program.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return Modes(place, torch.is_grad_enabled(), kind, autocast)

    def interpret(
        self, graph: fx.GraphModule, args: Sequence[Any], keeps_gradients: bool = False
    ) -> Any:
        values: dict[fx.Node, Any] = {}
        arguments = iter(args)
        for node in graph.graph.nodes:
            if node.op == "placeholder":
                values[node] = next(arguments)
            elif node.op == "get_attr":
                values[node] = functools.reduce(getattr, node.target.split("."), graph)
            elif node.op == "output":
                return replaced(node.args[0], fx.Node, values.__getitem__)
            elif not (keeps_gradients and node.target is torch._C._set_grad_enabled):
                given = replaced((node.args, node.kwargs), fx.Node, values.__getitem__)
                name = str(getattr(node.target, "__name__", node.target))
                try:
                    values[node] = self._run(graph, node, name, *given)
                except Untraceable:
                    raise
                except DynamicOutputShapeException as error:
                    reason = "its result's shape depends on the data; multiply by a mask instead"
                    raise Untraceable(Fallback(name, place_of(node), reason)) from error
                except Exception as error:  # if it is the user's, PyTorch will raise it again
                    reason = str(error).partition("\n")[0]
                    raise Untraceable(Fallback(name, place_of(node), reason)) from error
        raise AssertionError("every graph ends in its outputs")

    def _run(self, graph: fx.GraphModule, node: fx.Node, name: str, args: Any, kwargs: Any) -> Any:
        self._modes = self.modes_now(place_of(node))
        target = node.target
        if name in _AUTOGRAD_CALLS:
            raise Unsupported("it works on autograd's own graph")
        if name == "item" and is_python_float(args[0]) and self.aliases.read(args[0]).known is None:
            if any(user.op == "output" for user in numbers_from(node)):
                raise Unsupported("it returns a number that changes")
            target = Tensor.float  # which promotes others' types as a Python float does
        if node.op == "call_module":
            return self._opaque(graph.get_submodule(str(target)), args, kwargs)
        if isinstance(target, str):
            target = getattr(Tensor if isinstance(args[0], Tensor) else type(args[0]), target)
        if isinstance(target, HigherOrderOperator):
            return self._run_higher_order(target, name, args, kwargs)
        if name in ("_enter_autocast", "_exit_autocast") or name.startswith("set_autocast"):
            return target(*args, **kwargs)
        self._start = len(self.program.ops)
        try:
            with (
                torch.autocast(self._modes.device_type, enabled=False),
                torch._C._AutoDispatchBelowAutograd(),
                self,
            ):
                return target(*args, **kwargs)
        except _HasOwnGradient:
            del self.program.ops[self._start :]
            return self._opaque(target, args, kwargs)

    def _run_higher_order(self, target: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "tag_activation_checkpoint":
            return self.interpret(args[0], args[1:])
        if name not in _PURE_HIGHER_ORDER:
            raise Unsupported("it may change its operands")
        if name != "autograd_function_apply":
            return self._opaque(target, args, kwargs)
        if (results := self._through_flash_attention(*args)) is not None:
            return results
        results = self._opaque(target, args, kwargs)
        self.program.ops[-1].name = "an autograd.Function"
        return results

    def _through_flash_attention(self, forward: Any, backward: Any, *args: Any) -> Any:
        """FlashAttention's own Function only wraps its op, so ours gives the same gradient."""
        if not any("flash_attn_backward" in str(node.target) for node in backward.graph.nodes):
            return None
        recorded, modes = len(self.program.ops), self._modes
        context = [None] * (len(forward.graph.find_nodes(op="placeholder")) - len(args))
        results = self.interpret(forward, [*context, *args], keeps_gradients=True)[0]
        work = [op for op in self.program.ops[recorded:] if op.name not in MOVES]
        if len(work) == 1 and is_flash_attention(work[0].target):
            return results
        del self.program.ops[recorded:]
        self._modes = modes
        return None

    def _opaque(self, target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        operands = found_in((args, kwargs), Tensor)
        versions = [self.aliases.read(x).meta._version for x in operands if not x.is_inference()]
        results = self._record(target, args, kwargs)
        if versions != [
            self.aliases.read(x).meta._version for x in operands if not x.is_inference()
        ]:
            raise Unsupported("it changes its operands")
        self.program.effects.append(self.program.ops[-1])
        return results

    def _call(self, target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args, kwargs = replaced((args, kwargs), Tensor, self.aliases.read)
        return self.program.call(self._modes, target, *args, **kwargs)

    def _record(self, target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        operands = found_in((args, kwargs), Tensor)
        results = self._call(target, args, kwargs)
        return replaced(results, Value, lambda value: self.aliases.hand_out(value, operands))

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func._schema.name.removeprefix("aten::")
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if self._modes.has_gradients and not torch.is_grad_enabled():
            raise _HasOwnGradient
        if name in ("item", "_local_scalar_dense", "is_nonzero"):
            if (known := self.aliases.read(args[0]).known) is None:
                raise Unsupported("it reads a tensor's value into Python")
            return func(known)
        if name == "dropout" and not (args[1] and args[2]):
            return args[0]  # as in eager PyTorch; some versions' fake tensors make a copy
        if name.startswith("as_strided"):
            raise Unsupported("it depends on how a tensor lies in memory")
        if name == "detach" and self._is_new_and_own(args[0]):
            # A factory detaches what it has just made, and nothing else holds that.
            return self.aliases.hand_out(self._call(func, args, kwargs), [])
        if func._schema.is_mutable:
            return self._change_in_place(func, name, args, kwargs)
        if name in _SAME_AS and func is not aten.view.dtype:
            func = _SAME_AS[name]
            if name == "empty" and kwargs.pop("memory_format", None) == torch.channels_last:
                raise Unsupported("it depends on how a tensor lies in memory")

        results = self._record(func, args, kwargs)
        op = self.program.ops[-1]
        if op.results and op.results[0].known is not None:
            return results
        if not op.results or name in _SILENT_WRITERS or not (op.is_aten or has_rule(op)):
            self.program.effects.append(op)
        elif op.is_aten and (name in DECOMPOSITIONS or not has_rule(op)):
            return self._decomposed(func, args, kwargs, results)
        return results

    def _is_new_and_own(self, tensor: Tensor) -> bool:
        op = self.aliases.read(tensor).op
        return op is not None and op.name not in VIEWS and op in self.program.ops[self._start :]

    def _decomposed(self, func: OpOverload, args: Any, kwargs: Any, whole: Any) -> Any:
        """The operator's parts, if each of those has a rule. Otherwise it stays whole."""
        ops = self.program.ops
        recorded = len(ops)
        ours = DECOMPOSITIONS.get(ops[-1].name)
        with self:
            if not ours and self._modes.autocast and is_autocast(func, self._modes.device_type):
                args = _of_one_type(args, found_in(whole, Tensor)[0].dtype)
            parts = (ours or func.decompose)(*args, **kwargs)
            if isinstance(parts, Tensor) and parts.dtype != whole.dtype:
                parts = parts.to(whole.dtype)
        is_folded = [bool(op.results) and op.results[0].known is not None for op in ops[recorded:]]
        if parts is not NotImplemented and all(
            folded or has_rule(op) for op, folded in zip(ops[recorded:], is_folded, strict=True)
        ):
            del ops[recorded - 1]
            return parts
        del ops[recorded:]
        return whole

    def _change_in_place(self, func: OpOverload, name: str, args: Any, kwargs: Any) -> Tensor:
        changed: Tensor = args[0]
        written = [
            x.alias_info is not None and x.alias_info.is_write for x in func._schema.arguments
        ]
        if not isinstance(changed, Tensor) or any(written[1:]):
            raise Unsupported("it changes its operands")
        pure = re.sub(r"^__i(\w+__)$", r"__\1", name) if name.endswith("__") else name[:-1]
        if name == "detach_" and not self.aliases.read(changed).learns:  # as torch.tensor does
            return changed
        if torch.Tag.inplace_view in func.tags:
            raise Unsupported("it changes a tensor's shape in place")
        if pure in ("copy", "fill") and isinstance(args[1], Tensor):
            new = self._call(aten.expand.default, (args[1], changed.shape), {})
        elif pure in ("fill", "zero"):
            new = self._call(aten.full_like.default, (changed, args[1] if args[1:] else 0), {})
        elif func.namespace == "aten" and (same := _out_of_place(func, pure)) is not None:
            with self:
                new = self.aliases.read(same(*args, **kwargs))
        else:
            raise Unsupported("it changes a tensor in place")
        modes = replace(self._modes, autocast=None)
        placing = {"dtype": changed.dtype, "device": changed.device}
        new = self.program.call(modes, aten._to_copy.default, new, **placing)
        self.aliases.write(changed, new, modes)
        return changed
