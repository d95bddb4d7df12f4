"""Which block takes which tile."""

from xla_ws.emitters.ir.program import Block, Let
from xla_ws.emitters.ir.terms import Value, Var, call
from xla_ws.utils.integers import ceil_div

BLOCK = call("gl.program_id(0)")


def opaque(count: int) -> Value:
    """`count`, in a form that the compilers cannot take for a constant."""
    return call("gl.minimum({0}, {0} * gl.num_programs(0))", count)


def banded(place: Value, rows: int, columns: int, band: int) -> tuple[Block, Value, Value]:
    """Statements that give the row and column of a place, going down one band of rows at a time."""
    band, first, inner = min(band, rows), Var("band"), Var("inner")
    height = call("gl.minimum({0}, {1})", rows - first, band) if rows % band else band
    order = Let(first, place // (band * columns) * band), Let(inner, place % (band * columns))
    return order, first + inner % height, inner // height


def blocks_for(tiles: int, sms: int) -> int:
    """The fewest that take no more waves. They share more in L2, and leave power for the clock."""
    waves = ceil_div(tiles, sms)
    return ceil_div(tiles, waves)
