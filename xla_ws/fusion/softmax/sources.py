"""What logits are made of. With a low-rank term, that is two dots or one of joined operands."""

from collections.abc import Iterable

from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.analysis.region import passes
from xla_ws.hlo.graph import Node
from xla_ws.utils.closure import closure

_SCALINGS = "convert", "multiply", "reduce_precision"


def dots_before(nodes: Iterable[Node]) -> list[Node]:
    """The dots from which `nodes` follow element for element."""

    def operands(node: Node) -> Iterable[Node]:
        return (x for x in node.operands if x.size == node.size) if passes(node) else ()

    return [node for node in closure(nodes, operands) if node.op == "dot"]


def parts_of(operand: Node) -> Iterable[Node]:
    """The origin of a dot's operand and, if that is a concatenation, all that its parts scale."""
    whole = dot_nodes.origin(operand)
    if whole.op not in ("concatenate", "stablehlo.concatenate"):
        return [whole]

    def earlier(node: Node) -> Iterable[Node]:
        return node.operands if node is whole or node.is_view or node.op in _SCALINGS else ()

    return closure([whole], earlier)
