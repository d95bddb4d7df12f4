"""The tile program of a matmul, whose epilogue stores tiles and sums rows."""

from xla_ws.emitters.ir.program import Block, Program
from xla_ws.emitters.ir.terms import Value
from xla_ws.emitters.matmul import moments
from xla_ws.emitters.matmul.moments import MOMENTS
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.scheduler import TileScheduler
from xla_ws.emitters.matmul.tile_loop import MAY_CANCEL, TWO_OVER_LIMIT, TileLoop
from xla_ws.emitters.parts.addressing import Positions
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.epilogue import Epilogue
from xla_ws.emitters.parts.reductions import RowReductions
from xla_ws.emitters.scaled import flags
from xla_ws.emitters.scaled.range_check import RangeCheck
from xla_ws.errors import ParameterError
from xla_ws.fusion.ir.indexing import Axis, extent
from xla_ws.fusion.ir.instructions import SquaredDeviations, Sum
from xla_ws.fusion.matmul.spec import MatmulSpec
from xla_ws.utils.integers import ceil_div


def emit(
    spec: MatmulSpec, p: MatmulParameters, sms: int, scheduler: type[TileScheduler] = TileScheduler
) -> tuple[Program, Arguments]:
    if spec.block and p.piece != extent(spec.block):
        message = f"each block of {extent(spec.block)} has a scale, so piece cannot be {p.piece}"
        raise ParameterError("piece", message)
    loop = TileLoop(spec, p, sms, scheduler)
    epilogue = loop.epilogue(loop.epilogue_tile)
    for result, placed in loop.tiling.outputs.items():
        epilogue.store(result, placed)
    for result in spec.of_blocks:
        epilogue.store_for_subtile(result)

    sums = RowReductions(epilogue, loop.in_bounds)
    for i in sums.running:
        sums.update(i)
    start = (*epilogue.preamble, *sums.reset())
    finish: Block = tuple(
        loop.store_partial(epilogue.tile, y, sums.running[y.id])
        for y in spec.reduced
        if y.id in sums.running
    )
    for y in spec.reduced:
        if isinstance(variance := spec.expression[y.id], SquaredDeviations):
            terms = sums.terms(variance.args[0], Sum)
            epilogue.per_subtile += moments.update(y.id, terms, epilogue, loop.in_bounds)
            start += moments.reset(y.id, epilogue)
            finish += loop.store_partials(epilogue.tile, y, (MOMENTS,), moments.variables(y.id))
    if spec.is_scaled:
        check = check_range(loop, epilogue)
        start, finish = (*start, check.reset()), (*finish, *check.store())
    run_if = _is_flagged(loop) if spec.is_conditional and spec.dots else None
    return loop.program(epilogue, start, finish, run_if=run_if), loop.arguments


def _is_flagged(loop: TileLoop) -> Value:
    """A fallback takes only the tiles that are flagged."""
    tile = loop.recorded_tile
    rows, columns = tile.rows, tile.columns
    row = Axis("row", 1, ceil_div(extent(rows.axes), rows.size))
    column = Axis("column", 1, ceil_div(extent(columns.axes), columns.size))
    within: Positions = {(row,): rows.start // rows.size, (column,): columns.start // columns.size}
    axes = *(axis for outer in tile.outer for axis in outer), row, column
    return flags.is_set(loop.arguments, axes, {**tile.outer, **within})


def check_range(loop: TileLoop, epilogue: Epilogue) -> RangeCheck:
    """Has the epilogue update a check of the product, which the caller resets and stores."""
    check = RangeCheck(loop.arguments, loop.recorded_tile, epilogue.fragment.columns, MAY_CANCEL)
    (product,) = loop.products(epilogue).values()
    epilogue.per_subtile.append(check.update(product, TWO_OVER_LIMIT))
    return check
