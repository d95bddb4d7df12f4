"""What the estimates for our kernels and for XLA's have in common. Times are in seconds."""

from xla_ws.fusion.analysis.copies import Copy
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import (
    Reduction,
)
from xla_ws.fusion.spec import KernelSpec
from xla_ws.targets.cards import Card

LAUNCH = 1.2e-6
"""From the end of one kernel to the start of the next, in a CUDA graph."""
SMALL_KERNEL = 2e-6
"""The launch and the ramp of a loop fusion that XLA runs for one of our kernels."""
SOFTMAX_RAMP = 4e-6
"""From attention's launch to its first MMA and from its last to the end, in ours or in XLA's."""
OPERAND_BYTES = 2
ISSUE_SLOTS = 128
"""The threads for which a multiprocessor issues an instruction in one cycle."""


def copy_time(copy: Copy, card: Card) -> float:
    return (0 if copy.replaces_source else SMALL_KERNEL) + copy.traffic / card.bandwidth


def is_per_element(spec: KernelSpec, expression: Expression, step: int) -> bool:
    axes = expression.axes[step]
    return not isinstance(expression.instructions[step], Reduction) and all(
        axes.intersection(side) for side in (spec.rows, spec.columns) if side
    )


def overlapped(a: float, b: float) -> float:
    """Two pipelined costs: the larger, and a little more where they are close."""
    return float((a**4 + b**4) ** 0.25)
