"""The tile program of a matmul, whose epilogue stores tiles and sums rows."""

from xla_ws.emitters.ir.program import Block, Program
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.tile_loop import TWO_OVER_LIMIT, TileLoop
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.epilogue import Epilogue
from xla_ws.emitters.parts.reductions import RowReductions
from xla_ws.emitters.scaled.range_check import RangeCheck
from xla_ws.fusion.matmul.spec import MatmulSpec


def emit(spec: MatmulSpec, p: MatmulParameters, sms: int) -> tuple[Program, Arguments]:
    loop = TileLoop(spec, p, sms)
    epilogue = Epilogue(spec.expression, loop.arguments, loop.epilogue_tile, p.piece)
    loop.bind_dots(epilogue)
    for result, placed in loop.tiling.outputs.items():
        epilogue.store(result, placed)

    sums = RowReductions(epilogue, loop.in_bounds)
    for i in sums.running:
        sums.update(i)
    start = (*epilogue.preamble, *sums.reset())
    finish: Block = tuple(
        loop.store_partial(epilogue.tile, y, sums.running[y.id]) for y in spec.reduced
    )
    if spec.is_scaled:
        check = check_range(loop, epilogue)
        start, finish = (*start, check.reset()), (*finish, *check.store())
    return loop.program(epilogue, start, finish), loop.arguments


def check_range(loop: TileLoop, epilogue: Epilogue) -> RangeCheck:
    """Has the epilogue update a check of the product, which the caller resets and stores."""
    check = RangeCheck(loop.arguments, epilogue.tile, epilogue.fragment.columns)
    (product,) = loop.products(epilogue).values()
    epilogue.per_subtile.append(check.update(product, TWO_OVER_LIMIT))
    return check
