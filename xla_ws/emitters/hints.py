"""Brings the matrices that an epilogue reads into L2, a few lines to each step of the main loop.

All blocks reach their epilogues together. If they read from memory then, they would queue for it
while the tensor cores idle.
"""

import math

from xla_ws.emitters import placement
from xla_ws.emitters.arguments import Arguments, Positions, evaluate
from xla_ws.emitters.evaluator import Side
from xla_ws.emitters.main_loop import K
from xla_ws.emitters.program import Block, Hint, Let, Loop, Statement
from xla_ws.emitters.terms import Var, call
from xla_ws.fusion.expression import Load
from xla_ws.fusion.indexing import extent
from xla_ws.fusion.matmul import Matmul

_LINE, _FIRST = Var("line"), Var("first_line")


def hints(
    work: Matmul, arguments: Arguments, outer: Positions, rows: Side, columns: Side, steps: range
) -> Block:
    """For step `K`, one of `steps`. A matrix that several tiles share is in L2 anyway."""
    result: list[Statement] = []
    for load in work.expression.of_type(Load).values():
        placed = placement.in_place(load.index, load.dtype, rows.axes, columns.axes)
        if not placed or extent(load.index.axes) < work.size:
            continue
        slow, fast = (columns, rows) if placed.transposed else (rows, columns)
        if not fast.axes or extent(fast.axes) * load.dtype.itemsize % placement.ALIGNMENT:
            continue
        each = math.ceil(slow.size / len(steps))
        length = call("gl.minimum({0}, {1})", extent(fast.axes) - fast.start, fast.size)
        end = call("gl.minimum({0}, {1})", extent(slow.axes), slow.start + slow.size)
        wide = load.index.offset + math.prod(work.inputs[load.input].shape) >= 2**31
        at = evaluate(load.index, {**outer, slow.axes: _LINE, fast.axes: fast.start}, wide)
        hint = Hint(arguments.pointer(load) + at, length * load.dtype.itemsize)
        result += [
            Let(_FIRST, slow.start + (K - steps.start) * each),
            Loop(_LINE, _FIRST, call("gl.minimum({0}, {1})", _FIRST + each, end), 1, (hint,)),
        ]
    return tuple(result)
