"""Without a producer to run ahead, starts a loop's copies some iterations before their use."""

import dataclasses

from xla_ws.emitters.ir.program import (
    Block,
    If,
    Loop,
    Role,
    Statement,
    assigned,
    expand,
    find,
    statements,
    substitute,
    used,
)
from xla_ws.emitters.ir.synchronized import CopyIn
from xla_ws.emitters.ir.terms import Value, Var, call


def prefetch(body: Block) -> Block:
    return expand(body, lambda s: _skewed(s) if isinstance(s, Loop) else (s,))


def _skewed(loop: Loop) -> Block:
    loads = tuple(s for s in loop.body if s.role == Role.PRODUCER)
    copies = [s for s in loads if isinstance(s, CopyIn)]
    counters = {v for copy in copies for v in find(Var, copy.window.slot)}
    changing = [v for s in statements(loop.body) for v in assigned(s)]
    # One slot is being read, and the MMA before may still hold another.
    ahead = min((copy.barrier.slots - 2 for copy in copies), default=0)
    if (
        loop.trips is None
        or ahead < 1
        or any(changing.count(v) != (v in counters) for load in loads for v in used(load))
    ):
        return (loop,)

    def shifted(iteration: Value, turns: Value) -> Block:
        return substitute(loads, {loop.variable: iteration, **{c: c + turns for c in counters}})

    early = Var("early")
    first = shifted(loop.start + early * loop.step, early)
    upcoming = loop.variable + ahead * loop.step
    rest: Statement = If(call("{0} < {1}", upcoming, loop.stop), shifted(upcoming, ahead))
    body = (rest, *(s for s in loop.body if s.role != Role.PRODUCER))
    return Loop(early, 0, min(ahead, loop.trips), 1, first), dataclasses.replace(loop, body=body)
