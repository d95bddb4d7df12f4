"""Puts the page together."""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator
from importlib import resources

from xla_ws.hlo.module import Module
from xla_ws.report import text, totals, words
from xla_ws.report.page import code, entries, memory, opening, places
from xla_ws.report.page.anatomy import Anatomy
from xla_ws.report.page.entries import Badge, Item
from xla_ws.report.page.graph import Drawing
from xla_ws.report.page.markup import Content, Markup, join, table, tag
from xla_ws.report.page.sources import Sources
from xla_ws.report.report import Fused, Report
from xla_ws.utils.units import duration, size

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_GRAPH = (
    "Fusions are in colour, and XLA's other operations in grey. Most edges from arguments and to "
    "results are left out, and a ring stands for one from far above. Point at a box for more."
)
_TIMELINE = (
    "The first block, with its long loops cut short. The slots and the order follow from the "
    "kernel's barriers; the durations are only a sketch. A bar links to its line of code."
)


def render(report: Report, module: Module, title: str) -> str:
    data = report.to_dict()
    fusions = entries.fusions(report, data["fusions"])
    skipped = entries.skipped(report, data["skipped"])
    sources = Sources(fusions + skipped)
    kernels = _grouped(fusions, lambda item: item.badge)
    examples = {item.badge: x for item, x in zip(fusions, report.fusions, strict=True)}
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    head = (
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} · xla_ws"),
        tag("style", Markup(style)),
    )
    drawing = Drawing(fusions + skipped, sources).render(module)
    graph = _section("graph", "Graph", _note(_GRAPH), drawing)
    lines = _section("source", "Source", sources.render())
    body = (
        _navigation(kernels, bool(data["totals"]["left"]), bool(data["unmatched_configs"])),
        tag("h1", title),
        opening.render(data),
        _overview(kernels, sources) if kernels else None,
        tag("div", graph, lines, class_="program"),
        _left_to_xla(data, sources) if data["totals"]["left"] else None,
        _unmatched(data),
        (_kernel(uses, examples[badge], sources) for badge, uses in kernels.items()),
    )
    return f"<!doctype html>\n{tag('html', tag('head', head), tag('body', body), lang='en')}\n"


def _navigation(kernels: Iterable[Badge], any_left: bool, any_unmatched: bool) -> Markup:
    parts = {"graph": "Graph", "source": "Source"} | ({"left": "Left to XLA"} if any_left else {})
    if any_unmatched:
        parts["configs"] = "Configs"
    links = (tag("a", name, href=f"#{anchor}") for anchor, name in parts.items())
    return tag("nav", links, (badge.link for badge in kernels))


def _overview(kernels: dict[Badge, list[Item]], sources: Sources) -> Markup:
    def row(badge: Badge, uses: list[Item]) -> tuple[Content, ...]:
        def total(field: str) -> int:
            return sum(item.entry[field] * item.entry["runs"] for item in uses)

        places = list(dict.fromkeys(item.source for item in uses))
        scopes = words.first_few(words.scopes(item.entry for item in uses), 1)
        others = f" and {len(places) - 1} more" if len(places) > 1 else ""
        return (
            badge.link,
            len(uses),
            tag("code", words.pairs(uses[0].entry["sizes"])),
            (sources.link(places[0]), others, tag("div", scopes, class_="dim")),
            size(total("bytes_saved")),
            duration(total("estimated_seconds")),
            duration(total("estimated_xla_seconds")),
        )

    heads = "kernel", "uses", "sizes", "source", "traffic saved", "estimated, all uses", "with XLA"
    return join((tag("h3", "Kernels"), table(heads, (row(*kernel) for kernel in kernels.items()))))


def _left_to_xla(data: words.Entry, sources: Sources) -> Markup:
    def reason(name: str, group: list[totals.Left]) -> Iterator[Content]:
        costliest = sorted(group, key=lambda left: -left.seconds)
        cases = _grouped(costliest, lambda left: (left.reason, left.noun))
        yield tag("h3", name, id=entries.reason_anchor(name))
        for (why, noun), alike in cases.items():
            yield tag("p", words.local(why))
            yield places.render(f"{noun}s", [left.entry for left in alike], sources)

    reasons = totals.by_reason(data).items()
    return _section("left", "Left to XLA", (reason(*x) for x in reasons))


def _unmatched(data: words.Entry) -> Content:
    def section(entry: words.Entry) -> Content:
        rows = text.mismatch(entry).items()
        fields = tag("dl", ((tag("dt", label), tag("dd", value)) for label, value in rows))
        return tag("h3", words.local(entry["entry"])), fields

    others = text.other_cards(data)
    note = _note(others) if others else None
    if not (unmatched := data["unmatched_configs"]):
        return note
    return _section("configs", "Config entries that matched nothing", map(section, unmatched), note)


def _kernel(uses: list[Item], fused: Fused, sources: Sources) -> Markup:
    badge, used = uses[0].badge, uses[0].entry["launch"]["shared_memory"]
    anatomy = Anatomy(badge.name, fused.bound)
    return _section(
        badge.anchor,
        badge.link,
        _uses(uses, sources),
        tag("h3", "Shared memory"),
        memory.division(anatomy, used, fused.choice.card.shared_memory),
        tag("h3", "Over time"),
        _note(_TIMELINE),
        memory.timeline(anatomy),
        tag("h3", "Barriers"),
        code.barriers(anatomy),
        tag("h3", "Code"),
        code.partitions(anatomy),
    )


def _uses(uses: list[Item], sources: Sources) -> Iterator[Content]:
    """Fusions that share a kernel can still differ in what XLA does around it."""
    for details, alike in _grouped(uses, lambda x: tuple(text.details(x.entry).items())).items():
        yield places.render("uses", [item.entry for item in alike], sources)
        yield tag("dl", ((tag("dt", label), tag("dd", value)) for label, value in details if value))


def _section(anchor: str, title: Content, *content: Content) -> Markup:
    return tag("section", tag("h2", title), content, id=anchor)


def _note(note: str) -> Markup:
    return tag("p", note, class_="dim")


def _grouped[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
