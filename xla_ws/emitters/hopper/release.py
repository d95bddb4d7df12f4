"""Places the release of each slot at the wait that retires the last MMA to read it.

That wait may be in the loop's next iteration, or after the loop. So the pass follows the queue of
MMAs in flight through the program, once for a loop's first iteration and once for the later ones.
A matmul's main loop becomes:

    for k in range(steps):
        mma(slot[state]);  state += 1
        wait until 1 MMA is in flight;  if k > 0: release(slot[state - 2])
    wait until 0 are;  release(slot[state - 1])
"""

import dataclasses
from dataclasses import dataclass

from xla_ws.emitters.ir.program import Block, If, Loop, Mma, MmaWait, Statement, find
from xla_ws.emitters.ir.synchronized import Arrive, Barrier
from xla_ws.emitters.ir.terms import Buffer, Value, Var, all_of, call
from xla_ws.errors import BuildError

type _Path = tuple[int, ...]
"""A statement's position in its block, after those of the loops and branches around it."""


@dataclass(frozen=True)
class LastRead(Statement):
    """Marks that a slot's last read has been issued, and that the state is about to advance."""

    buffers: frozenset[Buffer]
    empty: Barrier
    state: Var


@dataclass(frozen=True)
class _Release:
    mark: LastRead
    age: int
    """How far the pipeline's state has advanced since the mark."""


@dataclass(frozen=True)
class _Placed:
    """A release, the statement that it follows, and any condition on it."""

    release: _Release
    path: _Path
    when: Value | None = None

    @property
    def arrival(self) -> Arrive:
        mark = self.release.mark
        return Arrive(mark.empty, (mark.state - self.release.age) % mark.empty.slots, self.when)


@dataclass(frozen=True)
class _InFlight:
    """An MMA that no wait has retired yet."""

    reads: frozenset[Buffer]
    """The buffers that it reads, but for those whose last read has been marked."""
    releases: tuple[_Release, ...] = ()
    """Those that wait for it."""


type _Queue = tuple[_InFlight, ...]


def place_releases(body: Block) -> Block:
    """Removes each `LastRead`, and puts an arrival at its `empty` barrier where that is safe."""
    placed, queue = _follow(body, (), ())
    if queue:
        raise BuildError("the program ends with an MMA in flight")
    return _insert(body, (), placed)


def _follow(block: Block, path: _Path, queue: _Queue) -> tuple[list[_Placed], _Queue]:
    """The releases that fall within a block, and the MMAs that it leaves in flight."""
    placed: list[_Placed] = []
    for i, statement in enumerate(block):
        here = (*path, i)
        match statement:
            case Mma():
                queue += (_InFlight(frozenset(find(Buffer, statement))),)
            case MmaWait():
                retired = max(len(queue) - statement.pending, 0)
                placed += [_Placed(x, here) for mma in queue[:retired] for x in mma.releases]
                queue = queue[retired:]
            case LastRead():
                if not any(mma.reads & statement.buffers for mma in queue):
                    placed.append(_Placed(_Release(statement, age=0), here))
                queue = _after_last_read(queue, statement)
            case Loop():
                inside, queue = _follow_loop(statement, here, queue)
                placed += inside
            case If():
                inside, after = _follow(statement.body, here, queue)
                if after != queue:
                    raise BuildError("a branch must leave in flight the MMAs that it found")
                placed += inside
    return placed, queue


def _after_last_read(queue: _Queue, mark: LastRead) -> _Queue:
    """The slot's newest reader takes on its release, and the pipeline's earlier releases age."""
    newest = max((i for i, mma in enumerate(queue) if mma.reads & mark.buffers), default=None)
    updated = []
    for i, mma in enumerate(queue):
        releases = [_Release(mark, x.age + 1) if x.mark == mark else x for x in mma.releases]
        if i == newest:
            releases.append(_Release(mark, age=1))
        updated.append(_InFlight(mma.reads - mark.buffers, tuple(releases)))
    return tuple(updated)


def _follow_loop(loop: Loop, path: _Path, queue: _Queue) -> tuple[list[_Placed], _Queue]:
    in_first, after_first = _follow(loop.body, path, queue)
    if after_first == queue:
        return in_first, after_first
    in_later, after_later = _follow(loop.body, path, after_first)
    if after_later != after_first:
        raise BuildError(f"the MMAs in flight over {loop.variable.name} do not settle at once")
    if not (loop.trips or loop.is_never_empty):
        raise BuildError(f"the loop over {loop.variable.name} leaves an MMA but may never run")

    is_first = call("{0} == {1}", loop.variable, loop.start)
    is_later = call("{0} > {1}", loop.variable, loop.start)
    placed = [x for x in in_first if x in in_later]
    placed += [_only_if(x, is_first) for x in in_first if x not in in_later]
    placed += [_only_if(x, is_later) for x in in_later if x not in in_first]
    return placed, after_first


def _only_if(placed: _Placed, condition: Value) -> _Placed:
    return dataclasses.replace(placed, when=all_of(placed.when, condition))


def _insert(block: Block, path: _Path, placed: list[_Placed]) -> Block:
    result: list[Statement] = []
    for i, statement in enumerate(block):
        here = (*path, i)
        if isinstance(statement, Loop | If):
            result.append(
                dataclasses.replace(statement, body=_insert(statement.body, here, placed))
            )
        elif not isinstance(statement, LastRead):
            result.append(statement)
        result += [x.arrival for x in placed if x.path == here]
    return tuple(result)
