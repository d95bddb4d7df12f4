"""Ping-pong: the consumers take turns to start a loop's MMAs, by passing a token around.

Left alone they can fall into step. Then the tensor cores idle while both do their arithmetic.
"""

import dataclasses

from xla_ws.emitters.ir.program import Block, Let, Loop, Mma, MmaWait, Statement, expand
from xla_ws.emitters.ir.synchronized import CONSUMER_INDEX, Arrive, Barrier, Wait
from xla_ws.emitters.ir.terms import Var, call
from xla_ws.emitters.parameters import BlockLevelParameters

_STATE = Var("ping_pong_state")


def ping_pong(body: Block, p: BlockLevelParameters) -> Block:
    token = Barrier("ping_pong", p.consumers, p.arrivals)
    # The first consumer waits with the opposite parity, and so starts with the token.
    parity = call("({0} & 1) ^ (1 >> {1})", _STATE, CONSUMER_INDEX)
    take = Wait(token, CONSUMER_INDEX, parity)
    give = Arrive(token, (CONSUMER_INDEX + 1) % p.consumers), Let(_STATE, _STATE + 1)

    def with_token(statement: Statement) -> Block:
        if not isinstance(statement, Loop) or not statement.is_innermost:
            return (statement,)
        mmas = _leading_mmas(statement.body)
        if not mmas:
            return (statement,)
        block, start, stop = statement.body, mmas[0], mmas[-1] + 1
        body = (*block[:start], take, *block[start:stop], *give, *block[stop:])
        return (dataclasses.replace(statement, body=body),)

    return (Let(_STATE, 0), *expand(body, with_token))


def _leading_mmas(block: Block) -> list[int]:
    """The positions of the MMAs before a block's first wait. With no wait there are none."""
    first_wait = next((i for i, s in enumerate(block) if isinstance(s, MmaWait)), 0)
    return [i for i in range(first_wait) if isinstance(block[i], Mma)]
