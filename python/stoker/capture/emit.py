"""Writes terms into a graph of the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stoker.capture.program import Value, in_order
from stoker.capture.terms import Term
from stoker.region import DTYPES, TOKENS, Expr, Graph

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Emitted:
    graph: Graph
    inputs: dict[Term, Value]  # in the graph's order
    results: list[Expr]


def emit(roots: Sequence[Term], from_others: Mapping[Term, Value]) -> Emitted:
    graph = Graph()
    inputs: dict[Term, Value] = {}
    made: dict[Term, Expr] = {}
    for term in in_order(roots, lambda term: () if term in from_others else term.operands):
        graph.label, graph.layer = str(term.place), term.place.layer
        if term in from_others or term.op == "input":
            value = inputs[term] = from_others.get(term, term.detail)
            made[term] = graph.input(_rows(term), term.cols, DTYPE_NAMES[value.dtype], term.learns)
        else:
            made[term] = _node(graph, term, [made[x] for x in term.operands])
    return Emitted(graph, inputs, [made[root] for root in roots])


def _rows(term: Term) -> int:
    return 1 if term.space is None else TOKENS if term.space.is_tokens else term.space.count


def _node(graph: Graph, term: Term, operands: list[Expr]) -> Expr:
    detail = term.detail
    match term.op, operands:
        case "number", []:
            return (
                graph.integer((detail + 2**63) % 2**64 - 2**63)
                if term.is_int
                else graph.constant(detail)
            )
        case "table", []:
            return graph.table(detail.ravel().tolist())
        case "position", []:
            return graph.position()
        case "column", []:
            return graph.column(term.cols)
        case "random", []:
            return graph.random(term.cols)
        case "to_float", [x]:
            return x.to_float()
        case "index", [x]:
            return x.as_index(detail)
        case "copy", [x]:
            return x.broadcast(_rows(term), term.cols)
        case "tile", [x]:
            return x.tile(term.cols)
        case "roll", [x]:
            return x.roll(*detail)
        case "slice", [x]:
            return x.slice(detail, term.cols)
        case "concat", parts:
            return graph.concat(parts)
        case "row_sum", [x]:
            return x.sum(detail)
        case "row_max", [x]:
            return x.largest(detail)
        case "total", [x]:
            return x.total()
        case "shift", [x]:
            return x.shift(detail)
        case "scan_sum", [x]:
            return x.running_sum()
        case "scan_max", [x]:
            return x.running_max()
        case "gather", [table, rows]:
            return table.gather(rows)
        case "matmul", [x, weight]:
            return x.matmul(weight)
        case "attention", [q, k, v, *first_keys]:
            size, window = detail
            return q.attention(k, v, size, window, *first_keys)
        case "head_loss", [x, weight, targets]:
            return x.head_loss(weight, targets, *detail)
    return graph.apply(term.op, operands)
