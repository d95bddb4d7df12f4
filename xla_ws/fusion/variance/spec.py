"""What the kernel of a variance must compute."""

from dataclasses import dataclass
from typing import ClassVar

from xla_ws.fusion.matmul.spec import MatmulSpec


@dataclass(frozen=True)
class VarianceSpec(MatmulSpec):
    """A matmul's epilogue with no dot, which gives the sum and the squared deviations of a load."""

    kind: ClassVar[str] = "variance"
