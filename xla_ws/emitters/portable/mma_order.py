"""Gives each MMA the one place where it runs, since `mma.sync` has no wait.

A tile program lets an MMA run anywhere between its start and its wait. One that adds to an
accumulator runs at its start, which frees the registers of its left operand. One that starts from
zero needs new registers, so it runs as late as it can. Attention's step then has FlashAttention-2's
order, and holds only one of the two tiles at a time:

    start scores = q @ k                    acc += p @ v
    start acc += p @ v              =>      scores = q @ k
    wait for scores;  p = softmax(scores)   p = softmax(scores)
"""

import dataclasses

from xla_ws.emitters.ir.program import (
    Block,
    Copy,
    If,
    Loop,
    Mma,
    MmaWait,
    Statement,
    Write,
    assigned,
    find,
    statements,
    used,
)
from xla_ws.emitters.ir.terms import Buffer, Var


def order_mmas(block: Block) -> Block:
    """Removes every wait for an MMA."""
    result: list[Statement] = []
    held: dict[Var, list[Mma]] = {}
    for statement in block:
        if isinstance(statement, Mma) and statement.target in held:
            held[statement.target].append(statement)
            continue
        for target in [x for x, mmas in held.items() if _must_precede(mmas, statement)]:
            result += held.pop(target)
        match statement:
            case Mma(accumulate=False):
                held[statement.target] = [statement]
            case Loop() | If():
                result.append(dataclasses.replace(statement, body=order_mmas(statement.body)))
            case MmaWait():
                pass
            case _:
                result.append(statement)
    return (*result, *(mma for mmas in held.values() for mma in mmas))


def _must_precede(mmas: list[Mma], statement: Statement) -> bool:
    """Whether the statement needs their result, or changes anything that they read."""
    variables, buffers = set(find(Var, tuple(mmas))), find(Buffer, tuple(mmas))
    return any(
        mmas[0].target in used(x)
        or not variables.isdisjoint(assigned(x))
        or (isinstance(x, Copy | Write) and x.window.buffer in buffers)
        for x in statements((statement,))
    )
