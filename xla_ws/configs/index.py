"""Picks a fusion's entry among those of one file, which may be of both versions."""

import collections
from dataclasses import replace

from xla_ws.configs.entry import Entry
from xla_ws.configs.keys.key import Key, Shape, key_of, shape_of
from xla_ws.configs.keys.subject import Subject
from xla_ws.configs.store import Table
from xla_ws.configs.version_1 import likeness, old_keys
from xla_ws.configs.version_1.old_arithmetic import later_arithmetic
from xla_ws.configs.version_1.old_keys import OldKey


class Index:
    """A table, arranged so that a fusion's key is worked out only if an entry has its shape."""

    def __init__(self, table: Table, card: str) -> None:
        self._table, self._card = table, card
        self._places = {key: n for n, key in enumerate(table)}
        self._shapes = {(x.kind, x.shape) for x in table if isinstance(x, Key) and x.card == card}
        self._old = collections.defaultdict[tuple[str, Shape], list[OldKey]](list)
        for key in table:
            if isinstance(key, OldKey) and key.card == card and card in old_keys.OLD_CARDS:
                self._old[key.kind, key.shape].append(key)

    def find(self, subject: Subject) -> Entry | None:
        """The fusion's entry, if it has one.

        Of two, the more trusted counts, then the one written for the more similar expression, then
        the later.
        """
        if not (keys := self.matches(subject)):
            return None
        expression = old_keys.old_key(subject, self._card).expression

        def written_for(key: Key | OldKey) -> str:
            text = key.expression if isinstance(key, OldKey) else self._table[key].expression
            return text or expression

        def rank(key: Key | OldKey) -> tuple[object, ...]:
            nearness = likeness.of_expressions(written_for(key), expression)
            return self._table[key].trust, nearness, self._places[key]

        best = max(keys, key=rank) if len(keys) > 1 else keys[0]
        entry = self._table[best]
        is_same_text = written_for(best) == expression
        if isinstance(best, OldKey):
            is_same_text = best == old_keys.old_key(subject, self._card)
            entry = entry.from_version_1(best.kind)
        return entry if is_same_text else replace(entry, is_adaptable=True)

    def matches(self, subject: Subject) -> list[Key | OldKey]:
        """The keys in the table that are for the fusion, at most one of each version."""
        return [key for key in (self._new_key(subject), self._old_key(subject)) if key]

    def _new_key(self, subject: Subject) -> Key | None:
        if (subject.spec.kind, shape_of(subject)) not in self._shapes:
            return None
        key = key_of(subject, self._card)
        return key if key in self._table else None

    def _old_key(self, subject: Subject) -> OldKey | None:
        """Version 1 told more fusions apart, so several keys may match. The most similar wins."""
        spec = subject.spec
        alike = self._old.get((spec.kind, tuple(sorted(spec.sizes.items()))))
        if not alike or later_arithmetic(subject):
            return None
        today = old_keys.old_key(subject, self._card)
        if today in self._table:
            return today
        wanted = old_keys.comparable(subject, self._card)
        matching = (key for key in alike if wanted in old_keys.readings(key))
        return max(matching, key=lambda key: likeness.of_keys(key, today), default=None)
