"""Finds a fusion's entry: on its dots, in the user's file, or among those shipped for the card."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xla_ws.cards import Card
from xla_ws.configs import annotation, store
from xla_ws.configs.entry import Entry
from xla_ws.configs.key import Key
from xla_ws.configs.store import Table
from xla_ws.fusion.work import Fusion
from xla_ws.hlo.graph import Node

SHIPPED = Path(__file__).with_name("shipped")


@dataclass(frozen=True)
class Lookup:
    card: Card
    own: Table
    shipped: Table
    obeys_attributes: bool = True

    @classmethod
    def everywhere(cls, card: Card, path: Path | None) -> "Lookup":
        return cls(card, store.read(path) if path else {}, _shipped(SHIPPED / f"{card.name}.jsonl"))

    @classmethod
    def in_file(cls, card: Card, path: Path) -> "Lookup":
        return cls(card, store.read(path), {}, obeys_attributes=False)

    def find(self, fusion: Fusion, attribute_of: Callable[[Node], Any]) -> Entry | None:
        dots = fusion.dots if self.obeys_attributes else ()
        marked = ((dot, x) for dot in dots if (x := attribute_of(dot)) is not None)
        written = [
            x for dot, attribute in marked for x in annotation.parse(attribute, dot.locate())
        ]
        if not (written or self.own or self.shipped):
            return None
        key = Key.of(fusion, self.card)
        attributes = (x.entry for x in written if x.applies_to(key))
        return next(attributes, None) or self.own.get(key) or self.shipped.get(key)


@functools.cache
def _shipped(path: Path) -> Table:
    table = store.read(path, f"shipped {path.name}") if path.exists() else {}
    return {key: replace(entry, is_shipped=True) for key, entry in table.items()}
