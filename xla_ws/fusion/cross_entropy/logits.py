"""Sorts out the uses of a dot's result that a softmax reduces to a loss.

One pass over the vocabulary gives the `statistics` of a row. The `gradients` are dots and sums of
what `grad` computes from the logits and those statistics. XLA keeps any other use.
"""

import functools
from collections.abc import Collection, Iterable

from xla_ws import dtypes
from xla_ws.errors import Refusal
from xla_ws.fusion.analysis.dependence import Dependence
from xla_ws.fusion.analysis.region import is_used
from xla_ws.fusion.cross_entropy import second_pass
from xla_ws.fusion.cross_entropy.teachers import Teacher
from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.indexing import Axes, Index, Space
from xla_ws.fusion.softmax.live_outs import ELSEWHERE
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.hlo.graph import Node
from xla_ws.pointwise import is_rounding_sensitive
from xla_ws.utils.closure import closure

_SUMMARIES = {"reduce", "stablehlo.reduce", "stablehlo.gather"}
"""XLA can compute these of a tile without writing the tile to memory."""
_TO_A_LOGSUMEXP = "maximum", "select", "convert", "add"


class Logits:
    def __init__(self, scores: Scores, space: Space, dependence: Dependence) -> None:
        self.scores, self.space, self.dependence = scores, space, dependence
        self.at = scores.positions(space)
        """Where each node of the tile keeps a point of the space."""
        self._reductions = [node for node in scores.reductions if is_used(node)]
        self._maxima = list(filter(_is_maximum, self._reductions))
        _, self.vocabulary = self.reduced(next(filter(_is_maximum, scores.reductions)))

    def reduced(self, reduction: Node) -> tuple[Index, Axes]:
        """Where a point of the space goes in a reduction's result, and the axes that it loses."""
        return indexing.reduced(reduction, self.at[reduction.operands[0]])

    def statistics(self) -> list[Node]:
        """The reductions over the vocabulary whose other inputs can be ready before the dot."""
        scores = self.scores
        is_available = self.dependence.available_to([scores.first])
        ready = {scores.first}

        def is_ready(operand: Node) -> bool:
            return operand in ready if operand in scores.own_nodes else is_available(operand)

        for node in scores.own_nodes:
            if node in scores.reductions and not self._is_over_the_vocabulary(node):
                continue
            if all(map(is_ready, node.operands)):
                ready.add(node)
        return [x for x in self._reductions if x in ready and x not in scores.after_comparing]

    def gradients(self, statistics: Collection[Node]) -> list[Node]:
        """The dots, then the sums over the tokens, such as a bias's gradient."""
        tokens = set(self.space.axes("scores")).difference(self.vocabulary)
        gradients = [dot for dot in self.scores.chained_dots if is_used(dot)]
        for node in self._reductions:
            if node in statistics or node in self.scores.between or _is_maximum(node):
                continue
            _, over = self.reduced(node)
            if tokens.issubset(over):
                gradients.append(node)
        return gradients

    def read_by_xla(self, fused: Collection[Node]) -> Node | None:
        """The logits that XLA still needs, if our kernels compute the uses `fused`.

        Raises `Refusal` if XLA would have to write another array of their size, or if its own
        copy of the scores could disagree with the kernel's statistics.
        """
        scores, late = self.scores, self._after_reductions
        uses = [
            (node, user)
            for node in scores.tile
            for user in node.users
            if user not in scores.tile and user not in fused and is_used(user)
        ]
        if isinstance(scores, Teacher):
            return self._read_by_students(scores, uses)
        if any(node in late and user.op not in _SUMMARIES for node, user in uses):
            raise Refusal(*ELSEWHERE)
        if readers := [user for node, user in uses if node in late or user in scores.between]:
            before_maxima = self.upstream(node.operands[0] for node in self._maxima)
            if not all(map(_is_exact, before_maxima)):
                first_maxima = (x for x in self._maxima if x.operands[0] not in late)
                raise Refusal(*second_pass.reason(scores, first_maxima, readers))
        return scores.first if uses else None

    def _read_by_students(self, teacher: Teacher, uses: Iterable[tuple[Node, Node]]) -> Node:
        """A teacher's last logits in 16 bits. Its students compute all that follows from those.

        Their copy of an f32 operation may differ in the last bit, which only `s == s.max()` shows.
        """
        late = self._after_reductions
        others = ((node, user) for node, user in uses if user not in teacher.theirs)
        if any(node in late and user.op not in _SUMMARIES for node, user in others):
            raise Refusal(*ELSEWHERE)
        narrow = [node for node in self.post_dominators if node.dtype in dtypes.HALVES]
        logits = narrow[-1] if narrow else teacher.first
        before_maxima = self.upstream(node.operands[0] for node in self._maxima)
        inexact = [x for x in before_maxima if x.position > logits.position and not _is_exact(x)]
        comparisons = (x for x in teacher.tile if x.op == "compare" and x in late)
        seeks_the_maximum = any(set(x.operands) <= set(teacher.own_nodes) for x in comparisons)
        if inexact and (seeks_the_maximum or any(x.dtype != dtypes.F32 for x in inexact)):
            raise Refusal(*second_pass.SECOND_PASS)
        return logits

    def upstream(self, nodes: Iterable[Node]) -> dict[Node, None]:
        """`nodes`, and all within the tile that they are computed from."""
        tile = self.scores.tile
        return closure(nodes, lambda n: (x for x in n.operands if x in tile), len(tile))

    @functools.cached_property
    def rounded(self) -> list[Node]:
        """The 16-bit values that must be rounded as the program writes.

        They lead to a rounding-sensitive operation, or to a maximum. The latter counts because
        other code may combine the loss's logsumexp with logits that XLA has rounded.
        """
        tile = self.scores.tile
        sensitive = [n for n in tile if n.is_pointwise and is_rounding_sensitive(n.op, n.dtype)]
        operands = (x for node in (*sensitive, *self._maxima) for x in node.operands if x in tile)
        early = (node for node in self.upstream(operands) if node not in self._after_reductions)
        return [x for x in (*early, *self._cancelling_gradient()) if x.dtype in dtypes.HALVES]

    @property
    def post_dominators(self) -> list[Node]:
        """The floats through which every use of the logits goes, from the dot on."""
        node = self.scores.first
        found = [node]
        while True:
            users = list(filter(is_used, node.users))
            if len(users) != 1 or users[0] not in self.scores.tile:
                return found
            node = users[0]
            if node.is_pointwise and dtypes.is_float(node.dtype):
                found.append(node)

    @functools.cached_property
    def _after_reductions(self) -> dict[Node, None]:
        nodes = self.scores.own_nodes
        return closure(self._reductions, lambda n: (u for u in n.users if u in nodes), len(nodes))

    def _cancelling_gradient(self) -> list[Node]:
        """The steps of the gradient, if XLA takes the same ones for another copy of the logits.

        The two gradients have opposite signs, and the program's roundings of them cancel too.
        """
        if not self._normalizes_another_copy():
            return []
        tiles = (dot.operands[side] for dot, side in self.scores.chained_dots.items())
        forward = self.upstream(self.scores.exponentials)
        return [node for node in self.upstream(tiles) if node not in forward]

    def _normalizes_another_copy(self) -> bool:
        """Whether its logsumexp is subtracted from an array like the logits, outside the tile."""
        tile, size = self.scores.tile, self.scores.first.size

        def later(node: Node) -> Iterable[Node]:
            return (x for x in node.users if x.is_view or x.op in _TO_A_LOGSUMEXP)

        shifts = closure(self._maxima, lambda node: (x for x in later(node) if x not in tile))
        users = (user for shift in shifts if shift.size == size for user in shift.users)
        return any(x.op == "subtract" and x not in tile for x in users)

    def _is_over_the_vocabulary(self, reduction: Node) -> bool:
        """A sum that never comes back into the tile may be over the tokens too."""
        _, over = self.reduced(reduction)
        if _is_maximum(reduction) or reduction in self.scores.between:
            return over == self.vocabulary
        return set(self.vocabulary).issubset(over)


def _is_maximum(reduction: Node) -> bool:
    """Any other reduction in the graph is a sum."""
    return bool(reduction.attributes["reducer"] == "maximum")


def _is_exact(node: Node) -> bool:
    """Whether XLA and a kernel get the same bits for it, from the same saved logits."""
    widens = node.op == "convert" and node.dtype.itemsize > node.operands[0].dtype.itemsize
    return widens or node.is_view or node.op in ("dot", "select")
