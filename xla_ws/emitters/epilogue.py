"""Statements that evaluate an expression on one piece of a tile."""

from collections.abc import Mapping
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.emitters import placement, pointwise
from xla_ws.emitters.arguments import Arguments, Positions, block_start, evaluate
from xla_ws.emitters.program import Block, Copy, Let, Statement
from xla_ws.emitters.terms import Buffer, Fragment, Lanes, Read, Value, Var, all_of, call
from xla_ws.fusion.expression import Apply, Constant, Expression, Iota, Load
from xla_ws.fusion.indexing import Axes, Index, extent
from xla_ws.hlo.locations import UNKNOWN, Source

_TMA_DESTINATION = 128
"""Bytes that divide the address of any block that TMA writes."""


@dataclass(frozen=True)
class Side:
    """The rows or the columns of a piece."""

    axes: Axes
    start: Value
    is_ragged: bool


class Epilogue:
    def __init__(
        self,
        expression: Expression,
        arguments: Arguments,
        fragment: Fragment,
        outer: Positions,
        rows: Side,
        columns: Side,
    ) -> None:
        self._expression, self._arguments, self._fragment = expression, arguments, fragment
        self._outer, self._rows, self._columns = outer, rows, columns
        self._lanes = {rows: Var("rows"), columns: Var("columns")}
        self.values: dict[int, Value] = {}

    def emit(self, accumulators: Mapping[int, Value]) -> tuple[Block, Block]:
        """The statements that a whole tile shares, then those for each piece."""
        shared: list[Statement] = [Let(Var("rows"), self._rows.start + Lanes(self._fragment, 0))]
        each: list[Statement] = [
            Let(Var("columns"), self._columns.start + Lanes(self._fragment, 1))
        ]
        varying = set(accumulators)
        last_source = UNKNOWN
        for i, step in enumerate(self._expression.steps):
            if isinstance(step, Constant):
                self.values[i] = pointwise.constant(step)
                continue
            args = step.args if isinstance(step, Apply) else ()
            if varying.intersection(args) or self._expression.axes[i] & set(self._columns.axes):
                varying.add(i)
            source = step.source if isinstance(step, Apply) else last_source
            note = quote(source) if source != last_source else ""
            last_source = source
            copies, value = self._step(i, accumulators)
            self.values[i] = variable = Var(f"v{i}")
            (each if i in varying else shared).extend([*copies, Let(variable, value, note=note)])
        return tuple(shared), tuple(each)

    def _step(self, number: int, accumulators: Mapping[int, Value]) -> tuple[Block, Value]:
        """A step's value, and the copies that must precede it."""
        step = self._expression.steps[number]
        if isinstance(step, Load):
            copies, value = self._load(step)
            return copies, pointwise.widened(value, step.dtype)
        if isinstance(step, Iota):
            position = call("gl.cast({0}, gl.int32)", self._position(step.index))
            return (), pointwise.converted(position, dtypes.I32, step.dtype)
        if isinstance(step, Apply):
            args = [self.values[arg] for arg in step.args]
            return (), pointwise.applied(self._expression, number, args)
        value = accumulators[number]
        return (), pointwise.rounded(
            value, step.dtype
        ) if number in self._expression.rounded else value

    def _load(self, load: Load) -> tuple[Block, Value]:
        """What runs along the columns comes by TMA, ahead of its use. Threads load the rest."""
        rows, columns = (side in self._sides(load.index) for side in (self._rows, self._columns))
        shape = (self._fragment.rows if rows else 1, self._fragment.columns)
        row_axes = self._rows.axes if rows else ()
        placed = placement.in_place(load.index, load.dtype, row_axes, self._columns.axes)
        is_aligned = shape[0] * shape[1] * load.dtype.itemsize % _TMA_DESTINATION == 0
        if columns and placed and not placed.transposed and is_aligned:
            tensor = self._arguments.tensor(load.input, load.index, load.dtype, placed)
            window = Buffer(f"{tensor.name}_tile", tensor.dtype, shape).whole
            row = self._rows.start if rows else 0
            at = block_start(placed, self._outer, row, self._columns.start)
            return (Copy(tensor, at, window),), Read(window, self._fragment)

        pointer = self._arguments.pointer(load.input, load.index, load.dtype)
        address = pointer + self._position(load.index)
        ragged = (side for side in self._sides(load.index) if side.is_ragged)
        mask = all_of(*(call("{0} < {1}", self._lanes[s], extent(s.axes)) for s in ragged))
        if mask is None:
            return (), call("gl.load({0})", address)
        return (), call("gl.load({0}, {1}, other=0)", address, mask)

    def _sides(self, index: Index) -> list[Side]:
        return [side for side in self._lanes if set(side.axes) & set(index.axes)]

    def _position(self, index: Index) -> Value:
        last = index.offset + sum(stride * (axis.size - 1) for axis, stride in index.terms)
        lanes = {side.axes: variable for side, variable in self._lanes.items()}
        return evaluate(index, {**self._outer, **lanes}, wide=last >= 2**31)


def quote(source: Source) -> str:
    return "" if source == UNKNOWN else f"{source}  {source.text}".strip()
