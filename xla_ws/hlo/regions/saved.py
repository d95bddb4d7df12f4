"""Attention in a loop or a `shard_map`, whose tiles a checkpoint around that region saves.

As with `barriers` in one block, saved scores are made again by the region that reads them, and
saved probabilities go around the barrier. Either way, two regions can then pair up. A checkpoint
may have no barrier, so it is known only by what passes between the regions.
"""

import dataclasses
from collections.abc import Iterable

from jax.extend.mlir import ir

from xla_ws.hlo import flow, frontend, walk
from xla_ws.hlo.regions import barriers, captures, edit, remat, reshapes, tiles
from xla_ws.hlo.regions.kinds import KINDS
from xla_ws.hlo.regions.pairs import Links


def see_through(reader: ir.Operation) -> None:
    """To the first earlier region whose tiles `reader` takes, if there is one."""
    kind, sources = KINDS[reader.name], {x: barriers.before(x) for x in walk.inputs(reader)}
    taken = dict.fromkeys(sources.values())
    for forward in _siblings(reader, taken):
        held = {y: x for y, x in kind.held(forward).items() if y in taken}
        inside = {x for tile in tiles.of(held.values()) for x in tile}
        if not (saved := [y for y, x in held.items() if x in inside]):
            continue
        if any(tiles.is_a_residual(x) for y in saved for x in reshapes.lineage(held[y])):
            own = {*forward.results, *map(reshapes.origin, walk.inputs(forward))}
            _lead_around(reader, {x: y for x, y in sources.items() if y in own})
            return
        _lead_around(reader, {x: y for x, y in sources.items() if y in saved})
        if reader.name == "stablehlo.while":
            reader = captures.capture_invariants(reader)
        if all(map(_is_read_once, saved)) and (pair := kind.join(forward, reader, _remake_scores)):
            pair.split()
        return


def _siblings(reader: ir.Operation, values: Iterable[ir.Value]) -> list[ir.Operation]:
    """The operations like `reader`, and in its block, that give any of the values."""
    alike = (op for op in dict.fromkeys(map(walk.owner, values)) if op and op.name == reader.name)
    return [op for op in alike if op.block == reader.block and not frontend.pin(op)]


def _lead_around(reader: ir.Operation, sources: dict[ir.Value, ir.Value]) -> None:
    behind = {x: y for x, y in sources.items() if reshapes.origin(x) != y}
    crossed = dict.fromkeys(reshapes.origin(x).owner.operation for x in behind)
    edit.substitute(reader, behind)
    for barrier in crossed:
        barriers.drop_unused(barrier)


def _is_read_once(result: ir.Value) -> bool:
    forms = reshapes.repackings(result)
    return sum(len(flow.users(x)) for x in forms) == len(forms)


def _remake_scores(links: Links) -> Links | None:
    """Links each read of scores to a copy of their dot, so that only its operands cross.

    Not if they have another way out, as by a maximum, which a copy may round differently.
    """
    starts = [y for x, y in links.values.items() if tiles.starts_a_softmax(x)]
    scores = {x for tile in tiles.of(starts) for x in tile}
    ends = {*scores, *tiles.second_dots(scores)}
    exits = [x for x in scores for op in flow.users(x) if ends.isdisjoint(op.results)]
    if len(exits) != len(set(exits)) or not set(exits) <= set(links.values.values()):
        return None
    there = {y: y for x in scores for y in x.owner.operands if y not in scores}
    with edit.at_start(links.backward):
        copies = {x: remat.copy(y, there) for x, y in links.values.items() if y in scores}
    return dataclasses.replace(links, values=copies) if copies else None
