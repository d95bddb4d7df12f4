"""Finds the ways out of a dot's tile, and copies all that leads to them into one expression."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.errors import Refusal
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.analysis.extract import Element, Extractor
from xla_ws.fusion.analysis.region import is_used, passes
from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, Index, Inexpressible, Space, in_order, row_major
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Dot,
)
from xla_ws.fusion.ir.simplify import simplified
from xla_ws.fusion.softmax.invariance import stand_ins
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.hlo.graph import Node
from xla_ws.utils.closure import closure

MAX_HEAD_DIMENSION = 256

_NARROWINGS = [(dtypes.F32, half) for half in dtypes.HALVES]

ELSEWHERE = (
    "its scores or probabilities are used elsewhere too (for a gradient, write `jit(grad(f))`;"
    " in a `cond`, or a `scan` that `unroll` does not divide, use `jax.checkpoint`)"
)
_OTHER_AXIS = "its scores are reduced along another axis than the keys"


@dataclass(frozen=True)
class LiveOut:
    """`node` takes a result. `source` is the dot, the reduction or the tile that gives it."""

    source: Node
    node: Node
    index: Index

    @classmethod
    def after(
        cls, source: Node, index: Index, region: Collection[Node], read: Collection[Node] = ()
    ) -> "LiveOut":
        """Past all that a store does for nothing: rearranging, and narrowing.

        But not past what a later kernel will `read`, which XLA would then have to compute.
        """
        node = source
        while node not in read and len(node.users) == 1 and (user := node.users[0]) not in region:
            narrows = user.op == "convert" and (node.dtype, user.dtype) in _NARROWINGS
            moves = (
                passes(user) and user.size == node.size and (user.is_view or user.reduces_nothing)
            )
            if not (narrows or moves):
                break
            node, index = user, indexing.after(user, index)
        return cls(source, node, index)


@dataclass(frozen=True)
class Whole:
    """Forward and backward as one expression, with a result for each exit.

    Its products are the scores and, if there is one, the gradient of the probabilities. Each has
    the keys on its right. The forward pass's contraction is the first result, if there is one.
    """

    axes: Axes
    keys: Axes
    expression: Expression
    inputs: tuple[Node, ...]
    exits: tuple[LiveOut, ...]
    has_output: bool


def whole(scores: Scores) -> Whole:
    """Raises `Refusal` if some value cannot stay in the tile."""
    dot, side = next(iter(scores.chained_dots.items()))
    if max(dot_nodes.sizes(scores.first).k, _width(dot, side)) > MAX_HEAD_DIMENSION or (
        scores.gradient and dot_nodes.sizes(scores.gradient).k > MAX_HEAD_DIMENSION
    ):
        raise Refusal(f"its head dimension is over {MAX_HEAD_DIMENSION}")
    space = Space(scores=scores.first.shape)
    try:
        return space.refined_for(lambda: _Search(scores, space).whole())
    except Inexpressible:
        raise Refusal("its scores are rearranged in a way that tiles cannot follow") from None


@dataclass(frozen=True)
class Contracted:
    """A dot with one operand in the tile, seen from the tile's space."""

    dot: Node
    weights: Element
    values: Node
    values_at: Index
    result_at: Index
    over: Axes
    along: Axes

    @classmethod
    def of(cls, dot: Node, side: int, at: Mapping[Node, Index], space: Space) -> "Contracted":
        weights, along = dot.operands[side], space.inner(_width(dot, side))
        values_at, result_at = dot_nodes.other_indices(dot, side, at[weights], row_major(along))
        over = in_order(set(at[weights].axes) - set(result_at.axes))
        values = dot.operands[1 - side]
        return cls(dot, (weights, at[weights]), values, values_at, result_at, over, along)

    def step(self, found: Extractor) -> ChainedDot:
        head = (found.evaluate(*self.weights),), self.dot.dtype, self.over, self.dot.locate()
        values = found.dot_operand(self.values, self.values_at)
        return ChainedDot(*head, values=values, along=self.along)


class _Search:
    def __init__(self, scores: Scores, space: Space) -> None:
        self._scores, self._space = scores, space
        self._at = scores.positions(space)
        self._dots = {
            dot: Contracted.of(dot, side, self._at, space)
            for dot, side in scores.chained_dots.items()
            if _width(dot, side) <= MAX_HEAD_DIMENSION
        }
        self._keys = self._find_keys()
        self._stand_ins = stand_ins(scores, space, self._at, self._keys)

    def whole(self) -> Whole:
        scores = self._scores
        contractions = [dot for dot in self._dots if self._fits(dot) and self._is_used(dot)]
        forward = [dot for dot in contractions if self._is_forward(dot)][:1]
        if not forward and not scores.gradient:
            raise Refusal(_OTHER_AXIS if scores.has_softmax else "nothing sums over its keys")
        contractions.sort(key=lambda dot: dot not in forward)
        region, leaving = self._region(contractions)
        if not region:
            raise Refusal("nothing sums over its keys")
        if not scores.after_comparing.isdisjoint(self._late_jumps(region)):
            raise Refusal("it compares or rounds its scores after normalizing them")

        found = Extractor(region, self._space, scores.first.size, self._at, self._stand_ins)
        found.evaluate(scores.first, self._at[scores.first])
        results, indices = [], {}
        for node in (*contractions, *leaving):
            if dot := self._dots.get(node):
                index = dot.result_at
                results.append(found.builder.add(dot.step(found)))
            else:
                index = self._at[node] if node in scores.tile else self._reduced(node)[0]
                results.append(found.evaluate(node, index))
            indices[node] = index
        exits = [
            LiveOut(x, x, at) if x in scores.between else LiveOut.after(x, at, region, found.inputs)
            for x, at in indices.items()
        ]

        expression = simplified(found.builder.expression(results))
        if len(expression.of_type(Dot)) != len(found.dots):
            raise Inexpressible
        steps = (self._oriented(x) if isinstance(x, Dot) else x for x in expression.instructions)
        expression = Expression(tuple(steps), expression.results)
        axes = self._space.axes("scores")
        return Whole(axes, self._keys, expression, tuple(found.inputs), tuple(exits), bool(forward))

    def _reduced(self, reduction: Node) -> tuple[Index, Axes]:
        return indexing.reduced(reduction, self._at[reduction.operands[0]])

    def _find_keys(self) -> Axes:
        """Those of the softmax, or else of the first sum."""
        scores = self._scores
        summed = [self._reduced(node)[1] for node in scores.reductions if node in scores.between]
        summed = summed or [next(iter(self._dots.values())).over]
        if len(set(summed)) > 1:
            raise Refusal(_OTHER_AXIS)
        if not summed[0]:
            raise Refusal("it has only one key")
        return summed[0]

    def _is_forward(self, dot: Node) -> bool:
        return self._dots[dot].over == self._keys and dot not in self._scores.after_gradient

    def _fits(self, node: Node) -> bool:
        """Whether a dot sums along one side of the tile, with values that the other side shares."""
        dot, keys = self._dots[node], set(self._keys)
        sides = dot_nodes.operand_indices(self._scores.first, self._at[self._scores.first], Index())
        left, right = sorted((set(x.axes) for x in sides), key=keys.issubset)
        longest = {max(left - right, key=lambda axis: axis.size)} if left - right else set()
        summed, other = (keys, longest) if keys & set(dot.over) else (longest, keys)
        return summed <= set(dot.over) and other.isdisjoint(dot.values_at.axes)

    def _operands(self, node: Node) -> Iterable[Node]:
        if node.op == "dot":
            return ()
        operands = (self._stand_ins[node],) if node in self._stand_ins else node.operands
        return (x for x in operands if x in self._scores.nodes)

    def _users(self, node: Node) -> list[Node]:
        return [user for user in node.users if self._stand_ins.get(user, node) is node]

    def _is_used(self, node: Node) -> bool:
        return is_used(node, self._users)

    def _region(self, contractions: list[Node]) -> tuple[dict[Node, None], list[Node]]:
        """The nodes that kernels compute, and those of them that XLA needs.

        XLA can recompute what it needs from a reduction, but not from the scores.
        """
        scores = self._scores
        reductions = list(filter(self._is_used, scores.reductions))
        roots = (*(self._dots[dot].weights[0] for dot in contractions), *reductions)
        region = closure(roots, self._operands, len(scores.nodes))

        def leaves(node: Node) -> bool:
            inside = (dot for dot in contractions if self._dots[dot].weights[0] is node)
            others = set(self._users(node)).difference(region, inside)
            return any(map(self._is_used, others))

        def is_exit(node: Node) -> bool:
            return node in reductions or (node in scores.tile and node in scores.after_gradient)

        wanted = closure(
            filter(leaves, region), lambda n: () if is_exit(n) else self._operands(n), len(region)
        )
        if scores.first in wanted or scores.gradient in wanted:
            raise Refusal(ELSEWHERE)
        return region, [node for node in scores.nodes if node in wanted and is_exit(node)]

    def _late_jumps(self, region: dict[Node, None]) -> Iterable[Node]:
        suspects = self._scores.after_comparing
        return (n for n in region if n in suspects and suspects.isdisjoint(n.operands))

    def _oriented(self, product: Dot) -> Dot:
        keys = set(self._keys)
        for way in (product, product.swapped):
            if keys <= set(way.rhs.index.axes) and keys.isdisjoint(way.lhs.index.axes):
                return way
        raise Refusal("the keys are not one operand's of its first dot")


def _width(dot: Node, side: int) -> int:
    sizes = dot_nodes.sizes(dot)
    return sizes.m if side else sizes.n
