"""The fix-up of attention whose keys are shared out: the last CTA merges all the softmaxes."""

import math

from xla_ws.dtypes import F32, I64
from xla_ws.emitters.attention.kv_loop import KvLoop
from xla_ws.emitters.attention.scheduler import ROW, ROW_TILE
from xla_ws.emitters.attention.tiling import along_features
from xla_ws.emitters.ir.program import Block, Loop
from xla_ws.emitters.ir.terms import Var, all_of
from xla_ws.emitters.parts import fixup
from xla_ws.emitters.parts.addressing import linearize
from xla_ws.emitters.parts.fixup import ThreadEpilogue
from xla_ws.emitters.parts.tile import Side, Tile
from xla_ws.fusion.attention.spec import AttentionSpec
from xla_ws.fusion.ir.indexing import extent, row_major
from xla_ws.fusion.ir.instructions import Load

_CHUNK = Var("chunk")


class Merge:
    """Each consumer counts itself in, and the very last merges the whole tile."""

    def __init__(self, spec: AttentionSpec, loop: KvLoop, consumers: int) -> None:
        self._spec, self._loop, self._consumers = spec, loop, consumers
        arguments, tiling = loop.arguments, loop.tiling
        self.partials = [
            arguments.workspace(f"partial{n}", F32, math.prod(y.shape))
            for n, y in enumerate(spec.outputs)
        ]
        heads = tuple(axis for axis in tiling.outer if axis not in spec.parts)
        row_tiles = tiling.row_tiles(loop.rows.size)
        counters = arguments.workspace("counters", I64, extent(heads) * row_tiles)
        self._counter = counters + (
            linearize(row_major(heads), loop.tile.outer) * row_tiles + ROW_TILE
        )
        self.start = fixup.start(self._counter)

    def finish(self) -> Block:
        spec, loop, merge = self._spec, self._loop, self._spec.delivered
        features, parts = along_features(spec.features, "merged_features"), extent(spec.parts)
        height = fixup.rows_at_a_time(loop.rows.size, features.size, parts)
        stop = min(loop.rows.size, extent(loop.rows.axes))
        height = min(height, max(2 ** (stop - 1).bit_length(), fixup.FEWEST_ROWS))
        rows = Side(loop.rows.axes, ROW + _CHUNK, height, Var("merged_rows"))
        if loop.rows.in_bounds is not None:
            rows = Side(rows.axes, rows.start, height, rows.indices, extent(rows.axes))
        epilogue = ThreadEpilogue(
            merge.expression, loop.arguments, Tile(loop.tile.outer, rows, features), "m"
        )
        for i, load in merge.expression.of_type(Load).items():
            if (number := load.input - len(spec.inputs)) >= 0:
                address = self.partials[number] + linearize(load.index, epilogue.tile.positions)
                mask = all_of(*(x.in_bounds for x in (rows, features) if x.is_in(load.index)))
                epilogue.bind(i, fixup.from_workspace(address, mask))
        for y in merge.results:
            epilogue.store(y, loop.arguments.output_pointer(y))
        chunks = Loop(_CHUNK, 0, stop, height, epilogue.statements, note="The merge.")
        return fixup.if_last(self._counter, parts * self._consumers, (chunks,))
