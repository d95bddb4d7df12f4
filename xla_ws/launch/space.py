"""The block-level parameters that suit a kernel, one set for each tile."""

import dataclasses
import itertools
from collections.abc import Iterator

from xla_ws.emitters.attention import backward, split_operands
from xla_ws.emitters.attention import forward as attention
from xla_ws.emitters.attention.kv_loop import AttentionTiling, padded
from xla_ws.emitters.attention.parameters import AttentionParameters, ForwardParameters
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.tiling import Counts, tile
from xla_ws.emitters.parameters import MAX_BAND, MMA_ROWS, WARPGROUP, BlockLevelParameters
from xla_ws.emitters.passes.shared_memory import STAGING_SLOTS
from xla_ws.fusion import split
from xla_ws.fusion.attention.backward import AttentionBackwardSpec
from xla_ws.fusion.attention.forward import AttentionSpec
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Load,
)
from xla_ws.fusion.matmul.matcher import GROUP, MatmulSpec
from xla_ws.fusion.spec import Fusion, KernelSpec
from xla_ws.launch import cost, roofline
from xla_ws.targets.cards import Card
from xla_ws.targets.mma import WARP
from xla_ws.utils.integers import ceil_div

_ACCUMULATOR_REGISTERS = 128
_BACKWARD_REGISTERS = 192
_BAND_BYTES = 16 * 2**20
"""What a band of left operands can count on keeping in L2."""
_BAND_WAVES = 1.5
"""Of a band of heads. Its short tiles can then fill in behind its long ones."""
_LONG_MMA = 128
"""A head dimension from which the MMAs set the pace, so that it pays to keep them fed."""
_LONGEST_DEFERRING = 2048
"""After a longer sum the epilogue is too small a part to be worth its registers."""
_MOST_DEFERRED_FOLDS = 4
"""With more the kernel tends to spill, and has to be compiled a second time."""
_MOST_STAGES = 8
_OPERAND_STAGES = 3
_SHORTEST_PART = 256
"""Of a split sum."""
_TILE_K = 64


def legal_parameters(spec: KernelSpec, card: Card) -> Iterator[BlockLevelParameters]:
    if isinstance(spec, AttentionSpec):
        return _attention_parameters(spec, card)
    if isinstance(spec, AttentionBackwardSpec):
        return _backward_parameters(spec, card)
    assert isinstance(spec, MatmulSpec)
    return _matmul_parameters(spec, card) if spec.dots else _pass_parameters()


def split_parameters(fusion: Fusion, card: Card) -> Iterator[BlockLevelParameters]:
    """Each tile that leaves multiprocessors idle, with the splits that put them to work."""
    if isinstance(fusion.spec, AttentionSpec):
        return _split_attention_parameters(fusion, fusion.spec, card)
    return _split_matmul_parameters(fusion, card)


def _split_matmul_parameters(fusion: Fusion, card: Card) -> Iterator[BlockLevelParameters]:
    for parts in (2**n for n in range(1, 8)):
        if fusion.spec.sizes["k"] >= parts * _SHORTEST_PART and split.allows(fusion, parts):
            spec = split.split(fusion, parts).spec
            assert isinstance(spec, MatmulSpec)
            for p in _matmul_parameters(spec, card):
                if Counts.of(tile(spec), p).tiles <= card.sms:
                    yield dataclasses.replace(p, split_k=parts)


def _split_attention_parameters(
    fusion: Fusion, spec: AttentionSpec, card: Card
) -> Iterator[BlockLevelParameters]:
    for p in _attention_parameters(spec, card):
        room = card.sms // attention.layout(spec).tiles(p.tile_m)
        most = min(room, extent(spec.columns) // _SHORTEST_PART)
        for parts in (most, most // 2):
            if parts > 1 and split.allows(fusion, parts):
                yield dataclasses.replace(p, split_k=parts)


def _attention_parameters(spec: AttentionSpec, card: Card) -> Iterator[BlockLevelParameters]:
    """A thread holds the output, a tile of scores, and the last tile's weights in 16 bits.

    Beside the widest output, there are no registers left for a loop over tiles.
    """
    depth, width = padded(spec.contracted), padded(spec.features)
    is_light = width <= 128 and cost.epilogue_slots(spec) <= 12
    splits_tile = spec.chained_dot and split_operands.splits_tile(
        spec.chained_dot, spec.operand_type
    )
    takes_wide_tiles = is_light and not (splits_tile and width > 64)
    held = depth * (2 if spec.dots[0].lhs.is_split else 1)
    for consumers, tile_n in itertools.product((2, 1), (128, 64, 32)[not takes_wide_tiles :]):
        yield ForwardParameters(
            consumers * MMA_ROWS,
            tile_n,
            depth,
            stages=4 if max(depth, width) < _LONG_MMA and not _matrices(spec) else 2,
            consumers=consumers,
            piece=min(tile_n, width, 64),
            band=_band_of_heads(attention.layout(spec), consumers * MMA_ROWS, card),
            persistent=width <= 128,
            alternate=depth >= _LONG_MMA,
            resident=is_light and held <= 128,
        )


def _backward_parameters(spec: AttentionBackwardSpec, card: Card) -> Iterator[BlockLevelParameters]:
    """A thread holds the sums over the columns, and a tile of each product."""
    contractions = spec.expression.of_type(ChainedDot).values()
    across = [padded(x.along) for x in contractions if set(x.over) & set(spec.rows)]
    kept = sum(padded(x.along) for x in contractions) - sum(across)
    depth, depths = padded(spec.contracted), [padded(x.over) for x in spec.dots]
    for consumers, tile_n in itertools.product((2, 1), (128, 64, 32)):
        tile_m = consumers * MMA_ROWS
        registers = (kept + len(depths) * tile_n) // 2
        operands = 2 * sum(depths) * (tile_m + 2 * tile_n)
        fits = registers <= _BACKWARD_REGISTERS and operands < 0.9 * card.shared_memory
        is_last_resort = consumers * tile_n <= 64
        if (fits or is_last_resort) and all(max(tile_n, width) >= tile_m for width in across):
            piece, band = min(tile_n, 64), _band_of_heads(backward.layout(spec), tile_m, card)
            yield AttentionParameters(
                tile_m, tile_n, depth, 2, consumers, piece=piece, band=band, persistent=False
            )


def _band_of_heads(plan: AttentionTiling, tile_m: int, card: Card) -> int:
    bands = max(int(plan.tiles(tile_m) / (_BAND_WAVES * card.sms)), 1)
    return min(ceil_div(extent(plan.outer), bands), MAX_BAND)


def _pass_parameters() -> Iterator[BlockLevelParameters]:
    """With no product, only wide pieces keep enough bytes in flight."""
    yield MatmulParameters(2 * MMA_ROWS, 256, stages=2, warps=2 * WARPGROUP, piece=128, band=1)


def _matmul_parameters(spec: MatmulSpec, card: Card) -> Iterator[BlockLevelParameters]:
    """Largest tile first, each with as many stages as its operands alone leave room for."""
    (phase, *_), tile_registers, depth = tile(spec).phases, _tile_registers(spec), spec.sizes["k"]
    for tile_m, tile_n in itertools.product((128, 256, 64), (256, 128, 64, 32)):
        consumers = min(tile_m // MMA_ROWS, 2)
        per_column = len(phase.dots) * tile_m / (consumers * WARPGROUP * WARP)
        if per_column * tile_n > _ACCUMULATOR_REGISTERS or (spec.grouped and tile_n != GROUP):
            continue
        stage = (len(phase.lhs) * tile_m + len(phase.rhs) * tile_n) * _TILE_K * 2
        stages = max(min(card.shared_memory // stage, _MOST_STAGES), 2)
        piece = 32 * MMA_ROWS * consumers // tile_m
        spare = int(tile_registers / per_column) - tile_n
        deferred = min(spare // piece * piece, tile_n) if depth <= _LONGEST_DEFERRING else 0
        if len(spec.reduced) > _MOST_DEFERRED_FOLDS and consumers > 1:
            deferred = 0
        if not spec.stored:  # Each piece ends in shuffles, and none needs staging.
            piece, deferred = min(tile_n, 4 * piece), 0
        band = 32 if 32 * tile_m * depth * 2 <= _BAND_BYTES else 16
        p = MatmulParameters(
            tile_m, tile_n, _TILE_K, stages, consumers, WARPGROUP, piece, band, deferred=deferred
        )
        yield _with_room_for_matrices(spec, p, stage, card)


def _with_room_for_matrices(
    spec: MatmulSpec, p: BlockLevelParameters, stage: int, card: Card
) -> BlockLevelParameters:
    """An epilogue that reads whole tiles gains more from wide pieces than a stage is worth.

    That was measured for one product. A gate's two ran slower with a stage less.
    """
    if not (matrices := _matrices(spec)) or len(tile(spec).phases[0].dots) > 1:
        return p
    stages = max(p.stages - 1, min(p.stages, 3))
    stored = max((y.dtype.itemsize for y in spec.stored), default=0)
    per_column = p.tile_m * (_OPERAND_STAGES * sum(matrices) + STAGING_SLOTS * stored)
    room = (card.shared_memory - stages * stage) // per_column
    widest = min(p.tile_n, 64 * MMA_ROWS * p.consumers // p.tile_m)
    piece = max((x for x in (32, 64) if x <= min(room, widest)), default=16)
    slots = _OPERAND_STAGES if piece <= room else 2
    return dataclasses.replace(p, stages=stages, piece=piece, deferred=0, operand_stages=slots)


def _matrices(spec: KernelSpec) -> list[int]:
    """An element's bytes, for each whole tile that the expression reads."""
    loads = spec.expression.of_type(Load).items()
    return [x.dtype.itemsize for i, x in loads if roofline.is_per_element(spec, spec.expression, i)]


def _tile_registers(spec: MatmulSpec) -> int:
    """Of a consumer thread's registers, those that the epilogue can leave to products."""
    slots, loads = cost.epilogue_slots(spec), len(spec.expression.of_type(Load))
    if slots <= 18 and not loads:
        return 224
    return 192 if slots + 8 * loads <= 32 else _ACCUMULATOR_REGISTERS
