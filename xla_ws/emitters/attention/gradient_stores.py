"""Stores the backward pass's results, of which a block may hold only a part of the sum.

Parts are added to zeros in f32, in any order. Or, for the same bits on every run, each gets a
place of its own, and XLA adds them up.
"""

from xla_ws.dtypes import F32
from xla_ws.emitters.attention.kv_loop import AttentionTiling, Sweep
from xla_ws.emitters.hopper.register_tiles import piece_of, split_columns
from xla_ws.emitters.ir.program import Block, Let, Loop, Store
from xla_ws.emitters.ir.terms import Fragment, Tensor, Value, Var
from xla_ws.emitters.parts import placement, pointwise
from xla_ws.emitters.parts.arguments import Arguments, block_start, evaluate
from xla_ws.emitters.parts.epilogue import put_rows
from xla_ws.emitters.parts.evaluator import PIECE, Side
from xla_ws.fusion.attention.backward import AttentionBackwardSpec
from xla_ws.fusion.ir.indexing import Axes, row_major
from xla_ws.fusion.spec import Result


class Outlets:
    def __init__(
        self,
        spec: AttentionBackwardSpec,
        plan: AttentionTiling,
        sweep: Sweep,
        arguments: Arguments,
        piece: int,
    ) -> None:
        self._plan, self._sweep, self._arguments, self._piece = plan, sweep, arguments, piece
        self._deterministic = spec.deterministic
        self._tensors: dict[Result, Tensor] = {}

    def store(
        self,
        y: Result,
        value: Value,
        rows: Side,
        columns: Side,
        is_part: bool = False,
        may_skip: bool = False,
    ) -> Block:
        """`may_skip` says that the result is not stored at all where blocks are dead."""
        summed = self._summed(y, self._plan.outer)
        partial = summed if self._deterministic else ()
        adds = is_part or summed != partial
        dtype = F32 if adds or partial else y.dtype
        placed = placement.of_output(y.index, dtype, rows.axes, columns.axes, partial)
        if y not in self._tensors:
            zeroed = adds or (may_skip and self._plan.mask is not None)
            self._tensors[y] = self._arguments.output(y, placed, dtype, zeroed)

        width = min(self._piece, columns.size)
        pieces, count = Var(f"y{y.output}_pieces"), columns.size // width
        piece = pointwise.narrowed(piece_of(pieces, PIECE, Fragment(rows.size, width)), dtype)
        at = block_start(placed, self._sweep.outer, rows.start, columns.start + PIECE * width)
        store = Store(self._tensors[y], at, piece, (rows.size, width), placed.transposed, adds)
        split = Let(pieces, split_columns(value, count))
        return split, Loop(PIECE, 0, count, 1, (store,), unrolled=True)

    def store_rows(self, y: Result, value: Value) -> Block:
        """One value to a row is little, so here parts always go to XLA."""
        outer, rows = self._plan.outer, self._sweep.rows
        if self._summed(y, outer + rows.axes):
            pointer = self._arguments.output_pointer(y, placement.of_row_parts(outer, rows.axes))
            index = row_major(outer + rows.axes)
        else:
            pointer, index = self._arguments.output_pointer(y), y.index
            value = pointwise.narrowed(value, y.dtype)
        position = evaluate(index, {**self._sweep.outer, rows.axes: rows.lanes})
        return (put_rows(pointer + position, value, rows),)

    @staticmethod
    def _summed(y: Result, axes: Axes) -> Axes:
        return tuple(axis for axis in axes if axis not in y.index.axes)
