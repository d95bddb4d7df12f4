"""Finds what a converted operand can be computed from, so that it need not be in memory itself.

XLA converts an operand to f16 in the loop that computes it. Only the fallback needs it in f32, and
that seldom runs. So the fallback computes `gelu(h)` again from `h`, which the gradient keeps in any
case, and nothing ever writes it.
"""

from collections.abc import Collection, Iterator

from xla_ws.fusion.analysis import region
from xla_ws.fusion.analysis.extract import Extractor
from xla_ws.fusion.ir.indexing import Inexpressible, Space, row_major
from xla_ws.fusion.ir.instructions import Operation
from xla_ws.fusion.spec import Prologue
from xla_ws.hlo.graph import Node

_MAX_NODES = 64
_MAX_SOURCES = 3
"""A gate's gradient has this many large ones."""
_LARGE = 8
"""A source counts as large beside an operand with fewer than this many times its elements."""


def find(operand: Node, inputs: list[Node]) -> Prologue | None:
    """The prologue of one of a fusion's `inputs`, if it has one. Its sources join the `inputs`."""
    if not operand.is_pointwise or _is_stored_for_others(operand):
        return None
    *_, nodes = _growing(operand)
    if not nodes:
        return None
    space = Space(operand=operand.shape)

    def extract() -> tuple[Prologue, list[Node]]:
        extractor = Extractor(nodes, space, operand.size, recomputes=False)
        extractor.inputs = {node: n for n, node in enumerate(inputs)}
        axes = space.axes("operand")
        result = extractor.evaluate(operand, row_major(axes))
        expression = extractor.builder.expression([result])
        return Prologue(inputs.index(operand), expression, axes), list(extractor.inputs)

    try:
        prologue, with_sources = space.refined_for(extract)
    except Inexpressible:
        return None
    # Where a rounding decides the result, ours could fall on the other side from XLA's.
    if not prologue.expression.rounded.isdisjoint(prologue.expression.of_type(Operation)):
        return None
    inputs[:] = with_sources
    return prologue


def _growing(operand: Node) -> Iterator[set[Node]]:
    """Ever larger sets of nodes that compute `operand`, and keep no more memory alive than it."""
    nodes: set[Node] = set()
    sources = {operand}
    while len(nodes) < _MAX_NODES:
        large = [x for x in sources if x.size * _LARGE > operand.size and x.op != "iota"]
        unstored = [x for x in large if x is operand or not _is_in_memory(x, nodes)]
        if len(large) <= 1 or (len(large) <= _MAX_SOURCES and not unstored):
            yield set(nodes)
        if not unstored:
            return
        last = max(unstored, key=lambda x: x.position)
        nodes.add(last)
        sources.remove(last)
        sources.update(_viewed(x) for x in last.operands)
        sources = {x for x in sources if x.op != "constant"}


def _viewed(node: Node) -> Node:
    while node.is_view:
        node = node.operands[0]
    return node


def _is_in_memory(node: Node, prologue: Collection[Node]) -> bool:
    return not node.is_pointwise or region.must_be_stored(node, prologue)


def _is_stored_for_others(operand: Node) -> bool:
    """Whether XLA writes it for a reader that is no dot, and no call that has taken one's place."""
    return region.must_be_stored(operand, (), but_for=lambda x: x.op in ("dot", "func.call"))
