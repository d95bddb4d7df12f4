"""A report's entries, with the names, colours and links that all parts of the page give them."""

from dataclasses import dataclass

from xla_ws.fusion.ir.instructions import Dot, Operation
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo.locations import Source
from xla_ws.hlo.overview.outline import Site
from xla_ws.report.page.markup import Markup, hue, tag
from xla_ws.report.report import Report
from xla_ws.report.words import Entry


@dataclass(frozen=True)
class Badge:
    """A kernel, or a reason for leaving dots to XLA."""

    name: str
    anchor: str
    style: str | None = None

    @property
    def kind(self) -> str:
        return "fused" if self.style else "left"

    @property
    def link(self) -> Markup:
        classes = f"badge {self.kind}"
        return tag("a", self.name, href=f"#{self.anchor}", style=self.style, class_=classes)


@dataclass(frozen=True)
class Item:
    """A fusion, or a dot that is left to XLA."""

    entry: Entry
    badge: Badge
    site: Site
    lines: tuple[Source, ...]
    """The source lines of all that it computes, starting with that of its first dot."""

    @property
    def source(self) -> Source:
        return self.lines[0]


def fusions(report: Report, entries: list[Entry]) -> list[Item]:
    names = report.kernel_names().values()
    badges = {name: Badge(name, name, hue(n)) for n, name in enumerate(names)}
    return [
        Item(entry, badges[entry["kernel"]], Site(x.anchors[0], x.inputs, x.outputs), _lines(x))
        for entry, x in zip(entries, (x.choice.fusion for x in report.fusions), strict=True)
    ]


def skipped(report: Report, entries: list[Entry]) -> list[Item]:
    return [
        Item(entry, Badge("XLA", reason_anchor(x.reason_name)), Site(x.dot), (x.source,))
        for entry, x in zip(entries, report.skipped, strict=True)
    ]


def reason_anchor(name: str) -> str:
    return f"reason-{name}"


def _lines(fusion: Fusion) -> tuple[Source, ...]:
    instructions = *fusion.spec.expression.instructions, *fusion.whole.expression.instructions
    sources = [anchor.locate() for anchor in fusion.anchors]
    sources += [x.source for x in instructions if isinstance(x, Operation | Dot)]
    return tuple(dict.fromkeys(sources))
