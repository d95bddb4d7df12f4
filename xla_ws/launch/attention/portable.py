"""Attention's tiles for the portable lowering."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from xla_ws.emitters import registers
from xla_ws.emitters.attention import forward
from xla_ws.emitters.attention.parameters import ForwardParameters
from xla_ws.emitters.attention.tiling import depth, padded
from xla_ws.fusion.attention.spec import AttentionSpec
from xla_ws.fusion.ir.indexing import extent
from xla_ws.launch import portable, roofline
from xla_ws.launch.attention import common
from xla_ws.launch.roofline import OPERAND_BYTES
from xla_ws.targets.cards import Card
from xla_ws.targets.mma import MMA_ROWS, WARPGROUP

_DECODING_STAGES = 4


def forward_tiles(spec: AttentionSpec, card: Card, is_light: bool) -> Iterator[ForwardParameters]:
    """If none fits, it gives the smallest for the passes to cut down."""
    tallest = max(2 * extent(forward.tiling_of(spec).m) - 1, MMA_ROWS)
    heights = (x for x in portable.ROWS_AND_WARPS if x[0] <= tallest)
    tiles = itertools.product(heights, (128, 64, 32))
    every = (_forward(spec, card, rows, columns, warps) for (rows, warps), columns in tiles)
    size = functools.partial(_shared_memory, spec)
    fitting = portable.fitting([p for p in every if _has_registers(spec, p, is_light)], size, card)
    for p in fitting or [_forward(spec, card, MMA_ROWS, 32, WARPGROUP)]:
        deepest = _DECODING_STAGES if spec.is_decoding else p.stages
        deeper = (dataclasses.replace(p, stages=n) for n in range(deepest, p.stages, -1))
        yield next((x for x in deeper if size(x) <= portable.shared_memory(p.warps, card)), p)


def _forward(
    spec: AttentionSpec, card: Card, tile_m: int, tile_n: int, warps: int
) -> ForwardParameters:
    return ForwardParameters(
        tile_m,
        tile_n,
        tile_k=padded(spec.contracted),
        stages=2,
        warps=warps,
        piece=min(padded(spec.features), 32),
        band=common.band_of_heads(spec, tile_m, card),
        persistent=False,
        warp_specialize=False,
    )


def _has_registers(spec: AttentionSpec, p: ForwardParameters, is_light: bool) -> bool:
    """A thread holds the output, a tile of scores, and what its arithmetic makes of those."""
    width = padded(spec.features)
    if any(x.is_computed for x in spec.cache):
        decoded = p.tile_n * max(padded(spec.contracted), width)
        if p.tile_m > MMA_ROWS or decoded > common.MOST_DECODED:
            return False
    parts = spec.chained_dot.tile_parts(spec.operand_type) if spec.chained_dot else 1
    columns = width * (2 if forward.adds_by_threads(spec) else 1)
    columns += p.tile_n * (2 * parts + (1 if is_light else 2)) // 2
    held = registers.for_tile(p.tile_m, columns, p.warpgroups)
    return held <= registers.TILES_BESIDE_MODERATE_ARITHMETIC


def _shared_memory(spec: AttentionSpec, p: ForwardParameters) -> int:
    (dot,) = spec.dots
    size = p.tile_m * depth(spec.contracted) * dot.lhs.parts * OPERAND_BYTES
    for load, features in zip(spec.cache, (spec.contracted, spec.features), strict=False):
        elements = p.tile_n * depth(features)
        if load.is_computed:
            size += int(elements * (p.stages * load.stored_itemsize + OPERAND_BYTES))
        else:
            size += elements * p.stages * load.parts * OPERAND_BYTES
    loaded = sum(x.dtype.itemsize for x in roofline.tile_loads(spec))
    return size + p.stages * p.tile_m * p.tile_n * loaded
