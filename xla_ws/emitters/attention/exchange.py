"""The backward pass's dot that sums over a tile's rows: dQ, when the keys are stationary.

The consumers split the tile by rows, so each needs the others' rows for that sum. They exchange the
tile through shared memory, and the dot's result is added to global memory. The dot runs a step
late, so that no consumer waits for another's rows, and they are free to fall out of step.

A wide head's result would not fit in registers beside dK, so it comes in pieces.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from xla_ws.dtypes import DType
from xla_ws.emitters.attention.gradient_stores import GradientStores
from xla_ws.emitters.attention.kv_loop import PREVIOUS_COLUMN, KvLoop
from xla_ws.emitters.attention.parameters import AttentionParameters
from xla_ws.emitters.attention.tiling import along_features
from xla_ws.emitters.ir.program import Block, Let, Mma, Write, wait_for
from xla_ws.emitters.ir.terms import Buffer, Fragment, Var, Window, Zeros
from xla_ws.emitters.parts import split_operands
from xla_ws.emitters.parts.evaluator import quote
from xla_ws.emitters.parts.pointwise import narrowed
from xla_ws.errors import ParameterError
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import ChainedDot
from xla_ws.fusion.spec import Result
from xla_ws.targets.limits import WIDEST_PAIRED_ACCUMULATOR
from xla_ws.targets.mma import atom_for
from xla_ws.utils.integers import ceil_div, round_up


class _Piece(NamedTuple):
    """The dot for some of the features."""

    mmas: list[Mma]
    store: Block


class Exchange:
    def __init__(
        self,
        y: Result,
        dot: ChainedDot,
        values: list[Window],
        dtype: DType,
        p: AttentionParameters,
        loop: KvLoop,
        stores: GradientStores,
    ) -> None:
        """`values` are the parts of the dot's other operand, which is stationary."""
        parts = dot.tile_parts(dtype)
        self._dtype, self._has_two_slots = dtype, p.exchange_stages > 1
        # Two parts of a tile that wait for a single slot would not fit in registers, so they are
        # multiplied in their own step.
        self._is_late = self._has_two_slots or parts == 1
        self._columns, features = loop.columns, along_features(dot.along)
        is_wide = features.size > WIDEST_PAIRED_ACCUMULATOR
        if is_wide and p.consumers == 1:  # It waits for no other, and has no room to keep a tile.
            self._is_late = False
        if self._is_late:
            self._columns = dataclasses.replace(loop.columns, start=PREVIOUS_COLUMN)
        self._tile = [
            Buffer(name, dtype, (p.tile_m, p.tile_n)).whole
            for name in split_operands.part_names("exchange", parts)
        ]

        # The consumers share out the rows of the result. Those are the tile's columns if it has
        # enough, and otherwise the features.
        tile, values = (loop.readdressed(x, self._columns.start) for x in (self._tile, values))
        least = atom_for(dtype).rows * p.warpgroups
        if max(p.tile_n, features.size) < least:
            message = f"{p.warpgroups} warpgroups cannot share tile_n={p.tile_n}"
            raise ParameterError("tile_n", message)
        width = min(least, features.size) if is_wide else features.size
        self._pieces = []
        for n in range(ceil_div(extent(dot.along), width)):
            own = dataclasses.replace(features, start=n * width, size=width)
            windows = [x.part(1, n, features.size // width) for x in values]
            if p.tile_n >= least:
                lhs, rhs, rows, columns = tile, windows, self._columns, own
            else:
                lhs, rhs, rows, columns = windows, tile, own, self._columns
            partial = Var(f"partial{y.output}_{n}" if n else f"partial{y.output}")
            zeros, lhs = Zeros(Fragment(rows.size, columns.size)), split_operands.transposed(lhs)
            mmas = split_operands.dot(partial, lhs, rhs, zeros, quote(dot.source))
            store = stores.store(
                y, partial, rows, columns, is_partial=True, is_transposed=rows is own
            )
            self._pieces.append(_Piece(mmas, store))

    def before_loop(self) -> Block:
        """Gives the first step a tile of zeros, whose result is stored past the edge: nowhere."""
        if not self._is_late:
            return ()
        past_edge = round_up(extent(self._columns.axes), self._columns.size)
        zeros = narrowed(Zeros(Fragment(*self._tile[0].shape)), self._dtype)
        return *(Write(part, zeros) for part in self._tile), Let(PREVIOUS_COLUMN, past_edge)

    def step(self, tile: Sequence[Var], others: Sequence[Mma]) -> Block:
        """Hands over the parts of this step's `tile`, and runs the dot among the step's `others`.

        The dot is never the last MMA, so that its result is stored under another.
        """
        write = [Write(window, part) for window, part in zip(self._tile, tile, strict=True)]
        if len(self._pieces) > 1:
            if self._is_late:
                return *self._piece_by_piece((), others), *write, *wait_for(others)
            return *write, *self._piece_by_piece(others, ())
        ((mmas, stores),), leading, last = self._pieces, others[:-1], others[-1:]
        if not self._is_late:
            issue = *write, *leading, *mmas, *last
            store = *wait_for(mmas, pending=len(last)), *stores
        elif self._has_two_slots:
            issue = *mmas, *leading, *write, *last
            store = *wait_for(mmas, pending=len(others)), *stores
        else:
            # The only slot is free once the dot has read the previous step's tile from it.
            issue = *mmas, *others
            store = *wait_for(mmas, pending=len(others)), *stores, *write
        return *issue, *store, *wait_for(others)

    def after_loop(self) -> Block:
        """Multiplies the last step's tile."""
        return self._piece_by_piece((), ()) if self._is_late else ()

    def _piece_by_piece(self, before: Sequence[Mma], after: Sequence[Mma]) -> Block:
        """Each piece is stored under the MMAs of the next. Those `after` are left in flight."""
        first, *following = *(x.mmas for x in self._pieces), after
        block: Block = (*before, *first, *wait_for(before, pending=len(first)))
        for piece, mmas in zip(self._pieces, following, strict=True):
            block += (*mmas, *wait_for(piece.mmas, pending=len(mmas)), *piece.store)
        return block
