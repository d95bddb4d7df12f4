"""Which values depend on which dots and reductions, with the fusions chosen so far contracted."""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from xla_ws.hlo.graph import Graph, Node


class Dependence:
    """Holds for each node a bit mask of the dots and the reductions upstream.

    So a question costs one `and`.
    """

    def __init__(self, graph: Graph) -> None:
        tracked = (node for node in graph.nodes if node.op in ("dot", "reduce"))
        self._bit = {node: 1 << i for i, node in enumerate(tracked)}
        # A value that one fusion leaves for another is not in the graph, and holds nothing up.
        self._upstream: dict[Node, int] = collections.defaultdict(int)
        self._last_effect: dict[Node, int] = collections.defaultdict(lambda: -1)
        for node in graph.nodes:
            inherited = _union(self._upstream[operand] for operand in node.operands)
            self._upstream[node] = inherited | self._bit.get(node, 0)
            effects = (self._last_effect[operand] for operand in node.operands)
            self._last_effect[node] = node.position if node.has_effect else max(effects, default=-1)
        self._fusions: list[tuple[int, int]] = []
        self._feeding_fusions = 0

    def contract(self, nodes: Iterable[Node], inputs: Iterable[Node]) -> None:
        """From now on, whatever depends on one of `nodes` depends on all of `inputs`."""
        upstream = _union(self._upstream[node] for node in inputs)
        self._fusions.append((_union(self._bit.get(node, 0) for node in nodes), upstream))
        self._feeding_fusions |= upstream

    def available_to(self, dots: Sequence[Node]) -> Callable[[Node], bool]:
        """A test of whether a value can be ready before a kernel that computes `dots` starts.

        Such a value does not depend on them, nor on an effect that comes after the first of them.
        """
        later = _union(self._bit[dot] for dot in dots)
        known = 0
        while later != known and later & self._feeding_fusions:
            known = later
            later |= _union(own for own, upstream in self._fusions if upstream & known)
        start = min(dot.position for dot in dots)
        return lambda node: not self._upstream[node] & later and self._last_effect[node] < start


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)
