"""The tile program that converts an operand to f16, under a power of two that suits that range.

The best scale follows from the greatest magnitude, but to find that first would read the operand
twice. So the kernel converts under a guess and measures as it goes. It is launched in three steps:

    SAMPLE    each CTA converts one tile, only to measure it
    GUESS     all is converted, under a scale that leaves room above the sample
    SETTLE    nothing is done if the guess was good. Otherwise all is converted again.

Each launch reads the `magnitudes` of the one before, and writes its own:

    unit, greatest, nonzeros, each CTA's greatest, each CTA's nonzeros

An element is its f16 times `unit`. The launch before found `greatest`, which is in that unit, and
counted the `nonzeros`.

An element under the normal range of f16 is rounded at random, by a hash of its position. The errors
of a row then add up as a root, even if all its elements are alike.
"""

import enum

from xla_ws.dtypes import F32, I32
from xla_ws.emitters.ir.program import Block, Let, Loop, Program, Put
from xla_ws.emitters.ir.terms import Arange, Pointer, Value, Var, Zeros, all_of, call
from xla_ws.emitters.matmul import tiling
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.parts.addressing import delinearize
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.epilogue import Epilogue
from xla_ws.emitters.parts.evaluator import SUBTILE
from xla_ws.emitters.parts.scheduler import CTA, persistent_grid
from xla_ws.emitters.parts.tile import Side, Tile
from xla_ws.fusion.ir.indexing import Axis
from xla_ws.fusion.matmul.spec import MatmulSpec
from xla_ws.utils.integers import ceil_div

STEP, EARLIER, MAGNITUDES = "step", "earlier", "magnitudes"
"""The names of its two tables, and of its record."""
SUMMARY = 3
"""How many numbers come before those of the CTAs."""

_HEADROOM = 4.0
"""How many times the sample's greatest magnitude the guess has room for, at the least."""
_LEAST_GREATEST, _F16_MAX = 2.0**13, 65504.0
"""A guess is good if it takes the greatest magnitude to between these."""

_TURN, _TILE, _ROW, _COLUMN = Var("turn"), Var("tile"), Var("row"), Var("column")
_STEP, _UNIT, _SCALE, _IS_DONE = Var("own_step"), Var("unit"), Var("scale"), Var("is_done")
_GREATEST, _MAXIMA, _HASHES = Var("greatest"), Var("maxima"), Var("hashes")
_GUESS, _NONZEROS, _COUNTS = Var("guess"), Var("nonzeros"), Var("counts")


class Step(enum.IntEnum):
    SAMPLE = 0
    GUESS = 1
    SETTLE = 2


def record_size(grid: int) -> int:
    return SUMMARY + 2 * grid


def emit(spec: MatmulSpec, p: MatmulParameters, sms: int) -> tuple[Program, Arguments]:
    """The spec's one result is the operand, and its output is in f16."""
    arguments, tiled = Arguments(), tiling.tiling_of(spec)
    counts = tiling.Counts.of(tiled, p)
    grid = persistent_grid(counts.tiles, sms)
    rows = Side(tiled.m, _ROW, p.tile_m, Var("rows"))
    columns = Side(tiled.n, _COLUMN, p.tile_n, Var("columns"))
    tile = Tile(delinearize(_TILE // (counts.m * counts.n), tiled.outer), rows, columns)

    epilogue = Epilogue(spec.expression, arguments, tile, p.piece)
    ((result, placed),) = tiled.outputs.items()
    value = epilogue.masked(result.id, all_of(rows.in_bounds, columns.in_bounds))
    subtile = _TILE * epilogue.subtiles + SUBTILE
    hashes = _HASHES + call("position_hash({0})", subtile * (p.tile_m * p.piece))
    epilogue.store_value(
        result, placed, call("scaled_to_f16({0}, {1}, {2})", value, _SCALE, hashes)
    )
    epilogue.per_subtile += [
        Let(_MAXIMA, call("maximum({0}, gl.abs({1}))", _MAXIMA, value)),
        Let(_COUNTS, call("gl.where({1} != 0.0, {0} + 1.0, {0})", _COUNTS, value)),
    ]
    places = Arange(epilogue.fragment, 0) * p.piece + Arange(epilogue.fragment, 1)

    one_tile = (
        Let(_TILE, _tile_of_turn(counts.tiles, grid)),
        Let(_ROW, _TILE // counts.n % counts.m * p.tile_m),
        Let(_COLUMN, _TILE % counts.n * p.tile_n),
        *epilogue.preamble,
        *epilogue.run(range(epilogue.subtiles), note="The conversion."),
    )
    turns = call(
        f"gl.where({{0}} == {Step.SAMPLE:d}, {grid}, gl.where({{1}}, 0, {counts.tiles}))",
        _STEP,
        _IS_DONE,
    )
    record = arguments.record(MAGNITUDES, F32, ((), (Axis("numbers", 1, record_size(grid)),)))
    body = (
        *_read_earlier(arguments, grid),
        *_choose_unit(arguments),
        Let(_MAXIMA, Zeros(epilogue.fragment)),
        Let(_COUNTS, Zeros(epilogue.fragment)),
        Let(_HASHES, call("position_hash({0})", places)),
        Loop(_TURN, CTA, turns, grid, one_tile),
        *_store_magnitudes(record, grid),
    )
    return Program("conversion", arguments.in_order, body, grid, is_conditional=True), arguments


def _tile_of_turn(tiles: int, grid: int) -> Value:
    """A sample's tiles are spread over the rows, and over the columns too."""
    waves = ceil_div(tiles, grid)
    spread = call("gl.minimum({0}, {1})", _TURN * waves + _TURN % waves, tiles - 1)
    return call(f"gl.where({{0}} == {Step.SAMPLE:d}, {{1}}, {{2}})", _STEP, spread, _TURN)


def _read_earlier(arguments: Arguments, grid: int) -> Block:
    earlier, width = arguments.table(EARLIER, F32), 1 << grid.bit_length()
    maxima, counts = (
        call("load_few({0}, {1}, {2})", earlier + first, grid, width)
        for first in (SUMMARY, SUMMARY + grid)
    )
    return (
        Let(_GUESS, call("gl.load({0})", earlier)),
        Let(_GREATEST, call("gl.reduce({0}, 0, maximum)", maxima)),
        Let(_NONZEROS, call("gl.sum({0}, 0)", counts)),
    )


def _choose_unit(arguments: Arguments) -> Block:
    settles = call(f"{{0}} == {Step.SETTLE:d}", _STEP)
    fits = call(
        f"({{0}} == 0.0) | ({{0}} >= {{1}} * {_LEAST_GREATEST}) & ({{0}} <= {{1}} * {_F16_MAX})",
        _GREATEST,
        _GUESS,
    )
    room = call(f"gl.where({{0}}, {2**16 / _F16_MAX}, {_HEADROOM})", settles)
    return (
        Let(_STEP, call("gl.load({0})", arguments.table(STEP, I32))),
        Let(_IS_DONE, call("{0} & {1}", settles, fits)),
        Let(_UNIT, call("gl.where({0}, {1}, f16_unit({2}))", _IS_DONE, _GUESS, _GREATEST * room)),
        Let(_SCALE, call("reciprocal_of_power({0})", _UNIT)),
    )


def _store_magnitudes(record: Pointer, grid: int) -> Block:
    is_first = call("{0} == 0", CTA)
    summary = _UNIT, _GREATEST * _SCALE, _NONZEROS
    greatest = call("gl.reduce(gl.reduce({0}, 1, maximum), 0, maximum)", _MAXIMA)
    return (
        *(Put(record + n, value, is_first) for n, value in enumerate(summary)),
        Put(record + SUMMARY + CTA, greatest, None),
        Put(record + SUMMARY + grid + CTA, call("gl.sum(gl.sum({0}, 1), 0)", _COUNTS), None),
    )
