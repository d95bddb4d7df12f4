"""The rows that the producer's threads copy: of a gather, of patches or of a misaligned operand."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from xla_ws.emitters.ir.program import Let
from xla_ws.emitters.ir.terms import Rows, Value, Var, Window, all_of, call
from xla_ws.emitters.matmul import patches
from xla_ws.emitters.parts.addressing import Positions, linearize
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.placement import Placement
from xla_ws.fusion.ir.instructions import Gather, Load

_AHEAD = 2
"""How many steps ahead the indices of a sum's rows are loaded. One does not hide L2's latency."""


class Span(NamedTuple):
    """The rows of a tile. With no `end`, they end with the array."""

    start: Value
    end: Value | None


@dataclass(frozen=True)
class ThreadCopied:
    """One part of an operand, and the window that takes its tile."""

    load: Load
    part: int | None
    placed: Placement
    window: Window
    outer: Positions
    """Those of the tile's matrix."""

    @property
    def lanes(self) -> int:
        """A pixel's coordinates take registers. With fewer to a row, a thread has fewer rows."""
        return 4 if self.load.patches else 8

    def numbers(self, rows: Span) -> Value:
        layout = self.window.shape[0], self.placed.vector, self.lanes
        return call("row_numbers({0}, {1}, {2}, {3})", rows.start, *layout)

    def is_inside(self, rows: Span) -> Value:
        end = self.placed.dimensions[0].size if rows.end is None else rows.end
        return call("{0} < {1}", self.numbers(rows), end)

    def offsets(self, rows: Span, indices: Value | None = None) -> Value:
        """Where each row starts, in vectors. Those past the end get -1."""
        row, vector = self.numbers(rows), self.placed.vector
        if self.load.patches:
            pixels = self.placed.dimensions[0].axes
            start, is_no_padding = patches.row_starts(
                self.load.patches, self.outer, pixels, row, vector
            )
            is_read = all_of(self.is_inside(rows), is_no_padding)
            assert is_read
            return call("gl.where({0}, {1}, -1)", is_read, start)
        if self.load.gather and indices is not None:
            row = call("clamped_index({0}, {1})", indices, self.load.gather.rows - 1)
        base = linearize(self.load.index, self.outer)
        start = row * (self.placed.dimensions[0].stride // vector) + base // vector
        return call("gl.where({0}, {1}, -1)", self.is_inside(rows), start)


class RowOffsets:
    """Operands with the same indices share their offsets, as the parts of a split one do."""

    def __init__(self, arguments: Arguments, prefix: str) -> None:
        self.before: list[Let] = []
        """The statements that come before a tile's first step."""
        self.each_step: list[Let] = []
        """Those that come before each step's copies."""
        self._arguments, self._prefix = arguments, prefix
        self._offsets: dict[tuple[Gather, int], Var] = {}

    def of_tile(self, x: ThreadCopied, rows: Span) -> Rows:
        """Rows that stay the same through a tile's main loop."""
        if not x.load.gather:
            return self._rows(x, x.offsets(rows))
        offsets, is_new = self._variable(x)
        if is_new:
            self.before.append(Let(offsets, x.offsets(rows, self._indices(x, rows))))
        return self._rows(x, offsets)

    def of_each_step(self, x: ThreadCopied, depth: Callable[[Value], Span], k: Var) -> Rows:
        """Rows that are summed. `depth` gives those of any step, and `k` is this step."""
        if not x.load.gather:
            return self._rows(x, x.offsets(depth(k)))
        offsets, is_new = self._variable(x)
        if is_new:
            queue = [Var(f"{offsets.name}_indices{n}") for n in range(_AHEAD)]
            self.before += (Let(y, self._indices(x, depth(n))) for n, y in enumerate(queue))
            self.each_step.append(Let(offsets, x.offsets(depth(k), queue[0])))
            self.each_step += map(Let, queue, (*queue[1:], self._indices(x, depth(k + _AHEAD))))
        return self._rows(x, offsets)

    def _variable(self, x: ThreadCopied) -> tuple[Var, bool]:
        assert x.load.gather
        new = Var(f"{self._prefix}_{len(self._offsets)}")
        variable = self._offsets.setdefault((x.load.gather, x.placed.vector), new)
        return variable, variable is new

    def _indices(self, x: ThreadCopied, rows: Span) -> Value:
        assert x.load.gather
        address = self._arguments.pointer(x.load.gather.indices) + x.numbers(rows)
        return call("gl.load({0}, {1}, other=0)", address, x.is_inside(rows))

    def _rows(self, x: ThreadCopied, offsets: Value) -> Rows:
        pointer = self._arguments.rows(x.load, x.window.dtype, x.part)
        return Rows(pointer, offsets, x.placed.dimensions[1].size, x.placed.vector, x.lanes)
