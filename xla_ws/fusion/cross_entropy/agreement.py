"""What the forward and the backward kernel agree on, so that both see the same logits."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from xla_ws.dtypes import EIGHT_BITS, DType
from xla_ws.fusion.analysis import scaled
from xla_ws.fusion.analysis.extract import Extractor
from xla_ws.fusion.cross_entropy.logits import Logits
from xla_ws.fusion.cross_entropy.saving import SavedLogits
from xla_ws.fusion.cross_entropy.spec import ScaledLogits
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes
from xla_ws.fusion.ir.instructions import Id
from xla_ws.fusion.ir.simplify import simplified
from xla_ws.fusion.matmul.scales import QuantizedExtractor
from xla_ws.fusion.numerics import roundings
from xla_ws.hlo.graph import Node
from xla_ws.options import Options


@dataclass(frozen=True)
class Agreement:
    logits: Logits
    options: Options
    operand_type: DType
    rounded: Collection[Node]
    """The nodes that both kernels round as the program writes."""
    marked: Node | None
    """The node that is saved, if any. The expressions mark it for `saved` to find."""
    tokens: Axes = ()
    saved: SavedLogits | None = None
    """If it is None, the backward kernel multiplies again."""
    scaled_logits: ScaledLogits | None = None

    def extractor(self, region: Collection[Node]) -> Extractor:
        logits = self.logits
        size = logits.scores.first.size
        extractor_type = QuantizedExtractor if self.operand_type in EIGHT_BITS else Extractor
        return extractor_type(
            region, logits.space, size, logits.at, rounded=self.rounded, marked=self.marked
        )

    def expression(self, extractor: Extractor, results: Sequence[Id]) -> Expression:
        expression = simplified(extractor.builder.expression(results))
        if self.scaled_logits:
            expression = scaled.with_converted_operands(expression)
        return roundings.with_xlas_reciprocals(expression, self.options)
