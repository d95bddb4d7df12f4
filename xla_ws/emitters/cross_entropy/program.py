"""The tile program of both of cross-entropy's kernels, on the matmul's loop over tiles.

The forward kernel runs an online softmax over each tile of logits, and stores that tile's part of
every row's statistics. It may also save the logits. The backward kernel gives their gradient, from
a dot that it does again or from the saved logits, which it can overwrite.
"""

import dataclasses

from xla_ws.emitters.cross_entropy import block_max
from xla_ws.emitters.ir.program import Block, Program
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.program import check_range
from xla_ws.emitters.matmul.tile_loop import TileLoop
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.softmax import OnlineSoftmax
from xla_ws.emitters.parts.tile import Tile
from xla_ws.errors import ParameterError
from xla_ws.fusion.cross_entropy.spec import CrossEntropySpec
from xla_ws.fusion.ir.indexing import Axis
from xla_ws.fusion.ir.instructions import BlockMax
from xla_ws.fusion.matmul.spec import GROUP, groups_of


def emit(spec: CrossEntropySpec, p: MatmulParameters, sms: int) -> tuple[Program, Arguments]:
    _check(spec, p)
    loop = TileLoop(spec, p, sms)
    tile = _with_group(loop.epilogue_tile, spec.grouped)
    epilogue = loop.epilogue(tile)

    first_pass: Block = ()
    maxima = spec.expression.of_type(BlockMax)
    for i, maximum in maxima.items():
        evaluator = loop.epilogue(tile, prefix="u")
        first_pass = block_max.first_pass(evaluator, maximum.args[0], loop.in_bounds)
        epilogue.bind(i, block_max.VALUE)
        epilogue.bind(maximum.args[0], block_max.LOGITS)

    for result, placed in loop.tiling.outputs.items():
        is_in_place = result.output == 0 and not placed.packed
        epilogue.store(result, placed, spec.overwrites if is_in_place else None)
    softmax = OnlineSoftmax(epilogue, loop.in_bounds)
    statistics = softmax.running | dict.fromkeys(maxima, block_max.VALUE)
    start = softmax.start
    finish: Block = tuple(loop.store_partial(tile, y, statistics[y.id]) for y in spec.reduced)
    if spec.checks_lines:
        check = check_range(loop, epilogue)
        start, finish = (*start, check.reset()), (*finish, *check.store())
    placeholders = block_max.placeholders(epilogue) if maxima else ()
    return loop.program(epilogue, start, finish, first_pass, placeholders), loop.arguments


def _check(spec: CrossEntropySpec, p: MatmulParameters) -> None:
    if spec.overwrites and p.consumers > 1:
        message = "a kernel that works in place loads what it stores, so has one consumer"
        raise ParameterError("consumers", message)
    if spec.expression.of_type(BlockMax) and p.tile_n != GROUP:
        message = f"logits are stored by groups of {GROUP}, not tile_n={p.tile_n}"
        raise ParameterError("tile_n", message)


def _with_group(tile: Tile, vocabulary: Axis | None) -> Tile:
    """Adds the number of the tile's block of the vocabulary, by which its block max is found."""
    outer = dict(tile.outer)
    for side in (tile.rows, tile.columns):
        if side.axes == (vocabulary,):
            outer[(groups_of(side.axes),)] = side.start // GROUP
    return dataclasses.replace(tile, outer=outer)
