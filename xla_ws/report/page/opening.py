"""The summary with which the page opens."""

from xla_ws.report import summary
from xla_ws.report.page.entries import reason_anchor
from xla_ws.report.page.markup import Content, Markup, tag
from xla_ws.report.words import Entry, count


def render(report: Entry) -> Markup:
    figures = summary.figures(report).items()
    rows = list(map(_row, summary.groups(report)))
    if harmless := summary.harmless(report):
        rows.append(tag("tr", (tag("td", part) for part in harmless), class_="dim"))
    left = tag("h3", "Left to XLA, by estimated time"), tag("table", rows, class_="reasons")
    return tag(
        "section",
        tag("p", summary.headline(report)),
        tag("dl", ((tag("dt", label), tag("dd", value)) for label, value in figures)),
        left if rows else None,
        id="summary",
    )


def _row(group: summary.Group) -> Markup:
    name = tag("a", group.name, href=f"#{reason_anchor(group.name)}")
    lines: list[Content] = [tag("div", name, f": {group.what}")]
    for case in group.cases:
        lines.append(tag("div", case.reason))
        lines += (tag("div", tag("code", place), class_="dim") for place in case.places)
    if group.further_cases:
        lines.append(tag("div", f"and {count(group.further_cases, 'similar case')}", class_="dim"))
    return tag("tr", tag("td", group.time), tag("td", lines))
