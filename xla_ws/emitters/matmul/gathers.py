"""The offsets of the rows that a main loop gathers, which the producer's threads hold."""

from collections.abc import Callable

from xla_ws.emitters.ir.program import Let
from xla_ws.emitters.ir.terms import Rows, Value, Var, Window, call
from xla_ws.emitters.matmul.scheduler import Depth
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.fusion.ir.instructions import Gather, Load

_AHEAD = 2
"""How many steps ahead the indices of a sum's rows are loaded. One does not hide L2's latency."""


class RowGathers:
    """Operands with the same indices share their offsets, as the parts of a split one do."""

    def __init__(self, arguments: Arguments, prefix: str) -> None:
        self.before: list[Let] = []
        """The statements that come before a tile's first step."""
        self.each_step: list[Let] = []
        """Those that come before each step's copies."""
        self._arguments, self._prefix = arguments, prefix
        self._offsets: dict[Gather, Var] = {}

    def of_tile(self, load: Load, part: int | None, window: Window, rows: Depth) -> Rows:
        """Rows that stay the same through a tile's main loop."""
        assert load.gather
        if offsets := self._new_variable(load.gather):
            indices = self._indices(load.gather, window, rows)
            self.before.append(Let(offsets, _offsets(load.gather, window, rows, indices)))
        return self._rows(load, part, window)

    def of_each_step(
        self, load: Load, part: int | None, window: Window, depth: Callable[[Value], Depth], k: Var
    ) -> Rows:
        """Rows that are summed. `depth` gives those of any step, and `k` is this step."""
        assert load.gather
        if offsets := self._new_variable(gather := load.gather):
            queue = [Var(f"{offsets.name}_indices{n}") for n in range(_AHEAD)]
            self.before += (
                Let(x, self._indices(gather, window, depth(n))) for n, x in enumerate(queue)
            )
            following = *queue[1:], self._indices(gather, window, depth(k + _AHEAD))
            self.each_step.append(Let(offsets, _offsets(gather, window, depth(k), queue[0])))
            self.each_step += map(Let, queue, following)
        return self._rows(load, part, window)

    def _new_variable(self, gather: Gather) -> Var | None:
        if gather in self._offsets:
            return None
        self._offsets[gather] = Var(f"{self._prefix}_{len(self._offsets)}")
        return self._offsets[gather]

    def _indices(self, gather: Gather, window: Window, rows: Depth) -> Value:
        address = self._arguments.pointer(gather.indices) + _numbers(window, rows)
        return call("gl.load({0}, {1}, other=0)", address, _is_inside(window, rows))

    def _rows(self, load: Load, part: int | None, window: Window) -> Rows:
        assert load.gather
        pointer = self._arguments.rows(load, window.dtype, part)
        return Rows(pointer, self._offsets[load.gather], load.gather.width)


def _offsets(gather: Gather, window: Window, rows: Depth, indices: Value) -> Value:
    row = call("clamped_index({0}, {1})", indices, gather.rows - 1)
    return call("gl.where({0}, {1}, -1)", _is_inside(window, rows), row) * gather.width


def _numbers(window: Window, rows: Depth) -> Value:
    return call("row_numbers({0}, {1})", rows.start, window.shape[0])


def _is_inside(window: Window, rows: Depth) -> Value:
    assert rows.end is not None
    return call("{0} < {1}", _numbers(window, rows), rows.end)
