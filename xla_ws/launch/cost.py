"""A roofline for our kernels. Times are in seconds.

The rates are fitted to an H100 under sustained load, and the fixed costs to an H200.
"""

import dataclasses
import functools
import math

from xla_ws.dtypes import F32
from xla_ws.emitters.attention import backward, split_operands
from xla_ws.emitters.attention.kv_loop import padded
from xla_ws.emitters.kernel import BoundKernel, layout
from xla_ws.emitters.matmul.tiling import Counts, Phase, tile
from xla_ws.emitters.parameters import MMA_ROWS, WARPGROUP, BlockLevelParameters
from xla_ws.emitters.parts import placement
from xla_ws.emitters.parts.placement import Placement
from xla_ws.fusion.attention.backward import AttentionBackwardSpec
from xla_ws.fusion.attention.forward import AttentionSpec
from xla_ws.fusion.cross_entropy.matcher import CrossEntropySpec
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Load,
    Operation,
    Probability,
)
from xla_ws.fusion.matmul.matcher import MatmulSpec
from xla_ws.fusion.spec import Fusion, KernelSpec
from xla_ws.fusion.split import split
from xla_ws.fusion.wrappers import ChunkLoop
from xla_ws.launch.attention import host_kernels
from xla_ws.launch.roofline import (
    ISSUE_SLOTS,
    LAUNCH,
    OPERAND_BYTES,
    SMALL_KERNEL,
    SOFTMAX_RAMP,
    copy_time,
    is_per_element,
    overlapped,
)
from xla_ws.launch.xla_cost import from_sources, gemm_time
from xla_ws.targets.cards import DEFAULT_CARD, Card
from xla_ws.targets.mma import WARP
from xla_ws.utils.integers import ceil_div

type _Estimate = tuple[float, list[tuple[int, Placement]]]
"""Cycles, and the bytes and the placement of each array that TMA moves."""

_RAMP = 1e-6
"""From our launch to the first MMA, and from the last to the end."""
_SOFTMAX_MERGE = 3e-6
"""What the parts of a softmax take to put together, beyond those of a plain sum."""

_FETCH = 4e-9
"""For an instruction that is not in a multiprocessor's cache, when a warp first comes to it."""
_CACHED_INSTRUCTIONS = 1536
"""The 32 KiB that the cache holds, less a main loop and a producer."""
_MASKED_INSTRUCTIONS = 54
"""For one score: a first step, a loop with the mask, one without, and the final division."""
_BACKWARD_INSTRUCTIONS = 40
"""The same for the two loops of the backward pass."""
_UNFILLED = 0.25
"""The share of a cache that its lengths are taken to hide. Over a generation it is up to half."""
_DRAINED_COLUMNS = 128
"""Of the last tile, those whose stores the ramp covers."""
_DRAIN = 12e-9
"""For each further column: its piece waits for a staging buffer, with no MMA to hide that."""

# For one multiprocessor, in one cycle.
_L2_BYTES_ALONE = 60
_L2_BYTES_WITH_ALL = 40

_SHARED_LOAD = 0.3
"""The weight of a right operand's tile in L2's traffic: a band of blocks loads it at one time."""
_SHARED_READ = 0.56
"""Cycles for an MMA to read a row of an operand, over those to multiply by a column."""
_TILE_CYCLES = 1000
"""To drain the MMAs, and to start them again."""
_BLOCK_CYCLES = 1500
"""To start and end a tile of attention."""
_STEP_CYCLES = 500
_SOFTMAX_SLOTS = 3
_MASK_SLOTS = 30
_WEIGHT_SLOTS = 5
_SLOTS_TO_MOVE = 2
_STRADDLING_LOAD = 1.25
_STRADDLING_SLOTS = 12
"""For a store of rows that start in the middle of cache lines."""
_DEFERRED_COST = 0.5
"""An epilogue that runs under MMAs still takes power and shared-memory cycles from them."""


def fusion_time(fusion: Fusion, p: BlockLevelParameters, card: Card) -> float:
    """Of the kernel and its frame. The wrapper, the stalls and the copies come on top."""
    return _unskipped_time(fusion, p, card) * (1 - _skipped_share(fusion.spec))


def _unskipped_time(fusion: Fusion, p: BlockLevelParameters, card: Card) -> float:
    if p.split_k > 1:
        kernel = split(fusion, p.split_k).spec
        parts = sum(math.prod(y.shape) * y.dtype.itemsize for y in kernel.outputs)
        rest = fusion.spec.bytes - sum(x.bytes for x in fusion.spec.expression.operands)
        return kernel_time(kernel, p, card) + _merging(kernel) + (parts + rest) / card.bandwidth
    time = kernel_time(fusion.spec, p, card)
    if not isinstance(wrapper := fusion.wrapper, ChunkLoop):
        return time + (LAUNCH if wrapper else 0)
    is_wide = wrapper.operand_type == F32
    gemms = (
        dataclasses.replace(x, unaligned_bytes=0, straddles=False, is_wide=is_wide)
        for x in fusion.baseline.gemms
    )
    return wrapper.count * time + sum(LAUNCH + gemm_time(gemm, card) for gemm in gemms)


def wrapper_time(fusion: Fusion, bound: BoundKernel, card: Card) -> float:
    """A block map's kernels are too small to have a ramp."""
    around = sum(SMALL_KERNEL + size / card.bandwidth for size in host_kernels.kernels(bound))
    mapping = sum(LAUNCH + size / card.bandwidth for size in host_kernels.block_map_kernels(bound))
    return around + mapping / host_kernels.block_map_readers(bound, fusion.inputs)


def _skipped_share(spec: KernelSpec) -> float:
    """Of the kernel's time, what a mask on the keys alone should save, if it comes at run time."""
    if isinstance(spec, AttentionSpec) and host_kernels.has_run_time_mask(spec):
        return 0 if _masks_each_score(spec) else _UNFILLED
    return 0


def stall_time(spec: KernelSpec, p: BlockLevelParameters, card: Card) -> float:
    """What a launch waits for once: its code, and the stores of its last tile."""
    if isinstance(spec, AttentionSpec) and _masks_each_score(spec):
        return _fetching(_MASKED_INSTRUCTIONS, p)
    if not isinstance(spec, MatmulSpec):
        return 0  # Attention's ramp covers it.
    waiting = max(p.tile_n - _DRAINED_COLUMNS, 0) * _DRAIN if spec.stored else 0
    fetching = _fetching(epilogue_slots(spec), p)
    if not isinstance(spec, CrossEntropySpec):  # By measurement, it fades with more waves of tiles.
        fetching /= ceil_div(Counts.of(tile(spec), p).tiles, card.sms)
    # The memory is busy with other blocks in the meantime.
    computing, moving = _matmul_cycles(spec, p, card)[0] / card.clock, spec.bytes / card.bandwidth
    return overlapped(computing + fetching + waiting, moving) - overlapped(computing, moving)


def time_to_choose_by(spec: KernelSpec, p: BlockLevelParameters, card: Card) -> float:
    """Masked attention that cannot fill the card gains from a narrow tile's shorter code."""
    time = kernel_time(spec, p, card)
    if not isinstance(spec, AttentionSpec | AttentionBackwardSpec) or not _masks_each_score(spec):
        return time
    if layout(spec).tiles(MMA_ROWS) > card.sms:
        return time
    is_forward = isinstance(spec, AttentionSpec)
    return time + _fetching(_MASKED_INSTRUCTIONS if is_forward else _BACKWARD_INSTRUCTIONS, p)


def _fetching(per_element: int, p: BlockLevelParameters) -> float:
    """What a tile does to each element is unrolled, so its code can outgrow the cache."""
    instructions = p.tile_m * p.tile_n * per_element / (WARPGROUP * WARP)
    return _FETCH * max(instructions - _CACHED_INSTRUCTIONS, 0)


def _masks_each_score(spec: AttentionSpec | AttentionBackwardSpec) -> bool:
    plan = layout(spec)
    return plan.mask is not None and not plan.mask.axes.isdisjoint(plan.queries)


def copying_time(fusion: Fusion, card: Card) -> float:
    return sum(copy_time(copy, card) for copy in fusion.copies if not copy.is_shared)


def traffic(fusion: Fusion, card: Card = DEFAULT_CARD) -> int:
    """The bytes to hold against `fusion.unfused.bytes`, with all that copies add to that gap."""
    copying = sum(copy.traffic for copy in fusion.copies if not copy.is_shared)
    copying -= from_sources(fusion, card).bytes
    if not isinstance(wrapper := fusion.wrapper, ChunkLoop):
        return fusion.spec.bytes + copying
    gemms = sum(gemm.bytes for gemm in fusion.baseline.gemms)
    return wrapper.count * fusion.spec.bytes + gemms + copying


@functools.lru_cache(maxsize=1024)
def kernel_time(spec: KernelSpec, p: BlockLevelParameters, card: Card) -> float:
    if isinstance(spec, AttentionSpec | AttentionBackwardSpec):
        cycles, placed = _attention_cycles(spec, p, card)
    else:
        assert isinstance(spec, MatmulSpec)
        cycles, placed = _matmul_cycles(spec, p, card)
    running = overlapped(cycles / card.clock, spec.bytes / card.bandwidth)
    packing = sum(LAUNCH + 2 * size / card.bandwidth for size, where in placed if where.packed)
    merging = _merging(spec) if isinstance(spec, MatmulSpec) and spec.reduced else 0
    ramp = SOFTMAX_RAMP if isinstance(spec, AttentionSpec) else _RAMP
    return LAUNCH + ramp + running + packing + merging


def _merging(spec: KernelSpec) -> float:
    """The fixed cost of putting together the parts that a kernel leaves."""
    is_softmax = isinstance(spec, AttentionSpec) or spec.expression.probability is not None
    return LAUNCH + is_softmax * _SOFTMAX_MERGE


def _attention_cycles(
    spec: AttentionSpec | AttentionBackwardSpec, p: BlockLevelParameters, card: Card
) -> _Estimate:
    """As if no block were skipped: a mask may arrive at run time."""
    plan = layout(spec)
    contractions = spec.expression.of_type(ChainedDot).values()
    operands = {
        **{
            x.values: (plan.n if set(plan.m).isdisjoint(x.over) else plan.m, x.along)
            for x in contractions
        },
        **{x.lhs: (plan.m, x.over) for x in spec.dots},
        **{x.rhs: (plan.n, x.over) for x in spec.dots},
    }
    depth = _attention_depth(spec)
    streamed = sum(
        padded(inner) * _parts(load) for load, (side, inner) in operands.items() if side == plan.n
    )
    area = p.tile_m * p.tile_n
    multiplying = _multiplying(area * depth, p, card)
    arithmetic = area * (epilogue_slots(spec) + _SOFTMAX_SLOTS) / ISSUE_SLOTS
    # A lone warpgroup has no other to run under.
    busy = overlapped(multiplying, arithmetic) if p.warpgroups > 1 else multiplying + arithmetic
    step = max(busy + _STEP_CYCLES, p.tile_n * streamed * OPERAND_BYTES / _L2_BYTES_WITH_ALL)
    steps = ceil_div(extent(plan.n), p.tile_n * extent(plan.parts))
    is_masked = plan.mask is not None or extent(plan.n) % p.tile_n > 0
    ends = _BLOCK_CYCLES + is_masked * area * _MASK_SLOTS / ISSUE_SLOTS
    cycles = ceil_div(plan.tiles(p.tile_m), card.sms) * (steps * step + ends)
    return cycles, [
        (load.bytes, placement.of_input(load.index, load.dtype, spec.operand_type, *axes))
        for load, axes in operands.items()
    ]


def _attention_depth(spec: AttentionSpec | AttentionBackwardSpec) -> int:
    """The multiplications for one score. Each low part of an operand takes an MMA more."""
    depth = sum(padded(x.over) * (_parts(x.lhs) + _parts(x.rhs) - 1) for x in spec.dots)
    for x in spec.expression.of_type(ChainedDot).values():
        low_tiles = 1 if split_operands.splits_tile(x, spec.operand_type) else 0
        depth += padded(x.along) * (_parts(x.values) + low_tiles)
    return depth


def _parts(operand: Load) -> int:
    return 2 if operand.is_split else 1


def _matmul_cycles(spec: MatmulSpec, p: BlockLevelParameters, card: Card) -> _Estimate:
    counts = Counts.of(tile(spec), p)
    waves = ceil_div(counts.tiles, card.sms)
    busy = min(counts.tiles / card.sms, 1)
    deferred = counts.deferred_pieces(p, card.sms) * p.piece / p.tile_n
    exposed = waves - (waves - 1) * deferred * (1 - _DEFERRED_COST)
    tiling = tile(spec)
    main_loops = sum(phase.steps(p) * _step_cycles(phase, p, busy, card) for phase in tiling.phases)
    cycles = waves * (main_loops + _TILE_CYCLES)
    straddling = sum(x.straddles_lines(y.dtype.itemsize) for y, x in tiling.outputs.items())
    slots = exposed * epilogue_slots(spec) + waves * straddling * _STRADDLING_SLOTS
    cycles += p.tile_m * p.tile_n * slots / ISSUE_SLOTS
    sides = (side for phase in tiling.phases for side in (phase.lhs, phase.rhs))
    operands = [(load.bytes, placed) for side in sides for load, placed in side.items()]
    return cycles, operands + [
        (extent(y.index.axes) * y.dtype.itemsize, x) for y, x in tiling.outputs.items()
    ]


def epilogue_slots(spec: KernelSpec) -> int:
    """Instruction issue slots for one element of the tile."""
    expression, steps = spec.expression, set(range(len(spec.expression.instructions)))
    if isinstance(spec, AttentionBackwardSpec):
        expression = backward.arithmetic(spec).expression
        steps = expression.upstream(expression.results[: len(expression.results) // 2])
    steps = {i for i in steps if is_per_element(spec, expression, i)}
    arithmetic = (_slots(expression, i) for i in steps.intersection(expression.of_type(Operation)))
    moves = len(steps.intersection(expression.of_type(Load)))
    if not isinstance(spec, MatmulSpec):
        return sum(arithmetic) + _SLOTS_TO_MOVE * (moves + 1)
    folds = len(spec.reduced) + len(expression.of_type(Probability)) * _WEIGHT_SLOTS
    return (
        sum(arithmetic)
        + _SLOTS_TO_MOVE * (moves + sum(extent(y.index.axes) for y in spec.stored) // spec.size)
        + folds
    )


def _slots(expression: Expression, step: int) -> int:
    """An `as_written` step stands for the one instruction that rounds the step before it."""
    return 1 if expression.of_type(Operation)[step].op == "as_written" else expression.form(step)[1]


def _step_cycles(phase: Phase, p: BlockLevelParameters, busy: float, card: Card) -> float:
    multiplying = _multiplying(len(phase.dots) * p.tile_m * p.tile_n * p.tile_k, p, card)
    lhs, rhs = (
        sum(_STRADDLING_LOAD if x.straddles_lines(OPERAND_BYTES) else 1 for x in side.values())
        for side in (phase.lhs, phase.rhs)
    )
    rows = lhs * p.tile_m + rhs * p.tile_n * _SHARED_LOAD
    loading = rows * p.tile_k * OPERAND_BYTES / min(_L2_BYTES_WITH_ALL / busy, _L2_BYTES_ALONE)
    return overlapped(multiplying, loading)


def _multiplying(multiplications: int, p: BlockLevelParameters, card: Card) -> float:
    """Cycles. An MMA of few columns waits for its left operand to come from shared memory."""
    reading = _SHARED_READ * (MMA_ROWS + p.tile_n) / p.tile_n / DEFAULT_CARD.fmas
    return multiplications * max(reading, 1 / card.fmas)
