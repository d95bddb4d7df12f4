"""The entries of a user's file that no fusion took, each with the fusion that came nearest."""

import collections
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from xla_ws.configs import annotation
from xla_ws.configs.annotation import Annotation
from xla_ws.configs.index import Index
from xla_ws.configs.keys.key import Key, Shape, key_of
from xla_ws.configs.keys.subject import Subject
from xla_ws.configs.store import Table
from xla_ws.configs.version_1 import old_keys
from xla_ws.configs.version_1.old_arithmetic import later_arithmetic
from xla_ws.configs.version_1.old_keys import OldKey
from xla_ws.fusion.spec import Fusion

type _Differences = dict[str, dict[str, Any]]
"""For each field that differs, its value in the `entry` and in the `fusion`."""


@dataclass(frozen=True)
class Reading:
    """A user's file, and the fusions of one module that were looked up, with their attributes."""

    table: Table
    card: str
    fusions: tuple[tuple[Fusion, Sequence[Annotation]], ...]


def entries(readings: Sequence[Reading]) -> list[dict[str, Any]]:
    """The report's `unmatched_configs`. An entry is matched if any module has a fusion for it."""
    unmatched = []
    for table, card, fusions in _merged(readings):
        index = Index(table, card)
        matched = {key for subject in fusions for key in index.matches(subject)}
        for key, entry in table.items():
            if key.card == card and key not in matched:
                own = {"entry": entry.place, "kind": key.kind, "shape": key.to_dict()["shape"]}
                unmatched.append({**own, "nearest": _nearest(key, fusions)})
    return unmatched + [x for reading in readings for x in _attributes(reading)]


def for_other_cards(readings: Sequence[Reading]) -> dict[str, int]:
    """How many entries each card has that no module was planned for."""
    planned = {reading.card for reading in readings}
    cards = {x.place: key.card for table, _, _ in _merged(readings) for key, x in table.items()}
    return dict(collections.Counter(card for card in cards.values() if card not in planned))


def _attributes(reading: Reading) -> list[dict[str, Any]]:
    """The records whose digest is that of no fusion on their dot."""
    matched, missed = set(), {}
    for fusion, annotations in reading.fusions:
        for written in (x for x in annotations if x.fusion):
            if written.applies_to(Subject.of(fusion)):
                matched.add((written.entry.place, written.fusion))
            else:
                missed[written.entry.place, written.fusion] = fusion

    def described(place: str, digest: str | None, fusion: Fusion) -> dict[str, Any]:
        own = annotation.digest(Subject.of(fusion))
        nearest = _fusion(fusion, {"fusion": {"entry": digest, "fusion": own}})
        return {"entry": place, "kind": fusion.spec.kind, "shape": {}, "nearest": nearest}

    return [described(*record, x) for record, x in missed.items() if record not in matched]


def _merged(readings: Sequence[Reading]) -> Iterable[tuple[Table, str, dict[Subject, Fusion]]]:
    """Merges the readings of each file and card. Tuning adds to a file, so the last counts."""
    tables: dict[tuple[str, str], Table] = {}
    fusions = collections.defaultdict[tuple[str, str], dict[Subject, Fusion]](dict)
    for reading in (x for x in readings if x.table):
        name, _, _ = next(iter(reading.table.values())).place.rpartition(":")
        tables[name, reading.card] = reading.table
        for fusion, _ in reading.fusions:
            fusions[name, reading.card].setdefault(Subject.of(fusion), fusion)
    return [(table, card, fusions[name, card]) for (name, card), table in tables.items()]


def _nearest(key: Key | OldKey, fusions: dict[Subject, Fusion]) -> dict[str, Any] | None:
    def distance(subject: Subject) -> tuple[bool, int, float]:
        fields = _differences(key, subject)
        return "kind" in fields, len(fields), _ratio(key.shape, subject.spec.sizes)

    if not fusions:
        return None
    subject = min(fusions, key=distance)
    differences = _differences(key, subject)
    if "kind" in differences:
        differences = {"kind": differences["kind"]}
    return _fusion(fusions[subject], differences)


def _fusion(fusion: Fusion, differences: _Differences) -> dict[str, Any]:
    source = str(fusion.dots[0].locate())
    return {"kind": fusion.spec.kind, "source": source, "differences": differences}


def _differences(key: Key | OldKey, subject: Subject) -> _Differences:
    if isinstance(key, Key):
        return _differing(key, key_of(subject, key.card))
    # An entry of version 1 is compared in its own fields, less those that differ only in spelling.
    texts = _differing(key, old_keys.old_key(subject, key.card))
    if arithmetic := later_arithmetic(subject):
        return {**texts, "arithmetic": {"entry": "that of version 1", "fusion": arithmetic}}
    wanted = old_keys.comparable(subject, key.card)
    read = min((_differing(x, wanted) for x in old_keys.readings(key)), key=len, default={})
    names = {name if name in texts else "expression" for name in read}
    return {name: x for name, x in texts.items() if name in names} or texts


def _differing[T: (Key, OldKey)](entry: T, fusion: T) -> _Differences:
    first, second = entry.to_dict(), fusion.to_dict()
    return {
        name: {"entry": first.get(name, ""), "fusion": second.get(name, "")}
        for name in vars(entry)
        if first.get(name) != second.get(name)
    }


def _ratio(shape: Shape, sizes: dict[str, int]) -> float:
    """How far apart two shapes are, on a logarithmic scale."""
    return sum(abs(math.log(1 + size) - math.log(1 + sizes.get(name, 0))) for name, size in shape)
