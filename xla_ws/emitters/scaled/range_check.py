"""Records which elements of an accumulator are small: under a limit, and not zero.

Operands in scaled f16 lose their least elements, which does no harm to a result that reaches the
limit. An element is multiplied by `2 / limit`, after which its first four bits tell what it is:

    s1xx    it reaches the limit           s000    it is zero           any other: it is small

A thread shifts those bits into one word for each of its places in a subtile. At the tile's end it
turns them into the flags below, and merges those of a warp's 16 rows with `or`. The host decides
from them whether the small elements have only cancelled by chance.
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
SMALL, POSITIVE, NEGATIVE = 1, 2, 4
"""The flags in a column's four bits. Only an element that reaches the limit gives its sign."""
SMALL_ROW = 8
"""A flag in the last four bits: a row has a small element where its terms may not cancel.

It has no large element in that subtile, its large ones in the tile lack a sign, or the operands are
so sparse that no sum has many terms.
"""

_BITS = 4
WARP_ROWS = 16
_WORDS, _LARGE, _FLAGS, _ROW_FLAGS = map(Var, ("words", "large", "flags", "row_flags"))


def last_bits(dtype: DType) -> int:
    """The word that has the last of each element's four bits set."""
    return ((1 << 8 * dtype.itemsize) - 1) // ((1 << _BITS) - 1)


class RangeCheck:
    def __init__(self, arguments: Arguments, tile: Tile, width: int, may_cancel: Value) -> None:
        """`may_cancel` is zero if the operands are sparse."""
        self._arguments, self._tile, self._may_cancel = arguments, tile, may_cancel
        self._fragment = Fragment(tile.rows.size, width)
        self._dtype = U32 if _BITS * tile.columns.size // width <= 32 else U64

    def reset(self) -> Let:
        return Let(_WORDS, call(f"{{0}}.to({gluon_name(self._dtype)})", Zeros(self._fragment)))

    def update(self, subtile: Value, two_over_limit: Value) -> Let:
        return Let(_WORDS, call("shift_in({0}, {1} * {2})", _WORDS, subtile, two_over_limit))

    def store(self) -> Block:
        last, row = last_bits(self._dtype), self._tile.rows.start + Arange(self._fragment, 0)
        small = call(f"({{0}} | {{0}} >> 1) & ~{{1}} & {last:#x}", _WORDS, _LARGE)
        sign = call("{1} + ({0} >> 3 & {1}) << 1", _WORDS, _LARGE)
        row_flag = call(f"{{0}}.to({gluon_name(self._dtype)}) * {SMALL_ROW}", self._is_small_row())
        merged = call("or_over_warp_rows({0} | {1}, {2})", _FLAGS, row_flag, self._fragment)
        return (
            Let(_LARGE, call(f"{{0}} >> 2 & {last:#x}", _WORDS)),
            Let(_FLAGS, call("{0} | {1}", small, sign)),
            Let(_ROW_FLAGS, call("row_or({0})", _FLAGS)),
            Put(self._address(row), merged, call("{0} == 0", row % WARP_ROWS)),
        )

    def _is_small_row(self) -> Value:
        last = last_bits(self._dtype)
        is_alone = call(f"{{0}} & ~({{0}} >> 1 | {{0}} >> 2) & {last:#x} != 0", _ROW_FLAGS)
        has_small, has_positive, has_negative = (
            call(f"{{0}} & {last * flag:#x} != 0", _ROW_FLAGS)
            for flag in (SMALL, POSITIVE, NEGATIVE)
        )
        cancels = call("{0} & {1} & ({2} != 0.0)", has_positive, has_negative, self._may_cancel)
        return call("{0} | {1} & ~{2}", is_alone, has_small, cancels)

    def _address(self, row: Value) -> Value:
        rows, columns, width = self._tile.rows, self._tile.columns, self._fragment.columns
        outer = tuple(axis for axes in self._tile.outer for axis in axes)
        warps = Axis("warps", 1, ceil_div(extent(rows.axes), rows.size) * rows.size // WARP_ROWS)
        words = Axis("words", 1, ceil_div(extent(columns.axes), columns.size) * width)
        word = columns.start // columns.size * width + Arange(self._fragment, 1)
        positions = {**self._tile.outer, (warps,): row // WARP_ROWS, (words,): word}
        pointer = self._arguments.record(RECORD, self._dtype, (outer, (warps,), (words,)))
        return pointer + linearize(row_major((*outer, warps, words)), positions)
