"""Matches a sum along rows whose result goes back into those rows."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from xla_ws.dtypes import F16
from xla_ws.errors import Reason
from xla_ws.fusion.ir.indexing import Inexpressible
from xla_ws.fusion.ir.instructions import Sum
from xla_ws.fusion.matcher import Context, Matcher
from xla_ws.fusion.numerics import roundings
from xla_ws.fusion.rowwise import cluster, in_place
from xla_ws.fusion.rowwise.baseline import baseline_of
from xla_ws.fusion.rowwise.extraction import extract
from xla_ws.fusion.rowwise.rows import Cluster, Rows
from xla_ws.fusion.rowwise.spec import RowwiseSpec
from xla_ws.fusion.spec import ArrayType, Fusion
from xla_ws.hlo.graph import LONGEST_ROW, Node
from xla_ws.pointwise import EXPONENTIALS
from xla_ws.utils.closure import closure

_WIDTHS = range(16, LONGEST_ROW + 1)
_WORTH_MATCHING = 2**20
"""With fewer elements, XLA's kernels take no longer than the host does to launch one of ours."""
_NEARBY = 16


class RowwiseMatcher(Matcher):
    name = "rowwise"
    anchors = frozenset({"reduce"})
    takes_dots = False

    def match(self, anchor: Node, context: Context) -> Iterator[Sequence[Fusion]]:
        rows = Rows.summed_by(anchor)
        if rows is None or rows.width not in _WIDTHS or _is_in_a_softmax(anchor):
            return
        if rows.size < _WORTH_MATCHING and not context.options.force:
            return
        tried = []
        for is_plain in (False, True):
            grown = cluster.grow(anchor, rows, context, is_plain)
            if grown and grown not in tried and (fusion := _fusion(grown, context)):
                yield [fusion]
            tried.append(grown)

    def explain(self, anchor: Node, context: Context, reason: Reason, was_legal: bool) -> None:
        """The report lists only dots among what is left to XLA."""


def _is_in_a_softmax(total: Node) -> bool:
    """XLA has a kernel for that, and for its gradient."""

    def operands(node: Node) -> Sequence[Node]:
        is_elementwise = node.is_pointwise or node.op in ("reshape", "transpose")
        return node.operands if is_elementwise else ()

    return any(node.op in EXPONENTIALS for node in closure(total.operands, operands, _NEARBY))


def _fusion(grown: Cluster, context: Context) -> Fusion | None:
    try:
        found = extract(grown, context.kept_in_f32)
    except Inexpressible:
        return None
    spec = RowwiseSpec(
        expression=roundings.in_rows(found.expression, context.options),
        inputs=ArrayType.each(found.inputs),
        outputs=ArrayType.each(grown.outputs),
        output_indices=found.output_indices,
        batch=found.batch,
        rows=found.rows,
        columns=found.columns,
        contracted=(),
        operand_type=F16,
    )
    if not (_uses_a_row_sum(spec) and _stores_each_row(spec) and _runs_along_rows(spec)):
        return None
    overwritten = in_place.choose(spec, grown, found.inputs)
    spec = dataclasses.replace(spec, in_place=overwritten)
    baseline = baseline_of(grown, spec.bytes)
    return Fusion(spec, (), found.inputs, grown.outputs, baseline, row_sums=tuple(grown.row_sums))


def _uses_a_row_sum(spec: RowwiseSpec) -> bool:
    """Otherwise XLA needs only one pass too."""
    row_sums = (i for i in spec.expression.of_type(Sum) if not spec.has_columns(i))
    return any(map(spec.has_columns, spec.expression.downstream(row_sums)))


def _stores_each_row(spec: RowwiseSpec) -> bool:
    """Only a column sum may be the same for several rows, or CTAs would store it many times."""
    pieces = (x for y in spec.results for x in spec.pieces(y) if not spec.is_column_sum(x.id))
    return all(set(spec.rows) <= set(x.index.axes) for x in pieces)


def _runs_along_rows(spec: RowwiseSpec) -> bool:
    """Whether neighbouring threads read and write neighbouring elements, or neighbouring pairs."""
    arrays = [(spec.inputs[x.input], x.index) for x in spec.expression.loads]
    arrays += [(spec.outputs[y.output], x.index) for y in spec.results for x in spec.pieces(y)]
    for array, index in arrays:
        if spec.is_interleaved(index):
            if math.prod(array.shape) % 2:
                return False
        elif index.stride(spec.columns[-1]) > 1 and not set(index.axes).isdisjoint(spec.rows):
            return False
    return True
