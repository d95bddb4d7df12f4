"""Statements that evaluate an expression on a tile, one piece of its columns at a time."""

from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.emitters.ir.program import Copy, Let, Statement
from xla_ws.emitters.ir.terms import Buffer, Fragment, Lanes, Read, Value, Var, Zeros, all_of, call
from xla_ws.emitters.parts import placement, pointwise
from xla_ws.emitters.parts.arguments import Arguments, Positions, block_start, evaluate
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, Index, extent
from xla_ws.fusion.ir.instructions import (
    Constant,
    Dot,
    Iota,
    Load,
    Operation,
)
from xla_ws.hlo.locations import UNKNOWN, Source

PIECE = Var("piece")

_TMA_DESTINATION = 128
"""Bytes that divide the address of any slot that TMA writes."""
_MOST_MATRICES = 4
"""More would crowd the main loop's stages out of shared memory."""


@dataclass(frozen=True)
class Side:
    """The rows or the columns of a tile."""

    axes: Axes
    start: Value
    size: int
    lanes: Var
    """Each thread's positions along `axes`."""

    def indexes(self, index: Index) -> bool:
        return not set(self.axes).isdisjoint(index.axes)

    @property
    def inside(self) -> Value | None:
        """Which lanes are short of the edge; None if all of them always are."""
        size = extent(self.axes)
        return call("{0} < {1}", self.lanes, size) if size % self.size else None

    def inside_at(self, local: Value) -> Value | None:
        """As `inside`, by positions within the tile, most of which the compiler can settle."""
        edge = extent(self.axes) % self.size
        last = extent(self.axes) - edge
        return call("({0} < {1}) | ({2} < {3})", local, edge, self.start, last) if edge else None


class Evaluator:
    """Gathers statements in three lists, which the emitter places."""

    def __init__(
        self,
        expression: Expression,
        arguments: Arguments,
        outer: Positions,
        rows: Side,
        columns: Side,
        piece: int,
        prefix: str = "v",
    ) -> None:
        """`prefix` starts its variables' names. Evaluators whose values live together need two."""
        self.prefix = prefix
        self.fragment, self.pieces = Fragment(rows.size, piece), columns.size // piece
        self._expression, self._arguments, self._outer = expression, arguments, outer
        self._rows, self._columns = rows, columns
        self._piece = PIECE if self.pieces > 1 else 0
        self._column = columns.start + self._piece * piece
        self._values: dict[int, Value] = {}
        self._varying: set[int] = set()
        self._source = UNKNOWN
        self.preamble: list[Statement] = [Let(rows.lanes, rows.start + Lanes(self.fragment, 0))]
        """What depends on no column. Put early, it has its loads hidden."""
        self.vectors: list[Statement] = []
        """Copies that serve all the pieces."""
        self.each: list[Statement] = [Let(columns.lanes, self._column + Lanes(self.fragment, 1))]

    def bind(self, number: int, value: Value, varies: bool = True) -> None:
        """Gives the value of a product or a fold, in the piece `PIECE` if it varies."""
        if number in self._expression.rounded:
            step = self._expression.instructions[number]
            rounded = pointwise.rounded_product if isinstance(step, Dot) else pointwise.rounded
            value = rounded(value, step.dtype)
        self._define(number, value, varies)

    def value(self, root: int) -> Value:
        for i in sorted(self._expression.upstream([root], stop=self._values) - set(self._values)):
            step = self._expression.instructions[i]
            if isinstance(step, Constant):
                self._values[i] = pointwise.constant(step)
                continue
            args = step.args if isinstance(step, Operation) else ()
            on_columns = not self._expression.axes[i].isdisjoint(self._columns.axes)
            self._define(i, self._computed(i), on_columns or not self._varying.isdisjoint(args))
        return self._values[root]

    def tile(self, number: int, inside: Value | None, nothing: str = "0.0") -> Value:
        """A float step's values in the tile's whole shape, with `nothing` where not `inside`."""
        value, expression = self.value(number), self._expression
        if expression.upstream([number]).isdisjoint(expression.of_type(Dot)):
            value = value + Zeros(self.fragment)
        if inside is None:
            return value
        variable = Var(f"{self.prefix}{number}_inside")
        self.each.append(Let(variable, call(f"gl.where({{0}}, {{1}}, {nothing})", inside, value)))
        return variable

    def _define(self, number: int, value: Value, varies: bool) -> None:
        step, note = self._expression.instructions[number], ""
        if isinstance(step, Operation) and step.source not in (self._source, UNKNOWN):
            self._source, note = step.source, quote(step.source)
        if varies:
            self._varying.add(number)
        self._values[number] = variable = Var(f"{self.prefix}{number}")
        (self.each if varies else self.preamble).append(Let(variable, value, note=note))

    def _computed(self, number: int) -> Value:
        step = self._expression.instructions[number]
        if isinstance(step, Load):
            return pointwise.widened(self._copied(step) or self._loaded(step), step.dtype)
        if isinstance(step, Iota):
            position = call("gl.cast({0}, gl.int32)", self._position(step.index))
            return pointwise.converted(position, dtypes.I32, step.dtype)
        assert isinstance(step, Operation)
        return pointwise.applied(self._expression, number, [self._values[a] for a in step.args])

    def _copied(self, load: Load) -> Read | None:
        """What runs along the columns comes by TMA: a vector once a tile, a matrix once a piece."""
        rows, columns = self._rows, self._columns
        is_matrix = rows.indexes(load.index)
        row_axes = rows.axes if is_matrix else ()
        placed = placement.in_place(load.index, load.dtype, row_axes, columns.axes)
        if not columns.indexes(load.index) or not placed or (placed.transposed and not is_matrix):
            return None
        if is_matrix and sum(isinstance(s, Copy) for s in self.each) == _MOST_MATRICES:
            return None
        if is_matrix:
            shape, start = (rows.size, self.fragment.columns), (rows.start, self._column)
        elif columns.size * load.dtype.itemsize % _TMA_DESTINATION == 0:
            shape, start = (1, columns.size), (0, columns.start)
        else:
            return None
        tensor = self._arguments.tensor(load, load.dtype, placed, "expression")
        stored = shape[::-1] if placed.transposed else shape
        window = Buffer(f"{tensor.name}_tile", tensor.dtype, stored).whole
        copy = Copy(tensor, block_start(placed, self._outer, *start), window)
        (self.each if is_matrix else self.vectors).append(copy)
        if is_matrix:
            return Read(window.T if placed.transposed else window, self.fragment)
        return Read(window.part(1, self._piece, self.pieces), self.fragment)

    def _loaded(self, load: Load) -> Value:
        address = self._arguments.pointer(load) + self._position(load.index)
        mask = all_of(*(s.inside for s in (self._rows, self._columns) if s.indexes(load.index)))
        if mask is None:
            return call("gl.load({0})", address)
        return call("gl.load({0}, {1}, other=0)", address, mask)

    def _position(self, index: Index) -> Value:
        lanes = {side.axes: side.lanes for side in (self._rows, self._columns)}
        return evaluate(index, {**self._outer, **lanes})


def quote(source: Source) -> str:
    return "" if source == UNKNOWN else f"{source}  {source.text}".strip()
