"""Records how large each row and each column of an accumulator is, beside a limit.

Operands in scaled f16 lose their smallest elements. That does no harm to a row or a column of the
result in which some element reaches the limit, nor to one that is all zeros. The host looks for any
other, and then has the fallback run.

An element is multiplied by `2 / limit`, after which its first four bits tell all that:

    s1xx    it reaches the limit           s000    it is zero           any other: it is small

A thread shifts those bits into one word for each of its places in a subtile. At the tile's end the
words are merged along the rows and along the columns, with `or`.
"""

from xla_ws.dtypes import U32, U64, gluon_name
from xla_ws.emitters.ir.program import Block, Let, Put
from xla_ws.emitters.ir.terms import Arange, Fragment, Value, Var, Zeros, call
from xla_ws.emitters.parts.addressing import linearize
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.tile import Tile
from xla_ws.fusion.ir.indexing import Axis, extent, row_major
from xla_ws.utils.integers import ceil_div

BITS = 4
"""The leading bits of an element that a word keeps."""
_WARP_ROWS = 16


def names(subject: str) -> tuple[str, str]:
    """Those of the two arguments that record an accumulator's rows and its columns."""
    return f"{subject}_rows", f"{subject}_columns"


class RangeCheck:
    """Both records have the shape `[outer, parts, lines]`, and the host merges the parts."""

    def __init__(self, subject: str, arguments: Arguments, tile: Tile, width: int) -> None:
        self._subject, self._arguments, self._tile = subject, arguments, tile
        self._fragment = Fragment(tile.rows.size, width)
        self._words = Var(f"{subject}_words")
        self._dtype = U32 if BITS * tile.columns.size // width <= 32 else U64

    def reset(self) -> Let:
        zeros = call(f"{{0}}.to({gluon_name(self._dtype)})", Zeros(self._fragment))
        return Let(self._words, zeros)

    def update(self, subtile: Value, two_over_limit: Value) -> Let:
        shifted = call("shift_in({0}, {1} * {2})", self._words, subtile, two_over_limit)
        return Let(self._words, shifted)

    def store(self) -> Block:
        rows, columns, width = self._tile.rows, self._tile.columns, self._fragment.columns
        padded_rows = ceil_div(extent(rows.axes), rows.size) * rows.size
        column_tiles = ceil_div(extent(columns.axes), columns.size)
        row, column_tile = rows.start + Arange(self._fragment, 0), columns.start // columns.size
        of_rows, of_columns = names(self._subject)

        row_address = self._address(of_rows, (column_tiles, column_tile), (padded_rows, row))
        column_address = self._address(
            of_columns,
            (padded_rows // _WARP_ROWS, row // _WARP_ROWS),
            (column_tiles * width, column_tile * width + Arange(self._fragment, 1)),
        )
        over_warp = call("or_over_warp_rows({0}, {1})", self._words, self._fragment)
        return (
            Put(row_address, call("row_or({0})", self._words), None),
            Put(column_address, over_warp, call("{0} == 0", row % _WARP_ROWS)),
        )

    def _address(self, name: str, part: tuple[int, Value], line: tuple[int, Value]) -> Value:
        """`part` and `line` each are a count and a position."""
        outer = tuple(axis for axes in self._tile.outer for axis in axes)
        parts, lines = Axis("parts", 1, part[0]), Axis("lines", 1, line[0])
        pointer = self._arguments.record(name, self._dtype, (outer, (parts,), (lines,)))
        positions = {**self._tile.outer, (parts,): part[1], (lines,): line[1]}
        return pointer + linearize(row_major((*outer, parts, lines)), positions)
