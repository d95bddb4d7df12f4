"""Takes the comparison out of the gradient of a softmax's maximum.

Without `stop_gradient` on a softmax's maximum, `grad` adds `(s == m) * g`. A recomputed score never
reliably equals a saved maximum. But if shifting a row leaves the result as it is, `g` is zero
but for rounding, and any weights may stand for `(s == m)`. The softmax's own are best: then the
term takes that rounding out of the gradient again.

For `e = exp(s - m)`, `l = sum(e)` and `p = e / l`, the gradient that reaches `m` is

    g = -sum(e * (dP / l - sum(dP * e) / l**2))
      = -sum(dP * e) / l + sum(e) * sum(dP * e) / l**2

which is zero whatever `e` and `dP` are, since `sum(e)` is `l`. For `p = e / (l + 1)` it is not.

The proof that `g` is zero is an identity test: evaluate the graph in exact arithmetic, with random
numbers for all but sums, products and quotients, and three points for each range that is summed.
A rational function that is zero at a random point is, all but certainly, zero everywhere.
"""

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
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, Inexpressible, Space, extent, row_major
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.hlo.graph import Node
from xla_ws.utils.closure import closure

_POINTS = 3
_NEARBY = 50
"""The nodes that may follow from a comparison before it meets its zero."""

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
    rows = tuple(axis for axis in space.axes("scores") if axis not in keys)

    def is_zero(node: Node, index: Index) -> bool:
        return _IdentityTest(scores, space, positions, keys).is_zero(node, index)

    def ignores(user: Node, value: Node) -> bool:
        """Whether `user` adds a zero that follows from `value`, or divides a zero by it."""
        if user.op == "add" and user in scores.tile:
            return is_zero(value, positions[user])
        if user.op == "divide" and user.operands[0] is not value and user.size == extent(rows):
            return is_zero(user.operands[0], row_major(rows))
        return False

    def affects_nothing(flags: Node) -> bool:
        affected = closure([flags], lambda x: (y for y in x.users if not ignores(y, x)), _NEARBY)
        return len(affected) < _NEARBY and all(node in scores.nodes for node in affected)

    found = {}
    for node in scores.tile:
        is_flags = node.op == "convert" and node.operands[0].dtype == dtypes.BOOL
        if is_flags and node in scores.after_comparing and affects_nothing(node):
            alike = [x for x in scores.exponentials if positions[x] == positions[node]]
            if alike:
                found[node] = alike[0]
    return found


class _IdentityTest:
    """Evaluates one row of the graph at a random point.

    A value is an array of fractions, with one dimension for the keys and one for the features. Each
    has `_POINTS` elements, or one if the value does not vary along it.
    """

    def __init__(
        self, scores: Scores, space: Space, positions: Mapping[Node, Index], keys: Axes
    ) -> None:
        self._scores, self._space, self._positions, self._keys = scores, space, positions, keys
        self._random = random.Random(0)
        self._values: dict[tuple[Node, Index], np.ndarray] = {}
        self._near = closure(
            (*scores.nodes, *scores.chained_dots), lambda node: filter(passes, node.users)
        )
        """The nodes that are worth evaluating. Any other is as good as an input."""

    def is_zero(self, node: Node, index: Index) -> bool:
        try:
            return not self._value(node, index).any()
        except (ZeroDivisionError, RecursionError):
            return False

    def _value(self, node: Node, index: Index) -> np.ndarray:
        if (node, index) not in self._values:
            try:
                self._values[node, index] = self._computed(node, index)
            except Inexpressible:
                self._values[node, index] = self._drawn(index)
        return self._values[node, index]

    def _drawn(self, index: Index) -> np.ndarray:
        keys = _POINTS if self._has_keys(index) else 1
        features = _POINTS if self._features(index) else 1
        draws = [Fraction(self._random.getrandbits(40) + 1) for _ in range(keys * features)]
        return np.array(draws).reshape(keys, features)

    def _computed(self, node: Node, index: Index) -> np.ndarray:
        """Raises `Inexpressible` for a node that is to be taken as an unknown."""
        if node.is_view:
            return self._value(node.operands[0], indexing.before(node, index))
        if node.op == "constant" and math.isfinite(value := float(node.attributes["value"])):
            return np.array([[Fraction(value)]])
        if not all(dtypes.is_float(x.dtype) for x in (node, *node.operands)):
            raise Inexpressible
        is_near = node in self._near
        if node.op == "convert" or (node.op in _RATIONAL and is_near):
            return _RATIONAL[node.op](*(self._value(x, index) for x in node.operands))
        if node.op == "dot" and (node is self._scores.gradient or is_near):
            return self._dot(node, index)
        if node.op == "reduce" and node.attributes["reducer"] == "add" and is_near:
            return self._reduction(node, index)
        raise Inexpressible

    def _dot(self, dot: Node, index: Index) -> np.ndarray:
        size = dot_nodes.sizes(dot).k
        over = self._keys if dot in self._scores.chained_dots else self._space.inner(size)
        if extent(over) != size:
            raise Inexpressible
        self._check_free(over, index)
        indices = dot_nodes.operand_indices(dot, index, row_major(over))
        lhs, rhs = map(self._value, dot.operands, indices)
        return self._sum(lhs * rhs, over)

    def _reduction(self, node: Node, index: Index) -> np.ndarray:
        operand = node.operands[0]
        if node.reduces_nothing:
            return self._value(operand, index)
        if operand in self._positions:
            along = self._positions[operand]
            _, over = indexing.reduced(node, along)
            if over != self._keys:
                raise Inexpressible
        else:
            over = self._space.inner(operand.size // node.size)
            along = _along_reduced_dimensions(node, over)
        self._check_free(over, index)
        return self._sum(self._value(operand, indexing.unreduced(node, index, along)), over)

    def _sum(self, terms: np.ndarray, over: Axes) -> np.ndarray:
        """Each point stands for an equal share of the range, so that a sum of ones is its size."""
        dimension = 0 if over == self._keys else 1
        return terms.sum(dimension, keepdims=True) * Fraction(extent(over), terms.shape[dimension])

    def _check_free(self, over: Axes, index: Index) -> None:
        """A sum cannot take a dimension of the arrays that an outer sum is using."""
        is_taken = self._has_keys(index) if over == self._keys else bool(self._features(index))
        if is_taken:
            raise Inexpressible

    def _has_keys(self, index: Index) -> bool:
        return not set(index.axes).isdisjoint(self._keys)

    def _features(self, index: Index) -> set[Axis]:
        return set(index.axes).difference(self._space.axes("scores"))


def _along_reduced_dimensions(reduction: Node, over: Axes) -> Index:
    """The position in a reduction's operand at which `over` runs through all that is reduced."""
    shape, reduced = reduction.operands[0].shape, reduction.attributes["dimensions"]
    coordinates = iter(indexing.unravel(row_major(over), [shape[d] for d in reduced]))
    at = [next(coordinates) if d in reduced else Index() for d in range(len(shape))]
    return indexing.ravel(at, shape)
