"""Finds the live-outs of a dot's tile, and copies all that leads to them into one expression.

A live-out is a value that the rest of the program needs: a chained dot, a reduction or, in a
backward pass, a whole tile such as the gradient of a bias.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.errors import Reason, Refusal
from xla_ws.fusion.analysis import dot_nodes, quantized, scaled
from xla_ws.fusion.analysis.extract import Element, Extractor
from xla_ws.fusion.analysis.region import is_used, passes
from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, Inexpressible, Space, in_order, row_major
from xla_ws.fusion.ir.instructions import ChainedDot, Dot, Id, Pointwise
from xla_ws.fusion.ir.simplify import simplified
from xla_ws.fusion.softmax.invariance import stand_ins
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.hlo.graph import Node
from xla_ws.targets.limits import MAX_DECODING_HEAD, MAX_HEAD_DIMENSION
from xla_ws.utils.closure import closure

_NARROWINGS = [(dtypes.F32, half) for half in dtypes.HALVES]

ELSEWHERE = Reason("scores-used-elsewhere", "its scores or probabilities are used elsewhere too")
_OTHER_AXIS = Reason("scores-reduced", "its scores are reduced along another axis than the keys")
NO_SUM = Reason("softmax-form", "nothing sums over its keys")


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
        """Follows `source` past all that a store does for nothing: rearranging, and narrowing.

        It stops at what a later kernel will `read`, which XLA would otherwise have to compute.
        """
        node = source
        while node not in read and len(node.users) == 1:
            (user,) = node.users
            if user in region or not _is_free_in_a_store(node, user):
                break
            node, index = user, indexing.after(user, index)
        return cls(source, node, index)


def _is_free_in_a_store(node: Node, user: Node) -> bool:
    if user.op == "convert":
        if node.dtype == dtypes.I32 and dot_nodes.origin(node).is_dot:  # Its sum is in f32 here.
            return user.dtype in (dtypes.F32, *dtypes.HALVES)
        return (node.dtype, user.dtype) in _NARROWINGS
    return passes(user) and user.size == node.size and (user.is_view or user.reduces_nothing)


@dataclass(frozen=True)
class Extracted:
    """The forward and backward passes as one expression, with a result for each live-out.

    Its dots are the scores and, if there is one, the gradient of the probabilities. Each has the
    keys on its right. With `has_output`, the first result is the forward pass's chained dot.
    """

    axes: Axes
    keys: Axes
    expression: Expression
    inputs: tuple[Node, ...]
    live_outs: tuple[LiveOut, ...]
    has_output: bool

    @property
    def output_dots(self) -> list[Node]:
        """The dot `P @ V`, if anything needs it."""
        return [self.live_outs[0].source] if self.has_output else []


def extract(scores: Scores) -> Extracted:
    """Raises `Refusal` if some value cannot stay in the tile."""
    dot, side = next(iter(scores.chained_dots.items()))
    depths = [dot_nodes.sizes(x).k for x in (scores.first, scores.gradient) if x is not None]
    if (head := max(_width(dot, side), *depths)) > (widest := _widest_head(scores)):
        raise Refusal("wide-head", f"its head dimension of {head} is over {widest}")
    space = Space(scores=scores.first.shape)
    try:
        return space.refined_for(lambda: _Search(scores, space).extract())
    except Inexpressible:
        raise Refusal(
            "scores-rearranged", "its scores are rearranged in a way that tiles cannot follow"
        ) from None


def is_narrow(scores: Scores) -> bool:
    """Whether its first dot and its first chained dot could be over a head, outside decoding."""
    dot, side = next(iter(scores.chained_dots.items()))
    return max(_width(dot, side), dot_nodes.sizes(scores.first).k) <= MAX_HEAD_DIMENSION


def _widest_head(scores: Scores) -> int:
    may_be_decoding = (
        scores.has_softmax and scores.gradient is None and len(scores.chained_dots) == 1
    )
    return MAX_DECODING_HEAD if may_be_decoding else MAX_HEAD_DIMENSION


@dataclass(frozen=True)
class ChainedDotNode:
    """A chained dot of the graph, seen from the tile's space.

    It sums its operand in the tile over the axes `over`, and its result gains the axes `along`.
    """

    dot: Node
    tile: Element
    values: Node
    values_at: Index
    result_at: Index
    over: Axes
    along: Axes

    @classmethod
    def of(cls, dot: Node, side: int, at: Mapping[Node, Index], space: Space) -> "ChainedDotNode":
        tile, values = dot.operands[side], dot.operands[1 - side]
        along = space.inner(_width(dot, side))
        values_at, result_at = dot_nodes.other_indices(dot, side, at[tile], row_major(along))
        over = in_order(set(at[tile].axes) - set(result_at.axes))
        return cls(dot, (tile, at[tile]), values, values_at, result_at, over, along)

    def instruction(self, extractor: Extractor) -> ChainedDot:
        tile = extractor.evaluate(*self.tile)
        if extractor.builder[tile].dtype in dtypes.EIGHT_BITS:
            tile = extractor.builder.add(Pointwise("convert", (tile,), dtypes.BF16))
        values = extractor.dot_operand(self.values, self.values_at)
        dtype = self.dot.dtype if dtypes.is_float(self.dot.dtype) else dtypes.F32
        source = self.dot.locate()
        return ChainedDot((tile,), dtype, self.over, source, values=values, along=self.along)


class _Search:
    """One attempt in `space` as it is now cut. `Space.refined_for` may make another."""

    def __init__(self, scores: Scores, space: Space) -> None:
        self._scores, self._space = scores, space
        self._positions = scores.positions(space)
        self._dots = {
            dot: ChainedDotNode.of(dot, side, self._positions, space)
            for dot, side in scores.chained_dots.items()
            if _width(dot, side) <= _widest_head(scores)
        }
        self._keys = self._find_keys()
        self._stand_ins = stand_ins(scores, space, self._positions, self._keys)

    def extract(self) -> Extracted:
        scores = self._scores
        dots = [dot for dot in self._dots if self._fits(dot) and self._is_used(dot)]
        output = next(filter(self._is_forward, dots), None)
        if output is None and scores.gradient is None:
            raise Refusal(*_OTHER_AXIS if scores.has_softmax else NO_SUM)
        dots.sort(key=lambda dot: dot is not output)
        region = self._region(dots)
        sources = [*dots, *self._needed_by_xla(region, dots)]
        if any(map(self._is_a_late_comparison, region)):
            raise Refusal("softmax-form", "it compares or rounds its scores after normalizing them")

        size, positions = scores.first.size, self._positions
        extractor = Extractor(region, self._space, size, positions, self._stand_ins)
        extractor.evaluate(scores.first, positions[scores.first])  # It must be the first dot.
        results = [self._extract(source, extractor) for source in sources]
        live_outs = tuple(self._live_out(source, region, extractor.inputs) for source in sources)
        if any(x.source.is_dot and x.node.dtype == dtypes.I32 for x in live_outs):
            raise Refusal(*scaled.INTEGER_RESULT)
        return Extracted(
            axes=self._space.axes("scores"),
            keys=self._keys,
            expression=self._expression(extractor, results),
            inputs=tuple(extractor.inputs),
            live_outs=live_outs,
            has_output=output is not None,
        )

    def _find_keys(self) -> Axes:
        """The axes that the softmax reduces. With no softmax, those of the first chained dot."""
        scores = self._scores
        summed = [self._reduced(node)[1] for node in scores.reductions if node in scores.between]
        keys, *others = summed or [next(iter(self._dots.values())).over]
        if any(axes != keys for axes in others):
            raise Refusal(*_OTHER_AXIS)
        if not keys:
            raise Refusal("softmax-shape", "it has only one key")
        return keys

    def _fits(self, node: Node) -> bool:
        """Whether a dot sums along one side of the tile, with values that the other side shares."""
        dot, keys, queries = self._dots[node], set(self._keys), self._queries()
        summed, other = (queries, keys) if keys.isdisjoint(dot.over) else (keys, queries)
        return summed <= set(dot.over) and other.isdisjoint(dot.values_at.axes)

    def _queries(self) -> set[Axis]:
        """The longest axis that the first dot's operand with the keys lacks, if there is any."""
        first = self._scores.first
        indices = dot_nodes.operand_indices(first, self._positions[first], Index())
        queries, keys = sorted((set(x.axes) for x in indices), key=set(self._keys).issubset)
        own = queries - keys
        return {max(own, key=lambda axis: axis.size)} if own else set()

    def _is_forward(self, dot: Node) -> bool:
        return self._dots[dot].over == self._keys and dot not in self._scores.after_gradient

    def _region(self, dots: list[Node]) -> dict[Node, None]:
        """The nodes that kernels compute, short of the chained `dots`."""
        reductions = filter(self._is_used, self._scores.reductions)
        roots = (*map(self._tile_of, dots), *reductions)
        region = closure(roots, self._operands, len(self._scores.nodes))
        if not region:
            raise Refusal(*NO_SUM)
        return region

    def _needed_by_xla(self, region: Collection[Node], dots: list[Node]) -> list[Node]:
        """The reductions and the backward pass's tiles that kernels must store.

        XLA can recompute what it needs from a reduction, but not from the scores.
        """
        scores = self._scores
        reductions = set(filter(self._is_used, scores.reductions))

        def is_used_outside(node: Node) -> bool:
            fused = (dot for dot in dots if self._tile_of(dot) is node)
            return any(map(self._is_used, set(self._users(node)).difference(region, fused)))

        def can_be_stored(node: Node) -> bool:
            return node in reductions or (node in scores.tile and node in scores.after_gradient)

        def recomputed_from(node: Node) -> Iterable[Node]:
            return () if can_be_stored(node) else self._operands(node)

        needed = closure(filter(is_used_outside, region), recomputed_from, len(region))
        if scores.first in needed or scores.gradient in needed:
            raise Refusal(*ELSEWHERE)
        return [node for node in scores.nodes if node in needed and can_be_stored(node)]

    def _is_a_late_comparison(self, node: Node) -> bool:
        """Whether it is such a comparison itself. What follows from one may have a stand-in."""
        after_comparing = self._scores.after_comparing
        is_first = node in after_comparing and after_comparing.isdisjoint(node.operands)
        return is_first and not quantized.rounds_to_int8(node)

    def _extract(self, source: Node, extractor: Extractor) -> Id:
        if source in self._dots:
            return extractor.builder.add(self._dots[source].instruction(extractor))
        return extractor.evaluate(source, self._index(source))

    def _live_out(self, source: Node, region: Collection[Node], read: Collection[Node]) -> LiveOut:
        if source in self._scores.between:
            return LiveOut(source, source, self._index(source))
        return LiveOut.after(source, self._index(source), region, read)

    def _expression(self, extractor: Extractor, results: list[Id]) -> Expression:
        expression = simplified(extractor.builder.expression(results))
        dots = expression.of_type(Dot)
        if len(dots) != len(extractor.dots):
            raise Inexpressible
        oriented = {i: self._keys_on_the_right(dot) for i, dot in dots.items()}
        return expression.with_instructions(oriented)

    def _keys_on_the_right(self, dot: Dot) -> Dot:
        keys = set(self._keys)
        for way in (dot, dot.swapped):
            if keys <= set(way.rhs.index.axes) and keys.isdisjoint(way.lhs.index.axes):
                return way
        raise Refusal("softmax-shape", "the keys are not one operand's of its first dot")

    def _index(self, source: Node) -> Index:
        """Where a chained dot, a node of the tile or a reduction keeps a point of the space."""
        if source in self._dots:
            return self._dots[source].result_at
        if source in self._scores.tile:
            return self._positions[source]
        return self._reduced(source)[0]

    def _reduced(self, reduction: Node) -> tuple[Index, Axes]:
        return indexing.reduced(reduction, self._positions[reduction.operands[0]])

    def _tile_of(self, dot: Node) -> Node:
        return self._dots[dot].tile[0]

    # These three see the graph as it is with each stand-in in its comparison's place.

    def _operands(self, node: Node) -> Iterable[Node]:
        if node.op == "dot":
            return ()
        operands = (self._stand_ins[node],) if node in self._stand_ins else node.operands
        return (x for x in operands if x in self._scores.nodes)

    def _users(self, node: Node) -> list[Node]:
        return [user for user in node.users if self._stand_ins.get(user, node) is node]

    def _is_used(self, node: Node) -> bool:
        return is_used(node, self._users)


def _width(dot: Node, side: int) -> int:
    """The features of a chained dot whose operand number `side` is in the tile."""
    sizes = dot_nodes.sizes(dot)
    return sizes.m if side else sizes.n
