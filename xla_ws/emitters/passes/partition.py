"""Gives each role its own copy of the loop nest, and shares out the rows and the registers."""

import dataclasses
from typing import Any

from xla_ws.emitters.hopper.registers import PRODUCER_REGISTERS, consumer_registers
from xla_ws.emitters.ir.program import (
    Block,
    If,
    Let,
    Loop,
    Mma,
    MmaWait,
    Role,
    Statement,
    Store,
    Write,
    assigned,
    expand,
    find,
    rewrite,
    statements,
    used,
)
from xla_ws.emitters.ir.synchronized import Partition
from xla_ws.emitters.ir.terms import Arange, Fragment, Read, Var, Window
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.errors import BuildError

PART = Var("PART")


def partition(body: Block, parameters: BlockLevelParameters) -> tuple[Partition, ...]:
    """The consumers, then the producer. A program with no copy has no use for one."""
    producer = _only(body, Role.PRODUCER) if parameters.warp_specialize else ()
    if not parameters.warp_specialize or (not producer and parameters.consumers == 1):
        return (Partition("compute", without_dead_code(body), parameters.warps, None),)
    _check_scalar(producer)
    consumer = split_rows(_only(body, Role.CONSUMER), parameters.consumers)
    registers, copies = consumer_registers(parameters), parameters.consumers
    return (
        Partition("consumer", consumer, parameters.warps, registers, copies, by_warp=True),
        Partition("producer", producer, 1, PRODUCER_REGISTERS),
    )


def _only(body: Block, role: Role) -> Block:
    return without_dead_code(expand(body, lambda s: (s,) if role in s.role else ()))


def without_dead_code(body: Block) -> Block:
    """Erases the assignments that no effect depends on, loop-carried ones too, and empty loops."""
    live: set[Var] = set()

    def matters(statement: Statement) -> bool:
        if isinstance(statement, Loop | If):
            return any(map(matters, statement.body))
        return not isinstance(statement, Let) or statement.target in live

    backwards, known = list(statements(body))[::-1], -1
    while len(live) > known:
        known = len(live)
        for statement in filter(matters, backwards):
            live.update(used(statement))
    return expand(body, lambda s: (s,) if matters(s) else ())


def _check_scalar(producer: Block) -> None:
    """The producer recomputes scalars. A tile would have to reach it through shared memory."""
    for statement in statements(producer):
        if isinstance(statement, Mma | MmaWait) or find(Fragment, statement, into_bodies=False):
            names = ", ".join(variable.name for variable in assigned(statement))
            raise BuildError(f"a copy depends on {names or 'a tile'} in the consumer's registers")


def split_rows(body: Block, count: int) -> Block:
    """Narrows every register tile to the rows of consumer `PART`, one of `count`."""
    if count == 1:
        return body

    def narrow(node: Any) -> Any:
        match node:
            case Fragment():
                return Fragment(node.rows // count, node.columns)
            case Arange(axis=0):
                return node + PART * node.fragment.rows
            case Mma(lhs=Window() as lhs):
                return dataclasses.replace(node, lhs=lhs.part(0, PART, count))
            case Read() | Write() if node.window.rows > 1:
                return dataclasses.replace(node, window=node.window.part(0, PART, count))
            case Store(shape=(rows, columns)):
                at = list(node.at)
                at[-1 if node.transposed else -2] += PART * (rows // count)
                return dataclasses.replace(node, at=tuple(at), shape=(rows // count, columns))
        return node

    return rewrite(body, narrow)
