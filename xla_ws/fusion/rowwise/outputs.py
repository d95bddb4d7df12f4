"""Which of its values a row-wise kernel stores. Whoever wants another computes it again from those.

Of the values that there is one of for each row, it stores only the sums. So all that follows from
those has a single origin, and a comparison such as `variance == max(variance, 0)` holds.
"""

from collections.abc import Callable, Sequence

from xla_ws.fusion.analysis.region import must_be_stored
from xla_ws.fusion.rowwise.inputs import compares_arrays
from xla_ws.fusion.rowwise.rows import Rows, bytes_read, is_a_sum, upstream
from xla_ws.hlo.graph import JOINS, Node


def choose(nodes: Sequence[Node], rows: Rows, may_store: Callable[[Node], bool]) -> list[Node]:
    """The arrays, and then the sums. `nodes` are in program order."""
    inside = set(nodes)
    sums = set(filter(is_a_sum, nodes))
    storable = {x for x in nodes if _is_an_array(x, rows) and may_store(x)}
    arrays = _arrays(nodes, rows, storable, sums)

    wanted = {x for x in nodes if x not in arrays and not inside.issuperset(x.users)}
    recomputed = upstream(wanted - sums, inside - sums - set(arrays))
    wanted.update(operand for node in recomputed for operand in node.operands)
    return arrays + [x for x in nodes if x in sums and x in wanted]


def _arrays(nodes: Sequence[Node], rows: Rows, storable: set[Node], sums: set[Node]) -> list[Node]:
    """Those that must be in memory, and those whose readers would read more without them."""
    inside = set(nodes)
    in_memory = {x for x in storable if _is_read_from_memory(x, inside)}
    needed, after_a_sum = upstream(in_memory | sums, inside), set(sums)
    arrays, sources = [], dict[Node, set[Node]]()
    for node in nodes:
        if not after_a_sum.isdisjoint(node.operands):
            after_a_sum.add(node)
        large = filter(rows.is_large, node.operands)
        sources[node] = {x for operand in large for x in sources.get(operand, {operand})}
        is_at_hand = node in storable and (node in needed or node in after_a_sum)
        saves_reads = is_at_hand and bytes_read(sources[node], node) > node.bytes
        if node in in_memory or (saves_reads and _is_wanted(node, inside)):
            arrays.append(node)
            sources[node] = {node}
    return arrays


def _is_an_array(node: Node, rows: Rows) -> bool:
    return rows.is_large(node) and (node.is_pointwise or node.op in JOINS)


def _is_read_from_memory(node: Node, inside: set[Node]) -> bool:
    """A scatter computes its updates on the way, as for the gradient of an embedding."""
    is_stored = must_be_stored(node, inside, but_for=lambda x: x.op == "stablehlo.scatter")
    if is_stored or any(map(compares_arrays, node.users)):
        return True
    return any(_is_read_from_memory(x, inside) for x in node.users if x.is_view)


def _is_wanted(node: Node, inside: set[Node]) -> bool:
    """Whether something else reads it, or a view of it, or a wider copy."""

    def is_a_copy(user: Node) -> bool:
        return user.is_view or (user.op == "convert" and user.bytes > node.bytes)

    return any(x not in inside or (is_a_copy(x) and _is_wanted(x, inside)) for x in node.users)
