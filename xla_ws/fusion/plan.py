"""Decides the fate of every dot in a graph."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from xla_ws.errors import Refusal
from xla_ws.fusion import dots, matmul
from xla_ws.fusion.dependence import Dependence
from xla_ws.fusion.matmul import Fusion
from xla_ws.hlo.graph import Graph, Node
from xla_ws.hlo.locations import Source
from xla_ws.options import Options


@dataclass(frozen=True)
class Skipped:
    source: Source
    operands: tuple[matmul.Array, ...]
    reason: str

    @classmethod
    def of(cls, dot: Node, reason: str) -> "Skipped":
        return cls(
            dot.locate(), tuple(matmul.Array(x.shape, x.dtype) for x in dot.operands), reason
        )


def plan[T](
    graph: Graph, options: Options, accept: Callable[[Fusion], T]
) -> tuple[list[T], list[Skipped]]:
    """Offers each dot's fusions to `accept`, which raises `Refusal` for one that does not pay.

    Accepted fusions are contracted in `graph`.
    """
    dependence = Dependence(graph)
    accepted, skipped = [], []
    for node in graph.nodes:
        if node.op != "dot":
            continue
        try:
            fusion, verdict = _first_accepted(node, graph, dependence, options, accept)
        except Refusal as refusal:
            skipped.append(Skipped.of(node, str(refusal)))
        else:
            accepted.append(verdict)
            dependence.contract(fusion.dots, fusion.inputs)
            graph.contract(fusion.inputs, fusion.outputs)
    return accepted, skipped


def _first_accepted[T](
    dot: Node,
    graph: Graph,
    dependence: Dependence,
    options: Options,
    accept: Callable[[Fusion], T],
) -> tuple[Fusion, T]:
    if graph.off_limits:
        raise Refusal(graph.off_limits)
    if "matmul" not in options.kinds:
        raise Refusal('"matmul" is not among the kinds asked for')
    operand_type = functools.partial(dots.operand_type, narrow_float32=options.narrow_float32)
    refusals = []
    for fusion in matmul.candidates(dot, dependence, operand_type):
        try:
            return fusion, accept(fusion)
        except Refusal as refusal:
            refusals.append(refusal)
    raise refusals[0] if refusals else Refusal("nothing uses its result")
