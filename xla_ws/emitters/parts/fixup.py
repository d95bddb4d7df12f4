"""The fix-up of a split sum, by which it needs no second launch.

Each CTA stores its part to a workspace, and counts itself in. The last to do so finds all the parts
there, adds them in order and runs the epilogue. None waits for another.

XLA gives a workspace with any contents, and clearing it would take a launch. So a counter in use
carries a tag of 56 bits: the first CTA to find it without one sets it, and the last removes it.
"""

from dataclasses import replace

from xla_ws.emitters.ir.program import Block, Effect, If, Let, Put
from xla_ws.emitters.ir.terms import Arange, Fragment, Value, Var, all_of, call
from xla_ws.emitters.parts import pointwise, thread_access
from xla_ws.emitters.parts.addressing import linearize
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.evaluator import Evaluator
from xla_ws.emitters.parts.tile import Tile
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import Id, Lookup, Stack
from xla_ws.fusion.spec import Result
from xla_ws.targets.mma import WARPGROUP_THREADS

BARRIER = Effect(call("gl.barrier()"))
"""After this, each of the consumer's threads sees what the others have stored."""

FEWEST_ROWS = 8
_LOADS_IN_FLIGHT = 128
"""What a thread has registers for."""
_F32_VECTOR = 4


def start(counter: Value) -> Effect:
    """This comes before `if_last`, and best long before."""
    return Effect(call("start_counting({0})", counter))


def if_last(counter: Value, parts: int, epilogue: Block) -> Block:
    earlier = Var("earlier_parts")
    untag = Put(counter, call("gl.full([], 0, gl.int64)"), None)
    return (
        BARRIER,
        Let(earlier, call("count_in({0})", counter), note="The last part to finish goes on."),
        If(call("{0} == {1}", earlier, parts - 1), (untag, *epilogue)),
    )


def from_workspace(address: Value, mask: Value | None) -> Value:
    """Other SMs have written it, so it is loaded from L2."""
    if mask is None:
        return call("gl.load({0}, cache_modifier='.cg')", address)
    return call("gl.load({0}, {1}, other=0, cache_modifier='.cg')", address, mask)


def rows_at_a_time(most: int, columns: int, loads: int) -> int:
    """For an epilogue with so many `loads` to an element. It is a power of two."""
    fitting = _LOADS_IN_FLIGHT * WARPGROUP_THREADS // (columns * loads)
    return min(max(2 ** (fitting.bit_length() - 1), FEWEST_ROWS), most)


class ThreadEpilogue(Evaluator):
    """Evaluates results on a small tile, and has each thread store its own."""

    def __init__(
        self, expression: Expression, arguments: Arguments, tile: Tile, prefix: str
    ) -> None:
        vector = Fragment.by_rows(tile.rows.size, tile.columns.size, _F32_VECTOR).vector
        super().__init__(expression, arguments, tile, tile.columns.size, prefix, vector)
        self._stores: list[Put] = []

    @property
    def in_bounds(self) -> Value | None:
        return all_of(self.tile.rows.in_bounds, self.tile.columns.in_bounds)

    @property
    def statements(self) -> Block:
        return (*self.preamble, *self.per_subtile, *self._stores)

    def _everywhere(self, address: Value) -> Value:
        """An address in the tile's whole shape, although it may not vary along both sides."""
        zeros = (call("{0} * 0", Arange(self.fragment, axis)) for axis in (0, 1))
        return sum(zeros, address)

    def store(
        self, y: Result, pointer: Value, lookups: tuple[Lookup, ...] = (), skips: bool = False
    ) -> None:
        """With `skips`, nothing is stored where one of the `lookups` is out of range."""
        for i, tile in self._pieces(y.id):
            found = thread_access.looked_up(lookups, self._arguments, tile)
            in_range = (
                call(
                    "{0} == {1}", thread_access.loaded(x.at, self._arguments, tile), found[x.axis,]
                )
                for x in (lookups if skips else ())
            )
            address = self._everywhere(pointer + linearize(y.index, {**tile.positions, **found}))
            value = pointwise.narrowed(self.value(i), y.dtype)
            self.put(address, value, all_of(self.in_bounds, *in_range))

    def _pieces(self, result: Id) -> list[tuple[Id, Tile]]:
        """Each value that a result stacks, with the tile at its position in the stack."""
        stack = self.expression[result]
        if not isinstance(stack, Stack):
            return [(result, self.tile)]
        outer = ({**self.tile.outer, (stack.along,): n} for n in range(len(stack.args)))
        return [(i, replace(self.tile, outer=at)) for i, at in zip(stack.args, outer, strict=True)]

    def put(self, address: Value, value: Value, mask: Value | None) -> None:
        self._stores.append(Put(address, value, mask))
