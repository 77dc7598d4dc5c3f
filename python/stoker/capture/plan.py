"""A program that is ready to run: stoker's regions, with PyTorch's operators between them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from stoker.capture import terms
from stoker.capture.borders import BORDER
from stoker.capture.cuts import Piece, cut
from stoker.capture.emit import DTYPE_NAMES, emit
from stoker.capture.fallbacks import Fallback, Untraceable
from stoker.capture.lowering import Lowering
from stoker.capture.masks import Keys
from stoker.capture.program import Op, Program, Value, found_in, replaced
from stoker.capture.rules import VIEWS
from stoker.capture.spellings import Attention
from stoker.errors import InputError
from stoker.region import Region

RegionObserver: TypeAlias = Callable[[Region, list[Tensor]], None]


@dataclass(frozen=True)
class _RegionCall:
    region: Region
    operands: list[Value]
    results: list[Value]
    learns: bool


def fallbacks_in(lowering: Lowering, steps: list[Op | Piece]) -> list[Fallback]:
    refused = lowering.refusals.keys() & set(steps)
    return [
        Fallback(op.name, op.modes.place, lowering.refusals[op])
        for op in lowering.program.ops
        if op in refused
    ]


def _compiled(piece: Piece, device: torch.device, precision: str, kernels: str) -> _RegionCall:
    roots = list(piece.outputs.values())
    learns = any(root.learns for root in roots)
    try:
        emitted = emit(roots, piece.from_others)
        region = Region(
            emitted.graph,
            [
                (x, DTYPE_NAMES[value.dtype])
                for x, value in zip(emitted.results, piece.outputs, strict=True)
            ],
            tokens=piece.space.count,
            length=piece.space.length,
            device=device,
            precision=precision,
            kernels=kernels,
        )
        region.prepare(training=learns)
    except InputError as error:
        raise Untraceable(Fallback("the model", roots[0].place, str(error))) from error
    return _RegionCall(region, list(emitted.inputs.values()), list(piece.outputs), learns)


class Plan:
    def __init__(
        self,
        program: Program,
        attentions: Mapping[Op, Attention],
        keys: Mapping[Op, Keys | None],
        precision: str,
        kernels: str,
    ) -> None:
        with terms.new_scope():
            lowering = Lowering(program, attentions, keys)
            lowering.run()
            steps = cut(lowering)
        self.fallbacks = fallbacks_in(lowering, steps)
        self._steps = [
            x if isinstance(x, Op) else _compiled(x, program.device, precision, kernels)
            for x in steps
        ]
        self._outputs, self._written = program.outputs, program.written
        self._effects = {
            op for op in steps if isinstance(op, Op) and (op in program.effects or op.is_random)
        }

        last_reads = {value: step for step in self._steps for value in step.operands}
        needed = [*last_reads, *program.results]
        self._constants = {
            x: x.known for x in needed if x.known is not None and x not in program.inputs
        }
        self._dead_after: dict[object, list[Value]] = {step: [] for step in map(id, self._steps)}
        for value in last_reads.keys() - set(program.results):
            self._dead_after[id(last_reads[value])].append(value)

    def run(
        self,
        given: Mapping[Value, Tensor],
        check: Callable[[], None],
        observe: RegionObserver | None,
    ) -> Any:
        """`check` may raise, and is called before anything happens that could not be repeated."""
        tensors = self._constants | dict(given)
        for value in self._written:  # a backward pass may need the old contents
            tensors[value] = given[value].clone()
        for step in self._steps:
            if isinstance(step, _RegionCall):
                operands = [tensors[value] for value in step.operands]
                with torch.set_grad_enabled(step.learns):
                    results = step.region(*operands)
                    if observe:
                        observe(step.region, operands)
            elif step.name == BORDER:
                with torch.set_grad_enabled(step.results[0].learns):
                    results = (step.target(tensors[step.args[0]]),)
            elif (
                step.name in VIEWS and step.is_aten
            ):  # autocast has no say in these, and takes long to enter
                with torch.set_grad_enabled(step.modes.has_gradients):
                    views = step.target(tensors[step.args[0]], *step.args[1:], **step.kwargs)
                results = (views,) if isinstance(views, Tensor) else tuple(views)
            else:
                if step in self._effects:
                    check()
                results = tuple(found_in(step.run(tensors.__getitem__), Tensor))
            tensors.update(zip(step.results, results, strict=True))
            for value in self._dead_after[id(step)]:
                del tensors[value]
        check()
        for old, new in self._written.items():
            with torch.set_grad_enabled(new.learns):
                tensors[new] = given[old].copy_(tensors[new])
        return replaced(
            self._outputs,
            Value,
            lambda x: tensors[x].clone() if x in self._constants else tensors[x],
        )
