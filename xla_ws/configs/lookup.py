"""Finds a fusion's entry: on its dots, in the user's file, or among those shipped for the card."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from xla_ws.configs import annotation, store
from xla_ws.configs.annotation import Annotation, AttributeOf
from xla_ws.configs.entry import Entry
from xla_ws.configs.index import Index
from xla_ws.configs.keys.subject import Subject
from xla_ws.configs.store import Table
from xla_ws.fusion.spec import Fusion
from xla_ws.targets.cards import Card

SHIPPED = Path(__file__).with_name("shipped")


@dataclass(frozen=True)
class Lookup:
    card: Card
    own: Table
    """The user's file."""
    shipped: Table
    obeys_attributes: bool = True
    digests: Mapping[str, str] = field(default_factory=dict)
    """For a digest of version 1 in an attribute, the one that its fusion has today."""

    @classmethod
    def everywhere(cls, card: Card, path: Path | None) -> "Lookup":
        shipped = _shipped(SHIPPED / f"{card.name}.jsonl") if card.is_reference else {}
        return cls(card, store.read(path) if path else {}, shipped)

    @classmethod
    def in_file(cls, card: Card, path: Path) -> "Lookup":
        return cls(card, store.read(path), {}, obeys_attributes=False)

    def annotations(self, fusion: Fusion, attribute_of: AttributeOf) -> list[Annotation]:
        """The annotations on a fusion's dots that are for its kind."""
        written = annotation.on(fusion, attribute_of) if self.obeys_attributes else ()
        return [x.renamed(self.digests) for x in written if x.is_for_kind(fusion.spec.kind)]

    def find(self, fusion: Fusion, annotations: Sequence[Annotation]) -> Entry | None:
        if not fusion.dots:
            return None
        subject = Subject.of(fusion)
        for written in annotations:
            if written.applies_to(subject):
                return written.entry
        own, shipped = self._indices
        return own.find(subject) or shipped.find(subject)

    @functools.cached_property
    def _indices(self) -> tuple[Index, Index]:
        return Index(self.own, self.card.name), Index(self.shipped, self.card.name)


@functools.cache
def _shipped(path: Path) -> Table:
    table = store.read(path, f"shipped {path.name}") if path.exists() else {}
    return {key: replace(entry, is_shipped=True) for key, entry in table.items()}
