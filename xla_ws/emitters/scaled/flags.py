"""The flags that a conditional kernel reads: whether any is set, then each head's or tile's."""

from xla_ws.dtypes import I32
from xla_ws.emitters.ir.terms import Value, call
from xla_ws.emitters.parts.addressing import Positions, linearize
from xla_ws.emitters.parts.arguments import CONDITION, Arguments
from xla_ws.fusion.ir.indexing import Axes, row_major


def any_is_set(arguments: Arguments) -> Value:
    return call("gl.load({0}) != 0", arguments.table(CONDITION, I32))


def is_set(arguments: Arguments, axes: Axes, positions: Positions) -> Value:
    """The flag at `positions` of the `axes` that count the heads or the tiles."""
    own = 1 + linearize(row_major(axes), positions)
    return call("gl.load({0}) != 0", arguments.table(CONDITION, I32) + own)
