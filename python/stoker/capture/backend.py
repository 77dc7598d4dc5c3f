"""The backend that TorchDynamo hands its graphs to."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from stoker.capture.dynamo import break_after, foldable, has_one_shape, is_python_float, start_of
from stoker.capture.fallbacks import (
    Fallback,
    FallbackWarning,
    Untraceable,
    distinct,
    listed,
    refusal,
)
from stoker.capture.plan import RegionObserver
from stoker.capture.variant import Variant
from stoker.capture.watch import BuffersChanged
from stoker.errors import InputError
from stoker.precisions import PRECISIONS

DYNAMO_SETTINGS = {
    "optimize_ddp": False,  # or it cuts the graph at each of DistributedDataParallel's buckets
    "recompile_limit": 64,  # models of one class share it, in training and in evaluation
    "skip_nnmodule_hook_guards": False,  # or it ignores hooks that come after the first call
}
STRICT_FIX = "Write that in another way, or leave out strict=True to let PyTorch run it."

# A router gives its experts new shapes for ever.
_MOST_SHAPES = 32
_TOO_MANY = f"it has been called with over {_MOST_SHAPES} sets of shapes and numbers"


@dataclass
class Listener:
    """Hears from all the graphs that one call of a model runs."""

    fallbacks: list[Fallback] = field(default_factory=list)
    observe: RegionObserver | None = None


_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """The outermost listener counts."""
    token = _listener.set(_listener.get() or listener)
    try:
        yield
    finally:
        _listener.reset(token)


def warn_of_new(fallbacks: Sequence[Fallback], told: set[tuple[str, str]]) -> None:
    if new := [fallback for fallback in distinct(fallbacks) if fallback.key not in told]:
        told.update(fallback.key for fallback in new)
        warnings.warn(f"stoker leaves this to PyTorch:{listed(new)}", FallbackWarning, stacklevel=3)


def checked_precision(precision: object) -> str:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise InputError(f"the precision is {precision!r}; choose one of {', '.join(PRECISIONS)}")
    return precision


def checked_kernels(kernels: object) -> str:
    if kernels not in ("auto", "portable"):
        raise InputError(f"kernels is {kernels!r}; choose auto or portable")
    return str(kernels)


@dataclass(frozen=True)
class Backend:
    """Equal backends share Dynamo's graphs."""

    precision: str = "auto"
    strict: bool = False
    kernels: str = "auto"

    def __call__(self, graph: fx.GraphModule, _examples: Sequence[Any]) -> "_CompiledGraph":
        return _CompiledGraph(graph, self)


def by_name(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    **_: Any,
) -> Any:
    """`torch.compile(model, backend="stoker", options={"precision": ..., "strict": ...})`."""
    given = dict(options or {})
    backend = Backend(
        checked_precision(given.pop("precision", "auto")),
        bool(given.pop("strict", False)),
        checked_kernels(given.pop("kernels", "auto")),
    )
    if given:
        raise InputError(
            f"stoker's options are precision, strict and kernels, and not {', '.join(given)}"
        )
    return backend(graph, examples)


def _summary(arg: Any) -> object:
    if isinstance(arg, Tensor):
        return arg.shape, arg.stride()
    return arg if isinstance(arg, int | float) else None


def _has_no_rows(arg: Any) -> bool:
    return isinstance(arg, Tensor) and arg.dim() > 1 and not arg.numel()


class _CompiledGraph:
    """Compiles at the first call with each set of shapes, when it has real buffers to fold."""

    def __init__(self, graph: fx.GraphModule, backend: Backend) -> None:
        self._graph, self._backend = graph, backend
        self._break = break_after(graph)
        nodes = graph.graph.find_nodes(op="placeholder")
        # The card may be waiting for this call, so it looks only at what Dynamo has left open.
        self._open = [number for number, node in enumerate(nodes) if not has_one_shape(node)]
        self._variants: dict[object, dict[int, Variant | Untraceable]] = {}
        self._changing: set[int] = set()
        self._needed_floats: list[int] = []  # that some operator takes only as Python's numbers
        self._told: set[tuple[str, str]] = set()

    def __call__(self, *args: Any) -> Any:
        listener = _listener.get()
        if any(_has_no_rows(args[number]) for number in self._open):
            return self._graph(*args)  # such as an expert that got no tokens
        while True:
            variants, owner = self._variants_for(args), self._owner(args)
            try:
                if owner not in variants:
                    fixed = foldable(self._graph, args) - self._changing
                    settings = self._backend.precision, self._backend.kernels
                    variants[owner] = Variant(self._graph, args, fixed, *settings)
                variant = variants[owner]
                if isinstance(variant, Untraceable):
                    return self._run_in_pytorch(variant, args, listener)
                check = variant.watch.start(args)
                plan, given = variant.plan_for(args)
                self._report(plan.fallbacks, listener)
                return plan.run(given, check, listener.observe if listener else None)
            except BuffersChanged as changed:
                self._changing |= changed.numbers
                del variants[owner]
            except Untraceable as error:
                if floats := {x for x in self._changing if is_python_float(args[x])}:
                    self._changing -= floats
                    self._needed_floats += floats
                else:
                    variants[owner] = error.with_traceback(None)

    def _variants_for(self, args: Sequence[Any]) -> dict[int, Variant | Untraceable]:
        shapes = (
            *(_summary(args[x]) for x in self._open),
            *(args[x].item() for x in self._needed_floats),
        )
        if shapes not in self._variants and len(self._variants) >= _MOST_SHAPES:
            cause = Fallback("the code", start_of(self._graph), _TOO_MANY)
            return {self._owner(args): Untraceable(cause)}
        return self._variants.setdefault(shapes, {})

    def _owner(self, args: Sequence[Any]) -> int:
        """Layers that share a graph must not share their FP8 scales."""
        if self._backend.precision not in ("fp8", "fastest"):
            return 0
        return next((id(arg) for arg in args if isinstance(arg, torch.nn.Parameter)), 0)

    def _run_in_pytorch(
        self, error: Untraceable, args: Sequence[Any], listener: Listener | None
    ) -> Any:
        # After a router, the warning about it has said all that there is to say.
        if not (error.cause.reason == _TOO_MANY and listener and listener.fallbacks):
            self._report([error.cause if self._backend.strict else error.fallback], listener)
        return self._graph(*args)

    def _report(self, own: list[Fallback], listener: Listener | None) -> None:
        if fallbacks := own + self._break:
            if self._backend.strict:
                raise refusal(fallbacks, STRICT_FIX)
            if listener:
                listener.fallbacks += fallbacks
            else:
                warn_of_new(fallbacks, self._told)
