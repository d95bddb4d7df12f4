"""Marks each statement as the producer's, the consumer's, or both."""

import dataclasses

from xla_ws.emitters.ir.program import (
    Block,
    Copy,
    If,
    Loop,
    Role,
    Statement,
    assigned,
    expand,
    statements,
    used,
)
from xla_ws.emitters.ir.terms import Var


def assign_roles(body: Block) -> Block:
    """Copies are the producer's. What decides whether and where they happen is shared."""
    needed: set[Var] = set()

    def concerns_producer(statement: Statement) -> bool:
        if isinstance(statement, Loop | If):
            return any(map(concerns_producer, statement.body))
        return isinstance(statement, Copy) or not needed.isdisjoint(assigned(statement))

    while more := {v for s in statements(body) if concerns_producer(s) for v in used(s)} - needed:
        needed |= more

    def mark(statement: Statement) -> Block:
        shared = Role.BOTH if concerns_producer(statement) else Role.CONSUMER
        role = Role.PRODUCER if isinstance(statement, Copy) else shared
        return (dataclasses.replace(statement, role=role),)

    return expand(body, mark)
