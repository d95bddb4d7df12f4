"""The steps of the sum that one CTA takes, and an operand's tile in each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xla_ws.emitters.ir.program import Block, Let
from xla_ws.emitters.ir.terms import Fragment, Value, Var, call
from xla_ws.emitters.parts import prologue
from xla_ws.emitters.parts.addressing import delinearize
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.tile import Side, Tile
from xla_ws.emitters.skinny_matmul.tiling import Depth
from xla_ws.fusion.ir.indexing import Axes, Axis, extent
from xla_ws.fusion.ir.instructions import Load
from xla_ws.utils.integers import ceil_div

K = Var("k")

type TileAt = Callable[[Value], Tile]
"""An operand's tile in a given step."""


@dataclass(frozen=True)
class Steps:
    depth: Depth
    tile_k: int
    first: Value
    stop: Value

    def tile(self, rows: Side, step: Value) -> Tile:
        depth, tile_k = self.depth, self.tile_k
        within: Axes = (Axis("step", 1, ceil_div(extent(depth.run), tile_k)),)
        # Steps that read the same words follow each other, so that L2 serves all but the first.
        outer = delinearize(step, depth.outer + within + depth.revisited)
        return Tile(outer, rows, Side(depth.run, outer[within] * tile_k, tile_k, Var("terms")))

    def or_the_last(self, step: Value) -> Value:
        return call("gl.minimum({0}, {1})", step, self.stop - 1)


@dataclass
class Prefetches:
    """The loads that threads make for themselves, each a step before its use."""

    steps: Steps
    arguments: Arguments
    before: Block = ()
    each_step: Block = ()

    def add(
        self, loads: Sequence[Load], tile_at: TileAt, fragment: Fragment, prefix: str
    ) -> dict[Load, Value]:
        """The variables that hold the loads' values in each step."""

        def fetched(load: Load, variable: Var, step: Value) -> Block:
            return prologue.fetched(load, variable, self.arguments, tile_at(step), fragment)

        found: dict[Load, Value] = {}
        depth = self.steps.depth
        for n, load in enumerate(loads):
            found[load] = current = Var(f"{prefix}load{n}")
            first, coming = (Var(f"{current.name}_{word}") for word in ("first", "next"))
            self.before += fetched(load, first, self.steps.first)
            if set(depth.outer + depth.run + depth.revisited).isdisjoint(load.axes):
                self.before += (Let(current, first),)
                continue
            self.before += (Let(coming, first),)
            following = self.steps.or_the_last(K + 1)
            self.each_step += (Let(current, coming), *fetched(load, coming, following))
        return found
