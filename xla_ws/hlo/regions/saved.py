"""Handles a softmax in a loop or a `shard_map` whose values a checkpoint around that region saves.

As `barriers` does within one block, it has the region that reads saved scores rematerialize them,
and leads saved probabilities around the barrier. Either way, two regions can then be joined.

    scores = scan(q @ k)                        scan(q @ k)
    scan(softmax(barrier(scores)) @ v)    ->    scan(softmax(q @ k) @ v)

A checkpoint may have no barrier, so it is recognized only by what passes between the regions.
"""

import dataclasses
from collections.abc import Iterable

from jax.extend.mlir import ir

from xla_ws.hlo import flow, frontend, walk
from xla_ws.hlo.regions import barriers, captures, edit, remat, reshapes, scores
from xla_ws.hlo.regions.pairings import PAIRINGS
from xla_ws.hlo.regions.pairs import Links

type _Sources = dict[ir.Value, ir.Value]
"""Maps the inputs of a region to what they were before any checkpoint's barrier."""


def see_through(reader: ir.Operation) -> None:
    """Connects `reader` to the first earlier region whose scores it takes, if there is one."""
    sources = {x: barriers.before(x) for x in walk.inputs(reader)}
    taken = dict.fromkeys(sources.values())
    for forward in _siblings(reader, taken):
        if saved := _saved_scores(forward, taken):
            _connect(forward, reader, saved, sources)
            return


def _siblings(reader: ir.Operation, values: Iterable[ir.Value]) -> list[ir.Operation]:
    """The operations like `reader`, and in its block, that give any of the values."""
    alike = (op for op in dict.fromkeys(map(walk.owner, values)) if op and op.name == reader.name)
    return [op for op in alike if op.block == reader.block and not frontend.pin(op)]


def _saved_scores(forward: ir.Operation, taken: remat.Values) -> dict[ir.Value, ir.Value]:
    """The `taken` results of `forward` that hold scores, each with its value in the region."""
    inner = PAIRINGS[forward.name].inner_values(forward)
    inner = {result: x for result, x in inner.items() if result in taken}
    in_a_softmax = {x for softmax in scores.find(inner.values()) for x in softmax}
    return {result: x for result, x in inner.items() if x in in_a_softmax}


def _connect(
    forward: ir.Operation, reader: ir.Operation, saved: dict[ir.Value, ir.Value], sources: _Sources
) -> None:
    if any(scores.is_a_residual(y) for x in saved.values() for y in reshapes.lineage(x)):
        # The reader computes none of the softmax again, so it shares all that `forward` has.
        shared = {*forward.results, *map(reshapes.origin, walk.inputs(forward))}
        _lead_around(reader, {x: y for x, y in sources.items() if y in shared})
        return
    _lead_around(reader, {x: y for x, y in sources.items() if y in saved})
    join = PAIRINGS[reader.name].join
    if reader.name == "stablehlo.while":
        reader = captures.capture_invariants(reader)
    if all(map(_is_read_once, saved)) and (pair := join(forward, reader, _rematerialize_scores)):
        pair.split()  # This hands over what the copies need.


def _lead_around(reader: ir.Operation, sources: _Sources) -> None:
    """Has `reader` take these inputs from in front of their barriers."""
    behind = {x: y for x, y in sources.items() if reshapes.origin(x) != y}
    crossed = dict.fromkeys(reshapes.origin(x).owner.operation for x in behind)
    edit.substitute(reader, behind)
    for barrier in crossed:
        barriers.drop_unused(barrier)


def _is_read_once(result: ir.Value) -> bool:
    """Whether it has one use besides the reshapes that lead there."""
    forms = reshapes.repackings(result)
    return sum(len(flow.users(x)) for x in forms) == len(forms)


def _rematerialize_scores(links: Links) -> Links | None:
    """Links each read of scores to a copy of their dot, so that only its operands cross.

    It declines if anything else of them leaves the forward region, such as their maximum, since
    the copy may be rounded differently.
    """
    starts = [value for read, value in links.values.items() if scores.starts_a_softmax(read)]
    inside = {x for softmax in scores.find(starts) for x in softmax}
    ends = {*inside, *scores.second_dots(inside)}
    live_outs = [x for x in inside for op in flow.users(x) if ends.isdisjoint(op.results)]
    each_leaves_once = len(live_outs) == len(set(live_outs))
    if not each_leaves_once or not set(live_outs) <= set(links.values.values()):
        return None
    available = {y: y for x in inside for y in x.owner.operands if y not in inside}
    with edit.at_start(links.backward):
        copies = {read: remat.copy(x, available) for read, x in links.values.items() if x in inside}
    return dataclasses.replace(links, values=copies) if copies else None
