"""Records how large the rows and the columns of an accumulator are, beside a limit.

Operands in scaled f16 lose their smallest elements. That does no harm to a line of the result in
which some element reaches the limit, nor to one that is all zeros. Any other is small, and the
fallback must run. A line is a whole column, or the part of a row that lies in one subtile.

An element is multiplied by `2 / limit`, after which its first four bits tell all that:

    s1xx    it reaches the limit           s000    it is zero           any other: it is small

A thread shifts those bits into one word for each of its places in a subtile. At the tile's end the
words are merged with `or`. The host goes on merging those of each column, in which the bit `s` now
tells of a small row.
"""

from xla_ws.dtypes import U32, U64, DType, gluon_name
from xla_ws.emitters.ir.program import Block, Let, Put
from xla_ws.emitters.ir.terms import Arange, Fragment, Value, Var, Zeros, call
from xla_ws.emitters.parts.addressing import linearize
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.tile import Tile
from xla_ws.fusion.ir.indexing import Axis, extent, row_major
from xla_ws.utils.integers import ceil_div

RECORD = "ranges"
"""The argument that takes the words. It has the shape `[outer, warps, words]`."""
SMALL_ROW = 8

_BITS = 4
_WARP_ROWS = 16
_WORDS, _ROW_WORDS = Var("words"), Var("row_words")


def last_bits(dtype: DType) -> int:
    """The word that has the last of each element's four bits set."""
    return ((1 << 8 * dtype.itemsize) - 1) // ((1 << _BITS) - 1)


class RangeCheck:
    def __init__(self, arguments: Arguments, tile: Tile, width: int) -> None:
        self._arguments, self._tile = arguments, tile
        self._fragment = Fragment(tile.rows.size, width)
        self._dtype = U32 if _BITS * tile.columns.size // width <= 32 else U64

    def reset(self) -> Let:
        return Let(_WORDS, call(f"{{0}}.to({gluon_name(self._dtype)})", Zeros(self._fragment)))

    def update(self, subtile: Value, two_over_limit: Value) -> Let:
        return Let(_WORDS, call("shift_in({0}, {1} * {2})", _WORDS, subtile, two_over_limit))

    def store(self) -> Block:
        last, row = last_bits(self._dtype), self._tile.rows.start + Arange(self._fragment, 0)
        is_small = call(f"({{0}} | {{0}} >> 1) & ~{{0}} >> 2 & {last:#x} != 0", _ROW_WORDS)
        flag = call(f"{{0}}.to({gluon_name(self._dtype)}) * {SMALL_ROW}", is_small)
        flagged = call(f"{{0}} & {7 * last:#x} | {{1}}", _WORDS, flag)
        merged = call("or_over_warp_rows({0}, {1})", flagged, self._fragment)
        return (
            Let(_ROW_WORDS, call("row_or({0})", _WORDS)),
            Put(self._address(row), merged, call("{0} == 0", row % _WARP_ROWS)),
        )

    def _address(self, row: Value) -> Value:
        rows, columns, width = self._tile.rows, self._tile.columns, self._fragment.columns
        outer = tuple(axis for axes in self._tile.outer for axis in axes)
        warps = Axis("warps", 1, ceil_div(extent(rows.axes), rows.size) * rows.size // _WARP_ROWS)
        words = Axis("words", 1, ceil_div(extent(columns.axes), columns.size) * width)
        word = columns.start // columns.size * width + Arange(self._fragment, 1)
        positions = {**self._tile.outer, (warps,): row // _WARP_ROWS, (words,): word}
        pointer = self._arguments.record(RECORD, self._dtype, (outer, (warps,), (words,)))
        return pointer + linearize(row_major((*outer, warps, words)), positions)
