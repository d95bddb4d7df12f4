"""Applies the rewrites of this package to a whole module, outer blocks first."""

import collections
from collections.abc import Iterator

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import frontend, walk
from xla_ws.hlo.regions import barriers, captures, edit, reshapes, saved, shard_maps
from xla_ws.hlo.regions.kinds import KINDS
from xla_ws.hlo.regions.pairs import Pair, if_worth_joining
from xla_ws.hlo.sharding import shardy

_CAPTURING = "stablehlo.while", "stablehlo.case", "stablehlo.if"


def open_all(module: ir.Module) -> list[Pair]:
    """The pairs that are now joined. Split them last to first, before XLA sees the module."""
    functions = (op for op in walk.operations(module.body) if not walk.is_private(op))
    return [pair for op in functions for block in walk.blocks(op) for pair in _open(block)]


def capture_all(module: ir.Module) -> None:
    """As XLA does before it propagates shardings."""
    for function in (op for op in walk.operations(module.body) if not walk.is_private(op)):
        for loop in reversed(walk.collected(function, stablehlo.WhileOp)):
            if edit.holds_a_dot(loop) and not frontend.pin(loop):
                captures.capture_invariants(loop)


def _open(block: ir.Block) -> Iterator[Pair]:
    reshapes.unstack(block)
    for op in _named(block, "stablehlo.while"):
        captures.capture_invariants(op)
    for op in _named(block, shardy.MANUAL):
        shard_maps.sink_constants(op)
    for op in [op for op in walk.operations(block) if op.name in KINDS]:
        if not frontend.pin(op):
            saved.see_through(op)
    for op in _named(block, *_CAPTURING):
        captures.sink_expansions(op)
    for op in _named(block, shardy.MANUAL):
        shard_maps.sink_expansions(op)
    barriers.drop_roundings(block)
    for op in [op for op in walk.operations(block) if barriers.is_a_checkpoint(op)]:
        barriers.see_through(op)
    yield from _join(_named(block, *KINDS))
    for op in _named(block, *_CAPTURING, shardy.MANUAL):
        for inner in walk.blocks(op):
            yield from _open(inner)


def _named(block: ir.Block, *names: str) -> list[ir.Operation]:
    """Of the operations with a dot in their regions."""
    operations = (op for op in walk.operations(block) if op.name in names)
    return [op for op in operations if edit.holds_a_dot(op) and not frontend.pin(op)]


def _join(regions: list[ir.Operation]) -> Iterator[Pair]:
    """Those that pass on the most values go first: layers in a row pass each other one or two."""
    numbers = {op: n for n, op in enumerate(regions)}
    passed = collections.Counter(
        (numbers[forward], n)
        for n, backward in enumerate(regions)
        for forward in map(walk.owner, dict.fromkeys(map(reshapes.origin, walk.inputs(backward))))
        if forward and forward in numbers and forward.name == backward.name
    )
    joined: set[int] = set()
    for (first, second), _ in passed.most_common():
        if joined.isdisjoint((first, second)):
            forward, backward = regions[first], regions[second]
            if pair := KINDS[backward.name].join(forward, backward, if_worth_joining):
                joined.update((first, second))
                yield pair
