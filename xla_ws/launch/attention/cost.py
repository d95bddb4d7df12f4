"""A roofline for the KV loop, which the forward and the backward pass share."""

from xla_ws.dtypes import F32
from xla_ws.emitters.attention.parameters import AttentionParameters
from xla_ws.emitters.attention.tiling import AttentionTiling, depth
from xla_ws.emitters.parts import placement, split_operands
from xla_ws.fusion.analysis import operands
from xla_ws.fusion.attention.spec import AttentionSpec
from xla_ws.fusion.ir.indexing import Axes, extent
from xla_ws.fusion.ir.instructions import ChainedDot, Load
from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch import portable, roofline
from xla_ws.launch.attention import block_map
from xla_ws.launch.attention.tiling import tiling_of
from xla_ws.launch.roofline import ISSUE_SLOTS, L2_BYTES_WITH_ALL, LAUNCH, OPERAND_BYTES
from xla_ws.targets.cards import Card
from xla_ws.targets.limits import MAX_HEAD_DIMENSION, WIDEST_PAIRED_ACCUMULATOR
from xla_ws.targets.mma import MMA_ROWS
from xla_ws.utils.integers import ceil_div

_TILE_CYCLES = 1500
"""To start and end a tile."""
_STEP_CYCLES = 500
"""What a step of the KV loop takes beyond its MMAs and its arithmetic."""
_ADDED_BYTES = 11
"""What an SM can add to memory in a cycle, while all do."""
_SOFTMAX_SLOTS = 3
_SLOTS_TO_DECODE = 1
"""To read, narrow and write an element of a cache."""
_MASK_SLOTS = 30
"""Issue slots for each score of a masked block, of which a tile is taken to have one."""


def running_time(
    spec: KernelSpec, p: AttentionParameters, card: Card, ramp: float, slots_per_score: int
) -> float:
    """Seconds, as if no block were skipped: a mask may arrive at run time."""
    tiling = tiling_of(spec)
    steps = ceil_div(extent(tiling.n), p.tile_n * extent(tiling.parts))
    step = _step_cycles(spec, p, card, slots_per_score)
    is_masked = tiling.mask is not None or extent(tiling.n) % p.tile_n > 0
    masking = p.tile_m * p.tile_n * _MASK_SLOTS / ISSUE_SLOTS if is_masked else 0
    waves = ceil_div(tiling.tiles(p.tile_m), card.sms)
    cycles = waves * (steps * step + (_TILE_CYCLES / portable.ctas(p, card) + masking))
    arrays = [
        (load.bytes, placement.of_operand(load, spec.operand_type, *axes))
        for load, axes in _operands(spec, tiling).items()
        if not load.prologue
    ]
    busy = roofline.busy_time(spec, cycles, card)
    return LAUNCH + ramp + busy + roofline.relayout_time(arrays, card)


def masks_each_score(spec: KernelSpec) -> bool:
    """Whether there is a mask that varies with the query, as a causal one does."""
    tiling = tiling_of(spec)
    return tiling.mask is not None and not tiling.mask.axes.isdisjoint(tiling.queries)


def skipped_share(spec: KernelSpec, card: Card) -> float:
    """Hopper's margins are fitted to estimates that leave this out."""
    return 0 if card.is_timed else block_map.skipped_share(spec)


def fills_the_card(spec: KernelSpec, card: Card) -> bool:
    """If even the smallest tiles do not, a masked kernel gains from a narrow tile's short code."""
    return tiling_of(spec).tiles(MMA_ROWS) > card.sms


def _step_cycles(
    spec: KernelSpec, p: AttentionParameters, card: Card, slots_per_score: int
) -> float:
    scores = p.tile_m * p.tile_n
    if _hides_its_arithmetic(spec, p) and not card.architecture.is_portable:
        return _wide_step_cycles(spec, p, card)
    multiplying = roofline.mma_cycles(scores * _multiplications_per_score(spec), p, card)
    arithmetic = scores * (slots_per_score + _SOFTMAX_SLOTS) / ISSUE_SLOTS
    ctas = portable.ctas(p, card)
    if p.warpgroups * ctas > 1:
        computing = roofline.overlapped(multiplying, arithmetic)
    else:  # A lone warpgroup has no other to run under.
        computing = multiplying + arithmetic
    tiling = tiling_of(spec)
    loading = 0.0
    for load, (side, features) in _operands(spec, tiling).items():
        elements = p.tile_n * depth(features) * load.parts if side == tiling.n else 0
        stored = load.bytes / extent(load.index.axes) if load.is_computed else OPERAND_BYTES
        loading += elements * stored / L2_BYTES_WITH_ALL
        if load.is_computed:
            slots = operands.slots(load, load.source.axes) + _SLOTS_TO_DECODE
            computing += elements * slots / ISSUE_SLOTS
    return max(computing + _STEP_CYCLES / ctas, loading, _adding_cycles(spec, tiling, p))


def _hides_its_arithmetic(spec: KernelSpec, p: AttentionParameters) -> bool:
    """A wide head's MMAs do, if there is a second warpgroup. The widest need none."""
    is_decoding = isinstance(spec, AttentionSpec) and spec.is_decoding
    if is_decoding or any(load.parts > 1 for load in spec.expression.operands):
        return False
    least = WIDEST_PAIRED_ACCUMULATOR if p.warpgroups > 1 else MAX_HEAD_DIMENSION
    return extent(spec.contracted) > least


def _wide_step_cycles(spec: KernelSpec, p: AttentionParameters, card: Card) -> float:
    """A dot over the columns reads its tile from registers, and so has the full rate."""
    tiling, scores = tiling_of(spec), p.tile_m * p.tile_n
    from_registers = sum(
        depth(x.along) * x.tile_parts(spec.operand_type)
        for x in spec.expression.of_type(ChainedDot).values()
        if set(tiling.m).isdisjoint(x.over)
    )
    others = _multiplications_per_score(spec) - from_registers
    cycles = roofline.mma_cycles(scores * others, p, card) + scores * from_registers / card.own_fmas
    return max(cycles, _adding_cycles(spec, tiling, p))


def _adding_cycles(spec: KernelSpec, tiling: AttentionTiling, p: AttentionParameters) -> float:
    """To add a step's share of a wide head's dQ to memory. A narrower one hides under the MMAs."""
    dots = spec.expression.of_type(ChainedDot).values()
    widths = (extent(x.along) for x in dots if not set(tiling.m).isdisjoint(x.over))
    features = sum(x for x in widths if x > WIDEST_PAIRED_ACCUMULATOR)
    return p.tile_n * features * F32.itemsize / _ADDED_BYTES


def _operands(spec: KernelSpec, tiling: AttentionTiling) -> dict[Load, tuple[Axes, Axes]]:
    """For each operand of an MMA, the side of the tile that it lies along, and its features."""
    sides = {}
    for chained in spec.expression.of_type(ChainedDot).values():
        side = tiling.n if set(tiling.m).isdisjoint(chained.over) else tiling.m
        sides[chained.values] = side, chained.along
    sides |= {dot.lhs: (tiling.m, dot.over) for dot in spec.dots}
    sides |= {dot.rhs: (tiling.n, dot.over) for dot in spec.dots}
    return sides


def _multiplications_per_score(spec: KernelSpec) -> int:
    """Operands in several parts take several MMAs."""
    dots = [(x.over, x.lhs.parts, x.rhs.parts) for x in spec.dots]
    for x in spec.expression.of_type(ChainedDot).values():
        dots.append((x.along, x.tile_parts(spec.operand_type), x.values.parts))
    return sum(depth(axes) * len(split_operands.products(a, b)) for axes, a, b in dots)
