"""The tile program of a matmul fusion: a persistent loop over tiles, a main loop, an epilogue.

Tensor cores would idle through the epilogue. So its last pieces wait in registers, and run one to
a step under the first MMAs of the block's next tile.

With no product there is no main loop, and the epilogue is a pass over memory.
"""

from xla_ws.dtypes import F32
from xla_ws.emitters.hopper.register_tiles import piece_of, row_maximum, split_columns
from xla_ws.emitters.ir.program import Block, If, Let, Loop, MmaWait, Program, substitute
from xla_ws.emitters.ir.terms import Fragment, Lanes, Value, Var, Zeros, call
from xla_ws.emitters.matmul import main_loop
from xla_ws.emitters.matmul.main_loop import K
from xla_ws.emitters.matmul.tiling import Counts, Tiling, tile
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.emitters.parts import pointwise
from xla_ws.emitters.parts.arguments import Arguments, digits
from xla_ws.emitters.parts.epilogue import Epilogue
from xla_ws.emitters.parts.evaluator import PIECE, Evaluator, Side
from xla_ws.emitters.parts.scheduler import BLOCK, banded, blocks_for
from xla_ws.emitters.parts.softmax import Softmax
from xla_ws.errors import ParameterError
from xla_ws.fusion.ir.indexing import Axes
from xla_ws.fusion.ir.instructions import (
    BlockMax,
    Constant,
)
from xla_ws.fusion.matmul.matcher import GROUP, MatmulSpec, groups_of

_TILE, _ROW, _COLUMN = map(Var, ("tile", "row", "column"))
_PEAK, _KEPT = map(Var, ("tile_peak", "kept_pieces"))
_ORIGIN = call("gl.where({0} == float('inf'), 0.0, {0})", _PEAK)
"""What a `peak` gives. Measured from infinity, the rest of the group would be lost."""


def emit(spec: MatmulSpec, p: BlockLevelParameters, sms: int) -> tuple[Program, Arguments]:
    if spec.overwrites and p.consumers > 1:
        message = "a kernel that works in place loads what it stores, so has one consumer"
        raise ParameterError("consumers", message)
    tiling, arguments = tile(spec), Arguments()
    counts = Counts.of(tiling, p)
    origin, outer = _tile_origin(tiling, counts, p)
    steps = [
        main_loop.step(phase, spec.operand_type, p, arguments, outer, (_ROW, _COLUMN))
        for phase in tiling.phases
    ]
    held = counts.deferred_pieces(p, sms)

    # The epilogue can be a tile behind the main loop, so then it has coordinates of its own.
    own = {v: Var(f"out_{v.name}") if held else v for v in (_ROW, _COLUMN, *outer.values())}
    rows = Side(tiling.m, own[_ROW], p.tile_m, Var("rows"))
    columns = Side(tiling.n, own[_COLUMN], p.tile_n, Var("columns"))
    own_outer: dict[Axes, Value] = {axes: own[variable] for axes, variable in outer.items()}
    for side in (side for side in (rows, columns) if side.axes == (spec.grouped,)):
        own_outer[groups_of(side.axes),] = side.start // GROUP
    epilogue = Epilogue(spec.expression, arguments, own_outer, rows, columns, p.piece)
    zeros, wait, splits, products = _accumulators(tiling, p, epilogue.fragment)
    inside = columns.inside_at(PIECE * p.piece + Lanes(epilogue.fragment, 1))
    _bind(epilogue, products)
    peaks = {i: x.args[0] for i, x in spec.expression.of_type(BlockMax).items()}
    first_pass: Block = ()
    for number, step in peaks.items():
        if p.tile_n != GROUP:
            message = f"logits are stored by groups of {GROUP}, not tile_n={p.tile_n}"
            raise ParameterError("tile_n", message)
        early = Evaluator(spec.expression, arguments, own_outer, rows, columns, p.piece, "u")
        first_pass = _peak(_bind(early, products), step, inside)
        epilogue.bind(number, _ORIGIN)
        epilogue.bind(step, call("{0}[{1}]", _KEPT, PIECE))
    for y, placed in tiling.outputs.items():
        epilogue.store(y, placed, None if y.output or placed.packed else spec.overwrites)
    folds = Softmax(spec.expression, epilogue, inside)
    totals = folds.running | dict.fromkeys(peaks, _ORIGIN)
    parts = tuple(epilogue.store_part(y, totals[y.id], tiling.outer) for y in spec.reduced)

    now, later = range(epilogue.pieces - held), range(epilogue.pieces - held, epilogue.pieces)
    catch_up: Block = ()
    if held:
        steps_ahead = substitute(steps[0], {K: PIECE - later.start})
        has_last = call("{0} > {1}", _TILE, BLOCK)
        catch_up = (
            *epilogue.run(later, each_after=steps_ahead, when=has_last),
            *([If(has_last, parts)] if parts else []),
            *(Let(mine, theirs) for theirs, mine in own.items()),
        )
    body = (
        *origin,
        *zeros,
        *catch_up,
        *folds.start,
        *(Loop(K, 0 if n else held, counts.steps[n], 1, step) for n, step in enumerate(steps)),
        *wait,
        *splits,
        *first_pass,
        *epilogue.run(now),
        *(() if held else parts),
    )
    grid = blocks_for(counts.tiles, sms)
    blank = Zeros(epilogue.fragment)
    no_peak = (
        Let(_PEAK, row_maximum(blank)),
        Let(_KEPT, call(f"({'{0}, ' * epilogue.pieces})", blank)),
    )
    nothing_yet = (
        *(Let(mine, 0) for mine in own.values()),
        *folds.start,
        *zeros,
        *splits,
        *no_peak,
    )
    tiles = Loop(_TILE, BLOCK, counts.tiles, grid, body)
    whole = (*nothing_yet, tiles, *epilogue.run(later), *parts) if held else (tiles,)
    return Program(spec.kind, arguments.in_order, whole, grid), arguments


def _accumulators(
    tiling: Tiling, p: BlockLevelParameters, piece: Fragment
) -> tuple[Block, Block, Block, dict[int, Value]]:
    """Statements to clear, await and split them, and each product's values in piece `PIECE`."""
    if not tiling.phases:
        return (), (), (), {}
    first, *others = tiling.phases
    accumulators, pieces = main_loop.accumulators(first, p), p.tile_n // p.piece
    zeros, splits = [], []
    # The later terms of a sum are in the first one's accumulator. Adding -0.0 compiles to nothing.
    nothing = pointwise.constant(Constant("-0.0", F32))
    values = {number: nothing for phase in others for number in phase.dots}
    for acc, group in accumulators.items():
        parts = Var(f"{acc.name}_pieces")
        zeros.append(Let(acc, Zeros(Fragment(p.tile_m, p.tile_n * len(group)))))
        splits.append(Let(parts, split_columns(acc, pieces * len(group))))
        for n, number in enumerate(group):
            values[number] = piece_of(parts, PIECE + n * pieces, piece)
    return tuple(zeros), (MmaWait(0, tuple(accumulators)),), tuple(splits), values


def _bind(evaluator: Evaluator, products: dict[int, Value]) -> Evaluator:
    for number, value in products.items():
        evaluator.bind(number, value)
    return evaluator


def _peak(first_pass: Evaluator, step: int, inside: Value | None) -> Block:
    """Puts a step's values in the products' place, and finds the greatest in each row."""
    peaks, tile = Var("tile_peaks"), first_pass.tile(step, inside, "float('-inf')")
    body = (
        *first_pass.each,
        Let(peaks, call("maximum({0}, {1})", peaks, tile)),
        Let(_KEPT, call("{0} + ({1},)", _KEPT, tile)),
    )
    return (
        *first_pass.preamble,
        Let(peaks, call("{0} - float('inf')", Zeros(first_pass.fragment))),
        Let(_KEPT, call("()")),
        *first_pass.vectors,
        Loop(PIECE, 0, first_pass.pieces, 1, body, unrolled=True),
        Let(_PEAK, row_maximum(peaks)),
    )


def _tile_origin(
    tiling: Tiling, counts: Counts, p: BlockLevelParameters
) -> tuple[Block, dict[Axes, Var]]:
    """Tiles run down a band of rows, column after column, so that neighbours share operands."""
    outer = digits(_TILE // (counts.m * counts.n), tiling.outer)
    variables = {axes: Var(f"batch{n}") for n, axes in enumerate(outer)}
    place = _TILE % (counts.m * counts.n) if outer else _TILE
    order, row, column = banded(place, counts.m, counts.n, p.band)
    return (
        *(Let(variables[axes], position) for axes, position in outer.items()),
        *order,
        Let(_ROW, row * p.tile_m),
        Let(_COLUMN, column * p.tile_n),
    ), variables
