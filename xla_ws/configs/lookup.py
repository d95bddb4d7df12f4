"""Finds a fusion's entry: on its dots, or in the user's file."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from xla_ws.configs import annotation, store
from xla_ws.configs.annotation import Annotation, AttributeOf
from xla_ws.configs.entry import Entry
from xla_ws.configs.index import Index
from xla_ws.configs.keys.subject import Subject
from xla_ws.configs.store import Table
from xla_ws.fusion.spec import Fusion
from xla_ws.targets.cards import Card


@dataclass(frozen=True)
class Lookup:
    card: Card
    own: Table
    """The user's file."""
    obeys_attributes: bool = True
    digests: Mapping[str, str] = field(default_factory=dict)
    """For a digest of version 1 in an attribute, the one that its fusion has today."""

    @classmethod
    def everywhere(cls, card: Card, path: Path | None) -> "Lookup":
        return cls(card, store.read(path) if path else {})

    @classmethod
    def in_file(cls, card: Card, path: Path) -> "Lookup":
        return cls(card, store.read(path), obeys_attributes=False)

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
        return self._index.find(subject)

    @functools.cached_property
    def _index(self) -> Index:
        return Index(self.own, self.card.name)
