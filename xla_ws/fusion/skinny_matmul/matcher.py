"""Matches the dots of a few rows that share their input, with all that comes before and after.

In a layer that generates a token, one kernel takes the norm, the three projections, the rotary
embedding and the writes to the cache.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from xla_ws.errors import Reason, Refusal
from xla_ws.fusion.analysis import dot_nodes, lookups, region
from xla_ws.fusion.analysis.region import Region
from xla_ws.fusion.analysis.xla_baseline import Gemm, XlaBaseline
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Inexpressible
from xla_ws.fusion.ir.instructions import ArgMax, Dot, Load, Pointwise, Reduction
from xla_ws.fusion.matcher import Context, Matcher, Miss
from xla_ws.fusion.matmul.matcher import VIEWS_TO_FOLLOW
from xla_ws.fusion.skinny_matmul import blockers, dots
from xla_ws.fusion.skinny_matmul.branches import Branches
from xla_ws.fusion.skinny_matmul.dots import Products
from xla_ws.fusion.skinny_matmul.spec import InKernelSplitter, SkinnySpec
from xla_ws.fusion.spec import ArrayType, Fusion
from xla_ws.hlo.graph import Node
from xla_ws.targets.limits import MAX_DOTS

_FILLS_THE_CARD = 8192
"""With fewer columns, XLA splits the sum too, and adds the parts in the kernel of the epilogue."""


class SkinnyMatcher(Matcher):
    name = "skinny_matmul"
    anchors = frozenset({"dot"})
    is_fallback = True

    def match(self, anchor: Node, context: Context) -> Iterator[Sequence[Fusion]]:
        if not dots.is_skinny(anchor):
            return
        tried = []
        dot_sets = dict.fromkeys([_with_siblings(anchor, context), (anchor,)])
        for together, views in itertools.product(dot_sets, VIEWS_TO_FOLLOW):
            available = context.dependence.available_to(together)
            grown = region.grow(together, views, available)
            if grown not in tried:
                tried.append(grown)
                try:
                    yield [_fusion(together, grown, available, context)]
                except Inexpressible:
                    continue

    def explain(self, anchor: Node, context: Context, reason: Reason, was_legal: bool) -> Miss:
        return Miss([anchor], reason, stands=was_legal)

    def shortfall(self, anchor: Node, context: Context) -> Reason | None:
        return blockers.why_dequantized(anchor, context.options) if dots.is_skinny(anchor) else None


def _with_siblings(dot: Node, context: Context) -> tuple[Node, ...]:
    """`dot`, and the later ones that multiply the same activations in the same way."""
    origin = dot_nodes.origin(dots.activations_of(dot))
    form = dots.arithmetic(dot, context.options), dot.contracted_size
    found: tuple[Node, ...] = (dot,)
    for other in sorted(set(dot_nodes.readers(origin)), key=lambda x: x.position):
        if other.position <= dot.position or not dots.is_skinny(other) or len(found) == MAX_DOTS:
            continue
        try:
            its_form = dots.arithmetic(other, context.options), other.contracted_size
        except Refusal:
            continue
        together = (*found, other)
        is_available = context.dependence.available_to(together)
        is_ready = all(is_available(operand) for x in together for operand in x.operands)
        if is_ready and its_form == form and dot_nodes.origin(dots.activations_of(other)) is origin:
            found = together
    return found


def _fusion(
    together: Sequence[Node], grown: Region, available: Callable[[Node], bool], context: Context
) -> Fusion:
    products = dots.extract(together, context.options)
    users = dict.fromkeys(user for node in grown for user in node.users)
    searches = [x for x in users if x.op == "argmax" and x.operands[0] in grown]
    stored = region.outputs(grown, searches, converts=lambda _: False)
    whole = Branches(grown, [*stored, *searches], products, context.options)
    if len(whole.expression.of_type(Dot)) < len(together):
        raise Inexpressible
    for n, output in enumerate(list(whole.outputs)):
        if output in stored and (update := _update_by(output, available)) is not None:
            whole.write_in_place(n, update)

    spec = _spec(whole, products, context)
    inputs, outputs = tuple(whole.inputs), tuple(whole.outputs)
    baseline, splitter = _baseline(spec, products), InKernelSplitter(spec)
    return Fusion(spec, tuple(together), inputs, outputs, baseline, splitter=splitter, defers=True)


def _update_by(output: Node, available: Callable[[Node], bool]) -> Node | None:
    """The update of a cache that is the output's only use, if nothing else reads the old cache.

    Any other reader might have to wait for this kernel, and XLA would then copy the cache for it.
    """
    if len(output.users) != 1 or "writes" not in output.users[0].attributes:
        return None
    (whole,) = output.users
    rest = [x for x in whole.operands if x is not output]
    is_the_update = lookups.update_of(whole) is output and len(rest) == len(whole.operands) - 1
    is_last_use = whole.operands[0].users == [whole]
    return whole if is_the_update and is_last_use and all(map(available, rest)) else None


def _spec(whole: Branches, products: Products, context: Context) -> SkinnySpec:
    node, dot = next(iter(products.dots.items()))
    return SkinnySpec(
        whole.expression,
        ArrayType.each(whole.inputs),
        ArrayType.each(whole.outputs),
        tuple(whole.output_indices),
        batch=(),
        rows=products.rows,
        columns=products.columns,
        contracted=dot.over,
        operand_type=dots.arithmetic(node, context.options)[0],
        branches=tuple(whole.branches),
        updates=tuple(whole.updates),
    )


def _baseline(spec: SkinnySpec, products: Products) -> XlaBaseline:
    """At best, XLA takes as long over narrow weights as over those that they are widened to."""
    gemms = []
    for node, dot in products.dots.items():
        gemm, widened = Gemm.of(node), node.operands[dots.weight_side(node)].bytes
        gemms.append(dataclasses.replace(gemm, bytes=gemm.bytes + max(dot.rhs.bytes - widened, 0)))

    expression, prologue = spec.expression, Expression.of_prologue(spec.activations)
    has_epilogue = any(x.op != "add" for x in expression.of_type(Pointwise).values())
    small_kernels = (
        bool(prologue.of_type(Reduction)),
        spec.sizes["n"] < _FILLS_THE_CARD and not has_epilogue,
        any(x.rhs.is_computed for x in spec.dots) and not all(x.is_a_reduction for x in gemms),
        len(spec.updates),
        len(expression.of_type(ArgMax)),
    )
    read = sum(load.bytes for load in expression.of_type(Load).values())
    return XlaBaseline(tuple(gemms), read, has_epilogue, further_kernels=sum(small_kernels))
