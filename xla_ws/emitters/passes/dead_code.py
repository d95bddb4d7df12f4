"""Erases what a partition does not need."""

from xla_ws.emitters.ir.program import Block, If, Let, Loop, Statement, expand, statements, used
from xla_ws.emitters.ir.terms import Var


def without_dead_code(body: Block) -> Block:
    """Erases the assignments that no effect depends on, loop-carried ones too, and empty loops."""
    live: set[Var] = set()

    def matters(statement: Statement) -> bool:
        if isinstance(statement, Loop | If):
            return any(map(matters, statement.body))
        return not isinstance(statement, Let) or statement.target in live

    undecided = list(statements(body))[::-1]
    while True:
        known, rest = len(live), []
        for statement in undecided:
            if matters(statement):
                live.update(used(statement))
            else:
                rest.append(statement)
        if len(live) == known:
            break
        undecided = rest
    return expand(body, lambda s: (s,) if matters(s) else ())
