"""Makes the consumers take turns to start a loop's MMAs.

Left alone they can fall into step. Then the tensor cores idle while both do their arithmetic.
"""

import dataclasses

from xla_ws.emitters.ir.program import Block, Let, Loop, Mma, MmaWait, Statement, expand, find
from xla_ws.emitters.ir.synchronized import Arrive, Barrier, Wait
from xla_ws.emitters.ir.terms import Var, call
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.emitters.passes.partition import PART

_TURN = Var("mma_turn")


def alternate(body: Block, p: BlockLevelParameters) -> Block:
    go = Barrier("mma_go", p.consumers, p.arrivals)
    take = Wait(go, PART, call("({0} & 1) ^ (1 >> {1})", _TURN, PART))
    give = Arrive(go, (PART + 1) % p.consumers), Let(_TURN, _TURN + 1)

    def in_turns(loop: Statement) -> Block:
        if not isinstance(loop, Loop) or any(not x.unrolled for x in find(Loop, loop.body)):
            return (loop,)
        block = loop.body
        end = next((i for i, s in enumerate(block) if isinstance(s, MmaWait)), 0)
        if not (mmas := [i for i, s in enumerate(block[:end]) if isinstance(s, Mma)]):
            return (loop,)
        start, stop = mmas[0], mmas[-1] + 1
        body = (*block[:start], take, *block[start:stop], *give, *block[stop:])
        return (dataclasses.replace(loop, body=body),)

    return (Let(_TURN, 0), *expand(body, in_turns))
