"""The parts that estimates are made of, for every family and for XLA. Times are in seconds.

The rates are fitted to an H100 under sustained load, and the fixed costs to an H200.
"""

from collections.abc import Iterable

from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.emitters.parts.placement import Placement
from xla_ws.fusion.analysis.copies import Copy
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import Id, Load, Pointwise, Reduction
from xla_ws.fusion.spec import KernelSpec
from xla_ws.targets.cards import DEFAULT_CARD, Card
from xla_ws.targets.mma import MMA_ROWS, WARPGROUP_THREADS

LAUNCH = 1.2e-6
"""From the end of one kernel to the start of the next, in a CUDA graph."""
RAMP = 1e-6
"""From our launch to the first MMA, and from the last to the end."""
SMALL_KERNEL = 2e-6
"""The launch and the ramp of a loop fusion that XLA runs for one of our kernels."""
SOFTMAX_MERGE = 3e-6
"""What the parts of a softmax take to put together, beyond those of a plain sum."""
FIXUP = 1e-6
"""For the last CTA of a split sum to learn that it is, and to start on the others' parts."""

OPERAND_BYTES = 2
ISSUE_SLOTS = 128
"""The threads for which an SM issues an instruction in one cycle."""
SLOTS_TO_MOVE = 2
"""Issue slots to load or store one element."""
L2_BYTES_ALONE = 60
"""What L2 gives one SM in a cycle while the others are idle."""
L2_BYTES_WITH_ALL = 40
"""The same while all of them load."""

_FETCH = 4e-9
"""The wait for an instruction that is not in an SM's cache, when a warp first comes to it."""
_CACHED_INSTRUCTIONS = 1536
"""The 32 KiB that the cache holds, less a main loop and a producer."""
_SHARED_READ = 0.56
"""Cycles for an MMA to read a row of an operand, over those to multiply by a column."""
_SHARED_BYTES = 128
"""What shared memory gives an SM's threads in a cycle."""
_MMA_SYNC_STALLS = 1.1
"""What the barriers and the copies' instructions add to a loop of `mma.sync`."""


def overlapped(a: float, b: float) -> float:
    """Two pipelined costs: the larger, and a little more where they are close.

    Costs of 1 and 1 give 1.19, and costs of 1 and 2 give 2.03.
    """
    return float((a**4 + b**4) ** 0.25)


def busy_time(spec: KernelSpec, cycles: float, card: Card) -> float:
    """The roofline itself: the SMs' cycles, overlapped with the kernel's memory traffic."""
    return overlapped(cycles / card.clock, spec.bytes / card.bandwidth)


def relayout_time(arrays: Iterable[tuple[int, Placement]], card: Card) -> float:
    """For arrays given by their bytes, the copies of those that TMA cannot move in place."""
    return sum(LAUNCH + 2 * size / card.bandwidth for size, placed in arrays if placed.packed)


def copy_time(copy: Copy, card: Card) -> float:
    return (0 if copy.replaces_source else SMALL_KERNEL) + copy.traffic / card.bandwidth


def mma_cycles(multiplications: int, p: BlockLevelParameters, card: Card) -> float:
    """An MMA of few columns waits for its left operand to come from shared memory."""
    if card.architecture.is_portable:
        return multiplications * _mma_sync_cycles(p, card)
    reading = _SHARED_READ * (MMA_ROWS + p.tile_n) / p.tile_n / DEFAULT_CARD.fmas
    return multiplications * max(reading, 1 / card.fmas)


def _mma_sync_cycles(p: BlockLevelParameters, card: Card) -> float:
    """For one multiplication. Each warp loads its own rows, and all of the right operand."""
    rows = p.tile_m / (p.consumers * p.warps)
    loading = (1 / rows + 1 / p.tile_n) * OPERAND_BYTES / _SHARED_BYTES
    return overlapped(loading, 1 / card.own_fmas) * _MMA_SYNC_STALLS


def fetch_time(instructions_per_element: int, p: BlockLevelParameters) -> float:
    """What a tile does to each element is unrolled, so its code can outgrow the cache."""
    instructions = p.tile_m * p.tile_n * instructions_per_element / WARPGROUP_THREADS
    return _FETCH * max(instructions - _CACHED_INSTRUCTIONS, 0)


def is_per_element(spec: KernelSpec, expression: Expression, i: Id) -> bool:
    """Whether an instruction has a value for each element of a tile, and is no reduction."""
    sides = [side for side in (spec.rows, spec.columns) if side]
    spans_the_tile = all(expression.axes[i].intersection(side) for side in sides)
    return spans_the_tile and not isinstance(expression[i], Reduction)


def tile_loads(spec: KernelSpec) -> list[Load]:
    """The loads of whole tiles in the expression, such as that of a residual or a bias matrix."""
    loads = spec.expression.of_type(Load)
    tiles = (load for i, load in loads.items() if is_per_element(spec, spec.expression, i))
    return [load for load in tiles if not load.gather]


def issue_slots(spec: KernelSpec, expression: Expression) -> int:
    """For one element of the tile, the issue slots of the expression's loads and arithmetic."""
    ids = (i for i, _ in expression.items() if is_per_element(spec, expression, i))
    return sum(instruction_slots(expression, i) for i in ids)


def instruction_slots(expression: Expression, i: Id) -> int:
    match expression[i]:
        case Load():
            return SLOTS_TO_MOVE
        case Pointwise(op="as_written"):  # One instruction rounds the value before it.
            return 1
        case Pointwise():
            _, slots = expression.template_and_cost(i)
            return slots
    return 0
