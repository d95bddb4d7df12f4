"""A dot, an expression with reductions along its rows, and a second dot that contracts them.

The tile space's columns are the keys. Its values never reach memory:
they are reduced or contracted.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar

from xla_ws import dtypes
from xla_ws.dtypes import DType
from xla_ws.errors import Refusal
from xla_ws.fusion import dots, indexing
from xla_ws.fusion.dependence import Dependence
from xla_ws.fusion.expression import Expression, Fold, Load, Product
from xla_ws.fusion.extract import Extractor
from xla_ws.fusion.indexing import Axes, Index, Inexpressible, Space, extent
from xla_ws.fusion.online import online
from xla_ws.fusion.simplify import simplified
from xla_ws.fusion.unfused import Gemm, Unfused
from xla_ws.fusion.work import Array, Fusion, Work
from xla_ws.hlo.graph import Node

MAX_HEAD_DIMENSION = 256

_MAX_NODES = 300
_XLA_PASSES = 3
"""XLA reads the scores twice and writes the probabilities, on top of the two dots' own traffic."""


@dataclass(frozen=True)
class Attention(Work):
    """The first result is the contraction with `values`. Any others are one value to a row."""

    kind: ClassVar[str] = "attention"

    features: Axes
    values: Load

    @property
    def operands(self) -> list[Load]:
        return [*super().operands, self.values]

    @property
    def sizes(self) -> dict[str, int]:
        return {**super().sizes, "v": extent(self.features)}


@dataclass(frozen=True)
class Pair:
    """Two dots, with the nodes that lead from the first to an operand of the second."""

    first: Node
    second: Node
    side: int
    between: frozenset[Node]

    @property
    def has_softmax(self) -> bool:
        return {"reduce", "exponential"} <= {node.op for node in self.between}


def pairs(second: Node) -> list[Pair]:
    """The dots whose result reaches `second` element for element, the latest first."""
    found = []
    for side, weights in enumerate(second.operands):
        upstream = _closure([weights], lambda n: n.operands if _passes(n) else ())
        for first in sorted(upstream, key=lambda node: -node.position):
            if first.op == "dot" and first.size == weights.size:
                between = _closure(
                    [first], lambda n, ok=upstream: (u for u in n.users if u in ok and _passes(u))
                )
                found.append(Pair(first, second, side, frozenset(between)))
    return found


def _passes(node: Node) -> bool:
    return node.is_pointwise or node.op in ("reshape", "transpose", "broadcast", "reduce")


def _closure(start: Iterable[Node], neighbours: Callable[..., Iterable[Node]]) -> list[Node]:
    """Breadth first, and only so far."""
    seen = dict.fromkeys(start)
    queue = list(seen)
    for node in queue:
        if len(seen) < _MAX_NODES:
            queue += (new := [n for n in dict.fromkeys(neighbours(node)) if n not in seen])
            seen |= dict.fromkeys(new)
    return queue


def fuse(pair: Pair, dependence: Dependence, narrow_float32: bool) -> Fusion:
    """Raises `Refusal` if the pair is not an attention that one kernel can do."""
    dtype, sizes = _operand_type(pair, narrow_float32), dots.sizes(pair.second)
    if max(dots.sizes(pair.first).k, sizes.m if pair.side else sizes.n) > MAX_HEAD_DIMENSION:
        raise Refusal(f"its head dimension is over {MAX_HEAD_DIMENSION}")
    nodes, statistics = _region(pair)
    space = Space(
        result=pair.second.shape,
        keys=dots.contracted_shape(pair.second),
        contracted=dots.contracted_shape(pair.first),
    )
    try:
        work, inputs = space.refined_for(lambda: _work(pair, nodes, statistics, space, dtype))
    except Inexpressible:
        raise Refusal("its scores are reduced along another axis than the keys") from None
    if not all(map(dependence.available_to([pair.first]), inputs)):
        raise Refusal("an operand of its softmax depends on the scores")
    if not pair.has_softmax and not _has_heads(work):
        raise Refusal("it is an MLP")

    fused = pair.first, pair.second
    traffic = _XLA_PASSES * pair.first.bytes if pair.has_softmax else 2 * pair.first.bytes
    baseline = Unfused(tuple(map(Gemm.of, fused)), traffic, epilogue_is_a_kernel=True)
    return Fusion(work, fused, inputs, (_views(pair.second)[-1], *statistics), baseline)


def _operand_type(pair: Pair, narrow_float32: bool) -> DType:
    """f32 leaks into attention, so here one 16-bit operand decides the type of a dot."""
    stored = {dots.origin(x).dtype for dot in (pair.first, pair.second) for x in dot.operands}
    halves = stored.intersection(dtypes.HALVES)
    fallback = halves.pop() if len(halves) == 1 else dtypes.BF16 if narrow_float32 else None
    first, second = (dots.operand_type(dot, fallback) for dot in (pair.first, pair.second))
    if first != second:
        raise Refusal("one of its dots is in bf16 and the other in f16")
    return first


def _region(pair: Pair) -> tuple[list[Node], list[Node]]:
    """The nodes that the kernel computes, in order, and the row reductions that it must store."""
    tile = _closure([pair.first], lambda n: (u for u in n.users if _passes(u) and u.size == n.size))
    nodes = {*pair.between, *tile, *(u for n in tile for u in n.users if u.op == "reduce")}

    # XLA can recompute what it needs from a row's reductions, but not from the scores.
    def feeds_outside(node: Node) -> bool:
        is_values = node is pair.second.operands[1 - pair.side]
        return is_values or any(u not in nodes and u is not pair.second for u in node.users)

    wanted = _closure(
        filter(feeds_outside, nodes),
        lambda n: () if n.op == "reduce" else (x for x in n.operands if x in nodes),
    )
    if pair.first in wanted:
        raise Refusal("its scores or probabilities are used elsewhere too, as under `grad`")
    in_order = sorted(nodes, key=lambda node: node.position)
    return in_order, [node for node in in_order if node.op == "reduce" and node in wanted]


def _work(
    pair: Pair, nodes: list[Node], statistics: list[Node], space: Space, dtype: DType
) -> tuple[Attention, tuple[Node, ...]]:
    second, keys, result = pair.second, space.axes("keys"), space.axes("result")
    weights_at, values_at = dots.operand_indices(second, space.index("result"), space.index("keys"))
    if pair.side:
        weights_at, values_at = values_at, weights_at
    features = tuple(axis for axis in result if axis not in weights_at.axes)

    found = Extractor(dict.fromkeys(nodes), space, pair.first.size)
    weights = found.evaluate(second.operands[pair.side], weights_at)
    contraction = Fold("contract", (weights,), second.dtype, (), second.locate(), keys, features)
    views = _views(second)
    stored = functools.reduce(lambda at, v: indexing.after(v, at), views, space.index("result"))
    results, indices = [found.add(contraction)], [stored]
    for node in statistics:
        indices.append(_row_index(node, found.full_indices()))
        results.append(found.evaluate(node, indices[-1]))
    values = found.dot_operand(second.operands[1 - pair.side], values_at)

    expression = _keys_on_the_right(online(simplified(found.expression(results)), keys), keys)
    (product,) = expression.of_type(Product).values()
    if dtype == dtypes.F16 and pair.has_softmax and not _is_weighted(expression):
        raise Refusal("with no maximum subtracted, its exponentials could overflow f16")
    shared = {*product.rhs.index.axes, *values.index.axes}
    result = tuple(sorted(result, key=stored.stride, reverse=True))
    rows = tuple(axis for axis in result if axis in product.lhs.index.axes and axis not in shared)
    work = Attention(
        batch=tuple(axis for axis in result if axis not in rows + features),
        rows=rows,
        columns=keys,
        contracted=space.axes("contracted"),
        operand_type=dtype,
        expression=expression,
        inputs=Array.each(found.inputs),
        outputs=Array.each([views[-1], *statistics]),
        output_indices=tuple(indices),
        features=features,
        values=values,
    )
    return work, tuple(found.inputs)


def _views(dot: Node) -> list[Node]:
    """`dot`, and the transposes and reshapes that follow it, which the store can do for nothing."""
    chain = [dot]
    while len(users := chain[-1].users) == 1 and users[0].op in ("reshape", "transpose"):
        chain += users
    return chain


def _row_index(reduction: Node, known: dict[Node, Index]) -> Index:
    """Where a reduction along the keys keeps each row's value."""
    operand = reduction.operands[0]
    if operand not in known:
        raise Inexpressible
    at = indexing.unravel(known[operand], operand.shape)
    kept = [at[d] for d in range(len(at)) if d not in reduction.attributes["dimensions"]]
    return indexing.ravel(kept, reduction.shape)


def _keys_on_the_right(expression: Expression, keys: Axes) -> Expression:
    products = expression.of_type(Product)
    if len(products) != 1:
        raise Inexpressible
    ((number, product),) = products.items()
    if set(keys) & set(product.lhs.index.axes):
        product = dataclasses.replace(product, lhs=product.rhs, rhs=product.lhs)
    if set(keys) & set(product.lhs.index.axes):
        raise Refusal("both operands of its first dot vary with the key")
    steps = (*expression.steps[:number], product, *expression.steps[number + 1 :])
    return Expression(steps, expression.results)


def _is_weighted(expression: Expression) -> bool:
    return any(fold.op == "weight" for fold in expression.of_type(Fold).values())


def _has_heads(work: Attention) -> bool:
    """Without a softmax, only layout tells attention from an MLP, whose weights lie crosswise."""
    k, v = work.products[0].rhs.index, work.values.index
    along_keys = [any(index.stride(axis) == 1 for axis in work.columns) for index in (k, v)]
    return bool(set(work.batch) & set(k.axes)) and not any(along_keys)
