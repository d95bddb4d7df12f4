"""What a kernel in scaled f16 needs around it, when its fallback does not run."""

from xla_ws.dtypes import F16
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.spec import Fusion
from xla_ws.fusion.wrappers import ChunkLoop
from xla_ws.launch.roofline import SMALL_KERNEL
from xla_ws.targets.cards import Card

_CONVERSION_KERNELS = 3
"""Its three steps."""
_GUARD_KERNELS = 5
"""One makes the scales, and the others read the records."""


def seconds(fusion: Fusion, card: Card) -> float:
    """The fallback and its splits are launched in any case."""
    operands = _converted(fusion)
    converting = sum(_CONVERSION_KERNELS * SMALL_KERNEL / _readers(fusion, n) for n in operands)
    guarding = (_GUARD_KERNELS + len(operands) + 1) * SMALL_KERNEL
    launches = fusion.wrapper.count if isinstance(fusion.wrapper, ChunkLoop) else 1
    return converting + launches * guarding + traffic(fusion) / card.bandwidth


def traffic(fusion: Fusion) -> int:
    """The fusion's share of the bytes that converting its operands adds to XLA's own."""
    computed = {prologue.input for prologue in fusion.spec.prologues}
    total = 0
    for n in _converted(fusion):
        node = fusion.inputs[n]
        # With a prologue, XLA's own version reads the same sources, and writes the operand.
        moved = -node.bytes if n in computed else node.bytes
        total += (moved + node.size * F16.itemsize) // _readers(fusion, n)
    return total


def _converted(fusion: Fusion) -> set[int]:
    """The fusion's own inputs, of which a kernel in a loop reads chunks."""
    return {load.input for load in fusion.whole.expression.operands if load.is_converted}


def _readers(fusion: Fusion, operand: int) -> int:
    """The dots that share one conversion."""
    return max(len(set(dot_nodes.readers(fusion.inputs[operand]))), 1)
