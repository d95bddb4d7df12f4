"""The parameters that suit a matmul, one set for each tile."""

import dataclasses
import itertools
from collections.abc import Iterator

from xla_ws.emitters import registers
from xla_ws.emitters.hopper.staging import STAGING_SLOTS
from xla_ws.emitters.matmul.packed import waiting_values
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.promotion import WIDEST_PART, column_scales
from xla_ws.emitters.matmul.tiling import Counts, Phase, tiling_of
from xla_ws.fusion import split
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import Load
from xla_ws.fusion.matmul.spec import GROUP, MatmulSpec
from xla_ws.fusion.spec import Fusion
from xla_ws.launch import portable
from xla_ws.launch.family import SHORTEST_PART
from xla_ws.launch.matmul.cost import epilogue_slots
from xla_ws.launch.roofline import OPERAND_BYTES, tile_loads
from xla_ws.targets.cards import Card
from xla_ws.targets.mma import MMA_ROWS, WARPGROUP

_TILE_K = 64
_MAX_STAGES = 8
_MAX_PORTABLE_STAGES = 4
_OPERAND_STAGES = 3
_SPLITS = 2, 4, 8, 16, 32, 64, 128
_SCALED_WAVES = 3
"""In scaled f16 a split need not save a pass to win, and can even out a half-empty wave."""
_LARGEST_TILE = 128 * 256
_BAND_BYTES = 16 * 2**20
"""What the left operands of a swizzle group can count on keeping in L2."""
_CACHED_EPILOGUE = 128 * 256 * 40
"""Each consumer has its own copy of the epilogue's code. With more issue slots in a tile than this,
two copies overflow the SM's instruction cache, and one consumer of twice the warps is faster."""
_CACHED_RAGGED_EPILOGUE = 128 * 256 * 32
"""A ragged dot's scheduler and its gathers need some of the cache too."""
_CACHED_SCALED_EPILOGUE = 128 * 256 * 30
"""The same in scaled f16, where it counts the last tile's copy of the deferred subtiles too."""
_LONGEST_DEFERRING = 2048
"""After a longer sum the epilogue is too small a part to be worth its registers."""
_LONGEST_DEFERRING_LOADS = 1536
"""The same for an epilogue that reads whole tiles, which prefers wide pieces."""
_MOST_DEFERRED_LOADS = 2
"""The tiles in 16 bits that such an epilogue may read, as a gate's gradient does."""
_SHORT_SUM = 256
"""Beside more tiles than that, so few terms are a small share of the traffic."""
_MOST_DEFERRED_SLOTS = 64
"""With more, a subtile takes longer than the step that should hide it."""
_MAX_DEFERRED_REDUCTIONS = 4
"""With more the kernel tends to spill, and has to be compiled a second time."""
_MAX_TRANSPOSED_REDUCTIONS = 2
"""The same if it reads and stores transposed tiles, as the gradient of a BatchNorm does."""


def tiles(spec: MatmulSpec, card: Card) -> Iterator[MatmulParameters]:
    """Largest tile first, each with as many stages as its operands alone leave room for."""
    return (_portable_tiles if card.architecture.is_portable else _hopper_tiles)(spec, card)


def _portable_tiles(spec: MatmulSpec, card: Card) -> Iterator[MatmulParameters]:
    phase = tiling_of(spec).phases[0]
    itemsize = phase.atom.operand_type.itemsize
    for (tile_m, warps), tile_n in itertools.product(portable.ROWS_AND_WARPS, (256, 128, 64, 32)):
        piece = extent(spec.block) if spec.block else min(32 if spec.stored else 64, tile_n)
        if piece > tile_n or not _can_hold(spec, tile_m, tile_n, warps // WARPGROUP):
            continue
        lines = sum(x.parts for x in phase.lhs) * tile_m
        lines += sum(x.parts for x in phase.rhs) * phase.column_step * tile_n
        loaded = sum(load.dtype.itemsize for load in tile_loads(spec))
        room = portable.shared_memory(warps, card) - 2 * loaded * tile_m * piece
        tile_k = _tile_k(phase)
        if room < 2 * lines * tile_k * itemsize and not phase.is_promoted:
            tile_k //= 2
        stages = min(max(room // (lines * tile_k * itemsize), 2), _MAX_PORTABLE_STAGES)
        yield MatmulParameters(
            tile_m, tile_n, tile_k, stages, warps=warps, piece=piece, warp_specialize=False
        )


def _hopper_tiles(spec: MatmulSpec, card: Card) -> Iterator[MatmulParameters]:
    phase = tiling_of(spec).phases[0]
    itemsize, tile_k = phase.atom.operand_type.itemsize, _tile_k(phase)
    dots = len(phase.dots)
    for tile_m, tile_n in itertools.product((128, 256, 64), (256, 128, 64, 32)):
        consumers = min(tile_m // MMA_ROWS, 2)
        if not _can_hold(spec, tile_m, tile_n, consumers):
            continue
        columns = len(phase.rhs) * phase.column_step * tile_n
        stage_bytes = (len(phase.lhs) * tile_m + columns) * tile_k * itemsize
        p = MatmulParameters(
            tile_m,
            tile_n,
            tile_k,
            stages=max(min(card.shared_memory // stage_bytes, _MAX_STAGES), 2),
            consumers=consumers,
            piece=32 * MMA_ROWS * consumers // tile_m,
            band=32 if 32 * tile_m * spec.sizes["k"] * itemsize <= _BAND_BYTES else 16,
        )
        if spec.block:
            if extent(spec.block) <= tile_n and tile_m <= 2 * MMA_ROWS:
                yield dataclasses.replace(p, piece=extent(spec.block))
            continue
        if _can_defer_all(spec, p, card) and (whole := _deferring_all(spec, p, stage_bytes, card)):
            yield whole
            continue
        if spec.stored:
            budget = _register_budget(spec) - _registers_for_copies(spec, p)
            spare_columns = registers.columns_within(budget, tile_m, consumers) // dots - tile_n
            p = dataclasses.replace(p, deferred=_deferred(spec, p, spare_columns))
        else:  # Each piece ends in shuffles, and none needs staging, so wide ones are best.
            p = dataclasses.replace(p, piece=min(tile_n, 4 * p.piece))
        # This was measured for one dot. A gate's two ran slower with a stage less.
        if dots == 1 and tile_loads(spec):
            widest = min(tile_n, 64 * MMA_ROWS * consumers // tile_m)
            p = _with_room_for_tile_loads(spec, p, stage_bytes, card, widest)
        if consumers > 1 and _overflows_instruction_cache(spec, p):
            p = dataclasses.replace(p, consumers=1, warps=consumers * WARPGROUP)
        yield p


def _can_hold(spec: MatmulSpec, tile_m: int, tile_n: int, warpgroups: int) -> bool:
    """Whether the tile's sums fit in registers, and it is one group wide where there are groups."""
    dots = len(tiling_of(spec).phases[0].dots)
    accumulators = registers.for_tile(tile_m, dots * tile_n, warpgroups)
    promoting = _promoting_registers(spec, tile_m, tile_n, warpgroups)
    return (
        accumulators <= registers.TILES_BESIDE_ANY_ARITHMETIC
        and accumulators + promoting <= registers.TILES_BESIDE_MODERATE_ARITHMETIC
        and (not spec.grouped or tile_n == GROUP)
    )


def _promoting_registers(spec: MatmulSpec, tile_m: int, tile_n: int, consumers: int) -> int:
    """For a partial sum, and for two steps' scales of a thread's quarter of the columns."""
    tiling = tiling_of(spec)
    if not tiling.phases[0].is_promoted:
        return 0
    scales = column_scales(tiling.phases[0], tiling.n, tile_n)
    return (
        registers.for_tile(tile_m, min(tile_n, WIDEST_PART), consumers) + len(scales) * tile_n // 2
    )


def _tile_k(phase: Phase) -> int:
    """In 8 bits a step has as many bytes as in 16, unless the sum or a scale's block is short."""
    is_8_bit = phase.atom.operand_type.itemsize == 1
    has_short_blocks = extent(phase.k) % (2 * _TILE_K) == _TILE_K and bool(phase.outer_k)
    return (
        2 * _TILE_K if is_8_bit and extent(phase.k) > _TILE_K and not has_short_blocks else _TILE_K
    )


def splits(fusion: Fusion, card: Card) -> Iterator[MatmulParameters]:
    """For each number of parts, the tiles with which all the parts run in one wave, or a few."""
    waves = _SCALED_WAVES if fusion.spec.is_scaled else 1
    if fusion.spec.is_scaled and fusion.spec.size > waves * card.sms * _LARGEST_TILE:
        return
    for parts in _SPLITS:
        if fusion.spec.sizes["k"] >= parts * SHORTEST_PART and split.allows(fusion, parts):
            spec = split.split(fusion, parts).spec
            assert isinstance(spec, MatmulSpec)
            for p in tiles(spec, card):
                if Counts.of(tiling_of(spec), p).tiles <= waves * card.sms:
                    yield dataclasses.replace(p, split_k=parts)


def _can_defer_all(spec: MatmulSpec, p: MatmulParameters, card: Card) -> bool:
    """Whether the whole tile can wait in 16 bits, with a step of a next tile for each subtile."""
    if not spec.stored or len(spec.reduced) > _MAX_DEFERRED_REDUCTIONS or not waiting_values(spec):
        return False
    loads = tile_loads(spec)
    are_few = len(loads) <= (_MOST_DEFERRED_LOADS if len(spec.dots) == 1 else 0)
    if not are_few or any(load.dtype.itemsize > OPERAND_BYTES for load in loads):
        return False
    is_transposed = any(x.transposed for x in tiling_of(spec).outputs.values())
    if loads and is_transposed and len(spec.reduced) > _MAX_TRANSPOSED_REDUCTIONS:
        return False
    counts = Counts.of(tiling_of(spec), p)
    return (
        counts.tiles > card.sms
        and counts.steps[0] >= p.tile_n // p.piece
        and spec.sizes["k"] <= (_LONGEST_DEFERRING_LOADS if loads else _LONGEST_DEFERRING)
        and epilogue_slots(spec) <= _MOST_DEFERRED_SLOTS
    )


def _deferring_all(
    spec: MatmulSpec, p: MatmulParameters, stage_bytes: int, card: Card
) -> MatmulParameters | None:
    """None if the tiles that the epilogue reads leave room only for narrower pieces."""
    fitted = p
    if tile_loads(spec):
        fitted = _with_room_for_tile_loads(spec, p, stage_bytes, card, widest=p.piece)
    return dataclasses.replace(fitted, deferred=p.tile_n) if fitted.piece >= p.piece else None


def _overflows_instruction_cache(spec: MatmulSpec, p: MatmulParameters) -> bool:
    column_slots = p.tile_m * epilogue_slots(spec)
    if spec.is_scaled:
        return (p.tile_n + p.deferred) * column_slots > _CACHED_SCALED_EPILOGUE
    return p.tile_n * column_slots > (_CACHED_RAGGED_EPILOGUE if spec.groups else _CACHED_EPILOGUE)


def _register_budget(spec: MatmulSpec) -> int:
    """The registers of a consumer thread that the epilogue can leave to accumulators."""
    slots, loads = epilogue_slots(spec), len(spec.expression.of_type(Load))
    if slots <= 18 and not loads:
        return registers.TILES_BESIDE_LIGHT_ARITHMETIC
    if slots + 8 * loads <= 32:
        return registers.TILES_BESIDE_MODERATE_ARITHMETIC
    return registers.TILES_BESIDE_ANY_ARITHMETIC


def _registers_for_copies(spec: MatmulSpec, p: MatmulParameters) -> int:
    """What a producer whose threads copy an operand takes beyond the usual."""
    gathers = any(x.copied_by_threads(p) for x in tiling_of(spec).phases)
    return registers.GATHERING_REGISTERS - registers.PRODUCER_REGISTERS if gathers else 0


def _deferred(spec: MatmulSpec, p: MatmulParameters, spare_columns: int) -> int:
    """As many whole pieces as the spare registers hold, in columns."""
    if spec.sizes["k"] > _LONGEST_DEFERRING or tiling_of(spec).phases[0].is_promoted:
        return 0
    if len(spec.reduced) > _MAX_DEFERRED_REDUCTIONS and p.consumers > 1:
        return 0
    return min(max(spare_columns, 0) // p.piece * p.piece, p.tile_n)


def _with_room_for_tile_loads(
    spec: MatmulSpec, p: MatmulParameters, stage_bytes: int, card: Card, widest: int
) -> MatmulParameters:
    """An epilogue that reads whole tiles gains more from wide pieces than a stage is worth."""
    stages = p.stages - 1 if p.stages > 3 else p.stages
    if len(tile_loads(spec)) > _MOST_DEFERRED_LOADS and spec.sizes["k"] <= _SHORT_SUM:
        stages = 2
    loaded = sum(load.dtype.itemsize for load in tile_loads(spec))
    stored = max((y.dtype.itemsize for y in spec.stored), default=0)
    column_bytes = p.tile_m * (_OPERAND_STAGES * loaded + STAGING_SLOTS * stored)
    room = (card.shared_memory - stages * stage_bytes) // column_bytes
    piece = max((x for x in (32, 64) if x <= min(room, widest)), default=16)
    slots = _OPERAND_STAGES if piece <= room else 2
    return dataclasses.replace(p, stages=stages, piece=piece, deferred=0, operand_stages=slots)
