"""Adds up a sum in fp8, or one with a scale for each block, one step at a time.

The tensor cores keep only about 14 bits of a sum in fp8, and truncate the rest. So each step's MMA
starts from zero, and the threads add its result to an accumulator in f32, times any scales:

    for k in range(steps):
        partial = lhs[row, k] @ rhs[k, column]
        acc += partial * lhs_scale[row, k] * rhs_scale[k, column]

A partial sum takes registers too, so a wide tile is multiplied half at a time. While one consumer
adds, the other's MMA runs. `shifts` keeps the products of the scales in range.
"""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xla_ws.dtypes import F32
from xla_ws.emitters.ir.program import Block, Effect, Let, Mma, MmaWait
from xla_ws.emitters.ir.terms import Arange, Fragment, Value, Var, Window, Zeros, call
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.scheduler import TileScheduler
from xla_ws.emitters.matmul.tiling import Phase
from xla_ws.emitters.parts import pointwise, thread_access
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.evaluator import quote
from xla_ws.emitters.parts.tile import Side, Tile
from xla_ws.fusion.ir.indexing import Axes, row_major
from xla_ws.fusion.ir.instructions import Dot, Load

WIDEST_PART = 128
LONGEST_STEP = 128
"""The most terms that the tensor cores may add by themselves."""

_PARTIAL, _ROWS = Var("partial"), Var("scale_rows")


class Product(NamedTuple):
    """One step of a dot, and the accumulator that it is added to."""

    acc: Var
    dot: Dot
    lhs: Window
    rhs: Window


def parts(acc: Var, phase: Phase, p: MatmulParameters) -> list[Var]:
    """The variables that hold an accumulator, from left to right."""
    if not phase.is_promoted or p.tile_n <= WIDEST_PART:
        return [acc]
    return [Var(f"{acc.name}_{n}") for n in range(p.tile_n // WIDEST_PART)]


def fragment_of(phase: Phase, p: MatmulParameters) -> Fragment:
    """The layout of each of the `parts`."""
    return Fragment(p.tile_m, min(p.tile_n, WIDEST_PART), depth=phase.atom.depth)


def column_scales(phase: Phase, columns: Axes, tile_n: int) -> set[Load]:
    """The scales of blocks that differ between the columns of one part."""
    strides, width = row_major(columns), min(tile_n, WIDEST_PART)
    scales = (x for dot in phase.dots.values() for x in dot.scales)
    return {
        x for x in scales if any(strides.stride(a) % width for a in columns if a in x.index.axes)
    }


class Promotion:
    def __init__(
        self,
        phase: Phase,
        p: MatmulParameters,
        arguments: Arguments,
        scheduler: TileScheduler,
        shifts: Mapping[Var, Var],
    ) -> None:
        self._phase, self._p, self._arguments, self._scheduler = phase, p, arguments, scheduler
        self._tile = scheduler.tile(lambda x: x)
        self._fragment, self._shifts = fragment_of(phase, p), shifts
        self._by_column = column_scales(phase, self._tile.columns.axes, p.tile_n)
        self._scales: dict[tuple[Load, int], Var] = {}
        """What holds each scale of the current step, for each part that has one of its own."""

    def step(self, k: Value, products: Sequence[Product]) -> Block:
        """What follows the copies of step `k`."""
        zeros = Zeros(self._fragment, self._phase.atom.accumulator_type)
        statements: Block = ()
        for acc, dot, lhs, rhs in products:
            variables = parts(acc, self._phase, self._p)
            for n, part in enumerate(variables):
                window, note = rhs.part(1, n, len(variables)), quote(dot.source)
                mma = Mma(_PARTIAL, lhs, window, zeros, accumulate=False, note=note)
                statements += (mma, *self._addition(part, dot, n))
        return *self._next_scales(k), *statements

    def before_loop(self) -> Block:
        """Loads the first step's scales. Call it after `step`."""
        rows = Let(_ROWS, self._tile.rows.start + Arange(self._fragment, 0))
        return (rows, *self._loads(0)) if self._scales else ()

    def _next_scales(self, step: Value) -> Block:
        """Takes this step's scales, and starts to load the next one's."""
        following = call("gl.minimum({0}, {1})", step + 1, self._phase.steps(self._p) - 1)
        arrived = (
            Let(scale, self._tile.in_group(pointwise.widened(_next(scale), load.dtype)))
            for (load, _), scale in self._scales.items()
        )
        return *arrived, *self._loads(following)

    def _addition(self, total: Var, dot: Dot, part: int) -> Block:
        partial = pointwise.converted(_PARTIAL, self._phase.atom.accumulator_type, F32)
        added = total + partial
        if factors := self._factors(total, dot, part):
            scaled = functools.reduce(operator.mul, factors[:-1], partial)
            added = call("gl.fma({0}, {1}, {2})", scaled, factors[-1], total)
        return (
            MmaWait(0, (_PARTIAL,)),
            Let(total, added),
            # Or LLVM and ptxas would start the next MMA first, which needs more registers.
            MmaWait(0, (total,)),
            Effect(call("scheduling_barrier()")),
        )

    def _factors(self, total: Var, dot: Dot, part: int) -> list[Value]:
        """The product of the scales that a row shares, and that of those which differ by column.

        Multiplying the two together would cost as much as applying each, and could underflow.
        """
        by_row: list[Value] = [self._shifts[total]] if total in self._shifts else []
        by_row += (self._scale(x, part) for x in dot.scales if x not in self._by_column)
        by_column = [self._scale(x, part) for x in dot.scales if x in self._by_column]
        return [functools.reduce(operator.mul, x) for x in (by_row, by_column) if x]

    def _scale(self, load: Load, part: int) -> Value:
        key = load, part if self._tile.columns.is_in(load.index) else 0
        return self._scales.setdefault(key, Var(f"scale{len(self._scales)}"))

    def _loads(self, step: Value) -> Block:
        outer = {**self._tile.outer, **self._scheduler.depth(self._phase, step).outer}
        rows = dataclasses.replace(self._tile.rows, indices=_ROWS)
        is_ragged = any(dot.groups for dot in self._phase.dots.values())
        statements: Block = ()
        for (load, part), scale in self._scales.items():
            columns, its_indices = self._columns(load, part)
            # A copy of all the experts' scales could cost more than the few that are read.
            is_copied = load in self._by_column and not is_ragged
            read = thread_access.loaded_by_columns if is_copied else thread_access.loaded
            loaded = read(load, self._arguments, Tile(outer, rows, columns))
            statements += (its_indices, Let(_next(scale), loaded))
        return statements

    def _columns(self, load: Load, part: int) -> tuple[Side, Let]:
        """A part's columns. If they all share the scale, the first stands for them."""
        whole, width = self._tile.columns, self._fragment.columns
        start = whole.start + part * width
        is_shared = load not in self._by_column
        indices = Var("scale_column" if is_shared else "scale_columns")
        value = start if is_shared else start + Arange(self._fragment, 1)
        return dataclasses.replace(whole, indices=indices), Let(indices, value)


def _next(scale: Var) -> Var:
    return Var(f"next_{scale.name}")
