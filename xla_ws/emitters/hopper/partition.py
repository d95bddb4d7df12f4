"""Gives each role its own copy of the loop nest, and shares out the rows and the registers."""

import dataclasses

from xla_ws.emitters.ir.program import (
    Block,
    Mma,
    MmaWait,
    Role,
    Store,
    Write,
    assigned,
    expand,
    find,
    rewrite,
    statements,
)
from xla_ws.emitters.ir.synchronized import CONSUMER_INDEX, GatherIn, Partition
from xla_ws.emitters.ir.terms import Arange, Fragment, Read, Window
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.emitters.passes.dead_code import without_dead_code
from xla_ws.emitters.registers import (
    GATHERING_REGISTERS,
    PRODUCER_REGISTERS,
    consumer_registers,
)
from xla_ws.errors import BuildError
from xla_ws.targets.mma import WARPGROUP


def partition(body: Block, p: BlockLevelParameters) -> tuple[Partition, ...]:
    """The consumers, and then the producer. A lone consumer with no copies needs no producer."""
    producer = _only(body, Role.PRODUCER) if p.warp_specialize else ()
    if not p.warp_specialize or (not producer and p.consumers == 1):
        return (Partition("compute", without_dead_code(body), p.warps, registers=None),)
    _check_scalar(producer)
    consumer = _split_rows(_only(body, Role.CONSUMER), p.consumers)
    gathers = bool(find(GatherIn, producer))
    warps, registers = (WARPGROUP, GATHERING_REGISTERS) if gathers else (1, PRODUCER_REGISTERS)
    left = consumer_registers(p, registers)
    return (
        Partition("consumer", consumer, p.warps, left, p.consumers, by_warp=True),
        Partition("producer", producer, warps, registers, by_warp=gathers),
    )


def _only(body: Block, role: Role) -> Block:
    return without_dead_code(expand(body, lambda s: (s,) if role in s.role else ()))


def _check_scalar(producer: Block) -> None:
    """The producer recomputes scalars. A tile would have to reach it through shared memory."""
    for statement in statements(producer):
        if isinstance(statement, Mma | MmaWait) or find(Fragment, statement, into_bodies=False):
            names = ", ".join(variable.name for variable in assigned(statement))
            raise BuildError(f"a copy depends on {names or 'a tile'} in the consumer's registers")


def _split_rows(body: Block, count: int) -> Block:
    """Narrows every register tile to the rows that one of `count` consumers takes.

    A tile that no MMA has made is all one consumer's.
    """
    if count == 1:
        return body

    def narrow(node: object) -> object:
        match node:
            case Fragment(vector=0):
                return dataclasses.replace(node, rows=node.rows // count)
            case Arange(axis=0, fragment=Fragment(vector=0)):
                return node + CONSUMER_INDEX * node.fragment.rows
            case Mma(lhs=Window() as lhs):
                return dataclasses.replace(node, lhs=lhs.part(0, CONSUMER_INDEX, count))
            case Read() | Write() if node.window.rows > 1:
                return dataclasses.replace(node, window=node.window.part(0, CONSUMER_INDEX, count))
            case Store(shape=(rows, columns)):
                at = list(node.at)
                at[-1 if node.transposed else -2] += CONSUMER_INDEX * (rows // count)
                return dataclasses.replace(node, at=tuple(at), shape=(rows // count, columns))
        return node

    return rewrite(body, narrow)
