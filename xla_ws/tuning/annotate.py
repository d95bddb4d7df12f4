"""Writes a config file's entries on the dots of a module."""

import collections
from collections.abc import Collection, Iterator
from typing import Any

from xla_ws.configs import annotation
from xla_ws.configs.annotation import Annotation
from xla_ws.configs.entry import Entry
from xla_ws.configs.keys.key import Key
from xla_ws.configs.keys.subject import Subject
from xla_ws.configs.lookup import Lookup
from xla_ws.configs.version_1.old_arithmetic import later_arithmetic
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.hlo import annotations, walk
from xla_ws.hlo.annotations import CONFIG, SITE
from xla_ws.hlo.locations import user_source
from xla_ws.hlo.module import Module
from xla_ws.options import Options
from xla_ws.selection.groups import FusionGroup, surveys


def annotate(
    original: Any, options: Options, lookup: Lookup, kinds: Collection[str]
) -> tuple[int, int]:
    """Edits `original`. Gives the number of fusions annotated, and of those that have no entry.

    A dot may be in a function that is called from several places, and is proposed in several
    fusions if the first is refused. Then each annotation says which fusion it is for. So does
    one for f32 operands, whose arithmetic depends on the options.
    """
    dots = walk.all_dots(original)
    earlier = [
        list(annotation.parse(annotations.read(x, CONFIG), user_source(x.location))) for x in dots
    ]
    proposed = collections.defaultdict[int, set[Key]](set)
    found = collections.defaultdict[int, dict[Subject, Entry]](dict)
    in_f32 = set[Subject]()
    annotated = unknown = 0
    for group in _groups(original, dots, options, lookup):
        for fusion, key, entry in zip(group.fusions, group.keys, group.entries, strict=True):
            sites = [group.module.attribute(group.graph, SITE, dot) for dot in fusion.dots]
            for site in sites:
                proposed[site].add(key)
            if not key.is_among(kinds):
                continue
            if entry and (group.choices or entry.run == "xla"):
                found[sites[0]][Subject.of(fusion)] = entry
                if any(map(dot_nodes.is_wide, fusion.dots)):
                    in_f32.add(Subject.of(fusion))
                annotated += 1
            elif group.choices:
                unknown += 1

    for site, entries in found.items():
        new = _annotations(entries, proposed[site], in_f32)
        replaced = {(x.kind, x.fusion) for x in new}
        replaced |= {
            (x.spec.kind, annotation.old_digest(x)) for x in entries if not later_arithmetic(x)
        }
        kept = (x for x in earlier[site] if (x.kind, x.fusion) not in replaced)
        records = [x.to_record() for x in (*new, *kept)]
        annotations.write(dots[site], CONFIG, records if len(records) > 1 else records[0])
    original.operation.verify()
    return annotated, unknown


def _annotations(
    entries: dict[Subject, Entry], proposed: set[Key], in_f32: set[Subject]
) -> list[Annotation]:
    """The annotations of one dot. Only version 1 can tell apart fusions that have one key."""
    counts = collections.Counter(key.kind for key in proposed)
    by_digest = collections.defaultdict[str, list[Subject]](list)
    for subject in entries:
        by_digest[annotation.digest(subject)].append(subject)
    new = []
    for digest, subjects in by_digest.items():
        kind, entry = subjects[0].spec.kind, entries[subjects[0]]
        if all(entries[x] == entry for x in subjects):
            is_one_of_several = counts[kind] > 1 or subjects[0] in in_f32
            new.append(Annotation(entry, kind, digest if is_one_of_several else None))
        else:
            new += [Annotation(entries[x], kind, annotation.old_digest(x), 1) for x in subjects]
    return new


def _groups(
    original: Any, dots: list[Any], options: Options, lookup: Lookup
) -> Iterator[FusionGroup]:
    """Plans a copy of the module, in which each dot's `SITE` is its place among `dots`."""
    for site, dot in enumerate(dots):
        annotations.write(dot, SITE, site)
    module = Module(original)
    for dot in dots:
        annotations.write(dot, SITE, None)
    for groups, _ in surveys(module, options, lookup):
        yield from (group for group in groups if group.is_configurable)
