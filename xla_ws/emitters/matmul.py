"""The tile program of a matmul fusion: a persistent loop over tiles, a main loop, an epilogue.

Tensor cores would idle through the epilogue. So its last pieces wait in registers, and run one to
a step under the first MMAs of the block's next tile.
"""

from xla_ws.emitters import main_loop
from xla_ws.emitters.arguments import Arguments, digits
from xla_ws.emitters.epilogue import Epilogue
from xla_ws.emitters.evaluator import PIECE, Side
from xla_ws.emitters.main_loop import K
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.emitters.program import Block, Let, Loop, MmaWait, Program, substitute
from xla_ws.emitters.terms import Fragment, Value, Var, Zeros, call
from xla_ws.emitters.tiling import Counts, Tiling, tile
from xla_ws.fusion.indexing import Axes
from xla_ws.fusion.matmul import Matmul

_TILE, _ROW, _COLUMN = map(Var, ("tile", "row", "column"))
_BLOCK = call("gl.program_id(0)")


def emit(work: Matmul, p: BlockLevelParameters, multiprocessors: int) -> tuple[Program, Arguments]:
    tiling, arguments = tile(work), Arguments()
    counts = Counts.of(tiling, p)
    origin, outer = _tile_origin(tiling, counts, p)
    step = main_loop.step(work, p, arguments, outer, (_ROW, _COLUMN))
    held = counts.deferred_pieces(p, multiprocessors)

    # The epilogue can be a tile behind the main loop, so then it has coordinates of its own.
    own = {v: Var(f"out_{v.name}") if held else v for v in (_ROW, _COLUMN, *outer.values())}
    rows = Side(tiling.m, own[_ROW], p.tile_m, Var("rows"))
    columns = Side(tiling.n, own[_COLUMN], p.tile_n, Var("columns"))
    own_outer = {axes: own[variable] for axes, variable in outer.items()}
    epilogue = Epilogue(work.expression, arguments, own_outer, rows, columns, p.piece)
    zeros, splits, values = _accumulators(work, p, epilogue.fragment)
    for number, value in values.items():
        epilogue.bind(number, value)
    for result, placed in zip(work.results, tiling.outputs, strict=True):
        epilogue.store(result, placed)

    now, later = range(epilogue.pieces - held), range(epilogue.pieces - held, epilogue.pieces)
    steps_ahead = substitute(step, {K: PIECE - later.start})
    body = (
        *origin,
        *zeros,
        *epilogue.run(later, each_after=steps_ahead, when=call("{0} > {1}", _TILE, _BLOCK)),
        *(Let(mine, theirs) for theirs, mine in own.items() if held),
        *epilogue.preamble,
        Loop(K, held, counts.steps, 1, step),
        MmaWait(0, tuple(main_loop.accumulators(work, p))),
        *splits,
        *epilogue.run(now),
    )
    grid = min(counts.tiles, multiprocessors)
    nothing_yet = (*(Let(mine, 0) for mine in own.values()), *epilogue.preamble, *zeros, *splits)
    tiles = Loop(_TILE, _BLOCK, counts.tiles, grid, body)
    whole = (*nothing_yet, tiles, *epilogue.run(later)) if held else (tiles,)
    return Program("matmul", arguments.in_order, whole, grid), arguments


def _accumulators(
    work: Matmul, p: BlockLevelParameters, piece: Fragment
) -> tuple[Block, Block, dict[int, Value]]:
    """Statements to clear them and to split them, and each product's values in piece `PIECE`."""
    pieces = p.tile_n // p.piece
    zeros, splits = [], []
    values: dict[int, Value] = {}
    for acc, group in main_loop.accumulators(work, p).items():
        parts = Var(f"{acc.name}_pieces")
        zeros.append(Let(acc, Zeros(Fragment(p.tile_m, p.tile_n * len(group)))))
        splits.append(Let(parts, call("split_columns({0}, {1})", acc, pieces * len(group))))
        for n, number in enumerate(group):
            part = call("{0}[{1}]", parts, PIECE + n * pieces)
            values[number] = call("gl.convert_layout({0}, {1}, assert_trivial=True)", part, piece)
    return tuple(zeros), tuple(splits), values


def _tile_origin(
    tiling: Tiling, counts: Counts, p: BlockLevelParameters
) -> tuple[Block, dict[Axes, Var]]:
    """Tiles run down a band of rows, column after column, so that neighbours share operands."""
    outer = digits(_TILE // (counts.m * counts.n), tiling.outer)
    variables = {axes: Var(f"batch{n}") for n, axes in enumerate(outer)}
    place = _TILE % (counts.m * counts.n) if outer else _TILE
    band, first, inner = min(p.band, counts.m), Var("band"), Var("inner")
    height = call("gl.minimum({0}, {1})", counts.m - first, band) if counts.m % band else band
    return (
        *(Let(variables[axes], position) for axes, position in outer.items()),
        Let(first, place // (band * counts.n) * band),
        Let(inner, place % (band * counts.n)),
        Let(_ROW, (first + inner % height) * p.tile_m),
        Let(_COLUMN, inner // height * p.tile_n),
    ), variables
