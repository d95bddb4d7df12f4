"""A roofline for a matmul's kernel, over tensor cores, L2, memory and the epilogue's issue."""

from collections.abc import Iterable, Iterator, Mapping

from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.promotion import column_scales
from xla_ws.emitters.matmul.tiling import Counts, Phase, Tiling, tiling_of
from xla_ws.emitters.parts.placement import Placement
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import Load, Probability
from xla_ws.fusion.matmul.spec import MatmulSpec
from xla_ws.launch import portable, roofline
from xla_ws.launch.family import Estimate
from xla_ws.launch.roofline import LAUNCH, OPERAND_BYTES, overlapped
from xla_ws.targets.cards import ALIGNMENT, Card
from xla_ws.utils.integers import ceil_div

_TILE_CYCLES = 1000
"""To drain the MMAs, and to start them again."""
_SHARED_LOAD = 0.3
"""The share of a right operand's tile in L2's traffic: a swizzle group loads it at one time."""
_STRADDLING_LOAD = 1.25
"""The traffic of an operand whose rows start in the middle of cache lines, over another's."""
_STRADDLING_SLOTS = 12
"""Issue slots for a store of such rows."""
_NARROW_COPY_CYCLES = 0.45
"""For each vector of a misaligned operand, which the producer's threads copy."""
_PATCH_CYCLES = 0.06
"""For each element of the patches that those threads copy."""
_PROMOTING = 1.1
"""How much longer a step takes if the threads add up its results."""
_SCALING_BLOCKS = 1.2
"""The same if they also scale those."""
_SCALING_COLUMNS = 1.6
"""The same if each column has a scale of its own."""
_PROBABILITY_SLOTS = 5
_SCALING_SLOTS = 4
"""To take the scale out of a product in scaled f16, and to check its range."""
_DEFERRED_COST = 0.5
"""An epilogue that runs under MMAs still takes power and shared-memory cycles from them."""
_DRAINED_COLUMNS = 128
"""The columns of the last tile whose stores the ramp covers."""
_DRAIN = 12e-9
"""Seconds for each further column, which waits for a staging buffer with no MMA to hide that."""
_BUFFERED_BYTES = 8
"""For each element of a tile, the epilogue's traffic that its buffers hide."""
_UNBUFFERED_RATE = 24
"""Bytes a cycle at which one SM moves the rest, with subtiles of `_FULL_RATE_COLUMNS` or more."""
_FULL_RATE_COLUMNS = 32


def seconds(
    spec: MatmulSpec,
    p: MatmulParameters,
    card: Card,
    amortizes_fetch: bool,
    counts: Counts | None = None,
) -> Estimate:
    """With `amortizes_fetch`, the wait for the epilogue's code is shared among waves of tiles.

    `counts` are the expected ones, if the data decides them.
    """
    tiling, slots = tiling_of(spec), epilogue_slots(spec)
    counts = counts or Counts.of(tiling, p)
    waves = ceil_div(counts.tiles, card.sms)
    cycles = _cycles(tiling, counts, waves, slots, p, card)
    busy = roofline.busy_time(spec, cycles, card)
    relayouts = roofline.relayout_time(_arrays(tiling), card)

    fetching = roofline.fetch_time(slots, p)
    if amortizes_fetch:
        fetching /= waves
    draining = max(p.tile_n - _DRAINED_COLUMNS, 0) * _DRAIN if spec.stored else 0
    # While one CTA stalls, the memory is busy with the others.
    stalled = overlapped(cycles / card.clock + fetching + draining, spec.bytes / card.bandwidth)
    running = LAUNCH + roofline.RAMP + busy + relayouts + _merging_time(spec)
    return Estimate(running, stalls=stalled - busy + _streaming_time(spec, waves, p, card))


def _streaming_time(spec: MatmulSpec, waves: int, p: MatmulParameters, card: Card) -> float:
    """How long the tensor cores idle while the epilogues read and write whole tiles.

    Adam's step reads three f32 matrices and writes three. That is 24 bytes for each element, and
    the next tile's MMAs cannot start until they have passed through a few small buffers.
    """
    if not (loads := roofline.tile_loads(spec)):
        return 0
    moved = sum(x.dtype.itemsize for x in loads) + sum(y.dtype.itemsize for y in spec.stored)
    unbuffered = max(moved - _BUFFERED_BYTES, 0) * p.tile_m * p.tile_n
    rate = _UNBUFFERED_RATE * min(p.piece / _FULL_RATE_COLUMNS, 1)
    return waves * unbuffered / rate / card.clock


def epilogue_slots(spec: MatmulSpec) -> int:
    """Instruction issue slots for one element of the tile."""
    stores = sum(extent(y.index.axes) for y in spec.stored) // spec.size
    probabilities = len(spec.expression.of_type(Probability))
    reductions = len(spec.reduced) + probabilities * _PROBABILITY_SLOTS
    arithmetic = roofline.issue_slots(spec, spec.expression)
    arithmetic += _SCALING_SLOTS if spec.is_scaled else 0
    return arithmetic + stores * roofline.SLOTS_TO_MOVE + reductions


def _cycles(
    tiling: Tiling, counts: Counts, waves: int, slots: int, p: MatmulParameters, card: Card
) -> float:
    """Those of the SM that has most tiles."""
    busy_share = min(counts.tiles / card.sms, 1)
    phases = zip(tiling.phases, counts.steps, strict=True)
    main_loops = sum(
        steps * _promoting(tiling, x, p) * _step_cycles(x, p, busy_share, card)
        for x, steps in phases
    )

    # Every tile but the last hides some of its epilogue under the next tile's MMAs.
    deferred_share = counts.deferred_subtiles(p, card.sms) * p.piece / p.tile_n
    epilogues = waves - (waves - 1) * deferred_share * (1 - _DEFERRED_COST)
    straddling = sum(x.straddles_lines(y.dtype.itemsize) for y, x in tiling.outputs.items())
    all_slots = epilogues * slots + waves * straddling * _STRADDLING_SLOTS
    issuing = p.tile_m * p.tile_n * all_slots / roofline.ISSUE_SLOTS
    ctas = portable.ctas(p, card)  # One's epilogue runs under the other's MMAs.
    return waves * (main_loops + _TILE_CYCLES / ctas) + issuing / ctas


def _step_cycles(phase: Phase, p: MatmulParameters, busy_share: float, card: Card) -> float:
    """One step of a main loop, while `busy_share` of the SMs load from L2."""
    itemsize = phase.atom.operand_type.itemsize
    multiplying = roofline.mma_cycles(len(phase.dots) * p.tile_m * p.tile_n * p.tile_k, p, card)
    multiplying *= itemsize / OPERAND_BYTES
    lhs = _loads(phase.lhs.values(), itemsize)
    rhs = _loads(phase.rhs.values(), itemsize) * phase.column_step
    rows = lhs * p.tile_m + rhs * p.tile_n * _SHARED_LOAD
    rate = min(roofline.L2_BYTES_WITH_ALL / busy_share, roofline.L2_BYTES_ALONE)
    cycles = overlapped(multiplying, rows * p.tile_k * itemsize / rate)
    vectors = _narrow_vectors(phase.lhs, p.tile_m, itemsize)
    vectors += _narrow_vectors(phase.rhs, p.tile_n, itemsize)
    lines = (
        p.tile_m if x in phase.lhs else p.tile_n for x in phase.copied_by_threads(p) if x.patches
    )
    return max(cycles, p.tile_k * max(vectors * _NARROW_COPY_CYCLES, sum(lines) * _PATCH_CYCLES))


def _promoting(tiling: Tiling, phase: Phase, p: MatmulParameters) -> float:
    if column_scales(phase, tiling.n, p.tile_n):
        return _SCALING_COLUMNS
    if any(dot.scales for dot in phase.dots.values()):
        return _SCALING_BLOCKS
    return _PROMOTING if phase.is_promoted else 1


def _narrow_vectors(operands: Mapping[Load, Placement], lines: int, itemsize: int) -> float:
    """For each term of the sum. The widest vectors keep up with the MMAs."""
    return sum(lines / x.vector for x in operands.values() if 0 < x.vector * itemsize < ALIGNMENT)


def _loads(operands: Iterable[Placement], itemsize: int) -> float:
    return sum(_STRADDLING_LOAD if x.straddles_lines(itemsize) else 1 for x in operands)


def _arrays(tiling: Tiling) -> Iterator[tuple[int, Placement]]:
    """The bytes and the placement of each operand and each stored output."""
    for phase in tiling.phases:
        for load, placed in (*phase.lhs.items(), *phase.rhs.items()):
            yield extent(load.axes) * load.dtype.itemsize if load.patches else load.bytes, placed
    for y, placed in tiling.outputs.items():
        yield extent(y.index.axes) * y.dtype.itemsize, placed


def _merging_time(spec: MatmulSpec) -> float:
    """The fixed cost of putting together the tiles' parts of the reductions."""
    if not spec.reduced:
        return 0
    has_softmax = spec.expression.probability is not None
    return LAUNCH + roofline.SOFTMAX_MERGE if has_softmax else LAUNCH
