"""Tiles of keys or values that have a prologue: pages, or a cache in 8 bits with its scales.

TMA brings what is stored. If that is not yet the MMA's operand, the consumer decodes it into a
second buffer.
"""

import math

from xla_ws.dtypes import DType
from xla_ws.emitters.attention.tiling import along_features
from xla_ws.emitters.ir.program import Block, Write
from xla_ws.emitters.ir.terms import Buffer, Fragment, Value, Var, Window, all_of
from xla_ws.emitters.parts import pointwise, prologue
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.prologue import PrologueEvaluator, SourceTile
from xla_ws.emitters.parts.tile import Tile
from xla_ws.errors import Reason
from xla_ws.fusion.attention.spec import AttentionSpec
from xla_ws.fusion.ir.indexing import Axes, extent
from xla_ws.fusion.ir.instructions import Load
from xla_ws.targets.cards import ALIGNMENT
from xla_ws.targets.limits import MAX_HEAD_DIMENSION, SHORTEST_PAGE


def obstacle(spec: AttentionSpec) -> Reason | None:
    for operand, features in zip(spec.cache, (spec.contracted, spec.features), strict=False):
        if operand.prologue and not _is_readable(operand, spec.columns, features):
            return Reason("cache-layout", "a kernel cannot read its cache where it lies")
    return None


def _is_readable(operand: Load, keys: Axes, features: Axes) -> bool:
    source = operand.source
    placed, page = prologue.placement_of(source, keys, features), _page(source, keys)
    shared = prologue.constant_along(source, features)
    if placed is None or prologue.innermost_run(source, features) + shared != features:
        return False
    if prologue.constant_along(source, keys) or extent(shared).bit_count() > 1:
        return False
    if page is not None and (placed.transposed or page % SHORTEST_PAGE):
        return False
    row = along_features(features).size // extent(shared) * source.dtype.itemsize
    return not operand.is_computed or (extent(features) <= MAX_HEAD_DIMENSION and row >= ALIGNMENT)


def _page(source: Load, keys: Axes) -> int | None:
    """How many keys lie together in memory, unless all do."""
    run = prologue.innermost_run(source, keys)
    return None if run == keys else extent(run)


def loaded(
    name: str, operand: Load, arguments: Arguments, tile: Tile, dtype: DType
) -> tuple[Block, Window]:
    """The statements that bring a tile to shared memory, and its window there."""
    source, keys = operand.source, tile.rows
    pieces = keys.size // math.gcd(_page(source, keys.axes) or keys.size, keys.size)
    if not operand.is_computed:
        stored = SourceTile(name, source, arguments, tile, pieces)
        return stored.copies, stored.window

    stored = SourceTile(f"stored_{name}", source, arguments, tile, pieces)
    fragment = Fragment.by_rows(keys.size, tile.columns.size)
    values: dict[Load, Value] = {source: stored.read(fragment)}
    fetches: Block = ()
    for n, load in enumerate(x for x in operand.sources if x != source):
        values[load] = variable = Var(f"{name}_load{n}")
        fetches += prologue.fetched(load, variable, arguments, tile, fragment)
    decoding, window = _decoded(name, operand, values, arguments, tile, dtype)
    return (*fetches, *stored.copies, *decoding), window


def by_threads(
    name: str, operand: Load, arguments: Arguments, tile: Tile, dtype: DType
) -> tuple[Block, Window]:
    """As `loaded`, with no help from the producer. It is slow."""
    return _decoded(name, operand, {}, arguments, tile, dtype)


def _decoded(
    name: str,
    operand: Load,
    values: dict[Load, Value],
    arguments: Arguments,
    tile: Tile,
    dtype: DType,
) -> tuple[Block, Window]:
    """Past an edge a prologue need not give zeros, or anything finite."""
    shape = tile.rows.size, tile.columns.size
    vector = Fragment.by_rows(*shape).vector
    evaluator = PrologueEvaluator(operand, values, arguments, tile, f"{name}_", vector)
    in_bounds = all_of(evaluator.tile.rows.in_bounds, evaluator.tile.columns.in_bounds)
    value = evaluator.whole(evaluator.result_for(dtype), in_bounds)
    window = Buffer(name, dtype, shape).whole
    return (*evaluator.statements, Write(window, pointwise.narrowed_in_pairs(value, dtype))), window
