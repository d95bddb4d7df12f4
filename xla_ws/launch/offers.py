"""Plans a graph under the stored configs, and keeps a record of all that was offered."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from xla_ws.cards import Card
from xla_ws.configs import store
from xla_ws.configs.entry import Entry
from xla_ws.configs.key import Key
from xla_ws.configs.lookup import Lookup
from xla_ws.errors import ConfigError
from xla_ws.fusion.plan import Skipped, plan
from xla_ws.fusion.work import Fusion
from xla_ws.hlo import annotations
from xla_ws.hlo.graph import Graph
from xla_ws.hlo.module import Module
from xla_ws.launch import cache
from xla_ws.launch.choice import Choice, choose
from xla_ws.options import Options


@dataclass(eq=False)
class Offer:
    """Fusions that stand or fall together."""

    module: Module
    graph: Graph
    card: Card
    fusions: Sequence[Fusion]
    entries: Sequence[Entry | None]
    choices: Sequence[Choice] = ()
    """Empty if it was refused."""

    @functools.cached_property
    def keys(self) -> tuple[Key, ...]:
        return tuple(Key.of(fusion, self.card) for fusion in self.fusions)


def survey(
    module: Module, graph: Graph, options: Options, lookup: Lookup
) -> tuple[list[Offer], list[Skipped]]:
    offers = []
    attribute_of = functools.partial(module.attribute, graph, annotations.CONFIG)

    def accept(fusions: Sequence[Fusion]) -> None:
        entries = [lookup.find(fusion, attribute_of) for fusion in fusions]
        offers.append(offer := Offer(module, graph, lookup.card, fusions, entries))
        offer.choices = choose(fusions, entries, options, lookup.card)

    return offers, plan(graph, options, accept)


def config_file(options: Options) -> Path | None:
    """The one to read. Under `tune` it may not have been written yet, or be a damaged cache's."""
    if not options.tune:
        return options.configs
    if options.configs:
        return options.configs if options.configs.exists() else None
    try:
        store.read(path := tuning_file(options))
    except ConfigError:
        return None
    return path


def tuning_file(options: Options) -> Path:
    return options.configs or cache.folder() / "configs.jsonl"
