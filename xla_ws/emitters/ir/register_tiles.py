"""Gluon for whole tiles in registers: their layouts, their subtiles and their rows."""

from xla_ws.dtypes import gluon_name
from xla_ws.emitters.ir.terms import Arange, Buffer, Fragment, Value, call


def as_operand(value: Value, result: Fragment) -> Value:
    """A tile in registers, as the left operand of an MMA."""
    return call("gl.convert_layout({0}, gl.DotOperandLayout(0, {1}, 2))", value, result)


def converted(value: Value, fragment: Fragment) -> Value:
    return call("gl.convert_layout({0}, {1})", value, fragment)


def relabelled(value: Value, fragment: Fragment) -> Value:
    """As `converted`, where no value changes its thread. The compiler checks that."""
    return call("gl.convert_layout({0}, {1}, assert_trivial=True)", value, fragment)


def split_columns(tile: Value, count: int) -> Value:
    """A tuple of `count` subtiles, from left to right."""
    return call("split_columns({0}, {1})", tile, count)


def subtile_of(subtiles: Value, number: Value, fragment: Fragment) -> Value:
    """One of those that `split_columns` gives."""
    return relabelled(call("{0}[{1}]", subtiles, number), fragment)


def every_other(tile: Value, first: int, fragment: Fragment) -> Value:
    """The even or the odd columns of a tile. The threads of a warp trade half of them."""
    pairs = call("{0}.reshape([{0}.shape[0], {1}, 2])", tile, fragment.columns)
    return converted(call("gl.split({0})[{1}]", pairs, first), fragment)


def column_of(literal: str, fragment: Fragment) -> Value:
    """The same f32 for each row."""
    return call(f"gl.full_like({{0}}, {literal}, dtype=gl.float32)", Arange(fragment, 0))


def filled(buffer: Buffer, fragment: Fragment) -> Value:
    """What a constant buffer holds."""
    value = f"{list(buffer.shape)}, {buffer.fill}, {gluon_name(buffer.dtype)}"
    return call(f"gl.full({value}, {{0}})", fragment)


def row_sum(tile: Value) -> Value:
    return call("gl.sum({0}, 1, keep_dims=True)", tile)


def row_maximum(tile: Value) -> Value:
    return call("row_maximum({0})", tile)
