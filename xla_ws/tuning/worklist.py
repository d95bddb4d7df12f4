"""Which of a module's offers are worth an entry, and the cost model's entries for them."""

import dataclasses
from collections.abc import Collection, Hashable, Iterator
from typing import Any

from xla_ws.configs.entry import Entry
from xla_ws.configs.keys.key import Key
from xla_ws.configs.lookup import Lookup
from xla_ws.errors import BuildError
from xla_ws.fusion.matmul.matcher import MatmulSpec
from xla_ws.hlo.graph import Node
from xla_ws.hlo.module import Module
from xla_ws.launch.choice import Choice
from xla_ws.options import Options
from xla_ws.selection import choose
from xla_ws.selection.groups import FusionGroup, surveys


def agenda(
    original: Any, options: Options, lookup: Lookup, kinds: Collection[str]
) -> list[FusionGroup]:
    """The distinct offers, with those that take most of the program's time first."""
    module, seconds = Module(original), dict[tuple[Key, ...], float]()
    planned = [offers for offers, _ in surveys(module, options, lookup)]
    distinct: dict[Hashable, FusionGroup] = {}
    for offers in planned:
        for offer in (x for x in _candidates(offers) if x.keys[0].is_among(kinds)):
            distinct.setdefault(identity(offer), offer)
            seconds[offer.keys] = seconds.get(offer.keys, 0) + sum(x.time for x in modelled(offer))
    return sorted(distinct.values(), key=lambda offer: -seconds[offer.keys])


def identity(offer: FusionGroup) -> Hashable:
    """Fusions with one key can still have different entries of version 1."""
    return offer.keys, tuple(entry and entry.place for entry in offer.entries)


def modelled(offer: FusionGroup) -> list[Choice]:
    """The cost model's kernels, whatever it thinks of them."""
    return choose.choose(
        offer.fusions, [None] * len(offer.fusions), Options(force=True), offer.card
    )


def estimates(offer: FusionGroup) -> dict[Key, Entry]:
    choices = modelled(offer)
    times = sum(x.time for x in choices), sum(x.xla_time for x in choices)
    try:
        parameters = [dataclasses.asdict(x.bound.parameters) for x in choices]
    except BuildError:
        return {}
    run = "kernel" if offer.choices else "xla"
    return offer.records([Entry(run, p, "estimated", *times) for p in parameters])


def _candidates(offers: list[FusionGroup]) -> Iterator[FusionGroup]:
    """Those that were taken, each refused softmax, and the largest matmul of any other dot.

    An epilogue that rides in XLA's next kernel would be timed as a pass of its own. So is not.
    """
    seen: set[Node] = {dot for x in offers for taken in x.choices for dot in taken.fusion.dots}
    for offer in offers:
        first = offer.fusions[0]
        if offer.choices:
            yield offer
        elif first.spec.kind != MatmulSpec.kind or seen.isdisjoint(first.dots):
            seen.update(first.dots if first.spec.kind == MatmulSpec.kind else ())
            if (
                all(map(choose.is_in_reach, offer.fusions))
                and not first.baseline.fuses_into_consumer
            ):
                yield offer
