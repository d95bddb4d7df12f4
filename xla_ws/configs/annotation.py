"""An entry as the `xla_ws.config` attribute of a dot: one flat record, or a list of them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from xla_ws.configs.entry import PARAMETERS, VERSION, Entry, Fields
from xla_ws.configs.keys.key import key_of
from xla_ws.configs.keys.subject import Subject
from xla_ws.configs.version_1 import old_keys
from xla_ws.configs.version_1.old_arithmetic import later_arithmetic
from xla_ws.errors import ConfigError
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo.annotations import CONFIG
from xla_ws.hlo.graph import Node
from xla_ws.hlo.locations import Source
from xla_ws.launch.kinds import CONFIGURABLE, KINDS

type AttributeOf = Callable[[Node], Any]

_OWN = "version", "kind", "fusion", "run"


@dataclass(frozen=True)
class Annotation:
    entry: Entry
    kind: str | None = None
    fusion: str | None = None
    """The digest of a key, for a dot that can be part of several fusions of its kind."""
    version: int | None = VERSION
    """A record that names none is read as version 1, but is for any arithmetic."""

    def is_for_kind(self, kind: str) -> bool:
        """With no kind of its own, it is not for a further family, such as a backward pass."""
        return kind == self.kind if self.kind else kind in KINDS

    def applies_to(self, subject: Subject) -> bool:
        """Whether it is for this fusion, given that it is for its kind."""
        if later_arithmetic(subject):
            return self.version != 1 and (self.fusion is None or self.fusion == digest(subject))
        return self.fusion is None or self.fusion in (digest(subject), old_digest(subject))

    def renamed(self, digests: Mapping[str, str]) -> "Annotation":
        """The annotation with its digest translated, if that is among `digests`."""
        if self.fusion is None:
            return self
        return replace(self, fusion=digests.get(self.fusion, self.fusion))

    def to_record(self) -> dict[str, Any]:
        own = self.version, self.kind, self.fusion, self.entry.run
        fields = {name: x for name, x in zip(_OWN, own, strict=True) if x is not None}
        return {**fields, **self.entry.parameters}


def digest(subject: Subject) -> str:
    return key_of(subject, card="").digest


def old_digest(subject: Subject) -> str:
    return old_keys.old_key(subject, card="").digest


def on(fusion: Fusion, attribute_of: AttributeOf) -> list[Annotation]:
    """The annotations on all of a fusion's dots, in order."""
    found: list[Annotation] = []
    for dot in fusion.dots:
        if (attribute := attribute_of(dot)) is not None:
            found += parse(attribute, dot.locate())
    return found


def parse(attribute: Any, source: Source) -> Iterator[Annotation]:
    if attribute is None:
        return
    place = f"{CONFIG} at {source}"
    for record in attribute if isinstance(attribute, list) else [attribute]:
        if not isinstance(record, Mapping):
            raise ConfigError(f"{place}: expected a dictionary, or an array of them")
        fields = Fields(record, place)
        version = fields.version() if "version" in record else None
        fields.check_names((*_OWN, *PARAMETERS))
        given = Fields({name: x for name, x in record.items() if name in PARAMETERS}, place)
        entry = Entry(fields.run(), given.parameters(), place=place)
        kind = fields.optional_text("kind", CONFIGURABLE)
        if kind and version in (None, 1):
            entry = entry.from_version_1(kind)
        yield Annotation(entry, kind, fields.optional_text("fusion"), version)
