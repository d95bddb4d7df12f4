"""The tile scheduler, which decides which CTA takes which tile."""

from xla_ws.emitters.ir.program import Block, Let
from xla_ws.emitters.ir.terms import Value, Var, call
from xla_ws.utils.integers import ceil_div

CTA = call("gl.program_id(0)")

_GROUP_START, _IN_GROUP = Var("group_start"), Var("in_group")


def persistent_grid(tiles: int, sms: int) -> int:
    """The fewest CTAs that take no more waves than one on every SM would.

    On 132 SMs, 256 tiles take two waves, and 128 CTAs are enough for that. Fewer CTAs share more
    in L2, and leave power for the clock.
    """
    waves = ceil_div(tiles, sms)
    return ceil_div(tiles, waves)


def swizzled(tile: Value, rows: Value, columns: int, group: int) -> tuple[Block, Value, Value]:
    """The row and column of a numbered tile, after the statements that they need.

    Tiles run down a swizzle group of rows, column after column, so that those in flight together
    share their operands in L2. With three rows, three columns and a group of two, the order is:

        0 2 4
        1 3 5
        6 7 8
    """
    if isinstance(rows, int):
        group = min(group, rows)
    statements = (
        Let(_GROUP_START, tile // (group * columns) * group),
        Let(_IN_GROUP, tile % (group * columns)),
    )
    height: Value = group
    if not isinstance(rows, int) or rows % group:
        height = call("gl.minimum({0}, {1})", rows - _GROUP_START, group)
    return statements, _GROUP_START + _IN_GROUP % height, _IN_GROUP // height


def opaque(count: int) -> Value:
    """`count`, in a form that the compilers cannot take for a constant."""
    return call("gl.minimum({0}, {0} * gl.num_programs(0))", count)
