"""Gluon for whole tiles in registers: their layouts, their pieces and their rows."""

from xla_ws.emitters.ir.terms import Fragment, Lanes, Value, call


def as_operand(value: Value, result: Fragment) -> Value:
    """A tile in registers, as the left operand of an MMA."""
    return call("gl.convert_layout({0}, gl.DotOperandLayout(0, {1}, 2))", value, result)


def converted(value: Value, fragment: Fragment) -> Value:
    return call("gl.convert_layout({0}, {1})", value, fragment)


def relabelled(value: Value, fragment: Fragment) -> Value:
    """In a layout under which no value changes its thread. The compiler checks that."""
    return call("gl.convert_layout({0}, {1}, assert_trivial=True)", value, fragment)


def split_columns(tile: Value, count: int) -> Value:
    return call("split_columns({0}, {1})", tile, count)


def piece_of(pieces: Value, number: Value, fragment: Fragment) -> Value:
    """One of those that `split_columns` gives."""
    return relabelled(call("{0}[{1}]", pieces, number), fragment)


def column_of(literal: str, fragment: Fragment) -> Value:
    """One f32 for each row."""
    return call(f"gl.full_like({{0}}, {literal}, dtype=gl.float32)", Lanes(fragment, 0))


def row_sum(tile: Value) -> Value:
    return call("gl.sum({0}, 1, keep_dims=True)", tile)


def row_maximum(tile: Value) -> Value:
    return call("row_maximum({0})", tile)
