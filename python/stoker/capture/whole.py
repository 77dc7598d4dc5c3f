"""A module's loss as one graph, for stoker's own training loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch._dynamo
from torch import Tensor, fx, nn

from stoker.capture import borders, terms
from stoker.capture.counts import with_plain_counts
from stoker.capture.cuts import finished
from stoker.capture.dynamo import foldable
from stoker.capture.emit import emit
from stoker.capture.fallbacks import CompileError, Fallback, Untraceable, refusal
from stoker.capture.lowering import Lowering
from stoker.capture.program import Program, Unsupported, Value, found_in
from stoker.capture.rules import VIEWS
from stoker.capture.shapes import shares_memory
from stoker.capture.sheets import Layout, counted
from stoker.capture.spellings import find_attention
from stoker.capture.terms import Space, Term
from stoker.capture.tracer import trace
from stoker.capture.variant import fixed_keys
from stoker.region import Expr, Graph

_FIX = "Write that in another way, or train in your own loop with stoker.compile."


@dataclass(frozen=True)
class Source:
    """What one of the graph's inputs is."""

    kind: Literal["tokens", "targets", "parameter", "fixed"]
    name: str = ""  # a parameter's, as in `named_parameters`
    offset: int = 0  # the input starts at this element of it
    transposed: bool = False
    tensor: Tensor | None = None  # of a fixed one


def lower_whole(
    module: nn.Module, tokens: Tensor, targets: Tensor
) -> tuple[Graph, Expr, list[Source]]:
    """Of `module(tokens, targets)`, which gives a mean loss or a loss for each token.

    If it gives several tensors, the loss is the smallest. Nothing is run. Raises CompileError.
    """
    tokens, targets = tokens.clone(), targets.clone()
    program, tensors, loss = _traced(module, tokens, targets)
    if program.written:
        raise CompileError(f"the model changes one of its buffers or arguments in place. {_FIX}")
    sources = {id(x): Source("parameter", name) for name, x in module.named_parameters()}
    sources |= {id(tokens): Source("tokens"), id(targets): Source("targets")}
    source_of = {
        value: sources[id(x)]
        for value, x in zip(program.inputs, tensors, strict=True)
        if id(x) in sources
    }
    program.outputs = loss

    with terms.new_scope():
        attentions = find_attention(program)
        lowering = Lowering(program, attentions, fixed_keys(program, attentions))
        layout = Layout(Space(*tokens.shape), counted(tokens.shape))
        for value, source in source_of.items():
            if source.kind != "parameter":
                lowering.assume(value, borders.imported(value, layout, program.device))
        lowering.run()
        if lowering.refusals:
            refused = lowering.refusals.items()
            raise refusal((Fallback(op.name, op.modes.place, why) for op, why in refused), _FIX)
        root = with_plain_counts(_loss_term(lowering, loss), module.training, _FIX)
        emitted = emit(finished([root], program.device), {})
    found = [_source(term, value, source_of) for term, value in emitted.inputs.items()]
    return emitted.graph, emitted.results[0], found


def _traced(
    module: nn.Module, tokens: Tensor, targets: Tensor
) -> tuple[Program, list[Tensor], Value]:
    traced: list[tuple[Program, list[Tensor]]] = []
    values: dict[int, Value] = {}

    def backend(graph: fx.GraphModule, _examples: Sequence[Any]) -> Any:
        def record(*args: Any) -> list[Tensor]:
            program = trace(graph, args, foldable(graph, args))
            traced.append((program, [arg for arg in args if isinstance(arg, Tensor)]))
            outputs = found_in(program.outputs, Value)
            stand_ins = [torch.empty((), dtype=x.dtype).expand(x.shape) for x in outputs]
            values.update(zip(map(id, stand_ins), outputs, strict=True))
            return stand_ins

        return record

    def loss_of(tokens: Tensor, targets: Tensor) -> Any:
        return module(tokens, targets)

    try:
        with torch.enable_grad():
            results = torch.compile(loss_of, backend=backend, fullgraph=True, dynamic=False)(
                tokens, targets
            )
    except torch._dynamo.exc.TorchDynamoException as error:
        raise CompileError(
            f"PyTorch cannot capture model(tokens, targets) as one graph: {error}"
        ) from None
    except Untraceable as error:
        raise refusal([error.cause], _FIX) from None
    finally:
        torch._dynamo.eval_frame.remove_from_cache(loss_of.__code__)
    tensors = [x for x in found_in(results, Tensor) if id(x) in values and values[id(x)].learns]
    if not tensors:
        raise CompileError(
            "model(tokens, targets) must return a loss that depends on its parameters"
        )
    return *traced[0], values[id(min(tensors, key=Tensor.numel))]


def _loss_term(lowering: Lowering, loss: Value) -> Term:
    sheet = lowering.computed.get(loss)
    if sheet is None or sheet.cols.size != 1:
        raise CompileError(
            "model(tokens, targets) must return the mean loss or a loss for each token, "
            f"and it returns a tensor of shape {loss.shape}"
        )
    try:
        layout = Layout.of([sheet])
        layout.require_whole_batch()
        term = layout.term(sheet, sheet.cols.shape)
    except Unsupported as error:
        raise CompileError(f"the model's loss cannot be used: {error}") from None
    if layout.space is None or layout.covered is None:
        return term
    return terms.where(layout.covered, term, 0.0) * (layout.space.count / layout.rows.size)


def _source(term: Term, value: Value, source_of: dict[Value, Source]) -> Source:
    if value.known is not None and not term.sees_tokens:
        return Source("fixed", tensor=value.known)
    base = value
    while base.op and base.op.name in VIEWS and shares_memory(base.op.args[0].meta, base.meta):
        base = base.op.args[0]
    source = source_of.get(base)
    if source and source.kind != "parameter":
        return source
    is_transposed = (
        not value.meta.is_contiguous() and value.meta.dim() == 2 and value.meta.t().is_contiguous()
    )
    if source and base.meta.is_contiguous() and (is_transposed or value.meta.is_contiguous()):
        return Source("parameter", source.name, int(value.meta.storage_offset()), is_transposed)
    name = base.op.name if base.op else "a tensor"
    raise refusal(
        [Fallback(name, term.place, "it is not a parameter, a buffer or a plain part of one")], _FIX
    )
