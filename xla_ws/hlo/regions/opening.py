"""Applies the rewrites of this package to a whole module, outer blocks first."""

import collections
from collections.abc import Iterator

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import frontend, walk
from xla_ws.hlo.regions import accumulators, barriers, captures, edit, reshapes, saved, shard_maps
from xla_ws.hlo.regions.pairings import PAIRINGS
from xla_ws.hlo.regions.pairs import Pair, if_worth_joining
from xla_ws.hlo.sharding import shardy

_CAPTURING = "stablehlo.while", "stablehlo.case", "stablehlo.if"


def open_all(module: ir.Module) -> list[Pair]:
    """Returns the pairs that are now joined. Split them last to first, before XLA sees them."""
    blocks = (block for function in _public(module) for block in walk.blocks(function))
    return [pair for block in blocks for pair in _open(block)]


def capture_all(module: ir.Module) -> None:
    """Makes loops capture their invariant carries, as XLA does before it propagates shardings."""
    for function in _public(module):
        for loop in reversed(walk.collected(function, stablehlo.WhileOp)):
            if edit.holds_a_dot(loop) and not frontend.pin(loop):
                captures.capture_invariants(loop)


def _public(module: ir.Module) -> list[ir.Operation]:
    return [op for op in walk.operations(module.body) if not walk.is_private(op)]


def _open(block: ir.Block) -> Iterator[Pair]:
    """Each rewrite replaces operations, so the next one looks for them afresh."""
    # Show what passes between regions.
    reshapes.unstack(block)
    for op in _with_a_dot(block, "stablehlo.while"):
        accumulators.sum_inside(captures.capture_invariants(op))
    for op in _with_a_dot(block, shardy.MANUAL):
        shard_maps.sink_constants(op)

    # Keep scores and masks from crossing into regions and through barriers.
    for op in walk.named(block, *PAIRINGS):
        if not frontend.pin(op):
            saved.see_through(op)
    for op in _with_a_dot(block, *_CAPTURING):
        captures.sink_expansions(op)
    for op in _with_a_dot(block, shardy.MANUAL):
        shard_maps.sink_expansions(op)
    barriers.drop_roundings(block)
    for op in barriers.checkpoints(block):
        barriers.see_through(op)

    yield from _join(_with_a_dot(block, *PAIRINGS))
    for op in _with_a_dot(block, *_CAPTURING, shardy.MANUAL):
        for inner in walk.blocks(op):
            yield from _open(inner)


def _with_a_dot(block: ir.Block, *names: str) -> list[ir.Operation]:
    """The operations with these names that hold a dot, and that no attribute pins."""
    return [op for op in walk.named(block, *names) if edit.holds_a_dot(op) and not frontend.pin(op)]


def _join(regions: list[ir.Operation]) -> Iterator[Pair]:
    """Joins each region with at most one other, starting with those that pass the most values.

    Consecutive layers pass each other one or two, and a forward pass gives its backward pass more.
    """
    numbers = {op: n for n, op in enumerate(regions)}
    passed = collections.Counter[tuple[int, int]]()
    for backward in regions:
        for value in dict.fromkeys(map(reshapes.origin, walk.inputs(backward))):
            forward = walk.owner(value)
            if forward and forward in numbers and forward.name == backward.name:
                passed[numbers[forward], numbers[backward]] += 1

    joined: set[int] = set()
    for (first, second), _ in passed.most_common():
        if joined.isdisjoint((first, second)):
            forward, backward = regions[first], regions[second]
            if pair := PAIRINGS[backward.name].join(forward, backward, if_worth_joining):
                joined.update((first, second))
                yield pair
