"""A graph of stoker's IR as a differentiable function of PyTorch tensors."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stoker.api.engine import native
from stoker.errors import InputError

__all__ = ["DTYPES", "TOKENS", "Expr", "Graph", "Kernel", "Region"]

Expr = native.Expr
Graph = native.Graph

TOKENS = -1
"""In place of a number of rows: one for each token, sequence after sequence."""

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "int64": torch.int64}

_GPU_ALIGNMENT_BYTES = 16
_SEED_LIMIT = 2**31
_GRADIENT_SUFFIX = re.compile(r"(_backward|\.d_weight|\.d_input)$")


@dataclass(frozen=True)
class Kernel:
    """One launch. Its labels are those of the nodes that went into it."""

    phase: str
    name: str
    implementation: str
    labels: list[str]
    flops: float
    bytes: float
    ms: float | None
    remark: str


@dataclass
class _Saved:
    """What a forward pass leaves for its backward pass."""

    memory: Tensor
    scales: list[float]


def stream_of(device: torch.device) -> int:
    """The CUDA stream on which PyTorch is working, as a number."""
    return int(torch.cuda.current_stream(device).cuda_stream) if device.type == "cuda" else 0


def selecting(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes a GPU the current one for a while, as the engine expects."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


class _Schedules:
    """A region's two passes, compiled for one set of outputs that get cotangents."""

    def __init__(self, region: "Region", seeded: tuple[int, ...]) -> None:
        self.seeded, self._device, self._outputs = seeded, region.device, region._outputs
        with selecting(self._device):
            self.call = native.Call(
                region._function,
                seeded,
                str(self._device),
                stream_of(self._device),
                region._card,
                torch.are_deterministic_algorithms_enabled(),
            )
        self.with_gradients = self.call.with_gradients()
        self.read_in_backward = self.call.read_in_backward()
        self.times: list[float] | None = None  # a list collects each kernel's milliseconds

    def _bytes(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self._device)

    def _run(self, owned: Sequence[Sequence[Tensor | None]], scales: list[float] | None) -> Any:
        scratch = self._bytes(self.call.scratch_bytes(scales is not None))
        stream = stream_of(self._device)
        with selecting(self._device):
            scales = self.call.run([*map(_addresses, owned)], scratch.data_ptr(), stream, scales)
            if self.times is not None:
                self.times += self.call.time_last_pass(stream)
        return scales

    def forward(self, inputs: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], _Saved]:
        outputs = tuple(
            torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in self._outputs
        )
        memory = self._bytes(self.call.saved_bytes())
        owned = (inputs, outputs, [None] * len(outputs), [None] * len(inputs), [memory])
        return outputs, _Saved(memory, self._run(owned, None))

    def backward(
        self,
        inputs: Sequence[Tensor | None],
        kinds: Sequence[tuple[torch.Size, torch.dtype]],
        given: Sequence[Tensor | None],
        saved: _Saved,
    ) -> list[Tensor | None]:
        cotangents: list[Tensor | None] = [None] * len(given)
        for output in self.seeded:
            shape, dtype = self._outputs[output]
            cotangent = given[output]
            cotangents[output] = (
                torch.zeros(shape, dtype=dtype, device=self._device)
                if cotangent is None
                else addressable(cotangent.to(dtype))
            )
        gradients: list[Tensor | None] = [None] * len(inputs)
        for number in self.with_gradients:
            size, dtype = kinds[number]
            gradients[number] = torch.empty(size, dtype=dtype, device=self._device)
        self._run(
            (inputs, [None] * len(given), cotangents, gradients, [saved.memory]), saved.scales
        )
        return gradients


def addressable(tensor: Tensor) -> Tensor:
    """The tensor itself if kernels can read it in place, or else a copy."""
    if tensor.is_contiguous() and (tensor.data_ptr() % _GPU_ALIGNMENT_BYTES == 0 or tensor.is_cpu):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class Region:
    """Computes `outputs` of a graph from one tensor for each of its inputs.

    Each output is an expression with a type from `DTYPES`. With the name of a `card`, the region
    cannot run, and `kernels` tells what that card would run.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: Sequence[tuple[Expr, str]],
        *,
        tokens: int,
        length: int,
        device: torch.device | str = "cpu",
        precision: str = "auto",
        kernels: str = "auto",
        card: str = "",
    ) -> None:
        self.device = torch.empty(0, device=device).device
        if self.device.type not in ("cpu", "cuda"):
            raise InputError(f"stoker runs on the CPU and on NVIDIA GPUs, and not on {self.device}")
        results, dtypes = [x for x, _ in outputs], [dtype for _, dtype in outputs]
        self._function = native.function(graph, results, dtypes, tokens, length, precision, kernels)
        self._card, self._tokens, self._seeds = card, tokens, graph.seeds

        def rows_of(rows: int) -> int:
            return tokens if rows == TOKENS else rows

        inputs = graph.inputs()
        self._names = [name for *_, name in inputs]
        self._expected = [
            (rows_of(rows) * cols, DTYPES[dtype], self.device) for rows, cols, dtype, *_ in inputs
        ]
        self._learning = [number for number, (*_, learns, _) in enumerate(inputs) if learns]
        self._outputs = [((rows_of(x.rows), x.cols), DTYPES[dtype]) for x, dtype in outputs]
        self._differentiable = tuple(self._function.differentiable_outputs())
        # The outputs that are likely to get cotangents: a loss does, and logits beside it do not.
        losses = tuple(
            i for i in self._differentiable if (results[i].rows, results[i].cols) == (1, 1)
        )
        self._likely = losses or self._differentiable
        self._last_seeded: tuple[int, ...] = ()
        self._compiled: dict[tuple[int, ...], _Schedules] = {}

    def prepare(self, training: bool) -> None:
        """Compiles now and not at the first call. Raises InputError if the device cannot run it."""
        self._schedules(self._likely if training else ())

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = self._checked(tensors)
        if self._is_training(inputs):
            outputs: tuple[Tensor, ...] = _Passes.apply(self, *inputs)
            return outputs
        return self._schedules(()).forward(inputs)[0]

    def kernels(self, *tensors: Tensor, timed: bool = False) -> list[Kernel]:
        """The launches of a call with these tensors, or without any, of a training call.

        `timed` runs both passes, with cotangents of one, and leaves every `.grad` as it is.
        """
        inputs = self._checked(tensors) if tensors or timed else []
        schedules = self._schedules(self._likely if not inputs or self._is_training(inputs) else ())
        times: list[float] = []
        if timed:
            schedules.times = times
            try:
                outputs, saved = schedules.forward(inputs)
                kinds = [(tensor.shape, tensor.dtype) for tensor in inputs]
                schedules.backward(inputs, kinds, [torch.ones_like(y) for y in outputs], saved)
            finally:
                schedules.times = None
        return [
            Kernel(
                "backward" if facts.is_backward else "forward",
                facts.name,
                facts.implementation,
                [*filter(None, dict.fromkeys(_GRADIENT_SUFFIX.sub("", x) for x in facts.labels))],
                facts.flops,
                facts.bytes,
                times[number] if timed else None,
                facts.remark,
            )
            for number, facts in enumerate(schedules.call.kernels())
        ]

    def _is_training(self, inputs: Sequence[Tensor]) -> bool:
        return (
            torch.is_grad_enabled()
            and bool(self._differentiable)
            and any(inputs[number].requires_grad for number in self._learning)
        )

    def _schedules(self, seeded: tuple[int, ...]) -> _Schedules:
        if seeded not in self._compiled:
            self._compiled[seeded] = _Schedules(self, seeded)
        return self._compiled[seeded]

    def _checked(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs = [*map(addressable, tensors)]
        if self._seeds is not None:
            seeds = torch.randint(1, _SEED_LIMIT, (self._tokens,), device=self.device)
            inputs.insert(self._seeds, seeds)
        found = [(tensor.numel(), tensor.dtype, tensor.device) for tensor in inputs]
        if found == self._expected:
            return inputs
        if len(found) != len(self._expected):
            wanted = len(tensors) + len(self._expected) - len(found)
            raise InputError(f"the region takes {wanted} tensors, and got {len(tensors)}")
        number = next(i for i, one in enumerate(found) if one != self._expected[i])
        raise InputError(
            "the region's input {} needs {} elements of {} on {}, and got {} of {} on {}".format(
                self._names[number] or number, *self._expected[number], *found[number]
            )
        )


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, region: Region, *inputs: Tensor) -> tuple[Tensor, ...]:
        # A checkpoint repeats this inside the backward pass, and must then get the same schedules.
        if torch._C._current_graph_task_id() == -1:
            region._likely = region._last_seeded or region._likely
        schedules = region._schedules(region._likely)
        outputs, saved = schedules.forward(inputs)
        ctx.region, ctx.schedules = region, schedules
        ctx.kinds = [(tensor.shape, tensor.dtype) for tensor in inputs]
        # If the guess of which outputs get cotangents is wrong, the forward pass runs again.
        is_guess = schedules.seeded != region._differentiable
        ctx.versions = [_version(tensor) for tensor in inputs] if is_guess else None
        ctx.inputs = inputs if is_guess else None
        read = (inputs[number] for number in schedules.read_in_backward)
        # The scales go with the values, which a checkpoint may drop and compute again.
        scales = torch.tensor(saved.scales, dtype=torch.float32, device="cpu")
        ctx.save_for_backward(saved.memory, scales, *read)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(y for number, y in enumerate(outputs) if number not in region._differentiable)
        )
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a model that stoker compiled has no second derivative; "
                "for create_graph=True, call the model that you gave to stoker.compile"
            )
        region, schedules = ctx.region, ctx.schedules
        memory, scales, *read = ctx.saved_tensors
        inputs: list[Tensor | None] = [None] * len(ctx.kinds)
        seeded = tuple(i for i in region._differentiable if given[i] is not None)
        if not seeded:
            return None, *inputs
        region._last_seeded = seeded
        if set(seeded) <= set(schedules.seeded):
            saved = _Saved(addressable(memory), scales.tolist())
            for number, tensor in zip(schedules.read_in_backward, read, strict=True):
                inputs[number] = addressable(tensor)
        else:
            if ctx.versions != [_version(tensor) for tensor in ctx.inputs]:
                raise RuntimeError(
                    "a tensor that the compiled model read was changed in place before backward(); "
                    "change a clone of it"
                )
            schedules, inputs = region._schedules(seeded), ctx.inputs
            saved = schedules.forward(inputs)[1]
        return None, *schedules.backward(inputs, ctx.kinds, given, saved)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
