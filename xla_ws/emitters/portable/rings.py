"""Starts a loop's copies some iterations before their use, into a ring of slots.

Each iteration commits one group of copies, even an empty one, so a wait can count back from the
newest. With three slots:

    for early in range(2):
        if early < steps: copy(early, to=slot[early])
        commit()
    for k in range(steps):
        wait until 1 group is in flight;  barrier()
        if k + 2 < steps: copy(k + 2, to=slot[(k + 2) % 3])
        commit()
        mma(slot[k % 3])

One barrier serves twice. Every warp's share of this step's slot has landed, and every warp has
finished with the slot that is filled next. The scalars that lead to the copies run ahead with
them, in variables of their own.
"""

import collections
import dataclasses

from xla_ws.emitters.ir.program import (
    Block,
    Copy,
    If,
    Let,
    Loop,
    Mma,
    Role,
    Statement,
    expand,
    find,
    read_from,
    rewrite,
    substitute,
    used,
)
from xla_ws.emitters.ir.synchronized import CommitCopies, Prefetch, SyncThreads, WaitForCopies
from xla_ws.emitters.ir.terms import Buffer, Value, Var, Window, call
from xla_ws.emitters.parameters import BlockLevelParameters

_EARLY = Var("early")


def prefetch(body: Block, p: BlockLevelParameters) -> Block:
    slots: dict[str, int] = collections.defaultdict(int)

    def pipelined(loop: Statement) -> Block:
        if not isinstance(loop, Loop) or not _can_run_ahead(loop) or _slots(loop, p) == 1:
            return (loop,)
        count = _slots(loop, p)
        for buffer in _copied(loop):
            slots[buffer.name] = max(slots[buffer.name], count)
        return _skewed(loop, count)

    def as_a_ring(node: object) -> object:
        if isinstance(node, Buffer) and node.name in slots:
            return dataclasses.replace(node, slots=slots[node.name])
        return node

    return rewrite(expand(expand(body, _inlined_if_run_once), pipelined), as_a_ring)


def _inlined_if_run_once(loop: Statement) -> Block:
    """The copies of a tile's only subtile can then run ahead in the loop over the tiles."""
    if isinstance(loop, Loop) and loop.unrolled and loop.trips == 1 and find(Copy, loop.body):
        return substitute(loop.body, {loop.variable: loop.start})
    return (loop,)


def _copied(loop: Loop) -> list[Buffer]:
    return [s.window.buffer for s in loop.body if isinstance(s, Copy)]


def _can_run_ahead(loop: Loop) -> bool:
    """It must make all its copies in each iteration, and fill each buffer before it reads it."""
    nested = (s for s in loop.body if isinstance(s, Loop | If))
    if not _copied(loop) or any(Role.PRODUCER in s.role for s in nested):
        return False
    read: set[Buffer] = set()
    for statement in loop.body:
        if isinstance(statement, Copy) and statement.window.buffer in read:
            return False
        read.update(read_from(statement))
    return loop.is_innermost


def _slots(loop: Loop, p: BlockLevelParameters) -> int:
    """A ring is deep for MMAs, and shallow for other reads."""
    count = p.stages if find(Mma, loop) or p.stages == 1 else p.operand_stages
    return min(count, loop.trips or count)


def _skewed(loop: Loop, slots: int) -> Block:
    ahead, copied = slots - 1, set(_copied(loop))
    loading = tuple(s for s in loop.body if Role.PRODUCER in s.role)
    carried, renamed = _variables(loading)

    def in_slot(block: Block, iteration: Value) -> Block:
        def rule(node: object) -> object:
            if isinstance(node, Window) and node.buffer in copied:
                return dataclasses.replace(node, slot=iteration % slots)
            return node

        return rewrite(block, rule)

    def loading_for(iteration: Value, value: Value) -> Block:
        own = in_slot(substitute(loading, {**renamed, loop.variable: value}), iteration)
        copies = tuple(Prefetch(s, role=s.role) if isinstance(s, Copy) else s for s in own)
        return If(call("{0} < {1}", value, loop.stop), copies), CommitCopies()

    number = (loop.variable - loop.start) // loop.step
    computing = tuple(s for s in loop.body if not isinstance(s, Copy))
    body = (
        WaitForCopies(ahead - 1),
        SyncThreads(),
        *loading_for(number + ahead, loop.variable + ahead * loop.step),
        *in_slot(computing, number),
    )
    return (
        *(Let(renamed[x], x) for x in carried),
        Loop(_EARLY, 0, ahead, 1, loading_for(_EARLY, loop.start + _EARLY * loop.step)),
        dataclasses.replace(loop, body=body),
    )


def _variables(loading: Block) -> tuple[list[Var], dict[Var, Var]]:
    """Those that pass from one iteration to the next, and a new name for all that are assigned."""
    renamed = {s.target: Var(f"{s.target.name}_ahead") for s in loading if isinstance(s, Let)}
    carried: dict[Var, None] = {}
    known: set[Var] = set()
    for statement in loading:
        carried |= dict.fromkeys(x for x in used(statement) if x in renamed and x not in known)
        if isinstance(statement, Let):
            known.add(statement.target)
    return list(carried), renamed
