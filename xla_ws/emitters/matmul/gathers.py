"""The offsets of the rows that a main loop gathers, which the producer's threads hold."""

from xla_ws.emitters.ir.program import Let
from xla_ws.emitters.ir.terms import Rows, Value, Var, Window, call
from xla_ws.emitters.matmul.scheduler import Depth
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.fusion.ir.instructions import Gather, Load


class RowGathers:
    """Operands with the same indices share their offsets, as the parts of a split one do."""

    def __init__(self, arguments: Arguments, prefix: str) -> None:
        self.before: list[Let] = []
        """The statements that come before a tile's first step."""
        self.after_copies: list[Let] = []
        """Those that come in each step, once its copies are under way."""
        self._arguments, self._prefix = arguments, prefix
        self._offsets: dict[Gather, Var] = {}

    def of_tile(
        self, load: Load, part: int | None, window: Window, start: Value, end: Value
    ) -> Rows:
        """Rows that stay the same through a tile's main loop."""
        if variable := self._new_variable(load):
            self.before.append(Let(variable, self._loaded(load, window, start, end)))
        return self._rows(load, part, window)

    def of_each_step(
        self, load: Load, part: int | None, window: Window, first: Depth, following: Depth
    ) -> Rows:
        """Rows that are summed. Their indices are loaded a step ahead, to hide the latency."""
        if variable := self._new_variable(load):
            for statements, depth in ((self.before, first), (self.after_copies, following)):
                assert depth.end is not None
                statements.append(Let(variable, self._loaded(load, window, depth.start, depth.end)))
        return self._rows(load, part, window)

    def _new_variable(self, load: Load) -> Var | None:
        assert load.gather
        if load.gather in self._offsets:
            return None
        self._offsets[load.gather] = Var(f"{self._prefix}_{len(self._offsets)}")
        return self._offsets[load.gather]

    def _loaded(self, load: Load, window: Window, start: Value, end: Value) -> Value:
        assert load.gather
        indices, last = self._arguments.pointer(load.gather.indices), load.gather.rows - 1
        numbers = start, end, window.shape[0], last, load.gather.width
        return call("row_offsets({0}, {1}, {2}, {3}, {4}, {5})", indices, *numbers)

    def _rows(self, load: Load, part: int | None, window: Window) -> Rows:
        assert load.gather
        pointer = self._arguments.rows(load, window.dtype, part)
        return Rows(pointer, self._offsets[load.gather], load.gather.width)
