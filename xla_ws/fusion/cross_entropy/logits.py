"""Sorts out the uses of a dot's result that a softmax reduces to a loss.

One sweep of the vocabulary gives the `statistics` of a row. The `gradients` are dots and sums of
what `grad` computes from the logits and those statistics. XLA keeps any other use.
"""

import functools
from collections.abc import Collection, Iterable

from xla_ws import dtypes
from xla_ws.errors import Refusal
from xla_ws.fusion.analysis.dependence import Dependence
from xla_ws.fusion.analysis.region import is_used
from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.indexing import Axes, Index, Space
from xla_ws.fusion.softmax.live_outs import ELSEWHERE
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.hlo.graph import Node
from xla_ws.pointwise import is_rounding_sensitive
from xla_ws.utils.closure import closure

_SUMMARIES = {"reduce", "stablehlo.reduce", "stablehlo.gather"}


class Logits:
    def __init__(self, scores: Scores, space: Space, dependence: Dependence) -> None:
        self.scores, self.space, self.dependence = scores, space, dependence
        self.at = scores.positions(space)
        self._reductions = [node for node in scores.reductions if is_used(node)]
        maxima = (node for node in scores.reductions if node.attributes["reducer"] == "maximum")
        self.vocabulary = self.reduced(next(maxima))[1]

    def reduced(self, reduction: Node) -> tuple[Index, Axes]:
        return indexing.reduced(reduction, self.at[reduction.operands[0]])

    def statistics(self) -> list[Node]:
        """The reductions over the vocabulary whose other inputs can be ready before the dot."""
        scores, available = self.scores, self.dependence.available_to([self.scores.first])
        ready = {scores.first}
        for node in scores.own_nodes:
            is_row = node not in scores.reductions or self._is_along_rows(node)
            if is_row and all(
                x in ready if x in scores.own_nodes else available(x) for x in node.operands
            ):
                ready.add(node)
        return [x for x in self._reductions if x in ready and x not in scores.after_comparing]

    def gradients(self, statistics: Collection[Node]) -> list[Node]:
        """The dots, then the sums over the tokens, such as a bias's gradient."""
        contractions = [dot for dot in self.scores.chained_dots if is_used(dot)]
        tokens = set(self.space.axes("scores")).difference(self.vocabulary)
        others = (
            x for x in self._reductions if x not in statistics and x not in self.scores.between
        )
        sums = (x for x in others if x.attributes["reducer"] == "add")
        return [*contractions, *(x for x in sums if tokens <= set(self.reduced(x)[1]))]

    def needed(self, taken: Collection[Node]) -> Node | None:
        """The logits that XLA still reads. Raises `Refusal` if it could not agree with us."""
        scores = self.scores
        uses = [
            (node, user)
            for node in scores.tile
            for user in node.users
            if user not in scores.tile and user not in taken and is_used(user)
        ]
        if any(node in self._late and user.op not in _SUMMARIES for node, user in uses):
            raise Refusal(ELSEWHERE)
        if any(node in self._late or user in scores.between for node, user in uses):
            early = self.upstream(x.operands[0] for x in self._maxima)
            if not all(map(_is_exact, early)):
                raise Refusal(
                    "it takes a second pass over logits that are scaled, capped or biased (put the"
                    " softmax's maximum under `stop_gradient`)"
                )
        return scores.first if uses else None

    def upstream(self, nodes: Iterable[Node]) -> dict[Node, None]:
        """Within the tile."""
        tile = self.scores.tile
        return closure(nodes, lambda n: (x for x in n.operands if x in tile), len(tile))

    @functools.cached_property
    def coarse(self) -> list[Node]:
        """The 16-bit values that are rounded as written. A loss shows its logsumexp to all."""
        tile = self.scores.tile
        jumps = (n for n in tile if n.is_pointwise and is_rounding_sensitive(n.op, n.dtype))
        before = self.upstream(x for n in (*jumps, *self._maxima) for x in n.operands if x in tile)
        return [node for node in before if node not in self._late and node.dtype in dtypes.HALVES]

    @property
    def post_dominators(self) -> list[Node]:
        """The floats through which every use of the logits goes, from the dot on."""
        node = self.scores.first
        found = [node]
        while len(users := list(filter(is_used, node.users))) == 1 and users[0] in self.scores.tile:
            node = users[0]
            if node.is_pointwise and dtypes.is_float(node.dtype):
                found.append(node)
        return found

    @property
    def _maxima(self) -> list[Node]:
        return [node for node in self._reductions if node.attributes["reducer"] == "maximum"]

    @functools.cached_property
    def _late(self) -> dict[Node, None]:
        nodes = self.scores.own_nodes
        return closure(self._reductions, lambda n: (u for u in n.users if u in nodes), len(nodes))

    def _is_along_rows(self, reduction: Node) -> bool:
        over = self.reduced(reduction)[1]
        is_total = reduction.attributes["reducer"] == "add" and reduction not in self.scores.between
        return set(self.vocabulary) <= set(over) if is_total else over == self.vocabulary


def _is_exact(node: Node) -> bool:
    widens = node.op == "convert" and node.dtype.itemsize > node.operands[0].dtype.itemsize
    return widens or node.is_view or node.op in ("dot", "select")
