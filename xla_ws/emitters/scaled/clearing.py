"""The tile program that zeroes the flagged heads of an array, for a fallback to add to afresh."""

from xla_ws.emitters.ir.program import Program
from xla_ws.emitters.ir.terms import Zeros
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.tile_loop import TileLoop
from xla_ws.emitters.parts import pointwise
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.epilogue import Epilogue
from xla_ws.emitters.scaled import flags
from xla_ws.fusion.matmul.spec import MatmulSpec


def emit(spec: MatmulSpec, p: MatmulParameters, sms: int) -> tuple[Program, Arguments]:
    loop = TileLoop(spec, p, sms)
    epilogue = Epilogue(spec.expression, loop.arguments, loop.epilogue_tile, p.piece)
    for result, placed in loop.tiling.outputs.items():
        zeros = pointwise.narrowed(Zeros(epilogue.fragment), result.dtype)
        epilogue.store_value(result, placed, zeros)
    is_flagged = flags.is_set(loop.arguments, spec.batch, epilogue.tile.outer)
    return loop.program(epilogue, (), (), store_if=is_flagged), loop.arguments
