"""The tile program of a row-wise kernel. Threads load whole rows into registers, and keep them.

A tile's sides are powers of two, so a row of 768 is three subtiles of 256. If there are column
sums, a CTA takes many tiles and adds them up, and XLA adds up the CTAs' parts. Such a CTA loads
each tile while it computes the one before.
"""

import dataclasses
from collections.abc import Iterable, Iterator

from xla_ws.dtypes import F32, I32
from xla_ws.emitters.ir.program import Block, Let, Loop, Program, Put
from xla_ws.emitters.ir.terms import Fragment, Value, Var, Zeros, call
from xla_ws.emitters.parts import pointwise
from xla_ws.emitters.parts.addressing import delinearize, linearize
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.evaluator import quote
from xla_ws.emitters.parts.scheduler import CTA
from xla_ws.emitters.parts.tile import Side, Tile
from xla_ws.emitters.rowwise.access import Access
from xla_ws.emitters.rowwise.parameters import RowwiseParameters
from xla_ws.fusion.ir.indexing import Axis, extent
from xla_ws.fusion.ir.instructions import Constant, Id, Iota, Load, Pointwise, Stack, Sum
from xla_ws.fusion.rowwise.spec import RowwiseSpec
from xla_ws.fusion.spec import Result
from xla_ws.targets.mma import WARP
from xla_ws.utils.integers import ceil_div

COLUMN_SUMS = "column_sums"
"""The record of the CTAs' parts. It has the shape `[batch, CTAs, sums, columns]`."""

_TILE = Var("tile")


def emit(spec: RowwiseSpec, p: RowwiseParameters, sms: int) -> tuple[Program, Arguments]:
    return _Emitter(spec, p, sms).emit()


def ctas_per_batch(spec: RowwiseSpec, p: RowwiseParameters, sms: int) -> int:
    """With column sums they are all on the SMs at once, and have as many tiles as each other."""
    tiles = ceil_div(extent(spec.rows), p.tile_m)
    if not spec.column_sums:
        return tiles
    most = max(sms * p.ctas_per_sm // extent(spec.batch), 1)
    return ceil_div(tiles, ceil_div(tiles, most))


class _Emitter:
    def __init__(self, spec: RowwiseSpec, p: RowwiseParameters, sms: int) -> None:
        self._spec, self._p, self._expression = spec, p, spec.expression
        self._arguments = Arguments()
        self._tiles = ceil_div(extent(spec.rows), p.tile_m)
        self._ctas = ctas_per_batch(spec, p, sms)
        self._fragment = Fragment(p.tile_m, p.tile_n, p.vector, row_threads=p.row_threads)

        outer = delinearize(CTA // self._ctas, spec.batch)
        rows = Side(spec.rows, _TILE * p.tile_m, p.tile_m, Var("rows"))
        starts = range(0, extent(spec.columns), p.tile_n)
        sides = (Side(spec.columns, x, p.tile_n, Var(f"columns_{x}")) for x in starts)
        self._subtiles = [
            Access(spec, self._arguments, Tile(outer, rows, x), self._fragment) for x in sides
        ]
        self._in_place = {
            n: self._arguments.pointer_in_place(spec.results[n], load) for n, load in spec.in_place
        }
        self._reads: dict[tuple[Load, int], Var] = {}
        """What holds each subtile of a load, in the type in memory."""

    def emit(self) -> tuple[Program, Arguments]:
        spec, expression = self._spec, self._expression
        computed = [i for i, x in expression.items() if not isinstance(x, Stack | Constant)]
        computed = [i for i in computed if not spec.is_column_sum(i)]
        varying = expression.downstream(
            [*filter(spec.has_rows, computed), *expression.of_type(Sum)]
        )
        for_all_tiles = [i for i in computed if i not in varying]
        body = (
            *(x for subtile in self._subtiles for x in subtile.columns()),
            *self._read(for_all_tiles),
            *self._evaluated(for_all_tiles),
            *self._zeroed_column_sums(),
            *self._tile_loop([i for i in computed if i in varying]),
            *self._stored_column_sums(),
        )
        grid, arguments = extent(spec.batch) * self._ctas, self._arguments
        program = Program(
            "rowwise", arguments.in_order, body, grid, ctas_per_sm=self._p.ctas_per_sm
        )
        return program, arguments

    def _tile_loop(self, ids: list[Id]) -> Block:
        """All the loads come first, since none can start before an earlier store or sum is done."""
        first = CTA % self._ctas
        reads = self._read(ids)
        work = (
            *self._evaluated(ids),
            *(put for y in self._spec.results for put in self._stored(y)),
            *self._added_to_column_sums(),
        )
        if self._ctas == self._tiles:
            return *self._rows(first), *reads, *work
        early = [Let(Var(f"next_{x.target.name}"), x.value) for x in reads]
        arrived = [Let(x.target, y.target) for x, y in zip(reads, early, strict=True)]
        # A CTA's last turn loads a tile that another may be overwriting, and discards it.
        following = call("gl.minimum({0}, {1})", _TILE + self._ctas, self._tiles - 1)
        body = *arrived, *self._rows(following), *early, *self._rows(_TILE), *work
        return *self._rows(first), *early, Loop(_TILE, first, self._tiles, self._ctas, body)

    def _rows(self, tile: Value) -> Iterator[Let]:
        return self._subtiles[0].rows(tile * self._p.tile_m)

    def _read(self, ids: Iterable[Id]) -> list[Let]:
        reads, loads = [], self._expression.of_type(Load)
        for i, n in self._by_subtile(i for i in ids if i in loads):
            subtile = self._subtiles[n]
            load = subtile.in_memory(loads[i])
            if (load, n) not in self._reads:
                self._reads[load, n] = Var(f"loaded_{self._variable(i, n).name}")
                reads.append(Let(self._reads[load, n], subtile.read(load)))
        return reads

    def _by_subtile(self, ids: Iterable[Id]) -> Iterator[tuple[Id, int]]:
        for i in ids:
            yield from (
                (i, n) for n in range(len(self._subtiles) if self._spec.has_columns(i) else 1)
            )

    def _variable(self, i: Id, n: int) -> Var:
        is_cut = len(self._subtiles) > 1 and self._spec.has_columns(i)
        return Var(f"v{i}_{n}" if is_cut else f"v{i}")

    def _value(self, i: Id, n: int) -> Value:
        instruction = self._expression[i]
        if isinstance(instruction, Constant):
            return pointwise.constant(instruction)
        return self._variable(i, n)

    def _whole(self, i: Id, n: int) -> Value:
        """A value in the shape of a whole subtile, even if it does not vary along a side."""
        if self._spec.has_rows(i) and self._spec.has_columns(i):
            return self._value(i, n)
        return call("spread({0}, {1})", self._value(i, n), Zeros(self._fragment))

    def _evaluated(self, ids: Iterable[Id]) -> Iterator[Let]:
        quoted = ""
        for i, n in self._by_subtile(ids):
            instruction = self._expression[i]
            line = quote(instruction.source) if isinstance(instruction, Pointwise | Sum) else ""
            yield Let(
                self._variable(i, n), self._computed(i, n), note="" if line == quoted else line
            )
            quoted = line or quoted

    def _computed(self, i: Id, n: int) -> Value:
        subtile = self._subtiles[n]
        match self._expression[i]:
            case Load() as load:
                loaded = subtile.picked(load, self._reads[subtile.in_memory(load), n])
                return pointwise.widened(loaded, load.dtype)
            case Iota(index=index, dtype=dtype):
                position = call("gl.cast({0}, gl.int32)", linearize(index, subtile.tile.positions))
                return pointwise.converted(position, I32, dtype)
            case Sum(args=(terms,)):
                *whole, last = (self._whole(terms, n) for n in range(len(self._subtiles)))
                total = sum(whole, _masked(last, self._subtiles[-1].tile.columns))
                return call("gl.sum({0}, 1, keep_dims=True)", total)
            case Pointwise(args=args):
                return pointwise.applied(self._expression, i, [self._value(x, n) for x in args])
        raise TypeError(f"a row-wise kernel cannot compute {self._expression[i]}")

    def _stored(self, y: Result) -> Iterator[Put]:
        pieces = [x for x in self._spec.pieces(y) if not self._spec.is_column_sum(x.id)]
        if not pieces:
            return
        pointer = self._in_place.get(y.output) or self._arguments.output_pointer(y)
        is_tile = not set(y.index.axes).isdisjoint(self._spec.columns)
        value_of = self._whole if is_tile else self._value
        for n, subtile in enumerate(self._subtiles if is_tile else self._subtiles[:1]):
            values = {x.index: pointwise.narrowed(value_of(x.id, n), y.dtype) for x in pieces}
            yield from subtile.written(pointer, values)

    def _zeroed_column_sums(self) -> Iterator[Let]:
        """They have a row for each group of threads that share one."""
        groups = self._p.warps * WARP // self._p.row_threads
        zeros = Zeros(dataclasses.replace(self._fragment, rows=groups))
        for i, n in self._by_subtile(self._spec.column_sums):
            yield Let(self._variable(i, n), zeros)

    def _added_to_column_sums(self) -> Iterator[Let]:
        sums = self._expression.of_type(Sum)
        for i, n in self._by_subtile(self._spec.column_sums):
            terms = _masked(self._whole(sums[i].args[0], n), self._subtiles[n].tile.rows)
            total = self._variable(i, n)
            yield Let(total, call("add_own_rows({0}, {1})", total, terms))

    def _stored_column_sums(self) -> Iterator[Put]:
        spec, sums = self._spec, self._spec.column_sums
        if not sums:
            return
        counts = (Axis("ctas", 1, self._ctas),), (Axis("sums", 1, len(sums)),)
        pointer = self._arguments.record(COLUMN_SUMS, F32, (spec.batch, *counts, spec.columns))
        for i, n in self._by_subtile(sums):
            columns = self._subtiles[n].tile.columns
            offset = (CTA * len(sums) + sums.index(i)) * extent(spec.columns) + columns.indices
            total = call("gl.sum({0}, 0, keep_dims=True)", self._variable(i, n))
            yield Put(pointer + offset, total, columns.in_bounds)


def _masked(value: Value, side: Side) -> Value:
    if side.in_bounds is None:
        return value
    return call("gl.where({0}, {1}, 0.0)", side.in_bounds, value)
