"""Which of a module's fusion groups are worth an entry, and the cost model's entries for them."""

import collections
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

from xla_ws.configs.entry import Entry
from xla_ws.configs.keys.key import Key
from xla_ws.configs.lookup import Lookup
from xla_ws.errors import BuildError, Refusal
from xla_ws.hlo.module import Module
from xla_ws.launch.choice import Choice
from xla_ws.launch.kinds import MATCHERS
from xla_ws.options import Options
from xla_ws.selection import choose
from xla_ws.selection.groups import FusionGroup, surveys

_FALLBACK_KINDS = {matcher.name for matcher in MATCHERS if matcher.is_fallback}
"""After a refusal their matchers propose ever smaller fusions of the same dot."""


def worklist(
    original: Any, options: Options, lookup: Lookup, kinds: Collection[str]
) -> list[FusionGroup]:
    """The distinct fusion groups, with those that take most of the program's time first."""
    distinct: dict[Hashable, FusionGroup] = {}
    seconds = collections.defaultdict[tuple[Key, ...], float](float)
    for groups, _ in surveys(Module(original), options, lookup):
        for group in _worth_tuning(groups):
            if group.keys[0].is_among(kinds):
                distinct.setdefault(identity(group), group)
                seconds[group.keys] += sum(choice.time for choice in modelled(group))
    return sorted(distinct.values(), key=lambda group: -seconds[group.keys])


def identity(group: FusionGroup) -> Hashable:
    """Fusions with one key can still have different entries of version 1."""
    return group.keys, tuple(entry and entry.place for entry in group.entries)


def modelled(group: FusionGroup) -> list[Choice]:
    """The cost model's kernels, whether or not it expects them to beat XLA."""
    no_entries = [None] * len(group.fusions)
    return choose.choose(group.fusions, no_entries, Options(force=True), group.card)


def estimates(group: FusionGroup) -> dict[Key, Entry]:
    """The cost model's entries for a group. There are none if a kernel cannot be built."""
    choices = modelled(group)
    seconds, xla_seconds = sum(x.time for x in choices), sum(x.xla_time for x in choices)
    try:
        parameters = [choice.bound.parameters.to_dict() for choice in choices]
    except BuildError:
        return {}
    run = "kernel" if group.choices else "xla"
    return group.records([Entry(run, p, "estimated", seconds, xla_seconds) for p in parameters])


def _worth_tuning(groups: Sequence[FusionGroup]) -> Iterator[FusionGroup]:
    """The accepted groups, each refused pattern, and the largest fallback of every other dot."""
    seen = {dot for group in groups for choice in group.choices for dot in choice.fusion.dots}
    for group in (x for x in groups if x.is_configurable):
        if group.choices:
            yield group
            continue
        first = group.fusions[0]
        if first.spec.kind in _FALLBACK_KINDS:
            if not seen.isdisjoint(first.dots):
                continue
            seen.update(first.dots)
        if _can_be_timed(group):
            yield group


def _can_be_timed(group: FusionGroup) -> bool:
    """An epilogue that XLA fuses into its consumer would be timed, unfairly, as a separate pass."""
    if group.fusions[0].baseline.fuses_into_consumer:
        return False
    try:
        return bool(modelled(group))
    except Refusal:  # Even `force` gives it no kernel.
        return False
