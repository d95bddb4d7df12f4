"""Brings the activations to shared memory, where the MMAs read them as their right operand.

TMA copies those that it can. The threads compute any others: all at once if there is room to keep
them, and otherwise in each step, where that takes about as long as the step's weights do to arrive.
"""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass

from xla_ws.emitters.ir.program import Block, Fence, Loop, Write
from xla_ws.emitters.ir.terms import Buffer, Value, Var, Window
from xla_ws.emitters.parts import fixup, prologue, split_operands
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.prologue import PrologueEvaluator, SourceTile
from xla_ws.emitters.parts.tile import Side
from xla_ws.emitters.skinny_matmul import operands
from xla_ws.emitters.skinny_matmul.parameters import SkinnyParameters
from xla_ws.emitters.skinny_matmul.statistics import AT_A_TIME, RowStatistics
from xla_ws.emitters.skinny_matmul.steps import K, Prefetches, Steps
from xla_ws.emitters.skinny_matmul.tiling import Depth
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import Load
from xla_ws.fusion.skinny_matmul.spec import SkinnySpec
from xla_ws.targets.limits import RESIDENT_ACTIVATIONS
from xla_ws.utils.integers import ceil_div

_BATCH = Var("batch")


def are_copied(spec: SkinnySpec, depth: Depth) -> bool:
    """Whether TMA brings them as the MMA takes them."""
    x = spec.activations
    sides = (prologue.innermost_run(x, side) == side for side in (spec.rows, depth.run))
    placed = prologue.placement_of(x, spec.rows, depth.run)
    is_addressable = all(sides) and placed is not None and not placed.transposed
    return is_addressable and not operands.is_decoded(x, spec)


def resident_steps(spec: SkinnySpec, depth: Depth, p: SkinnyParameters) -> int:
    """The steps whose activations a CTA keeps, which are all of its own or none."""
    rows, steps = p.rows_for(extent(spec.rows)), ceil_div(depth.steps(p.tile_k), spec.parts)
    fit = rows * steps * p.tile_k * spec.activations.parts <= RESIDENT_ACTIVATIONS
    return steps if fit and rows >= extent(spec.rows) and not are_copied(spec, depth) else 0


@dataclass(frozen=True)
class Staged:
    windows: list[Window]
    """Each of their parts in step `K`."""
    before: Block = ()
    copies: Block = ()
    each_step: Block = ()


@dataclass(frozen=True)
class Activations:
    spec: SkinnySpec
    p: SkinnyParameters
    arguments: Arguments
    statistics: RowStatistics
    rows: Side
    steps: Steps

    def staged(self, prefetches: Prefetches, prefix: str) -> Staged:
        x, tile_at = self.spec.activations, functools.partial(self.steps.tile, self.rows)
        if are_copied(self.spec, self.steps.depth):
            tile = SourceTile("activations", x, self.arguments, tile_at(K))
            return Staged([tile.window.T], copies=tile.copies)
        if self._kept:
            return Staged(split_operands.transposed(self._windows(K)), before=self._all(prefix))
        loaded = prefetches.add(self._loads, tile_at, self.statistics.fragment, prefix)
        windows = split_operands.transposed(self._windows(K))
        return Staged(windows, each_step=self._written(K, loaded, prefix))

    @property
    def _kept(self) -> int:
        return resident_steps(self.spec, self.steps.depth, self.p)

    @property
    def _loads(self) -> list[Load]:
        expression = Expression.of_prologue(self.spec.activations)
        needed = expression.upstream(expression.results, stop=self.statistics.values)
        return [load for i, load in expression.of_type(Load).items() if i in needed]

    def _windows(self, step: Value) -> list[Window]:
        names = split_operands.part_names("activations", self.spec.activations.parts)
        buffers = [
            Buffer(x, self.spec.operand_type, (self.rows.size, self.p.tile_k)) for x in names
        ]
        if not self._kept:
            return [x.whole for x in buffers]
        kept = (dataclasses.replace(x, slots=self._kept, is_resident=True) for x in buffers)
        return [dataclasses.replace(x.whole, slot=step - self.steps.first) for x in kept]

    def _all(self, prefix: str) -> Block:
        """A batch of steps is loaded before any is computed, so that it waits for memory once."""
        words = sum(x.dtype.itemsize for x in self._loads) // 2 or 1
        fitting = 2 * AT_A_TIME // (words * self.rows.size * self.p.tile_k)
        count, fragment = min(max(fitting, 1), self._kept), self.statistics.fragment
        fetches: Block = ()
        writes: Block = ()
        for n in range(count):
            step = self.steps.or_the_last(_BATCH + n) if n else _BATCH
            loaded = {x: Var(f"{prefix}{n}_load{j}") for j, x in enumerate(self._loads)}
            for load, variable in loaded.items():
                tile = self.steps.tile(self.rows, step)
                fetches += prologue.fetched(load, variable, self.arguments, tile, fragment)
            writes += self._written(step, loaded, f"{prefix}{n}_")
        first, stop, note = self.steps.first, self.steps.stop, "The activations of all steps."
        return Loop(_BATCH, first, stop, count, fetches + writes, note=note), Fence(), fixup.BARRIER

    def _written(self, step: Value, loaded: Mapping[Load, Value], prefix: str) -> Block:
        x, tile = self.spec.activations, self.steps.tile(self.rows, step)
        vector = self.statistics.fragment.vector
        evaluator = PrologueEvaluator(x, loaded, self.arguments, tile, prefix, vector)
        self.statistics.bind(evaluator)
        computing, parts = operands.narrowed(x, evaluator, self.spec.operand_type)
        return (*computing, *map(Write, self._windows(step), parts))
