"""What a kernel of a loss must compute."""

from dataclasses import dataclass
from typing import ClassVar

from xla_ws.fusion.matmul.spec import MatmulSpec


@dataclass(frozen=True)
class ScaledLogits:
    """What both passes judge the range of f16 by."""

    slope: float
    """A bound on how fast a score moves with the dot."""
    are_exposed: bool
    """Whether the program sees small logits, so that their rows and columns need checking.

    Only the forward kernel then multiplies, since no other could come to its verdict.
    """


@dataclass(frozen=True)
class CrossEntropySpec(MatmulSpec):
    """A matmul whose columns are the vocabulary. With saved logits, the gradient's has no dot.

    A gradient that sums over the tokens has those as its columns, and `is_transposed`.
    """

    kind: ClassVar[str] = "cross_entropy"

    scaled_logits: ScaledLogits | None = None
    """Both passes have it if the forward pass multiplies in scaled f16."""

    @property
    def checks_lines(self) -> bool:
        """Whether it records the range of its product, as a matmul in scaled f16 does."""
        return self.is_scaled and self.scaled_logits is not None and self.scaled_logits.are_exposed
