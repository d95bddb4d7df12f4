"""What XLA would run in a row-wise kernel's place.

Each of XLA's sums is a kernel that reads its rows again, unless it joins others that need none of
its results. Only a chain with a single output, as in a norm that has no gradient, gets one kernel.
"""

from xla_ws.fusion.analysis.region import must_be_stored
from xla_ws.fusion.analysis.xla_baseline import XlaBaseline
from xla_ws.fusion.rowwise.rows import Cluster
from xla_ws.hlo.graph import JOINS, Node


def baseline_of(cluster: Cluster, least_bytes: int) -> XlaBaseline:
    """`least_bytes` is the traffic if each input is read once, and each output written once."""
    passes = _further_passes(cluster)
    arrays = filter(cluster.rows.is_large, (*cluster.inputs, *cluster.outputs))
    unwritten = sum(2 * x.bytes for x in arrays if _fuses_into_consumer(x, cluster))
    has_column_sums = any(map(cluster.rows.is_column_sum, cluster.outputs))
    traffic = max(least_bytes + sum(passes) - unwritten, 0)
    return XlaBaseline((), traffic, True, further_kernels=len(passes) + has_column_sums)


def _further_passes(cluster: Cluster) -> list[int]:
    """The bytes that each kernel but the last reads."""
    rows, outputs, row_sums = cluster.rows, set(cluster.outputs), set(cluster.row_sums)
    depth: dict[Node, int] = {}
    """How many row sums follow each other on the way to a node."""
    sources: dict[Node, set[Node]] = {}
    for node in cluster.nodes:
        depth[node] = max(depth.get(x, 0) for x in node.operands) + (node in row_sums)
        arrays = filter(rows.is_large, node.operands)
        sources[node] = {y for x in arrays for y in ({x} if x in outputs else sources.get(x, {x}))}

    def read_by(sums: list[Node]) -> int:
        arrays = {x for total in sums for x in sources[total]}
        return sum(min(x.size, rows.size * len(sums)) * x.dtype.itemsize for x in arrays)

    if _is_one_chain(cluster):
        return [y.bytes for y in outputs if depth[y] == 0]
    levels = sorted({depth[total] for total in row_sums})
    return [read_by([x for x in row_sums if depth[x] == level]) for level in levels]


def _is_one_chain(cluster: Cluster) -> bool:
    has_joins = any(node.op in JOINS for node in cluster.nodes)
    return not has_joins and all(y.op != "reduce" for y in cluster.outputs)


def _fuses_into_consumer(node: Node, cluster: Cluster) -> bool:
    """Whether XLA would not write an array that a kernel's input or output has to be."""
    is_computed = node.is_pointwise or node.op in JOINS
    is_used_inside = node in cluster.outputs and any(x in cluster.nodes for x in node.users)
    is_private = len(node.users) == 1 and not is_used_inside and not must_be_stored(node, ())
    return is_computed and is_private
