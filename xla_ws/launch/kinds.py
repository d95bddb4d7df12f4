"""The kinds of fusion. Outside their own folders, this is the only module that names them."""

from dataclasses import dataclass

from xla_ws.fusion.attention.matcher import AttentionMatcher
from xla_ws.fusion.convolution.matcher import ConvolutionMatcher
from xla_ws.fusion.cross_entropy.matcher import CrossEntropyMatcher
from xla_ws.fusion.cross_entropy.spec import CrossEntropySpec
from xla_ws.fusion.diagnosis.purpose import Purpose, purpose_of
from xla_ws.fusion.matcher import Matcher
from xla_ws.fusion.matmul.matcher import MatmulMatcher
from xla_ws.fusion.ragged_dot.matcher import RaggedDotMatcher
from xla_ws.fusion.rowwise.matcher import RowwiseMatcher
from xla_ws.fusion.skinny_matmul.matcher import SkinnyMatcher
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.spec import KernelSpec
from xla_ws.fusion.variance.matcher import VarianceMatcher
from xla_ws.hlo.graph import Node
from xla_ws.launch.attention.backward import BackwardFamily
from xla_ws.launch.attention.forward import ForwardFamily
from xla_ws.launch.convolution.family import ConvolutionFamily
from xla_ws.launch.cross_entropy.family import CrossEntropyFamily
from xla_ws.launch.family import Family, Margin
from xla_ws.launch.matmul.family import MatmulFamily
from xla_ws.launch.ragged_dot.family import RaggedDotFamily
from xla_ws.launch.rowwise.family import RowwiseFamily
from xla_ws.launch.skinny_matmul.family import SkinnyFamily
from xla_ws.launch.variance.family import VarianceFamily


@dataclass(frozen=True)
class Kind:
    """A pattern, and a family for each type of spec that its matcher makes."""

    matcher: Matcher
    families: tuple[Family, ...]


# The margins are fitted to random sizes in bf16, on an H200.
_ROWS = (
    Kind(SkinnyMatcher(), (SkinnyFamily(Margin(0.01, 0)),)),
    Kind(MatmulMatcher(), (MatmulFamily(Margin(0.01, 2.5e-6)),)),
    Kind(
        AttentionMatcher(),
        (ForwardFamily(Margin(0.05, 9e-6)), BackwardFamily(Margin(0.15, 2e-6))),
    ),
    Kind(CrossEntropyMatcher(), (CrossEntropyFamily(Margin(0.02, 7.5e-6)),)),
    Kind(RaggedDotMatcher(), (RaggedDotFamily(Margin(0.05, 2.5e-6)),)),
    Kind(ConvolutionMatcher(), (ConvolutionFamily(Margin(0.05, 2.5e-6)),)),
    Kind(RowwiseMatcher(), (RowwiseFamily(Margin(0.03, 3e-6)),)),
    Kind(VarianceMatcher(), (VarianceFamily(Margin(0.05, 3e-6)),)),
)

KINDS = {row.matcher.name: row for row in _ROWS}
"""By the names that the option `kinds` takes."""
MATCHERS = tuple(sorted((row.matcher for row in _ROWS), key=lambda x: x.is_fallback))
"""In the order in which they are tried at an anchor: that of the rows, with fallbacks last."""
FAMILIES = {family.spec_type.kind: family for row in _ROWS for family in row.families}
"""By `spec.kind`, which is the name in reports and config files."""
CONFIGURABLE = {
    family.spec_type.kind: family
    for row in _ROWS
    for family in row.families
    if row.matcher.takes_dots
}
"""The families for which there can be config entries."""


def family_of(spec: KernelSpec) -> Family:
    return FAMILIES[spec.kind]


def title_of(spec: KernelSpec, anchor: Node) -> str:
    """What the report calls a kernel. That of a loss also serves softmaxes which are none."""
    if isinstance(spec, CrossEntropySpec) and purpose_of(Scores(anchor)) is not Purpose.LOSS:
        return "softmax"
    return spec.kind


def name_of(spec_kind: str) -> str:
    """The name in `KINDS` under which a kind of spec is made, as a backward pass is."""
    return next(name for name, row in KINDS.items() if FAMILIES[spec_kind] in row.families)
