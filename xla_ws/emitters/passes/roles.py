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
    needed: set[Var] = set()  # The variables that the producer reads.

    def concerns_producer(statement: Statement) -> bool:
        if isinstance(statement, Loop | If):
            return any(map(concerns_producer, statement.body))
        return isinstance(statement, Copy) or not needed.isdisjoint(assigned(statement))

    while True:
        read = {variable for s in statements(body) if concerns_producer(s) for variable in used(s)}
        if read <= needed:
            break
        needed |= read

    def mark(statement: Statement) -> Block:
        if isinstance(statement, Copy):
            role = Role.PRODUCER
        else:
            role = Role.BOTH if concerns_producer(statement) else Role.CONSUMER
        return (dataclasses.replace(statement, role=role),)

    return expand(body, mark)
