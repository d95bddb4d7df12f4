"""The user's lines, each with what became of it."""

import collections
import linecache
import os
from collections.abc import Iterable, Iterator

from xla_ws.hlo.locations import Source
from xla_ws.report.page.entries import Badge, Item
from xla_ws.report.page.markup import Content, Markup, indent, python, separated, tag
from xla_ws.report.words import count

_CONTEXT = 2
_MAX_LINES = 100
"""How many lines of a file are marked. StableHLO with no locations has new ones for every layer."""
_NONE = "No dot has a source line."


class Sources:
    def __init__(self, items: Iterable[Item]) -> None:
        marks: dict[str, dict[int, dict[str, Badge]]] = collections.defaultdict(dict)
        for item in items:
            for source in (x for x in item.lines if x.line):
                badges = marks[source.file].setdefault(source.line, {})
                badges.setdefault(item.badge.name, item.badge)
        self._marks = {file: dict(sorted(x.items())[:_MAX_LINES]) for file, x in marks.items()}
        self._hidden = {file: len(x) - len(self._marks[file]) for file, x in marks.items()}
        self._numbers = {file: n for n, file in enumerate(self._marks)}
        self._texts = {file: _excerpts(file, lines) for file, lines in self._marks.items()}

    def text(self, source: Source) -> str:
        return self._texts.get(source.file, {}).get(source.line, "").strip()

    def link(self, source: Source) -> Content:
        if source.line not in self._marks.get(source.file, ()):
            return brief(source)
        return tag("a", brief(source), href=f"#{self._anchor(source)}", title=str(source))

    def render(self) -> list[Markup]:
        return list(map(self._file, self._marks)) or [tag("p", _NONE, class_="dim")]

    def _anchor(self, source: Source) -> str:
        return f"source-{self._numbers[source.file]}-{source.line}"

    def _file(self, file: str) -> Markup:
        name = tag("code", file.removeprefix(os.getcwd() + os.sep))
        note = f" ({count(n, 'later line')} not shown)" if (n := self._hidden[file]) else ""
        if not self._marks[file].keys() <= self._texts[file].keys():
            note = " is not here to be shown"
        lines = tag("table", self._lines(file), class_="code")
        return tag(
            "figure",
            tag("figcaption", name, tag("span", note, class_="dim")),
            lines,
            class_="panel",
        )

    def _lines(self, file: str) -> Iterator[Markup]:
        marks, texts = self._marks[file], self._texts[file]
        numbers = sorted({*marks, *texts})
        for last, n in zip([numbers[0] - 1, *numbers], numbers, strict=False):
            text, badges = texts.get(n, ""), list(marks.get(n, {}).values())
            style = next((badge.style for badge in badges if badge.style), None)
            classes = ["fused" if style else "left" if badges else "context"]
            if n > last + 1:
                classes.append("apart")
            links = tag("span", separated((x.link for x in badges), " "), class_="badges")
            yield tag(
                "tr",
                tag("th", n),
                tag("td", python(text.lstrip()), links if badges else None, style=indent(text)),
                id=self._anchor(Source(file, n)),
                class_=" ".join(classes),
                style=style,
            )


def brief(source: Source) -> str:
    return str(Source(os.path.basename(source.file), source.line))


def _excerpts(file: str, wanted: Iterable[int]) -> dict[int, str]:
    """A location can name any path, so only Python and MLIR files are opened."""
    is_source = file.endswith((".py", ".mlir")) and os.path.isfile(file)
    lines = linecache.getlines(file) if is_source else []
    near = (n + d for n in wanted if n <= len(lines) for d in range(-_CONTEXT, _CONTEXT + 1))
    return {n: lines[n - 1].rstrip().expandtabs(4) for n in near if 0 < n <= len(lines)}
