"""The block-level parameters that suit a kernel, one set for each tile."""

import dataclasses
import itertools
from collections.abc import Iterator

from xla_ws.emitters.attention import backward, split_operands
from xla_ws.emitters.attention import forward as attention
from xla_ws.emitters.attention.kv_loop import Layout, padded
from xla_ws.emitters.matmul.tiling import Counts, tile
from xla_ws.emitters.parameters import MMA_ROWS, MOST_BAND, WARPGROUP, BlockLevelParameters
from xla_ws.emitters.passes.shared_memory import STAGING_SLOTS
from xla_ws.fusion import split
from xla_ws.fusion.attention.backward import AttentionBackward
from xla_ws.fusion.attention.forward import Attention
from xla_ws.fusion.ir.expression import Contraction, Load
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.matmul.matcher import GROUP, Matmul
from xla_ws.fusion.spec import Fusion, Work
from xla_ws.launch import cost, roofline
from xla_ws.launch.config import WARP
from xla_ws.targets.cards import Card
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


def legal_parameters(work: Work, card: Card) -> Iterator[BlockLevelParameters]:
    if isinstance(work, Attention):
        return _attention_parameters(work, card)
    if isinstance(work, AttentionBackward):
        return _backward_parameters(work, card)
    assert isinstance(work, Matmul)
    return _matmul_parameters(work, card) if work.products else _pass_parameters()


def split_parameters(fusion: Fusion, card: Card) -> Iterator[BlockLevelParameters]:
    """Each tile that leaves multiprocessors idle, with the splits that put them to work."""
    if isinstance(fusion.work, Attention):
        return _split_attention_parameters(fusion, fusion.work, card)
    return _split_matmul_parameters(fusion, card)


def _split_matmul_parameters(fusion: Fusion, card: Card) -> Iterator[BlockLevelParameters]:
    for parts in (2**n for n in range(1, 8)):
        if fusion.work.sizes["k"] >= parts * _SHORTEST_PART and split.allows(fusion, parts):
            work = split.split(fusion, parts).work
            assert isinstance(work, Matmul)
            for p in _matmul_parameters(work, card):
                if Counts.of(tile(work), p).tiles <= card.multiprocessors:
                    yield dataclasses.replace(p, split_k=parts)


def _split_attention_parameters(
    fusion: Fusion, work: Attention, card: Card
) -> Iterator[BlockLevelParameters]:
    for p in _attention_parameters(work, card):
        room = card.multiprocessors // attention.layout(work).tiles(p.tile_m)
        most = min(room, extent(work.columns) // _SHORTEST_PART)
        for parts in (most, most // 2):
            if parts > 1 and split.allows(fusion, parts):
                yield dataclasses.replace(p, split_k=parts)


def _attention_parameters(work: Attention, card: Card) -> Iterator[BlockLevelParameters]:
    """A thread holds the output, a tile of scores, and the last tile's weights in 16 bits.

    Beside the widest output, there are no registers left for a loop over tiles.
    """
    depth, width = padded(work.contracted), padded(work.features)
    is_light = width <= 128 and cost.epilogue_slots(work) <= 12
    splits_tile = work.contraction and split_operands.splits_tile(
        work.contraction, work.operand_type
    )
    takes_wide_tiles = is_light and not (splits_tile and width > 64)
    held = depth * (2 if work.products[0].lhs.is_split else 1)
    for consumers, tile_n in itertools.product((2, 1), (128, 64, 32)[not takes_wide_tiles :]):
        yield BlockLevelParameters(
            consumers * MMA_ROWS,
            tile_n,
            depth,
            stages=4 if max(depth, width) < _LONG_MMA and not _matrices(work) else 2,
            consumers=consumers,
            piece=min(tile_n, width, 64),
            band=_band_of_heads(attention.layout(work), consumers * MMA_ROWS, card),
            persistent=width <= 128,
            alternate=depth >= _LONG_MMA,
            resident=is_light and held <= 128,
        )


def _backward_parameters(work: AttentionBackward, card: Card) -> Iterator[BlockLevelParameters]:
    """A thread holds the sums over the columns, and a tile of each product."""
    contractions = work.expression.of_type(Contraction).values()
    across = [padded(x.along) for x in contractions if set(x.over) & set(work.rows)]
    kept = sum(padded(x.along) for x in contractions) - sum(across)
    depth, depths = padded(work.contracted), [padded(x.over) for x in work.products]
    for consumers, tile_n in itertools.product((2, 1), (128, 64, 32)):
        tile_m = consumers * MMA_ROWS
        registers = (kept + len(depths) * tile_n) // 2
        operands = 2 * sum(depths) * (tile_m + 2 * tile_n)
        fits = registers <= _BACKWARD_REGISTERS and operands < 0.9 * card.shared_memory
        is_last_resort = consumers * tile_n <= 64
        if (fits or is_last_resort) and all(max(tile_n, width) >= tile_m for width in across):
            piece, band = min(tile_n, 64), _band_of_heads(backward.layout(work), tile_m, card)
            yield BlockLevelParameters(
                tile_m, tile_n, depth, 2, consumers, piece=piece, band=band, persistent=False
            )


def _band_of_heads(plan: Layout, tile_m: int, card: Card) -> int:
    bands = max(int(plan.tiles(tile_m) / (_BAND_WAVES * card.multiprocessors)), 1)
    return min(ceil_div(extent(plan.outer), bands), MOST_BAND)


def _pass_parameters() -> Iterator[BlockLevelParameters]:
    """With no product, only wide pieces keep enough bytes in flight."""
    yield BlockLevelParameters(2 * MMA_ROWS, 256, stages=2, warps=2 * WARPGROUP, piece=128, band=1)


def _matmul_parameters(work: Matmul, card: Card) -> Iterator[BlockLevelParameters]:
    """Largest tile first, each with as many stages as its operands alone leave room for."""
    (phase, *_), tile_registers, depth = tile(work).phases, _tile_registers(work), work.sizes["k"]
    for tile_m, tile_n in itertools.product((128, 256, 64), (256, 128, 64, 32)):
        consumers = min(tile_m // MMA_ROWS, 2)
        per_column = len(phase.products) * tile_m / (consumers * WARPGROUP * WARP)
        if per_column * tile_n > _ACCUMULATOR_REGISTERS or (work.grouped and tile_n != GROUP):
            continue
        stage = (len(phase.lhs) * tile_m + len(phase.rhs) * tile_n) * _TILE_K * 2
        stages = max(min(card.shared_memory // stage, _MOST_STAGES), 2)
        piece = 32 * MMA_ROWS * consumers // tile_m
        spare = int(tile_registers / per_column) - tile_n
        deferred = min(spare // piece * piece, tile_n) if depth <= _LONGEST_DEFERRING else 0
        if len(work.folded) > _MOST_DEFERRED_FOLDS and consumers > 1:
            deferred = 0
        if not work.stored:  # Each piece ends in shuffles, and none needs staging.
            piece, deferred = min(tile_n, 4 * piece), 0
        band = 32 if 32 * tile_m * depth * 2 <= _BAND_BYTES else 16
        p = BlockLevelParameters(
            tile_m, tile_n, _TILE_K, stages, consumers, WARPGROUP, piece, deferred, band
        )
        yield _with_room_for_matrices(work, p, stage, card)


def _with_room_for_matrices(
    work: Matmul, p: BlockLevelParameters, stage: int, card: Card
) -> BlockLevelParameters:
    """An epilogue that reads whole tiles gains more from wide pieces than a stage is worth.

    That was measured for one product. A gate's two ran slower with a stage less.
    """
    if not (matrices := _matrices(work)) or len(tile(work).phases[0].products) > 1:
        return p
    stages = max(p.stages - 1, min(p.stages, 3))
    stored = max((y.dtype.itemsize for y in work.stored), default=0)
    per_column = p.tile_m * (_OPERAND_STAGES * sum(matrices) + STAGING_SLOTS * stored)
    room = (card.shared_memory - stages * stage) // per_column
    widest = min(p.tile_n, 64 * MMA_ROWS * p.consumers // p.tile_m)
    piece = max((x for x in (32, 64) if x <= min(room, widest)), default=16)
    slots = _OPERAND_STAGES if piece <= room else 2
    return dataclasses.replace(p, stages=stages, piece=piece, deferred=0, operand_stages=slots)


def _matrices(work: Work) -> list[int]:
    """An element's bytes, for each whole tile that the expression reads."""
    loads = work.expression.of_type(Load).items()
    return [x.dtype.itemsize for i, x in loads if roofline.is_per_element(work, work.expression, i)]


def _tile_registers(work: Matmul) -> int:
    """Of a consumer thread's registers, those that the epilogue can leave to products."""
    slots, loads = cost.epilogue_slots(work), len(work.expression.of_type(Load))
    if slots <= 18 and not loads:
        return 224
    return 192 if slots + 8 * loads <= 32 else _ACCUMULATOR_REGISTERS
