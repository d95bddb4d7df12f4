"""A table of where some of a report's entries are written."""

import collections
from collections.abc import Sequence

from xla_ws.hlo.locations import Source
from xla_ws.report import words
from xla_ws.report.page.markup import Content, Markup, clipped, python, table, tag
from xla_ws.report.page.sources import Sources
from xla_ws.report.words import Entry

_MAX_ROWS, _LETTERS, _MOST_SCOPES = 40, 100, 2


def render(noun: str, entries: Sequence[Entry], sources: Sources) -> Markup:
    """A row for the entries of each line that have the same operands."""
    alike = collections.defaultdict(list)
    for entry in entries:
        alike[entry["source"], entry["library_source"], *entry.get("operands", ())].append(entry)
    groups = list(alike.values())
    rows = [_row(group, sources) for group in groups[:_MAX_ROWS]]
    if rest := sum(map(len, groups[_MAX_ROWS:])):
        rows.append((rest, "elsewhere", None, None))
    return table((noun, "source", "", ""), rows)


def _row(alike: list[Entry], sources: Sources) -> tuple[Content, ...]:
    entry = alike[0]
    source = Source.parse(entry["source"])
    inside = words.first_few(words.scopes(alike), _MOST_SCOPES), entry["library_source"]
    lines = (
        tag("code", python(clipped(sources.text(source), _LETTERS))),
        (tag("div", tag("code", line), class_="dim") for line in inside if line),
    )
    operands = tag("code", " @ ".join(entry.get("operands", ())))
    return len(alike), sources.link(source), operands, lines
