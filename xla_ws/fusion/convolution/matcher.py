"""Matches convolutions. Their epilogues are those of any matmul."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from xla_ws.dtypes import EIGHT_BITS, I32, DType
from xla_ws.errors import Refusal
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.analysis.region import Region
from xla_ws.fusion.convolution import upsampling
from xla_ws.fusion.convolution.operands import ConvolutionExtractor
from xla_ws.fusion.convolution.spec import ConvolutionSpec
from xla_ws.fusion.convolution.split import StepSplitter
from xla_ws.fusion.ir.indexing import Inexpressible
from xla_ws.fusion.ir.instructions import Dot
from xla_ws.fusion.matcher import Context
from xla_ws.fusion.matmul import epilogue
from xla_ws.fusion.matmul.epilogue import ExtractedEpilogue
from xla_ws.fusion.matmul.matcher import MatmulMatcher
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo.graph import CONVOLUTION, Convolution, Node

_MOST_ELEMENTS = 2**31 - 1


class ConvolutionMatcher(MatmulMatcher):
    name = "convolution"
    anchors = frozenset({CONVOLUTION})
    spec_type = ConvolutionSpec

    def match(self, anchor: Node, context: Context) -> Iterator[Sequence[Fusion]]:
        _check(anchor)
        for (fusion,) in super().match(anchor, context):
            assert isinstance(fusion.spec, ConvolutionSpec)
            spec = dataclasses.replace(fusion.spec, window=_in_words(anchor))
            yield [dataclasses.replace(fusion, spec=spec, splitter=StepSplitter(spec))]

    def extract(self, grown: Region, outputs: Sequence[Node], dtype: DType) -> ExtractedEpilogue:
        """Each slice of the result would be a dot of its own, and a kernel has one."""
        found = epilogue.extract(grown, outputs, ConvolutionExtractor)
        if len(found.expression.of_type(Dot)) > 1:
            raise Inexpressible
        return found


def _check(node: Node) -> None:
    convolution: Convolution = node.attributes["dot"].convolution
    if convolution.groups > 1:
        raise Refusal(
            "grouped-convolution",
            f"it has {convolution.groups} groups, and kernels take no grouped or depthwise one",
        )
    if convolution.is_dynamic:
        raise Refusal("dynamic-shape", "its padding arrives at run time")
    if any(x.dtype in (I32, *EIGHT_BITS) for x in (*node.factors, node)):
        raise Refusal("element-type", "kernels convolve only bf16, f16 and f32")
    dot_nodes.check(node)
    if max(x.size for x in node.factors) > _MOST_ELEMENTS:
        raise Refusal("too-long", "an operand has too many elements for 32-bit offsets")


def _in_words(node: Node) -> str:
    """Config files store this."""
    image, kernel = node.factors
    spatial = node.attributes["dot"].convolution.spatial

    def sizes(each: Iterable[int]) -> str:
        return "x".join(map(str, each))

    taps = sizes(kernel.shape[x.kernel] for x in spatial)
    words = [f"{taps} over {sizes(image.shape[x.input] for x in spatial)}"]
    for name in ("stride", "input_dilation", "kernel_dilation"):
        if any(getattr(x, name) > 1 for x in spatial):
            words.append(f"{name.replace('_', ' ')} {sizes(getattr(x, name) for x in spatial)}")
    return ", ".join([*words, "upsampled"] if upsampling.before(node) else words)
