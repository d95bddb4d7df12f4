"""What a kernel in scaled f16 records of each row of an accumulator, for the host to check.

A tile is rounded to f16 as it is computed, and its smallest elements may be lost. So the kernel
records each row's sum of squares, and how many terms went into it. A row whose tile was all zeros,
as a padded key's is, has no terms.
"""

import dataclasses

from xla_ws.dtypes import F32
from xla_ws.emitters.attention.kv_loop import KvLoop
from xla_ws.emitters.ir.program import Block, Let
from xla_ws.emitters.ir.register_tiles import converted, row_sum
from xla_ws.emitters.ir.terms import Arange, Fragment, Value, Var, call
from xla_ws.emitters.parts.addressing import linearize
from xla_ws.emitters.parts.epilogue import put_rows
from xla_ws.fusion.ir.indexing import row_major

_BITS, _ROWS = Var("tile_bits"), Var("recorded_rows")


def names(accumulator: Var) -> tuple[str, str]:
    """Those of the records of squares and of terms. Each has the shape `[outer, rows]`."""
    return f"{accumulator.name}_squares", f"{accumulator.name}_terms"


class RowRecords:
    def __init__(self, loop: KvLoop) -> None:
        self._loop = loop
        self._fragment = Fragment(loop.rows.size, loop.columns.size)
        self.has_nonzero = call("{0} << 1 != 0", _BITS)
        """Whether a row of the tiles that were watched has any element but 0.0 and -0.0."""

    def reset(self) -> Let:
        zeros = call("gl.full_like({0}, 0, dtype=gl.uint32)", Arange(self._fragment, 0))
        return Let(_BITS, zeros)

    def watch(self, tile: Value) -> Let:
        """An `or` takes two elements in one instruction."""
        return Let(_BITS, call("{0} | row_or({1}.to(gl.uint32, bitcast=True))", _BITS, tile))

    def store(self, accumulator: Var, has_terms: Value | None) -> Block:
        """With no `has_terms`, a row is taken to have them unless it is all zeros."""
        loop = self._loop
        squares = Var(f"{accumulator.name}_row_squares")
        if has_terms is None:
            has_terms = call("{0} != 0.0", squares)
        visited = (loop.bounds.high - loop.bounds.low) * loop.columns.size
        terms = call("gl.where({0}, {1}, 0).to(gl.float32)", has_terms, visited)

        outer, rows = loop.tiling.outer, dataclasses.replace(loop.rows, indices=_ROWS)
        offset = linearize(
            row_major(outer + rows.axes), {**loop.tile.outer, rows.axes: rows.indices}
        )
        total = converted(row_sum(call("{0} * {0}", accumulator)), self._fragment)
        return (
            Let(rows.indices, rows.start + Arange(self._fragment, 0)),
            Let(squares, total),
            *(
                put_rows(loop.arguments.record(name, F32, (outer, rows.axes)) + offset, x, rows)
                for name, x in zip(names(accumulator), (squares, terms), strict=True)
            ),
        )
