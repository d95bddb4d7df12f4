"""Statements that evaluate an expression on a tile, one piece of its columns at a time."""

from collections.abc import Mapping
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.emitters import placement, pointwise
from xla_ws.emitters.arguments import Arguments, Positions, block_start, evaluate
from xla_ws.emitters.placement import Placement
from xla_ws.emitters.program import Block, Copy, If, Let, Loop, Statement, Store
from xla_ws.emitters.terms import Buffer, Fragment, Lanes, Read, Value, Var, all_of, call
from xla_ws.fusion.expression import Apply, Constant, Expression, Iota, Load
from xla_ws.fusion.indexing import Axes, Index, extent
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


class Epilogue:
    def __init__(
        self,
        expression: Expression,
        arguments: Arguments,
        outer: Positions,
        rows: Side,
        columns: Side,
        piece: int,
    ) -> None:
        self.fragment, self.pieces = Fragment(rows.size, piece), columns.size // piece
        self._expression, self._arguments, self._outer = expression, arguments, outer
        self._rows, self._columns = rows, columns
        self._column = columns.start + PIECE * piece
        self._values: dict[int, Value] = {}
        self._early: list[Statement] = [Let(rows.lanes, rows.start + Lanes(self.fragment, 0))]
        self._vectors: list[Statement] = []
        self._stores: list[Statement] = []
        self._each: list[Statement] = [Let(columns.lanes, self._column + Lanes(self.fragment, 1))]

    def evaluate(self, accumulators: Mapping[int, Value]) -> None:
        """`accumulators` gives each product's values in the piece `PIECE`."""
        varying = set(accumulators)
        last_source = UNKNOWN
        for i, step in enumerate(self._expression.steps):
            if isinstance(step, Constant):
                self._values[i] = pointwise.constant(step)
                continue
            args = step.args if isinstance(step, Apply) else ()
            if varying.intersection(args) or self._expression.axes[i] & set(self._columns.axes):
                varying.add(i)
            source = step.source if isinstance(step, Apply) else last_source
            note, last_source = quote(source) if source != last_source else "", source
            self._values[i] = variable = Var(f"v{i}")
            let = Let(variable, self._value(i, accumulators), note=note)
            (self._each if i in varying else self._early).append(let)

    def store(self, step: int, index: Index, placed: Placement) -> None:
        dtype = self._expression.steps[step].dtype
        tensor = self._arguments.output(index, dtype, placed)
        at = block_start(placed, self._outer, self._rows.start, self._column)
        value = pointwise.narrowed(self._values[step], dtype)
        self._stores.append(Store(tensor, at, value, (self.fragment.rows, self.fragment.columns)))

    @property
    def preamble(self) -> Block:
        """What depends on no column and no product. Put early, it has its loads hidden."""
        return tuple(self._early)

    def run(self, pieces: range, each_after: Block = (), when: Value | None = None) -> Block:
        """Evaluates some pieces, each after the given statements. They are stored only `when`."""
        stores = tuple(self._stores) if when is None else (If(when, tuple(self._stores)),)
        body = (*each_after, *self._each, *stores)
        loop = Loop(PIECE, pieces.start, pieces.stop, 1, body, unrolled=True)
        return (*self._vectors, loop) if pieces else ()

    def _value(self, number: int, accumulators: Mapping[int, Value]) -> Value:
        step = self._expression.steps[number]
        if isinstance(step, Load):
            return pointwise.widened(self._copied(step) or self._loaded(step), step.dtype)
        if isinstance(step, Iota):
            position = call("gl.cast({0}, gl.int32)", self._position(step.index))
            return pointwise.converted(position, dtypes.I32, step.dtype)
        if isinstance(step, Apply):
            args = [self._values[arg] for arg in step.args]
            return pointwise.applied(self._expression, number, args)
        if number in self._expression.rounded:
            return pointwise.rounded(accumulators[number], step.dtype)
        return accumulators[number]

    def _copied(self, load: Load) -> Read | None:
        """What runs along the columns comes by TMA: a vector once a tile, a matrix once a piece."""
        rows, columns = self._rows, self._columns
        is_matrix = rows.indexes(load.index)
        row_axes = rows.axes if is_matrix else ()
        placed = placement.in_place(load.index, load.dtype, row_axes, columns.axes)
        if not columns.indexes(load.index) or not placed or placed.transposed:
            return None
        if is_matrix and sum(isinstance(s, Copy) for s in self._each) == _MOST_MATRICES:
            return None
        if not is_matrix and columns.size * load.dtype.itemsize % _TMA_DESTINATION:
            return None
        tensor = self._arguments.tensor(load.input, load.index, load.dtype, placed)
        if is_matrix:
            shape, start = (rows.size, self.fragment.columns), (rows.start, self._column)
        else:
            shape, start = (1, columns.size), (0, columns.start)
        window = Buffer(f"{tensor.name}_tile", tensor.dtype, shape).whole
        copy = Copy(tensor, block_start(placed, self._outer, *start), window)
        (self._each if is_matrix else self._vectors).append(copy)
        return Read(window if is_matrix else window.part(1, PIECE, self.pieces), self.fragment)

    def _loaded(self, load: Load) -> Value:
        pointer = self._arguments.pointer(load.input, load.index, load.dtype)
        address = pointer + self._position(load.index)
        sides = (side for side in (self._rows, self._columns) if side.indexes(load.index))
        ragged = (side for side in sides if extent(side.axes) % side.size)
        mask = all_of(*(call("{0} < {1}", side.lanes, extent(side.axes)) for side in ragged))
        if mask is None:
            return call("gl.load({0})", address)
        return call("gl.load({0}, {1}, other=0)", address, mask)

    def _position(self, index: Index) -> Value:
        last = index.offset + sum(stride * (axis.size - 1) for axis, stride in index.terms)
        lanes = {side.axes: side.lanes for side in (self._rows, self._columns)}
        return evaluate(index, {**self._outer, **lanes}, wide=last >= 2**31)


def quote(source: Source) -> str:
    return "" if source == UNKNOWN else f"{source}  {source.text}".strip()
