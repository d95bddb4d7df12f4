"""The greatest logit in each row of a tile, from which logits in f32 are saved as f16 distances.

No subtile can be stored until that is known. So a first pass over the subtiles computes the logits,
keeps them in the accumulator's place, and finds their maximum.
"""

from xla_ws.emitters.ir.program import Block, Let, Loop
from xla_ws.emitters.ir.register_tiles import row_maximum
from xla_ws.emitters.ir.terms import Value, Var, Zeros, call
from xla_ws.emitters.parts.evaluator import SUBTILE, Evaluator
from xla_ws.emitters.parts.reductions import MINUS_INFINITY
from xla_ws.fusion.ir.instructions import Id

_BLOCK_MAX, _SO_FAR, _SUBTILES = Var("block_max"), Var("max_so_far"), Var("logit_subtiles")

VALUE = call("gl.where({0} == float('inf'), 0.0, {0})", _BLOCK_MAX)
"""The value of the `BlockMax`. Measured from infinity, the rest of the block would be lost."""
LOGITS = call("{0}[{1}]", _SUBTILES, SUBTILE)
"""The current subtile's logits, with minus infinity past the edge."""


def first_pass(evaluator: Evaluator, logits: Id, in_bounds: Value | None) -> Block:
    """The statements after which `VALUE` and `LOGITS` can be read."""
    subtile = evaluator.masked(logits, in_bounds, MINUS_INFINITY)
    body = (
        *evaluator.per_subtile,
        Let(_SO_FAR, call("maximum({0}, {1})", _SO_FAR, subtile)),
        Let(_SUBTILES, call("{0} + ({1},)", _SUBTILES, subtile)),
    )
    note = "A first pass finds each row's block max."
    return (
        *evaluator.preamble,
        Let(_SO_FAR, call("{0} - float('inf')", Zeros(evaluator.fragment))),
        Let(_SUBTILES, call("()")),
        *evaluator.vector_copies,
        Loop(SUBTILE, 0, evaluator.subtiles, 1, body, unrolled=True, note=note),
        Let(_BLOCK_MAX, row_maximum(_SO_FAR)),
    )


def placeholders(epilogue: Evaluator) -> Block:
    """Zeros in place of what the first pass sets, for a deferred epilogue's first tile."""
    zeros = Zeros(epilogue.fragment)
    a_tuple = "(" + "{0}, " * epilogue.subtiles + ")"
    return Let(_BLOCK_MAX, row_maximum(zeros)), Let(_SUBTILES, call(a_tuple, zeros))
