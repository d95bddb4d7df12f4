"""Matches dots with a pointwise epilogue, whose values are stored or summed."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

from xla_ws.dtypes import EIGHT_BITS, I32, DType
from xla_ws.errors import Reason, Refusal
from xla_ws.fusion.analysis import dot_nodes, quantized, ragged, region, scaled
from xla_ws.fusion.analysis.extract import Extractor
from xla_ws.fusion.analysis.region import Region
from xla_ws.fusion.analysis.xla_baseline import baseline_of
from xla_ws.fusion.ir.indexing import Inexpressible
from xla_ws.fusion.ir.instructions import Dot, LocalMax
from xla_ws.fusion.ir.simplify import simplified
from xla_ws.fusion.matcher import Context, Matcher, Miss
from xla_ws.fusion.matmul import epilogue
from xla_ws.fusion.matmul.epilogue import ExtractedEpilogue
from xla_ws.fusion.matmul.scales import QuantizedExtractor
from xla_ws.fusion.matmul.spec import MatmulSpec, tile_space
from xla_ws.fusion.matmul.split import ContractionSplitter
from xla_ws.fusion.numerics import roundings
from xla_ws.fusion.softmax import shards
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.spec import ArrayType, Fusion
from xla_ws.hlo.graph import CONVOLUTION, JOINS, RAGGED_DOT, Node
from xla_ws.options import Options
from xla_ws.targets.limits import MAX_DOTS

_MAX_PARTNERS = 4 * MAX_DOTS
"""How many later dots are considered as partners of one. Most never meet it in an expression."""

VIEWS_TO_FOLLOW = (
    ("reshape", "transpose", "slice", *JOINS),
    ("reshape", "transpose", "slice"),
    ("reshape", "transpose"),
    ("reshape",),
    (),
)
"""The more views an epilogue follows, the larger it is, and the likelier to be inexpressible."""


class MatmulMatcher(Matcher):
    name = "matmul"
    anchors = frozenset({"dot"})
    is_fallback = True
    spec_type: ClassVar[type[MatmulSpec]] = MatmulSpec

    def match(self, anchor: Node, context: Context) -> Iterator[Sequence[Fusion]]:
        has_matched = False
        for fusion in self._candidates(anchor, context):
            has_matched = True
            yield [fusion]
        if not has_matched:
            raise Refusal("unused", "nothing uses its result")

    def explain(self, anchor: Node, context: Context, reason: Reason, was_legal: bool) -> Miss:
        """If communication has cut the epilogue short, that is why the fusion does not pay."""
        if was_legal and anchor.sharding and (interruption := shards.interruption(Scores(anchor))):
            reason = Reason(interruption.name, f"{interruption.text}, and {reason.text}")
        return Miss([anchor], reason)

    def extract(self, grown: Region, outputs: Sequence[Node], dtype: DType) -> ExtractedEpilogue:
        """The expression of a region whose dots multiply in `dtype`."""
        extractor = QuantizedExtractor if dtype in EIGHT_BITS else Extractor
        return epilogue.extract(grown, outputs, extractor)

    def _candidates(self, dot: Node, context: Context) -> Iterator[Fusion]:
        """The legal fusions around `dot`, largest first. The last follows no views."""
        dot_nodes.check(dot)
        if (narrow := _type_in_8_bits(dot, context)) is not None:
            yield from self._candidates_in(narrow, dot, context)
        elif dot.dtype == I32:
            raise Refusal("element-type", "it sums ragged groups of int8, which no kernel does")
        if narrow is None or not quantized.is_direct_or_integer(dot):
            yield from self._candidates_in(scaled.operand_type(dot, context.options), dot, context)

    def _candidates_in(self, dtype: DType, dot: Node, context: Context) -> Iterator[Fusion]:
        for grown in _regions(dot, dtype, context):
            sums = region.sums(grown)
            for summed in (sums, []) if sums else ([],):
                try:
                    fusion = self._fusion(grown, summed, dtype, context)
                except Inexpressible:
                    continue
                if dot in fusion.dots:
                    yield fusion

    def _fusion(
        self, grown: Region, summed: Sequence[Node], dtype: DType, context: Context
    ) -> Fusion:
        """The fusion that computes a region and the sums `summed`. It may raise `Inexpressible`."""
        options = context.options
        stored = region.outputs(grown, summed, converts=lambda user: scaled.applies(user, options))
        outputs = (*sorted(stored, key=_rank), *summed)
        if not outputs:
            raise Refusal("unused", "nothing uses its result")
        found = self.extract(grown, outputs, dtype)
        is_scaled = any(_is_scaled(dot, dtype, options) for dot in found.dots)
        if len(found.expression.of_type(Dot)) > (1 if is_scaled else MAX_DOTS):
            raise Inexpressible

        rounded = roundings.in_an_epilogue(found.expression, outputs, options)
        if is_scaled:
            rounded = scaled.with_converted_operands(rounded)
        converted = sorted({x.input for x in rounded.operands if x.is_converted})
        prologues, inputs = context.prologues.of(found.inputs, converted)
        spec = self.spec_type(
            **tile_space(rounded, found.axes),
            operand_type=dtype,
            prologues=prologues,
            inputs=ArrayType.each(inputs),
            outputs=ArrayType.each(outputs),
            output_indices=found.output_indices,
        )
        # Dots in one main loop must sum over the same axes.
        if len(spec.phases) == 1 and len({dot.over for dot in spec.dots}) > 1:
            raise Inexpressible
        if len({dot.groups for dot in spec.dots}) > 1:
            raise Inexpressible
        blocks = {x.over for x in spec.expression.of_type(LocalMax).values()}
        if len(blocks) > 1 or any(over != spec.columns[-len(over) :] for over in blocks):
            raise Inexpressible
        if spec.is_8_bit and len({(dot.lhs.dtype, dot.rhs.dtype) for dot in spec.dots}) > 1:
            raise Inexpressible
        baseline = baseline_of(
            simplified(found.expression), grown, found.dots, found.inputs, outputs, options
        )
        splitter = None if spec.groups or spec.is_8_bit else ContractionSplitter(spec)
        # A user may have an entry for the kernel that reads the dequantized operands.
        defers = spec.is_8_bit and not all(map(quantized.is_direct, found.dots))
        defers |= any(map(region.is_a_statistic, summed))  # Or for the one without a norm's sums.
        return Fusion(spec, found.dots, inputs, outputs, baseline, splitter=splitter, defers=defers)


def _rank(output: Node) -> tuple[int, bool, int]:
    """The first output shapes the tile space. It is the largest, and no K-major copy of another."""
    return -output.bytes, output.op == "transpose" and output.dtype in EIGHT_BITS, -output.position


def _type_in_8_bits(dot: Node, context: Context) -> DType | None:
    """That of its left operand, if 8-bit MMAs may multiply it.

    They need their operands contiguous along the sum, which ragged ones cannot be. And scores must
    agree with any copy of them that XLA computes.
    """
    pair = quantized.operands(dot)
    if pair is None or dot.op == CONVOLUTION:
        return None
    if dot.op == RAGGED_DOT and ragged.is_contracted(dot):
        return None
    is_exact = dot.dtype == I32
    return pair[0].elements.dtype if is_exact or not context.scores_of(dot).has_softmax else None


def _is_scaled(dot: Node, dtype: DType, options: Options) -> bool:
    return dtype not in EIGHT_BITS and scaled.applies(dot, options)


def _regions(dot: Node, dtype: DType, context: Context) -> Iterator[Region]:
    """The distinct regions that grow from `dot`, first with partners and then without."""

    def grow(dots: Sequence[Node], views: Sequence[str], with_block_scales: bool) -> Region:
        return region.grow(dots, views, context.dependence.available_to(dots), with_block_scales)

    ways = [(views, False) for views in VIEWS_TO_FOLLOW]
    if context.graph.quantizes and not _is_scaled(dot, dtype, context.options):
        ways.insert(0, (VIEWS_TO_FOLLOW[1], True))
    tried = []
    for dots, way in itertools.product(_dot_sets(dot, dtype, context), ways):
        if len(dots) > 1:
            dots = region.meeting(dot, grow(dots, *way))
        grown = grow(dots, *way)
        if grown not in tried:
            tried.append(grown)
            yield grown
    bare = {dot: frozenset({dot})}
    if _is_scaled(dot, dtype, context.options) and bare not in tried:
        yield bare  # Its MMAs are faster than XLA's, so it may win with no epilogue.


def _dot_sets(dot: Node, dtype: DType, context: Context) -> list[list[Node]]:
    """`dot` with the dots that are added to it, with those that share an operand, and alone."""
    if _is_scaled(dot, dtype, context.options):
        return [[dot]]  # Each has scales of its own, and a range to check.
    depth = dot.contracted_size
    siblings = (x for x in dot_nodes.sharing_an_operand(dot) if x.contracted_size == depth)
    with_addends = _with_partners(dot, region.addends(dot), dtype, context)[:MAX_DOTS]
    with_siblings = _with_partners(dot, siblings, dtype, context)
    if len(with_addends) > 1:
        return [with_addends, with_siblings, [dot]]
    return [with_siblings, [dot]]


def _with_partners(dot: Node, others: Iterable[Node], dtype: DType, context: Context) -> list[Node]:
    """`dot`, and the next few of the `others` that can run in one kernel with it."""
    later = sorted((x for x in others if x.position > dot.position), key=lambda x: x.position)
    dots = [dot]
    for other in later[:_MAX_PARTNERS]:
        if _multiply_alike(dot, other, dtype, context):
            together = [*dots, other]
            is_available = context.dependence.available_to(together)
            if all(is_available(operand) for x in together for operand in x.operands):
                dots = together
    return dots


def _groups(dot: Node) -> tuple[Sequence[Node], bool]:
    """The sizes of a ragged dot's groups, and whether it has ragged rows."""
    return dot.operands[2:], dot_nodes.group_dimension(dot) is not None


def _multiply_alike(dot: Node, other: Node, dtype: DType, context: Context) -> bool:
    if CONVOLUTION in (dot.op, other.op):
        return False
    if _is_scaled(other, dtype, context.options) or _groups(other) != _groups(dot):
        return False
    try:
        dot_nodes.check(other)
        if dtype in EIGHT_BITS:
            return bool(_type_in_8_bits(other, context) == dtype)
        is_widened_alike = quantized.is_direct(other) == quantized.is_direct(dot)
        return is_widened_alike and scaled.operand_type(other, context.options) == dtype
    except Refusal:
        return False
