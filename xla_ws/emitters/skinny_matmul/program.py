"""The tile program of a skinny matmul.

    take the statistics of the activations
    for each branch:
        for each of this CTA's items, which is one part of the sum of one block:
            run the main loop, and store the accumulators to a workspace
            if it is the last part: load the parts, add them and run the epilogue

The accumulators pass through the workspace, which stays in L2, even if the sum is whole. So the
epilogue can pick their columns in any order, and its threads store along the rows.
"""

from xla_ws import dtypes
from xla_ws.dtypes import F32, I64
from xla_ws.emitters.ir.program import Block, Let, Loop, Program, Put
from xla_ws.emitters.ir.terms import Arange, Value, Var, all_of, call
from xla_ws.emitters.parts import fixup, placement
from xla_ws.emitters.parts.addressing import delinearize, linearize
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.fixup import ThreadEpilogue
from xla_ws.emitters.parts.scheduler import CTA, persistent_grid
from xla_ws.emitters.parts.tile import Side, Tile
from xla_ws.emitters.skinny_matmul.activations import Activations
from xla_ws.emitters.skinny_matmul.main_loop import MainLoop
from xla_ws.emitters.skinny_matmul.parameters import SkinnyParameters
from xla_ws.emitters.skinny_matmul.statistics import RowStatistics
from xla_ws.emitters.skinny_matmul.steps import Steps
from xla_ws.emitters.skinny_matmul.tiling import Blocks, tiling_of
from xla_ws.fusion.ir.indexing import Axis, extent
from xla_ws.fusion.ir.instructions import ArgMax, Dot, Id
from xla_ws.fusion.skinny_matmul.spec import SkinnySpec
from xla_ws.fusion.spec import Result
from xla_ws.utils.integers import ceil_div

_ITEM, _PART, _BLOCK, _ROW = Var("item"), Var("part"), Var("block"), Var("row")
_COLUMN, _TILE, _CHUNK = Var("first_column"), Var("tile"), Var("chunk")


def emit(spec: SkinnySpec, p: SkinnyParameters, sms: int) -> tuple[Program, Arguments]:
    emitter = _Emitter(spec, p, sms)
    body = emitter.body()
    return Program(spec.kind, emitter.arguments.in_order, body, emitter.grid), emitter.arguments


class _Emitter:
    def __init__(self, spec: SkinnySpec, p: SkinnyParameters, sms: int) -> None:
        self._spec, self._p, self._tiling = spec, p, tiling_of(spec, p.tile_m)
        self.arguments = Arguments()
        height = p.rows_for(extent(spec.rows))
        self._row_tiles = ceil_div(extent(spec.rows), height)
        self._rows = Side(spec.rows, _ROW if self._row_tiles > 1 else 0, height, Var("rows"))
        self._statistics = RowStatistics(spec, self.arguments, height, p.tile_k)
        self._for_all_items: Block = ()

        tiles = self._row_tiles * sum(blocks.count for blocks in self._tiling.blocks)
        self.grid = persistent_grid(tiles * spec.parts, sms)
        self._pitch = self._tiling.most_panels * self._tiling.width
        """The columns of a row in the workspace, where an item's panels lie side by side."""
        self._slot_size = self._pitch * min(self._rows.size, extent(spec.rows))
        slots = tiles * spec.parts if spec.parts > 1 else self.grid
        self._sums = self.arguments.workspace("sums", F32, slots * self._slot_size)
        self._counter: Value | None = None
        if spec.parts > 1:
            self._counter = self.arguments.workspace("counters", I64, tiles) + _TILE

    def body(self) -> Block:
        loops, first_tile = [], 0
        for number, blocks in enumerate(self._tiling.blocks):
            loops.append(self._over_items(blocks, first_tile, f"b{number}_" if number else ""))
            first_tile += blocks.count * self._row_tiles
        return (*self._statistics.statements, *self._for_all_items, *loops)

    def _over_items(self, blocks: Blocks, first_tile: int, prefix: str) -> Loop:
        """The CTAs take the items of all branches in turn. Neighbours read the same rows."""
        parts, tiles = self._spec.parts, blocks.count * self._row_tiles
        sizes = {"part": parts, "block": blocks.count, "row_tile": self._row_tiles}
        axes = tuple(Axis(name, 1, size) for name, size in sizes.items())
        part, block, row_tile = delinearize(_ITEM, axes).values()
        positions = {blocks.branch.columns: _BLOCK * blocks.positions}
        locate = (
            Let(_PART, part),
            Let(_BLOCK, block),
            Let(_ROW, row_tile * self._rows.size),
            Let(_TILE, first_tile + _ITEM % tiles),
            Let(_COLUMN, linearize(blocks.column, positions)),
        )
        loop = self._main_loop(blocks, prefix)
        stores, epilogue = self._store_sums(loop), self._epilogue(blocks, prefix)
        if self._counter is None:
            self._for_all_items = loop.activations.before
            work = (*loop.statements, fixup.BARRIER, *stores, fixup.BARRIER, *epilogue)
        else:
            finish = fixup.if_last(self._counter, parts, epilogue)
            start = (*loop.activations.before, fixup.start(self._counter))
            work = (*start, *loop.statements, *stores, *finish)
        shift = -first_tile * parts % self.grid
        first = (CTA + shift) % self.grid if shift else CTA
        return Loop(_ITEM, first, tiles * parts, self.grid, (*locate, *work))

    def _main_loop(self, blocks: Blocks, prefix: str) -> MainLoop:
        spec, tiling = self._spec, self._tiling
        steps = tiling.depth.steps(self._p.tile_k)
        own: tuple[Value, Value] = 0, steps
        if spec.parts > 1:
            own = _PART * steps // spec.parts, (_PART + 1) * steps // spec.parts
        taken = Steps(tiling.depth, self._p.tile_k, *own)
        activations = Activations(
            spec, self._p, self.arguments, self._statistics, self._rows, taken
        )
        loop = MainLoop(activations, tiling, prefix)
        dots = spec.expression.of_type(Dot)
        for panel in tiling.panels(blocks):
            loop.multiply(dots[panel.dot], tiling.weights[panel.dot], _COLUMN + panel.offset)
        return loop

    def _slot(self, part: Value) -> Value:
        number = CTA if self._counter is None else _TILE * self._spec.parts + part
        return self._sums + number * self._slot_size

    def _store_sums(self, loop: MainLoop) -> Block:
        tiling, rows = self._tiling, extent(self._spec.rows)
        word, row = Arange(loop.fragment, 0), Arange(loop.fragment, 1)
        first = self._slot(_PART) + (row * self._pitch + word * tiling.lanes)
        mask = call("{0} < {1}", row, rows) if rows < self._rows.size else None
        return tuple(
            Put(first + (x.panel * tiling.width + x.lane), x.variable, mask)
            for x in loop.accumulators
        )

    def _epilogue(self, blocks: Blocks, prefix: str) -> Block:
        spec, branch = self._spec, blocks.branch
        width = 2 ** (blocks.positions - 1).bit_length()
        height = fixup.rows_at_a_time(self._rows.size, width, len(branch.picks) * spec.parts)
        start, end = _BLOCK * blocks.positions, None
        if width > blocks.positions:
            end = call("gl.minimum({0}, {1})", start + blocks.positions, extent(branch.columns))
        rows = Side(branch.rows, _ROW + _CHUNK, height, Var(f"{prefix}rows"))
        columns = Side(branch.columns, start, width, Var(f"{prefix}columns"), end)
        tile = Tile({}, rows, columns)
        epilogue = ThreadEpilogue(spec.expression, self.arguments, tile, f"{prefix}v")
        for i in branch.picks:
            epilogue.bind(i, self._picked(i, blocks, epilogue))
        for y in (spec.results[n] for n in branch.outputs):
            self._store(y, blocks, epilogue)
        stop = min(self._rows.size, extent(spec.rows))
        return (Loop(_CHUNK, 0, stop, height, epilogue.statements, note="The epilogue."),)

    def _picked(self, i: Id, blocks: Blocks, epilogue: ThreadEpilogue) -> Value:
        """The sum of a pick's parts, in order. The sums are [tile, part, row, panel, column]."""
        window = blocks.windows[i]
        first = self._tiling.panels(blocks).index(window) * self._tiling.width
        first += self._spec.picks[i].column.offset - window.offset
        row, position = _CHUNK + Arange(epilogue.fragment, 0), Arange(epilogue.fragment, 1)
        column = linearize(blocks.column, {blocks.branch.columns: position})
        offset = row * self._pitch + column + first
        in_slot = call("{0} < {1}", row, self._slot_size // self._pitch)
        mask = all_of(in_slot, epilogue.tile.columns.in_bounds)
        parts = range(self._spec.parts)
        return sum((fixup.from_workspace(self._slot(n) + offset, mask) for n in parts), 0)

    def _store(self, y: Result, blocks: Blocks, epilogue: ThreadEpilogue) -> None:
        instruction = self._spec.expression[y.id]
        if isinstance(instruction, ArgMax):
            self._store_argmax(y, instruction, blocks, epilogue)
        elif update := self._spec.update_of(y.output):
            pointer = self.arguments.output_pointer(y, overwrites=update.input)
            epilogue.store(y, pointer, update.lookups, update.skips)
        else:
            epilogue.store(y, self.arguments.output_pointer(y))

    def _store_argmax(
        self, y: Result, argmax: ArgMax, blocks: Blocks, epilogue: ThreadEpilogue
    ) -> None:
        """Each block gives its best, and XLA takes the best of those."""
        rows, columns = epilogue.tile.rows, epilogue.tile.columns
        block = (Axis("block", 1, blocks.count),)
        placed = placement.of_row_parts(block, rows.axes)
        pointer = self.arguments.output_pointer(y, placed, dtypes.I64)
        in_bounds = call("True") if columns.in_bounds is None else columns.in_bounds
        best = call("row_argmax({0}, {1}, {2})", *map(epilogue.value, argmax.args), in_bounds)
        address = pointer + _BLOCK * extent(rows.axes) + rows.indices
        epilogue.put(address, best, rows.in_bounds)
