"""What the notes on TorchDynamo's graphs say about their arguments and the user's lines."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from stoker.capture.fallbacks import Fallback
from stoker.capture.program import Place, in_order

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent.parent}/")
_LARGEST_FOLDED = 1 << 24


def _place_in(frames: Sequence[tuple[str, Any]], layer: int = -1) -> Place:
    """The innermost of these files and lines that is not PyTorch's or ours."""
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    return Place(own[-1][0], int(own[-1][1]), layer) if own else Place()


def place_of(node: fx.Node) -> Place:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    number = re.search(r"[.\['](\d+)\b", paths[-1]) if paths else None
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return _place_in(frames, int(number[1]) if number else -1)


def start_of(graph: fx.GraphModule) -> Place:
    return next((place_of(x) for x in graph.graph.nodes if x.op.startswith("call")), Place())


def is_python_float(arg: Any) -> bool:
    """Dynamo passes a float that has changed in this form."""
    return isinstance(arg, Tensor) and arg.dtype == torch.float64 and not arg.dim() and arg.is_cpu


def numbers_from(number: fx.Node) -> list[fx.Node]:
    """The nodes that are computed from a Python number, and are not tensors."""
    return in_order(
        [number],
        lambda node: [x for x in node.users if not isinstance(x.meta.get("example_value"), Tensor)],
    )


def is_attribute(placeholder: fx.Node) -> bool:
    """Whether Dynamo found the argument in a module or a global. Only speed depends on it."""
    return re.search(r"^(g_|l_self_)|_(buffers|modules)_", placeholder.name.lower()) is not None


def foldable(graph: fx.GraphModule, args: Sequence[Any]) -> set[int]:
    """The arguments that are likely to stay as they are: buffers, and Python's floats."""
    nodes = graph.graph.find_nodes(op="placeholder")
    return {
        number
        for number, (arg, node) in enumerate(zip(args, nodes, strict=True))
        if type(arg) is Tensor
        and not arg.requires_grad
        and 0 < arg.numel() <= _LARGEST_FOLDED
        and (is_attribute(node) or is_python_float(arg))
    }


def has_one_shape(placeholder: fx.Node) -> bool:
    example = placeholder.meta.get("example_value")
    return isinstance(example, Tensor) and all(
        type(size) is int and size > 0 for size in (*example.shape, *example.stride())
    )


def break_after(graph: fx.GraphModule) -> list[Fallback]:
    """Why Dynamo ended the graph, if the function went on."""
    why = getattr(graph, "compile_subgraph_reason", None)
    if why is None or not why.graph_break:
        return []
    op = re.search(r"aten\.(\w+)|Tensor\.(\w+)", why.reason)
    place = _place_in([(frame.filename, frame.lineno) for frame in why.user_stack])
    reason = why.reason.partition("\n")[0]
    return [
        Fallback(
            op[1] or op[2] if op else "Python code", place, f"PyTorch cannot capture it ({reason})"
        )
    ]
