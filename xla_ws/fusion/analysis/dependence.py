"""Which values depend on which dots and reductions, with the fusions chosen so far contracted."""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

from xla_ws.hlo.graph import Graph, Node
from xla_ws.utils.closure import closure


class Dependence:
    """Holds for each node a bit mask of the dots and the reductions upstream.

    So a question costs one `and`. The masks never change: the few dependences that a fusion adds
    to the program's own are kept beside them, as edges.

    Take `a * b.max()` and `b * a.max()`, for two dots `a` and `b`. Once the first is fused, `a`
    waits for `b.max()`. Then `a.max()` is not available to `b`, so no cycle can form.
    """

    def __init__(self, graph: Graph) -> None:
        self._tracked = [node for node in graph.nodes if node.is_dot or node.op == "reduce"]
        self._bit = {node: 1 << i for i, node in enumerate(self._tracked)}
        # A value that one fusion leaves for another is not in the graph, and holds nothing up.
        self._upstream: dict[Node, int] = collections.defaultdict(int)
        self._last_effect: dict[Node, int] = collections.defaultdict(lambda: -1)
        for node in graph.nodes:
            inherited = map(self._upstream.__getitem__, node.operands)
            self._upstream[node] = _union((*inherited, self._bit.get(node, 0)))
            effects = map(self._last_effect.__getitem__, node.operands)
            self._last_effect[node] = node.position if node.has_effect else max(effects, default=-1)
        self._holds_up: dict[Node, list[Node]] = collections.defaultdict(list)
        """The nodes that wait for each one only because they are in a fusion."""

    def contract(self, nodes: Iterable[Node], inputs: Iterable[Node]) -> None:
        """From now on, whatever depends on one of `nodes` depends on all of `inputs`."""
        upstream = _union(self._upstream[node] for node in inputs)
        for node in filter(self._bit.get, nodes):
            for earlier in self._members(upstream & ~self._upstream[node]):
                self._holds_up[earlier].append(node)

    def available_to(self, dots: Sequence[Node]) -> Callable[[Node], bool]:
        """A test of whether a value can be ready before a kernel that computes `dots` starts.

        Such a value does not depend on them, nor on an effect that comes after the first of them.
        """
        held_up = closure(dots, self._holds_up.__getitem__, len(self._tracked))
        later = _union(self._bit[node] for node in held_up)
        start = min(dot.position for dot in dots)
        return lambda node: not self._upstream[node] & later and self._last_effect[node] < start

    def _members(self, mask: int) -> Iterator[Node]:
        while mask:
            node = self._tracked[mask.bit_length() - 1]
            yield node
            mask ^= self._bit[node]


def _union(masks: Iterable[int]) -> int:
    """A lone mask is returned as it is, so that most nodes share their operand's long integer."""
    nonzero = [mask for mask in masks if mask]
    return functools.reduce(operator.or_, nonzero) if nonzero else 0
