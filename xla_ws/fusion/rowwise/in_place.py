"""Stores an output over a dot's result that nothing else reads, as XLA's loops do."""

from collections.abc import Sequence

from xla_ws.fusion.ir.instructions import Load
from xla_ws.fusion.rowwise.rows import Cluster, operands_of, upstream
from xla_ws.fusion.rowwise.spec import RowwiseSpec
from xla_ws.hlo.graph import Node


def choose(
    spec: RowwiseSpec, cluster: Cluster, inputs: Sequence[Node]
) -> tuple[tuple[int, Load], ...]:
    """Pairs each such output with its load. A thread stores the elements that it has loaded."""
    loads = spec.expression.loads
    free = [
        load
        for load in spec.tile_loads
        if sum(x.input == load.input for x in loads) == 1
        and not load.gather
        and inputs[load.input].op == "dot"
        and _ends_here(inputs[load.input], cluster)
    ]
    pairs = []
    for y in spec.results:
        for load in free:
            is_alike = spec.inputs[load.input] == spec.outputs[y.output] and load.index == y.index
            if is_alike and load.dtype == y.dtype and list(spec.pieces(y)) == [y]:
                pairs.append((y.output, load))
                free.remove(load)
                break
    return tuple(pairs)


def _ends_here(node: Node, cluster: Cluster) -> bool:
    """XLA would copy an array that it needs afterwards, even to compute a value again."""
    inside = set(cluster.nodes)
    if not inside.issuperset(node.users):
        return False
    unstored = inside.difference(cluster.outputs)
    wanted = {x for x in unstored if not inside.issuperset(x.users)}
    return node not in operands_of(upstream(wanted, unstored))
