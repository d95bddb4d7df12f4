"""Matches the mean and the variance of BatchNorm or GroupNorm, for which XLA takes two passes."""

from collections.abc import Iterator, Sequence

from xla_ws.dtypes import F16, F32
from xla_ws.errors import Reason
from xla_ws.fusion.analysis import dot_nodes, region, variances
from xla_ws.fusion.analysis.xla_baseline import XlaBaseline, of_sums
from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.expression import Builder
from xla_ws.fusion.ir.indexing import Space, extent, runs
from xla_ws.fusion.ir.instructions import Load, Pointwise, SquaredDeviations, Sum
from xla_ws.fusion.matcher import Context, Matcher
from xla_ws.fusion.spec import ArrayType, Fusion
from xla_ws.fusion.variance.spec import VarianceSpec
from xla_ws.hlo.graph import Node, is_along_short_rows


class VarianceMatcher(Matcher):
    name = "variance"
    anchors = frozenset({"reduce"})
    takes_dots = False

    def match(self, anchor: Node, context: Context) -> Iterator[Sequence[Fusion]]:
        terms, variance = anchor.operands[0], next(variances.beside(anchor), None)
        if not variance or is_along_short_rows(terms.shape, anchor.attributes["dimensions"]):
            return
        source = next(x for x in dot_nodes.lineage(terms) if not _keeps_the_order(x))
        if _is_in_memory(source) and (spec := _spec(anchor, source)):
            sums = anchor, variance
            passes = of_sums(sums, source.bytes)
            baseline = XlaBaseline((), passes, epilogue_is_a_kernel=True, further_kernels=2)
            yield [Fusion(spec, (), (source,), sums, baseline, row_sums=sums)]

    def explain(self, anchor: Node, context: Context, reason: Reason, was_legal: bool) -> None:
        """The report lists only dots among what is left to XLA."""


def _keeps_the_order(node: Node) -> bool:
    return node.op == "reshape" or (node.op == "convert" and dot_nodes.origin(node) is not node)


def _is_in_memory(node: Node) -> bool:
    """cuBLAS and cuDNN add a bias or a residual themselves."""
    is_computed = node.is_pointwise or node.is_view
    return not is_computed or _is_a_biased_dot(node) or region.must_be_stored(node, ())


def _is_a_biased_dot(node: Node) -> bool:
    return node.op == "add" and any(x.is_dot for x in node.operands)


def _spec(total: Node, source: Node) -> VarianceSpec | None:
    """The columns are the longest run that is summed. The rows come after them, or else before."""
    space = Space(terms=total.operands[0].shape)
    axes, index = space.axes("terms"), space.index("terms")
    kept, over = indexing.reduced(total, index)
    columns = max(runs(over, [index]), key=extent)
    rows = axes[axes.index(columns[-1]) + 1 :] or axes[: axes.index(columns[0])]
    if not rows:
        return None
    builder = Builder()
    terms = builder.add(Pointwise("convert", (builder.add(Load(0, index, source.dtype)),), F32))
    added = builder.add(Sum((terms,), F32, over))
    return VarianceSpec(
        expression=builder.expression(
            [added, builder.add(SquaredDeviations((terms, added), F32, over))]
        ),
        inputs=ArrayType.each([source]),
        outputs=ArrayType.each([total, total]),
        output_indices=(kept, kept),
        batch=tuple(axis for axis in axes if axis not in rows + columns),
        rows=rows,
        columns=columns,
        contracted=(),
        operand_type=F16,
    )
