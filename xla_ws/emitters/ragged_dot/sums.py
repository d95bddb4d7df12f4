"""The tile scheduler for ragged sums. Each group's tiles sum over its own terms.

The host makes a table from the sizes, with the start and the end of each matrix's terms. TMA reads
zeros from the end on, in both operands, so no group sees another's NaN.
"""

from xla_ws.dtypes import I32
from xla_ws.emitters.ir.program import Block, Let
from xla_ws.emitters.ir.terms import Value, Var, call
from xla_ws.emitters.matmul.scheduler import TILE, Depth, TileScheduler
from xla_ws.emitters.matmul.tiling import Phase
from xla_ws.emitters.parts.addressing import delinearize
from xla_ws.fusion.ir.indexing import extent

TABLE = "bounds"

_START, _END, _STEPS = Var("start"), Var("end"), Var("steps")


class RaggedSums(TileScheduler):
    def locate(self) -> Block:
        matrix, tile_k = TILE // (self._counts.m * self._counts.n), self._p.tile_k
        address = self._arguments.table(TABLE, I32) + matrix * 2
        steps = (_END - _START + (tile_k - 1)) // tile_k
        return (
            *(Let(x, call("gl.load({0})", address + n)) for n, x in enumerate((_START, _END))),
            *super().locate(),
            Let(_STEPS, call("gl.maximum({0}, {1})", steps, max(self.deferred, 1))),
        )

    def steps(self, phase: Phase) -> Value:
        """An empty group takes a step of zeros."""
        return _STEPS * extent(phase.outer_k)

    def depth(self, phase: Phase, step: Value) -> Depth:
        outer = delinearize(step // _STEPS, phase.outer_k)
        return Depth(outer, _START + (step % _STEPS if outer else step) * self._p.tile_k, _END)
