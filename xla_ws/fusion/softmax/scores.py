"""The part of a graph that works on one dot's result, element for element.

In attention that is the scores, the probabilities and, under `grad`, their gradients. A second dot
may join in: the gradient of the probabilities. Values leave by being contracted or reduced.
"""

import functools
from collections.abc import Collection, Iterable

from xla_ws.fusion.analysis.dot_nodes import is_empty
from xla_ws.fusion.analysis.region import passes
from xla_ws.fusion.ir.indexing import Index, Space, after
from xla_ws.hlo.graph import Node
from xla_ws.pointwise import is_rounding_sensitive
from xla_ws.utils.closure import closure


class Scores:
    """Each collection of nodes is in program order."""

    def __init__(self, first: Node) -> None:
        self.first = first
        self.tile = _in_order(
            closure([first], lambda n: (u for u in n.users if passes(u) and u.size == n.size))
        )
        """All that follows from `first` and keeps its size."""
        users = _in_order(u for node in self.tile for u in node.users if u not in self.tile)
        users = {} if is_empty(first) else {u: None for u in users if not is_empty(u)}
        self.reductions = [node for node in users if node.op == "reduce"]
        self.chained_dots = {
            dot: int(dot.operands[1] in self.tile)
            for dot in users
            if dot.op == "dot" and sum(x in self.tile for x in dot.operands) == 1
        }
        """Each dot that has one operand in the tile, and which."""

    def positions(self, space: Space) -> dict[Node, Index]:
        """Where each node of the tile keeps a point of the range `scores`."""
        at = {self.first: space.index("scores")}
        for node in list(self.tile)[1:]:
            at[node] = after(node, at[next(x for x in node.operands if x in self.tile)])
        return at

    @functools.cached_property
    def exponentials(self) -> list[Node]:
        """Those of the scores that are summed. With none, there is no softmax."""
        summed = closure(
            (node.operands[0] for node in self.reductions),
            lambda n: n.operands if n.is_view or n.op in ("convert", "select", "multiply") else (),
        )
        return [node for node in self.tile if node.op == "exponential" and node in summed]

    @property
    def has_softmax(self) -> bool:
        return bool(self.exponentials)

    @functools.cached_property
    def between(self) -> dict[Node, None]:
        """The reductions that come back into the tile, and the nodes on their way there."""
        return self._on_the_way(self.reductions)

    @functools.cached_property
    def gradient(self) -> Node | None:
        """A dot as large as the first, which joins the tile after some value has left it."""
        exits = [*self.chained_dots, *self.reductions]
        upstream = closure(
            self.tile,
            lambda n: (x for x in n.operands if x.size == n.size) if passes(n) else (),
        )
        for dot in _in_order(n for n in upstream if n.op == "dot" and n is not self.first):
            reached = self._after(dot)
            if 0 < sum(node in reached for node in exits) < len(exits) and not is_empty(dot):
                return dot
        return None

    @functools.cached_property
    def after_gradient(self) -> set[Node]:
        return self._after(self.gradient) if self.gradient else set()

    @functools.cached_property
    def nodes(self) -> dict[Node, None]:
        """All that a kernel could compute, short of the contractions."""
        joining = self._on_the_way([self.gradient]) if self.gradient else {}
        return _in_order((*self.own_nodes, *joining))

    @functools.cached_property
    def own_nodes(self) -> dict[Node, None]:
        """Those that need no second dot."""
        return _in_order((*self.tile, *self.reductions, *self.between))

    @functools.cached_property
    def after_comparing(self) -> set[Node]:
        """What follows from comparing the tile with its own reductions, as `s == s.max()` does."""
        late = closure(self.reductions, lambda n: (u for u in n.users if u in self.nodes))
        jumps = (
            n
            for n in late
            if n in self.tile and n.is_pointwise and is_rounding_sensitive(n.op, n.dtype)
        )
        return set(closure(jumps, lambda n: (u for u in n.users if u in self.nodes)))

    def _on_the_way(self, sources: Collection[Node]) -> dict[Node, None]:
        def follows(user: Node) -> bool:
            return (
                passes(user)
                and user not in self.tile
                and (user.op != "reduce" or user.reduces_nothing)
            )

        below = closure(sources, lambda n: filter(follows, n.users))
        above = closure(self.tile, lambda n: (x for x in n.operands if x in below))
        return _in_order(node for node in above if node not in self.tile)

    def _after(self, dot: Node) -> set[Node]:
        nodes = {*self.tile, *self.reductions, *self.between, *self._on_the_way([dot])}
        inside = closure([dot], lambda n: (u for u in n.users if u in nodes))
        return {
            *inside,
            *(c for c, side in self.chained_dots.items() if c.operands[side] in inside),
        }


def _in_order(nodes: Iterable[Node]) -> dict[Node, None]:
    return dict.fromkeys(sorted(nodes, key=lambda node: node.position))
