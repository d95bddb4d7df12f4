"""The part of a graph that works on one dot's result, element for element.

In attention that is the scores, the probabilities and, under `grad`, their gradients. A second dot
may join in: the gradient of the probabilities. Values leave through a chained dot or a reduction.

    s = q @ k.T           first, and the start of the tile
    m = max(s)            a reduction; it and its broadcast lie `between`
    e = exp(s - m)        in the tile, and one of the exponentials
    p = e / sum(e)        in the tile
    o = p @ v             a chained dot
    dP = dO @ v.T         the gradient, which joins the tile in `dP * e`
"""

import functools
from collections.abc import Collection, Iterable

from xla_ws.dtypes import EIGHT_BITS
from xla_ws.fusion.analysis.dot_nodes import is_empty
from xla_ws.fusion.analysis.region import is_an_amax, passes
from xla_ws.fusion.ir.indexing import Index, Space, after
from xla_ws.hlo.graph import Node
from xla_ws.pointwise import is_rounding_sensitive
from xla_ws.utils.closure import closure


class Scores:
    """Each list and dictionary of nodes is in program order."""

    def __init__(self, first: Node) -> None:
        self.first = first
        self.tile = _in_order(closure([first], _elementwise_users))
        """All that follows from `first` and keeps its size."""
        readers = self._readers()
        self.reductions = [node for node in readers if node.op == "reduce"]
        self.chained_dots = {
            dot: int(dot.operands[1] in self.tile)
            for dot in readers
            if dot.op == "dot" and sum(x in self.tile for x in dot.operands) == 1
        }
        """Each dot that has one operand in the tile, with that operand's number."""

    def positions(self, space: Space) -> dict[Node, Index]:
        """Where each node of the tile keeps a point of the range `scores`."""
        positions = {self.first: space.index("scores")}
        for node in list(self.tile)[1:]:
            operand = next(x for x in node.operands if x in self.tile)
            positions[node] = after(node, positions[operand])
        return positions

    @functools.cached_property
    def exponentials(self) -> list[Node]:
        """The exponentials in the tile that are reduced, perhaps masked or scaled first."""

        def factors(node: Node) -> Iterable[Node]:
            keeps_factors = node.is_view or node.op in ("convert", "select", "multiply")
            return node.operands if keeps_factors else ()

        found = [node for node in self.tile if node.op == "exponential"]
        if not found:
            return []
        reduced = closure((node.operands[0] for node in self.reductions), factors)
        return [node for node in found if node in reduced]

    @property
    def has_softmax(self) -> bool:
        return bool(self.exponentials)

    @functools.cached_property
    def has_block_scales(self) -> bool:
        """Whether what follows from its softmax is quantized, with several scales to a row."""
        if not self.has_softmax or not any(x.dtype in EIGHT_BITS for x in self.tile):
            return False
        returning = [x for x in self.reductions if x in self.between]
        return any(is_an_amax(x) and x.size > returning[0].size for x in returning)

    @functools.cached_property
    def between(self) -> dict[Node, None]:
        """The reductions that come back into the tile, and the nodes on their way there."""
        return self._on_the_way(self.reductions)

    @functools.cached_property
    def gradient(self) -> Node | None:
        """A dot as large as the first, which joins the tile after some value has left it."""
        readers = [*self.chained_dots, *self.reductions]
        for dot in _in_order(closure(self.tile, _elementwise_operands)):
            if dot.op == "dot" and dot is not self.first and not is_empty(dot):
                reached = self._after(dot)
                if 0 < sum(node in reached for node in readers) < len(readers):
                    return dot
        return None

    @functools.cached_property
    def after_gradient(self) -> set[Node]:
        return self._after(self.gradient) if self.gradient else set()

    @functools.cached_property
    def nodes(self) -> dict[Node, None]:
        """All that a kernel could compute, short of the chained dots."""
        joining = self._on_the_way([self.gradient]) if self.gradient else {}
        return _in_order((*self.own_nodes, *joining))

    @functools.cached_property
    def own_nodes(self) -> dict[Node, None]:
        """The `nodes`, less the gradient and its way into the tile."""
        return _in_order((*self.tile, *self.reductions, *self.between))

    @functools.cached_property
    def after_comparing(self) -> set[Node]:
        """What follows from comparing the tile with its own reductions, as `s == s.max()` does."""
        late = (x for x in _following(self.reductions, within=self.nodes) if x in self.tile)
        comparisons = (x for x in late if x.is_pointwise and is_rounding_sensitive(x.op, x.dtype))
        return set(_following(comparisons, within=self.nodes))

    def _readers(self) -> dict[Node, None]:
        """The nodes outside the tile that read it. Those with no elements do not count."""
        if is_empty(self.first):
            return {}
        users = (user for node in self.tile for user in node.users)
        return _in_order(user for user in users if user not in self.tile and not is_empty(user))

    def _on_the_way(self, sources: Collection[Node]) -> dict[Node, None]:
        """The nodes on the paths from `sources` into the tile, up to where they enter it."""

        def leads_on(user: Node) -> bool:
            reduces = user.op == "reduce" and not user.reduces_nothing
            return passes(user) and not reduces and user not in self.tile

        below = closure(sources, lambda node: filter(leads_on, node.users))
        above = closure(self.tile, lambda node: (x for x in node.operands if x in below))
        return _in_order(node for node in above if node not in self.tile)

    def _after(self, dot: Node) -> set[Node]:
        """What follows from a dot that joins the tile, as far as the chained dots."""
        reached = _following([dot], within={*self.own_nodes, *self._on_the_way([dot])})
        chained = (x for x, side in self.chained_dots.items() if x.operands[side] in reached)
        return {*reached, *chained}


def _elementwise_users(node: Node) -> Iterable[Node]:
    users = (user for user in node.users if passes(user) or user.op == "widen")
    return (user for user in users if user.size == node.size)


def _elementwise_operands(node: Node) -> Iterable[Node]:
    return (x for x in node.operands if x.size == node.size) if passes(node) else ()


def _following(sources: Iterable[Node], within: Collection[Node]) -> dict[Node, None]:
    return closure(sources, lambda node: (user for user in node.users if user in within))


def _in_order(nodes: Iterable[Node]) -> dict[Node, None]:
    return dict.fromkeys(sorted(nodes, key=lambda node: node.position))
