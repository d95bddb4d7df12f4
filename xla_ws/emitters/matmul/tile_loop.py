"""The persistent loop over a matmul's tiles, around an epilogue that an emitter supplies.

    for tile in range(cta, tiles, grid):
        acc = 0
        for k in range(steps):
            acc += lhs[row, k] @ rhs[k, column]
        for subtile in range(subtiles):
            epilogue(acc[subtile])

The tensor cores would idle through the epilogue. So its last subtiles can be deferred: they wait in
registers, and run one to a step under the first MMAs of the CTA's next tile.

With no dot there is no main loop, and the epilogue is a pass over memory.
"""

from xla_ws.dtypes import F32
from xla_ws.emitters.hopper.register_tiles import split_columns, subtile_of
from xla_ws.emitters.ir.program import Block, If, Let, Loop, MmaWait, Program, Put, substitute
from xla_ws.emitters.ir.terms import Arange, Fragment, Value, Var, Zeros, call
from xla_ws.emitters.matmul import main_loop, tiling
from xla_ws.emitters.matmul.main_loop import K
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.parts import placement, pointwise
from xla_ws.emitters.parts.addressing import delinearize, linearize
from xla_ws.emitters.parts.arguments import SCALES, Arguments
from xla_ws.emitters.parts.epilogue import Epilogue, put_rows
from xla_ws.emitters.parts.evaluator import SUBTILE, Evaluator
from xla_ws.emitters.parts.scheduler import CTA, persistent_grid, swizzled
from xla_ws.emitters.parts.tile import Side, Tile
from xla_ws.fusion.ir.indexing import Axes, row_major
from xla_ws.fusion.ir.instructions import Constant, Id
from xla_ws.fusion.matmul.spec import MatmulSpec, groups_of
from xla_ws.fusion.spec import Result

_TILE, _ROW, _COLUMN = Var("tile"), Var("row"), Var("column")
_UNIT, TWO_OVER_LIMIT = Var("unit"), Var("two_over_limit")
"""The `scales` of a kernel in scaled f16: what its product counts in, and one for `RangeCheck`."""


class TileLoop:
    """An emitter makes an `Epilogue` on `epilogue_tile`, binds its dots and asks for `program`."""

    def __init__(self, spec: MatmulSpec, p: MatmulParameters, sms: int) -> None:
        self.arguments, self.tiling = Arguments(), tiling.tiling_of(spec)
        self._spec, self._p = spec, p
        self._counts = tiling.Counts.of(self.tiling, p)
        self._grid = persistent_grid(self._counts.tiles, sms)
        self._deferred = self._counts.deferred_subtiles(p, sms)

        self._batch: dict[Axes, Var] = {
            (axis,): Var(f"batch{n}") for n, axis in enumerate(self.tiling.outer)
        }
        self._coordinates = (_ROW, _COLUMN, *self._batch.values())
        tile = self._tile_at(_ROW, _COLUMN, self._batch)
        phases = self.tiling.phases
        self._steps = [main_loop.step(x, p, self.arguments, tile) for x in phases]
        self._accumulators = main_loop.accumulators(phases[0], p) if phases else {}

        self.epilogue_tile = tile
        """A deferred epilogue is a tile behind the main loop, so it has coordinates of its own."""
        if self._deferred:
            batch = {axes: _for_epilogue(variable) for axes, variable in self._batch.items()}
            self.epilogue_tile = self._tile_at(_for_epilogue(_ROW), _for_epilogue(_COLUMN), batch)

    @property
    def in_bounds(self) -> Value | None:
        """Which columns of the current subtile are short of the edge."""
        local = SUBTILE * self._p.piece + Arange(Fragment(self._p.tile_m, self._p.piece), 1)
        return self.epilogue_tile.columns.in_bounds_at(local)

    def bind_dots(self, evaluator: Evaluator) -> None:
        # The later terms of a sum of dots are in the first one's accumulator. Each of them counts
        # as -0.0, whose addition compiles to nothing.
        for phase in self.tiling.phases[1:]:
            for i in phase.dots:
                evaluator.bind(i, pointwise.constant(Constant("-0.0", F32)))
        for i, product in self.products(evaluator).items():
            evaluator.bind(i, product * _UNIT if self._spec.is_scaled else product)

    def products(self, evaluator: Evaluator) -> dict[Id, Value]:
        """The current subtile of each dot, as its MMAs leave it."""
        return {
            i: subtile_of(_subtiles(acc), SUBTILE + n * evaluator.subtiles, evaluator.fragment)
            for acc, dots in self._accumulators.items()
            for n, i in enumerate(dots)
        }

    def store_partial(self, tile: Tile, result: Result, value: Value) -> Put:
        """Stores one tile's part of a reduction along the columns. XLA merges the parts."""
        rows, columns = tile.rows, tile.columns
        column_tile = groups_of(columns.axes, columns.size)
        parts = (column_tile, *self.tiling.outer)
        pointer = self.arguments.output_pointer(result, placement.of_row_parts(parts, rows.axes))
        at = {**tile.outer, (column_tile,): columns.start // columns.size, rows.axes: rows.indices}
        return put_rows(pointer + linearize(row_major(parts + rows.axes), at), value, rows)

    def program(
        self,
        epilogue: Epilogue,
        start: Block,
        finish: Block,
        first_pass: Block = (),
        placeholders: Block = (),
        store_if: Value | None = None,
        run_if: Value | None = None,
    ) -> Program:
        """For each tile, `start` comes before the main loop and `finish` after the last subtile.

        A `first_pass` comes before the first subtile. If the subtiles read variables that it sets,
        `placeholders` give those a value of the same type, for a loop that carries them. With
        `store_if` only some tiles are stored, and with `run_if` only some are computed at all.
        Those two need a kernel that defers nothing.
        """
        immediate = range(epilogue.subtiles - self._deferred)
        deferred = range(immediate.stop, epilogue.subtiles)
        stores = epilogue.run(immediate, store_if=store_if)
        multiply_and_store = (*start, *self._main_loops(), *first_pass, *stores)
        if not deferred:
            body: Block = (self._over_tiles((*multiply_and_store, *finish), run_if),)
        else:
            # The first tile runs the deferred subtiles too, on these values, and stores nothing.
            no_tile = (Let(_for_epilogue(x), 0) for x in self._coordinates)
            before = (*no_tile, *start, *self._clear(), *self._split(), *placeholders)
            catch_up = self._finish_previous_tile(epilogue, deferred, finish)
            tiles = self._over_tiles((*catch_up, *multiply_and_store))
            after = epilogue.run(deferred, note="The last tile's deferred subtiles.")
            body = (*before, tiles, *after, *finish)
        if self._spec.is_scaled:
            scales = self.arguments.table(SCALES, F32)
            variables = enumerate((_UNIT, TWO_OVER_LIMIT))
            body = (*(Let(x, call("gl.load({0})", scales + n)) for n, x in variables), *body)
        return Program(self._spec.kind, self.arguments.in_order, body, self._grid)

    def _over_tiles(self, one_tile: Block, run_if: Value | None = None) -> Loop:
        work = (*self._clear(), *one_tile)
        body = (*self._locate_tile(), *(work if run_if is None else [If(run_if, work)]))
        return Loop(_TILE, CTA, self._counts.tiles, self._grid, body)

    def _locate_tile(self) -> Block:
        counts, p = self._counts, self._p
        per_matrix = counts.m * counts.n
        batch = delinearize(_TILE // per_matrix, self.tiling.outer)
        in_matrix = _TILE % per_matrix if batch else _TILE
        swizzling, row, column = swizzled(in_matrix, counts.m, counts.n, p.band)
        return (
            *(Let(self._batch[axes], position) for axes, position in batch.items()),
            *swizzling,
            Let(_ROW, row * p.tile_m),
            Let(_COLUMN, column * p.tile_n),
        )

    def _finish_previous_tile(self, epilogue: Epilogue, deferred: range, finish: Block) -> Block:
        """Runs each deferred subtile under one of this tile's first steps."""
        has_previous = call("{0} > {1}", _TILE, CTA)
        step = substitute(self._steps[0], {K: SUBTILE - deferred.start})
        note = "The previous tile's deferred subtiles run under this tile's first MMAs."
        statements = epilogue.run(deferred, before_each=step, store_if=has_previous, note=note)
        if finish:
            statements += (If(has_previous, finish),)
        return (*statements, *(Let(_for_epilogue(x), x) for x in self._coordinates))

    def _main_loops(self) -> Block:
        """Every step that no deferred subtile has taken. It leaves the accumulators in subtiles."""
        if not self._steps:
            return ()
        first_steps = [self._deferred if n == 0 else 0 for n in range(len(self._steps))]
        loops = (
            Loop(K, first_steps[n], self._counts.steps[n], 1, step, note="The main loop.")
            for n, step in enumerate(self._steps)
        )
        return (*loops, MmaWait(0, tuple(self._accumulators)), *self._split())

    def _clear(self) -> Block:
        return tuple(
            Let(acc, Zeros(Fragment(self._p.tile_m, self._p.tile_n * len(dots))))
            for acc, dots in self._accumulators.items()
        )

    def _split(self) -> Block:
        per_dot = self._p.tile_n // self._p.piece
        return tuple(
            Let(_subtiles(acc), split_columns(acc, per_dot * len(dots)))
            for acc, dots in self._accumulators.items()
        )

    def _tile_at(self, row: Var, column: Var, batch: dict[Axes, Var]) -> Tile:
        rows = Side(self.tiling.m, row, self._p.tile_m, Var("rows"))
        columns = Side(self.tiling.n, column, self._p.tile_n, Var("columns"))
        return Tile(batch, rows, columns)


def _for_epilogue(coordinate: Var) -> Var:
    return Var(f"epilogue_{coordinate.name}")


def _subtiles(acc: Var) -> Var:
    return Var(f"{acc.name}_subtiles")
