"""The planner's own copy of a graph, in which each accepted fusion becomes an opaque call."""

import dataclasses
from collections.abc import Iterable, Sequence

from xla_ws.dtypes import HALVES
from xla_ws.fusion.analysis.ancestry import Ancestry
from xla_ws.fusion.analysis.dependence import Dependence
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo.graph import Graph, Node


class ContractedGraph:
    """Matchers walk `graph`, so they see only what is left to XLA. The original never changes.

    After `y = tanh(x @ w)` is contracted, `x` and `w` have a `func.call` among their users in
    place of the dot. The dot and `y` have become `result`s, which no matcher looks into.
    """

    def __init__(self, original: Graph) -> None:
        self.graph = original.copy()
        self.dependence = Dependence(self.graph)
        self.ancestry = Ancestry()
        self.kept_in_f32: set[Node] = set()
        """The 16-bit outputs that kernels leave in f32. XLA writes them only if it has to."""
        self._unread: list[tuple[Node, Node]] = []
        """Each operand that a prologue computes, with its call."""
        self._originals = dict(zip(self.graph.nodes, original.nodes, strict=True))

    def contract(self, group: Sequence[Fusion]) -> None:
        for fusion in group:
            self.dependence.contract((*fusion.anchors, *fusion.outputs), fusion.inputs)
            self.ancestry.contract(fusion.outputs, fusion.inputs)
            summed = (fusion.outputs[n] for n in fusion.spec.summed_in_memory)
            self.kept_in_f32.update(y for y in summed if y.dtype in HALVES)
            call = _add_call(fusion)
            self._unread += ((fusion.inputs[x.input], call) for x in fusion.spec.prologues)
        _unlink([node for fusion in group for node in fusion.outputs])

    def drop_unread_operands(self) -> None:
        """Nothing need write an operand that a prologue computes. Call this once no dot is left.

        Until then the call is among its users, by which other dots know that they share it.
        """
        for operand, call in self._unread:
            operand.users.remove(call)
            if not operand.users:
                _unlink([operand])
        self._unread.clear()

    def original(self, node: Node) -> Node:
        """A value that one fusion leaves for another is in neither graph, and stands for itself."""
        return self._originals.get(node, node)

    def in_original(self, fusion: Fusion) -> Fusion:
        """The same fusion, with the nodes of the original graph."""

        def originals(nodes: Iterable[Node]) -> tuple[Node, ...]:
            return tuple(map(self.original, nodes))

        copies = (
            dataclasses.replace(x, node=self.original(x.node), sources=originals(x.sources))
            for x in fusion.copies
        )
        return dataclasses.replace(
            fusion,
            dots=originals(fusion.dots),
            row_sums=originals(fusion.row_sums),
            inputs=originals(fusion.inputs),
            outputs=originals(fusion.outputs),
            copies=tuple(copies),
        )


def _add_call(fusion: Fusion) -> Node:
    first = fusion.outputs[0]
    call = Node("func.call", fusion.inputs, (), first.dtype, {}, first.position, first.locate)
    for node in fusion.inputs:
        node.users.append(call)
    return call


def _unlink(outputs: Sequence[Node]) -> None:
    """Cuts the outputs off from their operands, and likewise all that only they needed."""
    orphans, results = list(outputs), set(outputs)
    while orphans:
        node = orphans.pop()
        for operand in dict.fromkeys(node.operands):
            operand.users.remove(node)
            if not operand.users and operand.is_known and operand not in results:
                orphans.append(operand)
        node.op = "result"
