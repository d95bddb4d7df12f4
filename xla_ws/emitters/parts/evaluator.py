"""Statements that evaluate an expression on a tile, one subtile of its columns at a time."""

import contextlib
from collections.abc import Iterator

from xla_ws import dtypes
from xla_ws.emitters.ir.program import Copy, If, Let, Statement
from xla_ws.emitters.ir.register_tiles import row_maximum
from xla_ws.emitters.ir.terms import (
    Arange,
    Buffer,
    Fragment,
    Read,
    Tensor,
    Value,
    Var,
    Window,
    Zeros,
    call,
)
from xla_ws.emitters.parts import placement, pointwise, thread_access
from xla_ws.emitters.parts.addressing import linearize, tma_coordinates
from xla_ws.emitters.parts.arguments import IN_EXPRESSION, Arguments
from xla_ws.emitters.parts.placement import Placement
from xla_ws.emitters.parts.tile import Tile
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Index
from xla_ws.fusion.ir.instructions import (
    Constant,
    Dot,
    Id,
    Iota,
    Load,
    LocalMax,
    Operation,
    Pointwise,
)
from xla_ws.hlo.locations import UNKNOWN, Source

SUBTILE = Var("subtile")
"""The variable of the loop over a tile's subtiles."""

_TMA_DESTINATION = 128
"""The address of any slot that TMA writes is a multiple of this many bytes."""
_MAX_MATRICES = 4
"""With more coming by TMA, they would crowd the main loop's stages out of shared memory."""


class Evaluator:
    """Turns instructions into statements on demand, and gathers those in three lists.

    The emitter binds the values of the dots, asks for the values that it needs, and then puts
    `preamble`, `vector_copies` and `per_subtile` into its program.
    """

    def __init__(
        self,
        expression: Expression,
        arguments: Arguments,
        tile: Tile,
        width: int,
        prefix: str = "v",
        vector: int = 0,
        by_tma: bool = True,
        is_rolled: bool = False,
    ) -> None:
        """`width` is a subtile's. Evaluators whose values live together need their own `prefix`.

        With a `vector`, the values have that kind of `Fragment`. With one, or if not `by_tma`, the
        threads make all the loads. If the loop over the subtiles `is_rolled` they load the vectors,
        since a window's place in its buffer must be a constant.
        """
        self.expression, self.tile, self.prefix = expression, tile, prefix
        self.fragment = Fragment(tile.rows.size, width, vector)
        self.subtiles = tile.columns.size // width
        self._arguments, self._may_use_tma = arguments, by_tma and not vector
        self._is_rolled = is_rolled
        self._subtile = SUBTILE if self.subtiles > 1 else 0
        self.first_column = tile.columns.start + self._subtile * width
        self._values: dict[Id, Value] = {}
        self._varying: set[Id] = set()
        self._last_quoted = UNKNOWN

        rows = Let(tile.rows.indices, tile.rows.start + Arange(self.fragment, 0))
        columns = Let(tile.columns.indices, self.first_column + Arange(self.fragment, 1))
        self.preamble: list[Statement] = [rows]
        """What depends on no column. If it comes early, the main loop hides its loads."""
        self.vector_copies: list[Statement] = []
        """Copies of the vectors along the columns, which serve all the subtiles."""
        self.per_subtile: list[Statement] = [columns]

    def bind(self, i: Id, value: Value, varies: bool = True, is_rounded: bool = False) -> None:
        """Supplies the value of a dot or a reduction, in the current subtile if it `varies`."""
        if i in self.expression.rounded and not is_rounded:
            instruction = self.expression[i]
            rounded = pointwise.rounded_dot if isinstance(instruction, Dot) else pointwise.rounded
            value = rounded(value, instruction.dtype)
        self._define(i, value, varies)

    def value(self, root: Id) -> Value:
        """An instruction's value. This adds the statements for whatever of it is not there yet."""
        needed = self.expression.upstream([root], stop=self._values)
        for i in sorted(needed.difference(self._values)):
            instruction = self.expression[i]
            if isinstance(instruction, Constant):
                self._values[i] = pointwise.constant(instruction)
            else:
                self._define(i, self._computed(i), self._varies(i))
        return self._values[root]

    def masked(self, i: Id, in_bounds: Value | None, fill: str = "0.0") -> Value:
        """A float value in the subtile's whole shape, with `fill` where it is not `in_bounds`."""
        value = self.value(i)
        if self.expression.upstream([i]).isdisjoint(self.expression.of_type(Dot)):
            value = value + Zeros(self.fragment)  # Only a dot is sure to have the whole shape.
        if in_bounds is None:
            return value
        variable = Var(f"{self.prefix}{i}_masked")
        selected = call(f"gl.where({{0}}, {{1}}, {fill})", in_bounds, value)
        self.per_subtile.append(Let(variable, selected))
        return variable

    def in_first_column(self, i: Id) -> Value:
        """The value there of arithmetic on iotas, and on what is the same in all columns."""
        instruction, columns = self.expression[i], self.tile.columns
        if self.expression.axes[i].isdisjoint(columns.axes):
            return self.value(i)
        if isinstance(instruction, Iota):
            positions = {**self.tile.positions, columns.axes: self.first_column}
            return call("gl.cast({0}, gl.int32)", linearize(instruction.index, positions))
        assert isinstance(instruction, Operation)
        return pointwise.applied(self.expression, i, [*map(self.in_first_column, instruction.args)])

    @contextlib.contextmanager
    def branch(self, condition: Value, root: Id) -> Iterator[None]:
        """Puts the subtile's new statements, which evaluate `root`, under a condition.

        Warps may differ in the condition. So the loads, which they all take part in, come first.
        If the last statement is a branch on the same condition, the new ones join it.
        """
        needed = self.expression.upstream([root], stop=self._values)
        for i in sorted(needed.intersection(self.expression.of_type(Load))):
            self.value(i)
        outside, known, self.per_subtile = self.per_subtile, set(self._varying), []
        if isinstance(last := outside[-1], If) and last.condition == condition:
            self.per_subtile += last.body
            outside.pop()
        yield
        outside.append(If(condition, tuple(self.per_subtile)))
        for i in self._varying - known:
            del self._values[i]
        self.per_subtile, self._varying = outside, known

    def _varies(self, i: Id) -> bool:
        """Whether an instruction's value differs from one subtile to the next."""
        instruction = self.expression[i]
        if not self.expression.axes[i].isdisjoint(self.tile.columns.axes):
            return True
        return isinstance(instruction, Operation) and not self._varying.isdisjoint(instruction.args)

    def _define(self, i: Id, value: Value, varies: bool) -> None:
        variable = Var(f"{self.prefix}{i}")
        self._values[i] = variable
        statement = Let(variable, value, note=self._note(i))
        if varies:
            self._varying.add(i)
            self.per_subtile.append(statement)
        else:
            self.preamble.append(statement)

    def _note(self, i: Id) -> str:
        """The user's line, unless the statement before came from the same one."""
        instruction = self.expression[i]
        if not isinstance(instruction, Operation):
            return ""
        if instruction.source in (self._last_quoted, UNKNOWN):
            return ""
        self._last_quoted = instruction.source
        return quote(instruction.source)

    def _computed(self, i: Id) -> Value:
        instruction = self.expression[i]
        if isinstance(instruction, Load):
            loaded = self._by_tma(instruction) or self._by_threads(instruction)
            return pointwise.widened(loaded, instruction.dtype)
        if isinstance(instruction, Iota):
            position = call("gl.cast({0}, gl.int32)", self._offset(instruction.index))
            return pointwise.converted(position, dtypes.I32, instruction.dtype)
        assert isinstance(instruction, Operation)
        args = [self._values[arg] for arg in instruction.args]
        if isinstance(instruction, LocalMax):
            return row_maximum(*args)
        if isinstance(instruction, Pointwise) and instruction.op == "in_group":
            return self.tile.in_group(*args)
        return pointwise.applied(self.expression, i, args)

    def _by_tma(self, load: Load) -> Read | None:
        """What runs along the columns comes through shared memory, if TMA can move it."""
        if (
            load.gather
            or load.lookups
            or not self._may_use_tma
            or not self.tile.columns.is_in(load.index)
        ):
            return None
        if self.tile.rows.is_in(load.index):
            return self._matrix_by_tma(load)
        return None if self._is_rolled else self._vector_by_tma(load)

    def _matrix_by_tma(self, load: Load) -> Read | None:
        """A matrix is copied once for each subtile."""
        rows, columns = self.tile.rows, self.tile.columns
        placed = placement.of_matrix(load, rows.axes, columns.axes, self.tile.contiguous)
        matrices = sum(isinstance(statement, Copy) for statement in self.per_subtile)
        if placed is None or matrices == _MAX_MATRICES:
            return None
        if placed.transposed and rows.end is not None:  # A group's first row need not be aligned.
            return None
        start = tma_coordinates(placed, self.tile.outer, rows.start, self.first_column)
        copy, window = self._copy(load, placed, start, (rows.size, self.fragment.columns))
        self.per_subtile.append(copy)
        return Read(window, self.fragment)

    def _vector_by_tma(self, load: Load) -> Read | None:
        """A vector is copied once for the whole tile."""
        columns = self.tile.columns
        placed = placement.in_place(load.index, load.dtype, (), columns.axes)
        is_aligned = columns.size * load.dtype.itemsize % _TMA_DESTINATION == 0
        if placed is None or placed.transposed or not is_aligned:
            return None
        start = tma_coordinates(placed, self.tile.outer, 0, columns.start)
        copy, window = self._copy(load, placed, start, (1, columns.size))
        self.vector_copies.append(copy)
        return Read(window.part(1, self._subtile, self.subtiles), self.fragment)

    def _copy(
        self, load: Load, placed: Placement, start: tuple[Value, ...], shape: tuple[int, int]
    ) -> tuple[Copy, Window]:
        tensor = self._arguments.tensor(load, load.dtype, placed, IN_EXPRESSION)
        return copy_to_shared(f"{tensor.name}_tile", tensor, start, shape, placed.transposed)

    def _by_threads(self, load: Load) -> Value:
        return thread_access.loaded(load, self._arguments, self.tile)

    def _offset(self, index: Index) -> Value:
        """An index's value at each element of the subtile."""
        return linearize(index, self.tile.positions)


def copy_to_shared(
    name: str, tensor: Tensor, start: tuple[Value, ...], shape: tuple[int, int], transposed: bool
) -> tuple[Copy, Window]:
    """A copy into a new buffer, and a window of `shape` on that, however the tensor lies."""
    rows, columns = shape
    stored = Buffer(name, tensor.dtype, (columns, rows) if transposed else shape).whole
    return Copy(tensor, start, stored), stored.T if transposed else stored


def quote(source: Source) -> str:
    """A line of the user's program, as a note for a statement."""
    return "" if source == UNKNOWN else f"{source}  {source.text}".strip()
