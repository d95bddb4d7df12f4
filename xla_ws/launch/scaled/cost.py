"""What a kernel in scaled f16 needs around it, when its fallback does not run."""

from xla_ws.dtypes import F16
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.spec import Fusion
from xla_ws.fusion.wrappers import ChunkLoop
from xla_ws.launch.roofline import SMALL_KERNEL
from xla_ws.targets.cards import Card

_CONVERSION_KERNELS = 4
"""Its three steps, and the zeros that they start from."""
_GUARD_KERNELS = 6
"""One makes the scales, and the others read the records."""
_DISPATCH = 8e-6
"""What the host takes to launch a kernel."""


def seconds(fusion: Fusion, card: Card) -> float:
    return _small_kernels(fusion) * SMALL_KERNEL + traffic(fusion) / card.bandwidth


def dispatch_seconds(fusion: Fusion) -> float:
    """A program of such fusions runs no faster than the host can launch them."""
    return (1 + _small_kernels(fusion)) * _DISPATCH


def _small_kernels(fusion: Fusion) -> float:
    """The fallback and its splits are launched in any case."""
    operands = fusion.whole.converted_inputs
    converting = _CONVERSION_KERNELS * sum(_share(fusion, n) for n in operands)
    guarding = _GUARD_KERNELS + len(operands) + 1
    launches = fusion.wrapper.count if isinstance(fusion.wrapper, ChunkLoop) else 1
    return converting + launches * guarding


def traffic(fusion: Fusion) -> int:
    """The fusion's share of the bytes that converting its operands adds to XLA's own."""
    computed = {prologue.input for prologue in fusion.spec.prologues}
    total = 0.0
    for n in fusion.whole.converted_inputs:
        node, share = fusion.inputs[n], _share(fusion, n)
        total += share * (node.bytes + node.size * F16.itemsize)
        if n in computed:  # XLA's own dot would need it computed and written first.
            total -= (share or 1) * 2 * node.bytes
    return int(total)


def _share(fusion: Fusion, operand: int) -> float:
    """The first fusion to read an operand counts on the other dots to share its conversion."""
    if operand in fusion.converted_before:
        return 0
    return 1 / max(len(set(dot_nodes.readers(fusion.inputs[operand]))), 1)
