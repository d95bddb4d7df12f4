"""Matches ragged dots. Their epilogues are those of any matmul."""

from collections.abc import Iterator, Sequence

from xla_ws.dtypes import DType
from xla_ws.errors import Refusal
from xla_ws.fusion.analysis import dot_nodes, ragged
from xla_ws.fusion.analysis.region import Region
from xla_ws.fusion.matcher import Context
from xla_ws.fusion.matmul.epilogue import ExtractedEpilogue
from xla_ws.fusion.matmul.matcher import MatmulMatcher
from xla_ws.fusion.ragged_dot.gathers import with_gathers
from xla_ws.fusion.ragged_dot.spec import RaggedDotSpec
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo.graph import RAGGED_DOT, Node
from xla_ws.targets.limits import LONGEST_RAGGED


class RaggedDotMatcher(MatmulMatcher):
    name = "ragged_dot"
    anchors = frozenset({RAGGED_DOT})
    spec_type = RaggedDotSpec

    def match(self, anchor: Node, context: Context) -> Iterator[Sequence[Fusion]]:
        dot_nodes.check(anchor)
        attributes, (lhs, _, sizes) = anchor.attributes["dot"], anchor.operands
        if sizes.dtype.kind not in "iu":
            raise Refusal("group-sizes", "the sizes of its groups are in a type that kernels lack")
        if set(ragged.size_dimensions(anchor)) & set(attributes.contracted[0]):
            raise Refusal(
                "group-sizes", "the sizes of its groups vary along a contracted dimension"
            )
        if lhs.shape[attributes.ragged.dimension] > LONGEST_RAGGED:
            raise Refusal("too-long", "its ragged dimension is too long for 32-bit coordinates")
        yield from super().match(anchor, context)

    def extract(self, grown: Region, outputs: Sequence[Node], dtype: DType) -> ExtractedEpilogue:
        return with_gathers(super().extract(grown, outputs, dtype), dtype)
