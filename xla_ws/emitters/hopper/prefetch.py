"""Software pipelining, for a kernel with no producer to run ahead.

A loop's copies start some iterations before their use:

    for early in range(ahead):
        copy(early)
    for k in range(steps):
        if k + ahead < steps: copy(k + ahead)
        mma(k)
"""

import dataclasses

from xla_ws.emitters.ir.program import (
    Block,
    If,
    Loop,
    Role,
    assigned,
    expand,
    find,
    statements,
    substitute,
    used,
)
from xla_ws.emitters.ir.synchronized import CopyIn
from xla_ws.emitters.ir.terms import Value, Var, call

_EARLY = Var("early")
_BUSY_SLOTS = 2
"""One slot is being read, and the MMA before may still hold another."""


def prefetch(body: Block) -> Block:
    return expand(body, lambda s: _skewed(s) if isinstance(s, Loop) else (s,))


def _skewed(loop: Loop) -> Block:
    loading = tuple(s for s in loop.body if s.role == Role.PRODUCER)
    copies = [s for s in loading if isinstance(s, CopyIn)]
    states = {state for copy in copies for state in find(Var, copy.window.slot)}
    ahead = min((copy.barrier.slots - _BUSY_SLOTS for copy in copies), default=0)
    if loop.trips is None or ahead < 1 or not _is_predictable(loading, loop, states):
        return (loop,)

    def loading_for(iteration: Value, slots_ahead: Value) -> Block:
        advanced = {state: state + slots_ahead for state in states}
        return substitute(loading, {loop.variable: iteration, **advanced})

    first_copies = loading_for(loop.start + _EARLY * loop.step, _EARLY)
    prologue = Loop(_EARLY, 0, min(ahead, loop.trips), 1, first_copies)
    upcoming = loop.variable + ahead * loop.step
    next_copies = If(call("{0} < {1}", upcoming, loop.stop), loading_for(upcoming, ahead))
    computing = (s for s in loop.body if s.role != Role.PRODUCER)
    return prologue, dataclasses.replace(loop, body=(next_copies, *computing))


def _is_predictable(loading: Block, loop: Loop, states: set[Var]) -> bool:
    """Whether all that the copies read is constant in the loop, but states that advance once."""
    assignments = [variable for s in statements(loop.body) for variable in assigned(s)]
    return all(
        assignments.count(variable) == (1 if variable in states else 0)
        for statement in loading
        for variable in used(statement)
    )
