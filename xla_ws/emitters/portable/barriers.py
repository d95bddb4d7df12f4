"""Orders the warps' accesses to shared memory, with a barrier for all of them where two conflict.

The pass follows what has happened to each buffer since the last barrier. A read must come after
the writes, and a write after the reads. A copy that no ring has started early is waited for before
its first reader, and never outlasts its block.
"""

import dataclasses
from dataclasses import dataclass

from xla_ws.emitters.ir.program import (
    Block,
    Copy,
    If,
    Loop,
    Statement,
    Write,
    find,
    read_from,
    rewrite,
)
from xla_ws.emitters.ir.register_tiles import filled
from xla_ws.emitters.ir.synchronized import CommitCopies, SyncThreads, WaitForCopies
from xla_ws.emitters.ir.terms import Buffer, Fragment

type _Buffers = frozenset[Buffer]

_WAIT_FOR_ALL = CommitCopies(), WaitForCopies(0)


@dataclass(frozen=True)
class _State:
    """The buffers that have been accessed since the last barrier, and those still being copied."""

    read: _Buffers = frozenset()
    written: _Buffers = frozenset()
    in_flight: _Buffers = frozenset()

    def __or__(self, other: "_State") -> "_State":
        return _State(*(vars(self)[name] | x for name, x in vars(other).items()))

    def after(self, block: Block) -> "_State":
        """`block` has no loop and no branch."""
        state = self
        for statement in block:
            match statement:
                case SyncThreads():
                    state = _State(in_flight=state.in_flight)
                case WaitForCopies():  # A ring's own groups are newer than any other in flight.
                    state = _State(state.read, state.written | state.in_flight)
                case Copy():
                    state |= _State(in_flight=_writes(statement))
                case Write():
                    state |= _State(_reads(statement), _writes(statement))
                case _:
                    state |= _State(_reads(statement))
        return state


def insert_barriers(body: Block) -> Block:
    """It also fills the constant buffers, which are then like any other."""
    constants = (x for x in find(Buffer, body) if x.fill is not None)
    fills = tuple(Write(x.whole, filled(x, Fragment.by_rows(*x.shape))) for x in constants)
    return _guarded(rewrite(fills + body, _unfilled), _State())[0]


def _unfilled(node: object) -> object:
    return dataclasses.replace(node, fill=None) if isinstance(node, Buffer) else node


def _guarded(block: Block, entry: _State) -> tuple[Block, _State]:
    result: list[Statement] = []
    state = entry
    for statement in block:
        waits = _before(statement, state)
        state = state.after(waits)
        if isinstance(statement, Loop | If):
            statement, state = _with_guarded_body(statement, state)
        else:
            state = state.after((statement,))
        result += (*waits, statement)
    if state.in_flight - entry.in_flight:
        return (*result, *_WAIT_FOR_ALL), state.after(_WAIT_FOR_ALL)
    return tuple(result), state


def _with_guarded_body(statement: Loop | If, state: _State) -> tuple[Statement, _State]:
    """The body may not run at all. That of a loop may also follow itself."""
    while True:
        body, after = _guarded(statement.body, state)
        if isinstance(statement, If) or after | state == state:
            is_sure = isinstance(statement, Loop) and (statement.trips or statement.is_never_empty)
            return dataclasses.replace(statement, body=body), after if is_sure else after | state
        state |= after


def _before(statement: Statement, state: _State) -> Block:
    """What a loop or a branch needs comes before it, unless it has a ring with waits of its own."""
    if isinstance(statement, Loop | If) and find(WaitForCopies, statement):
        return ()
    reads = _reads(statement)
    if reads & state.in_flight:
        return *_WAIT_FOR_ALL, SyncThreads()
    if reads & state.written or _writes(statement) & state.read:
        return (SyncThreads(),)
    return ()


def _reads(statement: Statement) -> _Buffers:
    return frozenset(read_from(statement))


def _writes(statement: Statement) -> _Buffers:
    kinds: tuple[type[Copy | Write], ...] = Copy, Write
    return frozenset(x.window.buffer for x in find(kinds, statement))
