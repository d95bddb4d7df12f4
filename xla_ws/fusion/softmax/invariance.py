"""Takes the comparison out of the gradient of a softmax's maximum.

Without `stop_gradient` on a softmax's maximum, `grad` adds `(s == m) * g`. A recomputed score never
reliably equals a saved maximum. But if shifting a row leaves the result as it is, `g` is zero
but for rounding, and any weights may stand for `(s == m)`. The softmax's own are best: then the
term takes that rounding out of the gradient again.

The proof that `g` is zero is an identity test: evaluate the graph in exact arithmetic, with random
numbers for all but sums, products and quotients, and three points for each range that is summed.
"""

import contextlib
import math
import operator
import random
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from xla_ws import dtypes
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.analysis.region import passes
from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.indexing import Axes, Index, Inexpressible, Space, extent, row_major
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.hlo.graph import Node
from xla_ws.utils.closure import closure

_POINTS = 3
_NEARBY = 50
_RATIONAL: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negate": operator.neg,
    "convert": operator.pos,
    "square": lambda x: x * x,
}


def stand_ins(
    scores: Scores, space: Space, positions: Mapping[Node, Index], keys: Axes
) -> dict[Node, Node]:
    """For each such `(s == m)`, as a float, the exponential that may take its place."""

    def vanishes(node: Node, index: Index) -> bool:
        with contextlib.suppress(ZeroDivisionError, RecursionError):
            return not _Trial(scores, space, positions, keys).at(node, index).any()
        return False

    def ignores(user: Node, value: Node) -> bool:
        """Whether `user` adds a zero that follows from `value`, or divides a zero by it."""
        if user.op == "add" and user in scores.tile:
            return vanishes(value, positions[user])
        rows = tuple(axis for axis in space.axes("scores") if axis not in keys)
        is_quotient = user.op == "divide" and user.operands[0] is not value
        return (
            is_quotient
            and user.size == extent(rows)
            and vanishes(user.operands[0], row_major(rows))
        )

    found = {}
    for node in filter(scores.after_comparing.__contains__, scores.tile):
        if node.op == "convert" and node.operands[0].dtype == dtypes.BOOL:
            reached = closure([node], lambda n: (u for u in n.users if not ignores(u, n)), _NEARBY)
            alike = (e for e in scores.exponentials if positions[e] == positions[node])
            is_harmless = len(reached) < _NEARBY and all(n in scores.nodes for n in reached)
            if is_harmless and (exponential := next(alike, None)):
                found[node] = exponential
    return found


class _Trial:
    """A value is an array of fractions, over the keys and over the features."""

    def __init__(
        self, scores: Scores, space: Space, positions: Mapping[Node, Index], keys: Axes
    ) -> None:
        self._scores, self._space, self._positions, self._keys = scores, space, positions, keys
        self._random = random.Random(0)
        self._values: dict[tuple[Node, Index], np.ndarray] = {}
        self._near = closure(
            (*scores.nodes, *scores.chained_dots), lambda n: filter(passes, n.users)
        )

    def at(self, node: Node, index: Index) -> np.ndarray:
        if (node, index) not in self._values:
            try:
                value = self._computed(node, index)
            except Inexpressible:
                varies = [set(index.axes) & set(self._keys), self._features(index)]
                shape = [_POINTS if axes else 1 for axes in varies]
                draws = [
                    Fraction(self._random.getrandbits(40) + 1) for _ in range(math.prod(shape))
                ]
                value = np.array(draws).reshape(shape)
            self._values[node, index] = value
        return self._values[node, index]

    def _computed(self, node: Node, index: Index) -> np.ndarray:
        if node.is_view:
            return self.at(node.operands[0], indexing.before(node, index))
        if node.op == "constant" and math.isfinite(value := float(node.attributes["value"])):
            return np.array([[Fraction(value)]])
        if not all(dtypes.is_float(x.dtype) for x in (node, *node.operands)):
            raise Inexpressible
        if node.op == "convert" or (node.op in _RATIONAL and node in self._near):
            return _RATIONAL[node.op](*(self.at(x, index) for x in node.operands))
        if node.op == "dot" and (node is self._scores.gradient or node in self._near):
            return self._dot(node, index)
        if node.op == "reduce" and node.attributes["reducer"] == "add" and node in self._near:
            return self._reduction(node, index)
        raise Inexpressible

    def _dot(self, dot: Node, index: Index) -> np.ndarray:
        size = dot_nodes.sizes(dot).k
        over = self._keys if dot in self._scores.chained_dots else self._space.inner(size)
        if extent(over) != size:
            raise Inexpressible
        self._check_free(over, index)
        lhs, rhs = map(
            self.at, dot.operands, dot_nodes.operand_indices(dot, index, row_major(over))
        )
        return self._sum(lhs * rhs, over)

    def _reduction(self, node: Node, index: Index) -> np.ndarray:
        operand = node.operands[0]
        if node.reduces_nothing:
            return self.at(operand, index)
        if operand in self._positions:
            along = self._positions[operand]
            if (over := indexing.reduced(node, along)[1]) != self._keys:
                raise Inexpressible
        else:
            over, summed = (
                self._space.inner(operand.size // node.size),
                node.attributes["dimensions"],
            )
            parts = iter(indexing.unravel(row_major(over), [operand.shape[d] for d in summed]))
            at = [next(parts) if d in summed else Index() for d in range(len(operand.shape))]
            along = indexing.ravel(at, operand.shape)
        self._check_free(over, index)
        return self._sum(self.at(operand, indexing.unreduced(node, index, along)), over)

    def _sum(self, terms: np.ndarray, over: Axes) -> np.ndarray:
        dimension = int(over != self._keys)
        return terms.sum(dimension, keepdims=True) * Fraction(extent(over), terms.shape[dimension])

    def _check_free(self, over: Axes, index: Index) -> None:
        """A sum cannot take a dimension of the arrays that an outer sum is using."""
        if set(index.axes) & set(over) if over == self._keys else self._features(index):
            raise Inexpressible

    def _features(self, index: Index) -> set[indexing.Axis]:
        return set(index.axes) - set(self._space.axes("scores"))
