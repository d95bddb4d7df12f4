"""Grows a row sum into all that one pass over its rows can compute.

For `y = norm(x + gate * a)` that is the residual, the statistics and `y`. For its gradient it is
the row sums, the gradient of `x` and the column sums that are the gains' gradients. That second
cluster reads the first one's statistics and residual, and computes the other forward values again.
"""

import bisect
import heapq

from xla_ws.fusion.matcher import Context
from xla_ws.fusion.rowwise import outputs
from xla_ws.fusion.rowwise.inputs import Inputs
from xla_ws.fusion.rowwise.rows import MAX_PARTS, Cluster, Rows, is_a_sum, operands_of, upstream
from xla_ws.hlo.graph import Node

_WINDOW = 300
"""How many nodes before and after its anchor a cluster may take over from XLA."""
_MAX_NODES = 400
_MAX_ARRAYS = 8
"""With more large inputs, a thread would run out of registers."""
_MAX_BATCH = 256
"""The most rows that a column sum may keep. With more, the CTAs' parts of it would be large."""


def grow(anchor: Node, rows: Rows, context: Context, is_plain: bool) -> Cluster | None:
    """A plain cluster cuts no rows into parts, and its column sums are over all the rows.

    A node on the way to one of the kernel's inputs cannot be an output, so it may grow again.
    """
    window, inputs = _window(anchor, context), Inputs(rows, follows_joins=not is_plain)
    blocked: set[Node] = set()
    while anchor not in blocked:
        cluster = _Growth(rows, context, inputs, window, blocked, is_plain).run(anchor)
        earlier = context.ancestry.of(cluster.inputs, since=window.start)
        if earlier.isdisjoint(cluster.outputs):
            return cluster if anchor in cluster.nodes else None
        blocked |= earlier
    return None


def _window(anchor: Node, context: Context) -> range:
    """The positions around an anchor. No kernel reaches across an effect."""
    nodes = context.graph.nodes
    middle = bisect.bisect(nodes, anchor.position, key=lambda node: node.position)
    near = nodes[max(middle - _WINDOW, 0) : middle + _WINDOW]
    effects = [node.position for node in near if node.has_effect]
    start = max((x for x in effects if x < anchor.position), default=near[0].position)
    stop = min((x for x in effects if x > anchor.position), default=near[-1].position + 1)
    return range(start, stop)


class _Growth:
    """Takes in the users of all that it reads or computes, in program order."""

    def __init__(
        self,
        rows: Rows,
        context: Context,
        inputs: Inputs,
        window: range,
        blocked: set[Node],
        is_plain: bool,
    ) -> None:
        self._rows, self._dependence, self._inputs = rows, context.dependence, inputs
        self._window, self._blocked, self._is_plain = window, blocked, is_plain
        self._nodes: set[Node] = set()
        self._loaded: set[Node] = set()
        self._sums: list[Node] = []
        self._frontier: list[tuple[int, Node]] = []
        self._seen: set[Node] = set()

    def run(self, anchor: Node) -> Cluster:
        self._add(anchor, self._cone(anchor))
        while self._frontier and len(self._nodes) < _MAX_NODES:
            self._try(heapq.heappop(self._frontier)[1])
        nodes = sorted(self._nodes, key=lambda node: node.position)
        stored = outputs.choose(nodes, self._rows, self._may_take_over)
        needed = upstream(stored, self._nodes)
        return Cluster(self._rows, tuple(x for x in nodes if x in needed), tuple(stored))

    def _try(self, node: Node) -> None:
        """Adds a node if all that the kernel then reads can be there before it starts."""
        if node in self._nodes or not self._may_take_over(node) or not self._fits(node):
            return
        cone = self._cone(node)
        operands = operands_of(cone)
        if self._reads_a_column_sum(node, operands):
            return
        loaded = {*self._loaded, *operands} - self._nodes - cone
        sums = [*self._sums, node] if is_a_sum(node) else self._sums
        has_room = sum(map(self._rows.is_large, loaded)) <= _MAX_ARRAYS
        if has_room and all(map(self._dependence.available_to(sums), loaded)):
            self._add(node, cone)

    def _reads_a_column_sum(self, node: Node, operands: list[Node]) -> bool:
        """Whether the kernel would then use one that it computes. None is whole until it ends."""
        own = (x for x in operands if x in self._nodes)
        return any(map(self._rows.is_column_sum, [*own, node] if node in self._loaded else own))

    def _add(self, root: Node, cone: set[Node]) -> None:
        if is_a_sum(root):
            self._sums.append(root)
        self._nodes |= cone
        loaded = set(operands_of(cone)) - self._nodes
        self._loaded = (self._loaded | loaded) - cone
        for node in (*filter(self._rows.is_large, loaded), *filter(self._leads_on, cone)):
            for user in node.users:
                if user.position in self._window and user.is_known and user not in self._seen:
                    self._seen.add(user)
                    heapq.heappush(self._frontier, (user.position, user))
        # While a later sum is loaded, it keeps out an earlier one on which it depends.
        for node in sorted(loaded, key=lambda node: -node.position):
            if Rows.summed_by(node) == self._rows:
                self._try(node)

    def _leads_on(self, node: Node) -> bool:
        """Whether its users may share work with the kernel. Those of a broadcast gain do not."""
        while node.op == "broadcast":
            node = node.operands[0]
        return self._rows.is_large(node) or node.size == self._rows.count

    def _may_take_over(self, node: Node) -> bool:
        return node.position in self._window and node not in self._blocked

    def _fits(self, node: Node) -> bool:
        rows = self._rows
        if rows.is_column_sum(node):
            return node.size <= rows.width * (1 if self._is_plain else _MAX_BATCH)
        if is_a_sum(node):
            return Rows.summed_by(node) == rows
        if node.op == "transpose" or (node.op == "slice" and self._is_plain):
            return False
        is_a_tile = rows.is_large(node) and node.size <= MAX_PARTS * rows.size
        return (is_a_tile or node.size == rows.count) and self._inputs.can_compute(node)

    def _cone(self, root: Node) -> set[Node]:
        """`root`, and what the kernel computes it from that is not yet in the cluster."""
        cone, pending = set[Node](), [root]
        while pending and len(cone) < _MAX_NODES:
            node = pending.pop()
            if node not in cone and node not in self._nodes:
                cone.add(node)
                pending += (x for x in node.operands if self._should_compute(x))
        return cone

    def _should_compute(self, node: Node) -> bool:
        return self._inputs.should_compute(node, self._may_take_over(node))
