"""What the kernel of a convolution must compute."""

from dataclasses import dataclass
from typing import ClassVar

from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import Load, Patches
from xla_ws.fusion.matmul.spec import MatmulSpec

PARTS = "parts"
"""The range of the batch axis that counts the parts of a split sum. No operand depends on it."""


@dataclass(frozen=True)
class ConvolutionSpec(MatmulSpec):
    """An implicit GEMM: a matmul with one dot, of which one operand is an array's patches."""

    kind: ClassVar[str] = "convolution"

    window: str = ""
    """Its geometry in words, such as `3x3 over 64x64, stride 2x2`."""

    @property
    def parts(self) -> int:
        """Those of its sum."""
        return extent(axis for axis in self.batch if axis.range == PARTS)

    @property
    def image(self) -> Load:
        """The operand that is read in patches."""
        (dot,) = self.dots
        return dot.lhs if dot.lhs.patches else dot.rhs

    @property
    def patches(self) -> Patches:
        assert self.image.patches
        return self.image.patches
