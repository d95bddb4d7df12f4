"""Places each release of a slot at the wait that retires the last MMA to read it.

That wait may be in the loop's next iteration, or after the loop. So the pass follows the queue of
MMAs in flight through the program, once for a loop's first iteration and once for the later ones.
"""

import dataclasses
from dataclasses import dataclass

from xla_ws.emitters.ir.program import Block, If, Loop, Mma, MmaWait, Statement, find
from xla_ws.emitters.ir.synchronized import Arrive, Barrier
from xla_ws.emitters.ir.terms import Buffer, Value, Var, all_of, call
from xla_ws.errors import BuildError


@dataclass(frozen=True)
class Done(Statement):
    """The last read of this turn has been issued, and the counter is about to advance."""

    buffers: frozenset[Buffer]
    empty: Barrier
    counter: Var


@dataclass(frozen=True)
class _Release:
    turn: Done
    age: int
    """How far the counter has advanced since."""


@dataclass(frozen=True)
class _InFlight:
    reads: frozenset[Buffer]
    """Of the turns that are still open."""
    releases: tuple[_Release, ...] = ()


type _Queue = tuple[_InFlight, ...]
type _Path = tuple[int, ...]
type _Placed = tuple[_Path, _Release, Value | None]


def place_releases(body: Block) -> Block:
    placed, queue = _follow(body, (), ())
    if queue:
        raise BuildError("the program ends with an MMA in flight")
    return _insert(body, (), placed)


def _follow(block: Block, path: _Path, queue: _Queue) -> tuple[list[_Placed], _Queue]:
    placed: list[_Placed] = []
    for i, statement in enumerate(block):
        here = (*path, i)
        match statement:
            case Mma():
                queue += (_InFlight(frozenset(find(Buffer, statement))),)
            case MmaWait():
                retired = max(len(queue) - statement.pending, 0)
                placed += [(here, r, None) for mma in queue[:retired] for r in mma.releases]
                queue = queue[retired:]
            case Done():
                if not any(mma.reads & statement.buffers for mma in queue):
                    placed.append((here, _Release(statement, 0), None))
                queue = _close_turn(queue, statement)
            case Loop():
                inside, queue = _follow_loop(statement, here, queue)
                placed += inside
            case If():
                inside, after = _follow(statement.body, here, queue)
                if after != queue:
                    raise BuildError("a branch must leave in flight the MMAs that it found")
                placed += inside
    return placed, queue


def _close_turn(queue: _Queue, turn: Done) -> _Queue:
    last = max((i for i, mma in enumerate(queue) if mma.reads & turn.buffers), default=None)
    return tuple(
        _InFlight(
            mma.reads - turn.buffers,
            tuple(_Release(r.turn, r.age + (r.turn == turn)) for r in mma.releases)
            + ((_Release(turn, 1),) if i == last else ()),
        )
        for i, mma in enumerate(queue)
    )


def _follow_loop(loop: Loop, path: _Path, queue: _Queue) -> tuple[list[_Placed], _Queue]:
    first, after = _follow(loop.body, path, queue)
    if after == queue:
        return first, after
    later, steady = _follow(loop.body, path, after)
    if steady != after:
        raise BuildError(f"the MMAs in flight over {loop.variable.name} do not settle at once")
    if not loop.trips:
        raise BuildError(f"the loop over {loop.variable.name} leaves an MMA but may never run")

    def only(these: list[_Placed], those: list[_Placed], relation: str) -> list[_Placed]:
        condition = call(f"{{0}} {relation} {{1}}", loop.variable, loop.start)
        return [
            (p, r, all_of(when, condition)) for p, r, when in these if (p, r, when) not in those
        ]

    always = [release for release in first if release in later]
    return always + only(first, later, "==") + only(later, first, ">"), after


def _insert(block: Block, path: _Path, placed: list[_Placed]) -> Block:
    result: list[Statement] = []
    for i, statement in enumerate(block):
        if isinstance(statement, Loop | If):
            body = _insert(statement.body, (*path, i), placed)
            statement = dataclasses.replace(statement, body=body)
        if not isinstance(statement, Done):
            result.append(statement)
        result += [
            Arrive(r.turn.empty, (r.turn.counter - r.age) % r.turn.empty.slots, when)
            for where, r, when in placed
            if where == (*path, i)
        ]
    return tuple(result)
