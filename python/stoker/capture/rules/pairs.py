"""The one use of complex numbers that models have: rotary embeddings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from stoker.capture.program import Unsupported, Value
from stoker.capture.rules.table import rule
from stoker.capture.sheets import Sheet

if TYPE_CHECKING:
    from stoker.capture.lowering import Lowering

aten: Any = torch.ops.aten


@rule("view_as_real")
def _turned_pairs(at: Lowering, product: Value) -> Sheet:
    """Of `view_as_complex(pairs) * table`."""
    factors = product.op.operands if product.op and product.op.name == "mul" else []
    tables = [x for x in factors if x.known is not None and x.dtype.is_complex]
    made = [x.op for x in factors if x.op and x.op.name == "view_as_complex" and x not in tables]
    if len(tables) != 1 or len(made) != 1 or made[0].args[0].learns != at.result.learns:
        raise Unsupported("it works on complex numbers")
    assert tables[0].known is not None
    cos, sin = tables[0].known.real, tables[0].known.imag
    own, other = (at.program.constant(torch.stack(x, -1)) for x in ((cos, cos), (-sin, sin)))
    pairs = made[0].args[0]
    crossed = at.call(aten.mul.Tensor, at.call(aten.flip.default, pairs, [-1]), other)
    return at.sheet(at.call(aten.add.Tensor, at.call(aten.mul.Tensor, pairs, own), crossed))
