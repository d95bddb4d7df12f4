"""What a kernel of a loss must compute."""

from dataclasses import dataclass
from typing import ClassVar

from xla_ws.fusion.matmul.spec import MatmulSpec


@dataclass(frozen=True)
class CrossEntropySpec(MatmulSpec):
    """A matmul whose columns are the vocabulary. With saved logits, the gradient's has no dot."""

    kind: ClassVar[str] = "cross_entropy"
