"""The persistent loop over a matmul's tiles, around an epilogue that an emitter supplies.

    for tile in range(cta, tiles, grid):
        acc = 0
        for k in range(steps):
            acc += lhs[row, k] @ rhs[k, column]
        for subtile in range(subtiles):
            epilogue(acc[subtile])

The tensor cores would idle through the epilogue. So its last subtiles can be deferred: they wait in
registers, and run one to a step under the first MMAs of the CTA's next tile. If they can wait
in 16 bits (see `packed`), there is room for them all.

With no dot there is no main loop, and the epilogue is a pass over memory.
"""

import functools
import operator
from collections.abc import Sequence

from xla_ws.dtypes import F32, I32
from xla_ws.emitters.ir.program import Block, If, Let, Loop, MmaWait, Program, Put, substitute
from xla_ws.emitters.ir.register_tiles import every_other, split_columns, subtile_of
from xla_ws.emitters.ir.terms import Arange, Fragment, Value, Var, Zeros, call
from xla_ws.emitters.matmul import main_loop, packed, promotion, tiling
from xla_ws.emitters.matmul.main_loop import K
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.scheduler import TILE, TileScheduler
from xla_ws.emitters.matmul.shifts import Shifts
from xla_ws.emitters.parts import placement, pointwise
from xla_ws.emitters.parts.addressing import linearize
from xla_ws.emitters.parts.arguments import SCALES, Arguments
from xla_ws.emitters.parts.epilogue import Epilogue, put_rows
from xla_ws.emitters.parts.evaluator import SUBTILE, Evaluator
from xla_ws.emitters.parts.scheduler import CTA
from xla_ws.emitters.parts.tile import Tile
from xla_ws.fusion.ir.indexing import Axes, row_major
from xla_ws.fusion.ir.instructions import Constant, Id
from xla_ws.fusion.matmul.spec import MatmulSpec, groups_of
from xla_ws.fusion.spec import Result

_UNIT, TWO_OVER_LIMIT, MAY_CANCEL = Var("unit"), Var("two_over_limit"), Var("may_cancel")
"""The `scales` of a kernel in scaled f16: what its product counts in, and two for `RangeCheck`."""


class TileLoop:
    """An emitter gets an `epilogue`, tells it what to store, and asks for `program`."""

    def __init__(
        self,
        spec: MatmulSpec,
        p: MatmulParameters,
        sms: int,
        scheduler_type: type[TileScheduler] = TileScheduler,
    ) -> None:
        self.arguments, self.tiling = Arguments(), tiling.tiling_of(spec)
        self._spec, self._p = spec, p
        self._scheduler = scheduler = scheduler_type(self.tiling, p, sms, self.arguments)
        self._deferred = scheduler.deferred

        phases = self.tiling.phases
        self._shifts = Shifts(phases, p, self.arguments, scheduler.tile(lambda x: x))
        self._steps = [
            main_loop.Step(phase, n, p, self.arguments, scheduler, self._shifts.variables)
            for n, phase in enumerate(phases)
        ]
        self._accumulators = main_loop.accumulators(phases[0], p) if phases else {}
        self._parts = {x: promotion.parts(x, phases[0], p) for x in self._accumulators}
        self._sum_type = phases[0].sum_type if phases else F32
        self._interleaved = phases[0].interleaved if phases else {}
        self._packed: packed.PackedTile | None = None
        if self._deferred and packed.waiting_values(spec):
            self._packed = packed.PackedTile(spec, p.tile_n // p.piece, self._deferred)

        named = _for_epilogue if self._deferred else lambda x: x
        self.epilogue_tile = scheduler.tile(named)
        """A deferred epilogue is a tile behind the main loop, so it has coordinates of its own."""
        self.recorded_tile = scheduler.recorded(named)

    @property
    def in_bounds(self) -> Value | None:
        """Which columns of the current subtile are short of the edge."""
        local = SUBTILE * self._p.piece + Arange(Fragment(self._p.tile_m, self._p.piece), 1)
        return self.epilogue_tile.columns.in_bounds_at(local)

    def epilogue(self, tile: Tile, prefix: str = "v") -> Epilogue:
        """One whose dots are bound. `tile` is the `epilogue_tile`, with any further positions."""
        is_rolled = self._packed is not None and self._packed.is_rolled
        expression, width = self._spec.expression, self._p.piece
        epilogue = Epilogue(expression, self.arguments, tile, width, prefix, is_rolled=is_rolled)
        if self._packed:
            self._packed.bind(epilogue)
        else:
            self._bind_dots(epilogue)
        return epilogue

    def _bind_dots(self, evaluator: Evaluator) -> None:
        # The later terms of a sum of dots are in the first one's accumulator. Each of them counts
        # as -0.0, whose addition compiles to nothing.
        for phase in self.tiling.phases[1:]:
            for i in phase.dots:
                zero = Constant("0", I32) if phase.dots[i].dtype == I32 else Constant("-0.0", F32)
                evaluator.bind(i, pointwise.constant(zero))
        for i, product in self.products(evaluator).items():
            if self._sum_type == I32 and self._spec.expression[i].dtype != I32:
                product = pointwise.converted(product, I32, F32)
            evaluator.bind(i, product * _UNIT if self._spec.is_scaled else product)

    def products(self, evaluator: Evaluator) -> dict[Id, Value]:
        """The current subtile of each dot, as its MMAs leave it."""
        if self._interleaved:
            (acc,) = self._accumulators
            both = call("{0}[{1}]", _subtiles(acc), SUBTILE)
            return {
                i: every_other(both, n, evaluator.fragment) for i, n in self._interleaved.items()
            }
        return {
            i: subtile_of(_subtiles(acc), SUBTILE + n * evaluator.subtiles, evaluator.fragment)
            for acc, dots in self._accumulators.items()
            for n, i in enumerate(dots)
        }

    def store_partial(self, tile: Tile, result: Result, value: Value) -> Put:
        """Stores one tile's part of a reduction along the columns. XLA merges the parts."""
        (put,) = self.store_partials(tile, result, (), [value])
        return put

    def store_partials(
        self, tile: Tile, result: Result, along: Axes, values: Sequence[Value]
    ) -> tuple[Put, ...]:
        """The same for a part that has one of `values` for each position `along` further axes."""
        rows, columns = tile.rows, tile.columns
        column_tile = groups_of(columns.axes, columns.size)
        parts = (*along, column_tile, *self.tiling.outer)
        pointer = self.arguments.output_pointer(result, placement.of_row_parts(parts, rows.axes))
        at = {**tile.outer, (column_tile,): columns.start // columns.size, rows.axes: rows.indices}
        index = row_major(parts + rows.axes)
        return tuple(
            put_rows(pointer + linearize(index, {**at, along: n}), value, rows)
            for n, value in enumerate(values)
        )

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
        multiply_and_store = (*start, *self._multiply(epilogue), *first_pass, *stores)
        if not deferred:
            body: Block = (self._over_tiles((*multiply_and_store, *finish), run_if),)
        else:
            # The first tile runs the deferred subtiles too, on these values, and stores nothing.
            no_tile = (Let(_for_epilogue(x), 0) for x in self._scheduler.coordinates)
            before = (*no_tile, *start, *self._no_subtiles(epilogue), *placeholders)
            catch_up = self._finish_previous_tile(epilogue, deferred, finish)
            tiles = self._over_tiles((*catch_up, *multiply_and_store))
            after = self._run(epilogue, deferred, (), None, "The last tile's deferred subtiles.")
            body = (*before, tiles, *after, *finish)
        if self._spec.is_scaled:
            scales = self.arguments.table(SCALES, F32)
            variables = enumerate((_UNIT, TWO_OVER_LIMIT, MAY_CANCEL))
            body = (*(Let(x, call("gl.load({0})", scales + n)) for n, x in variables), *body)
        if self._scheduler.skips_tiles:
            self.arguments.zero_records()
        body = (*self._scheduler.preamble, *body)
        return Program(self._spec.kind, self.arguments.in_order, body, self._scheduler.grid)

    def _over_tiles(self, one_tile: Block, run_if: Value | None = None) -> Loop:
        before = (x for step in self._steps for x in step.before)
        work = (*before, *self._shifts.find(), *self._clear(), *one_tile)
        scheduler = self._scheduler
        body = (*scheduler.locate(), *(work if run_if is None else [If(run_if, work)]))
        return Loop(TILE, CTA, scheduler.tiles, scheduler.grid, body)

    def _finish_previous_tile(self, epilogue: Epilogue, deferred: range, finish: Block) -> Block:
        """Runs each deferred subtile under one of this tile's first steps."""
        has_previous = call("{0} > {1}", TILE, CTA)
        step = substitute(self._steps[0].body, {K: SUBTILE - deferred.start})
        note = "The previous tile's deferred subtiles run under this tile's first MMAs."
        statements = self._run(epilogue, deferred, step, has_previous, note)
        if finish:
            statements += (If(has_previous, finish),)
        return (*statements, *(Let(_for_epilogue(x), x) for x in self._scheduler.coordinates))

    def _run(
        self, epilogue: Epilogue, subtiles: range, step: Block, store_if: Value | None, note: str
    ) -> Block:
        """Deferred subtiles, each after a `step`."""
        if self._packed and self._packed.is_rolled:
            return (self._packed.rolled((*step, *epilogue.one_subtile(store_if)), note),)
        return epilogue.run(subtiles, step, store_if, note)

    def _multiply(self, epilogue: Epilogue) -> Block:
        """It leaves the tile as the epilogue reads it."""
        if self._packed is None:
            return self._main_loops()
        width = self._p.piece
        evaluator = Evaluator(epilogue.expression, self.arguments, epilogue.tile, width, "w")
        for i, product in self.products(evaluator).items():
            evaluator.bind(i, product, is_rounded=True)
        packing = self._packed.pack(evaluator)
        return *evaluator.preamble, *self._main_loops(), *packing

    def _no_subtiles(self, epilogue: Epilogue) -> Block:
        if self._packed:
            return self._packed.placeholders(epilogue.fragment)
        return *self._clear(), *self._split()

    def _main_loops(self) -> Block:
        """Every step that no deferred subtile has taken. It leaves the accumulators in subtiles."""
        if not self._steps:
            return ()
        loops = []
        for n, (phase, step) in enumerate(zip(self.tiling.phases, self._steps, strict=True)):
            first, steps = self._deferred if n == 0 else 0, self._scheduler.steps(phase)
            loops.append(
                Loop(K, first, steps, 1, step.body, is_never_empty=not first, note="The main loop.")
            )
        is_done = self.tiling.phases[0].is_promoted
        wait = () if is_done else (MmaWait(0, tuple(self._accumulators)),)
        return (*loops, *wait, *self._shifts.undo(), *self._split())

    def _clear(self) -> Block:
        statements: Block = ()
        for acc, dots in self._accumulators.items():
            phase, parts = self.tiling.phases[0], self._parts[acc]
            columns = self._p.tile_n * len(dots) // len(parts)
            fragment = Fragment(self._p.tile_m, columns, depth=phase.atom.depth)
            zeros = Zeros(fragment, self._sum_type)
            statements += tuple(Let(part, zeros) for part in parts)
        return statements

    def _split(self) -> Block:
        per_dot, statements = self._p.tile_n // self._p.piece, []
        for acc, dots in self._accumulators.items():
            count, parts = per_dot if self._interleaved else per_dot * len(dots), self._parts[acc]
            subtiles = (split_columns(part, count // len(parts)) for part in parts)
            statements.append(Let(_subtiles(acc), functools.reduce(operator.add, subtiles)))
        return tuple(statements)


def _for_epilogue(coordinate: Var) -> Var:
    return Var(f"epilogue_{coordinate.name}")


def _subtiles(acc: Var) -> Var:
    return Var(f"{acc.name}_subtiles")
