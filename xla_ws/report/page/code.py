"""A kernel's partitions side by side, and the barriers by which they meet."""

import difflib
import itertools
from collections.abc import Hashable, Iterator

from xla_ws.emitters.ir.program import Mma, MmaWait, Statement, Write
from xla_ws.emitters.ir.synchronized import (
    Arrive,
    ArriveAfterGathers,
    Barrier,
    CopyIn,
    CopyOut,
    Expect,
    GatherIn,
    Partition,
    TileIn,
    Wait,
    WarpMma,
)
from xla_ws.emitters.passes.printer import Line
from xla_ws.report.page.anatomy import Anatomy
from xla_ws.report.page.markup import Content, Markup, indent, python, separated, table, tag
from xla_ws.report.words import count
from xla_ws.utils.units import size


def partitions(anatomy: Anatomy) -> Markup:
    heads = (tag("th", _title(p), colspan=2) for p in anatomy.partitions)
    rows = (
        tag("tr", (_cells(anatomy, p, i) for p, i in zip(anatomy.partitions, row, strict=True)))
        for row in _aligned(anatomy)
    )
    widths = (tag("colgroup", class_=x) for p in anatomy.partitions for x in ("numbers", p.name))
    content = widths, tag("thead", tag("tr", heads)), tag("tbody", rows)
    return tag("div", tag("table", content, class_="code partitions"), class_="panel wide")


def barriers(anatomy: Anatomy) -> Markup:
    def row(barrier: Barrier) -> tuple[Content, ...]:
        arrivals = _sites(anatomy, barrier, Arrive, ArriveAfterGathers, Expect)
        sizes = {x.bytes for _, _, x in arrivals if isinstance(x, Expect)}
        landing = " or ".join(map(size, sorted(sizes)))
        return (
            tag("code", barrier.name, class_="badge fused", style=anatomy.style(barrier)),
            tag("code", ", ".join(x.name for x in anatomy.guarded(barrier))),
            barrier.slots,
            count(barrier.count, "arrival") + (f" and {landing}" if sizes else ""),
            _links(anatomy, arrivals),
            _links(anatomy, _sites(anatomy, barrier, Wait)),
        )

    if anatomy.kernel.architecture.is_portable and anatomy.buffers:
        return tag("p", "All its warps meet at each ", tag("code", "gl.barrier()"), " below.")
    if not anatomy.barriers:
        return tag("p", "It has none.")
    heads = "barrier", "guards", "slots", "a phase ends after", "arrives at line", "waits at line"
    return table(heads, map(row, anatomy.barriers))


def _title(p: Partition) -> Content:
    registers = f", {p.registers} registers" if p.registers else ""
    copies = f"{p.copies} \N{MULTIPLICATION SIGN} " if p.copies > 1 else ""
    return p.name, tag("span", f"  {copies}{count(p.warps, 'warp')}{registers}", class_="dim")


def _aligned(anatomy: Anatomy) -> Iterator[tuple[int | None, ...]]:
    """The line of each partition that goes in each row, lined up as in a diff.

    Both partitions have the same loops, and the two ends of a pipeline face each other.
    """

    def key(line: Line) -> Hashable:
        text, statement = line
        if isinstance(statement, Wait):
            return indent(text), anatomy.group(statement.barrier)
        return text

    left, *right = (list(map(key, lines)) for lines in anatomy.lines.values())
    if not right:
        yield from zip(range(len(left)))
        return
    matcher = difflib.SequenceMatcher(None, left, right[0], autojunk=False)
    for _, left_start, left_end, right_start, right_end in matcher.get_opcodes():
        yield from itertools.zip_longest(range(left_start, left_end), range(right_start, right_end))


def _cells(anatomy: Anatomy, partition: Partition, i: int | None) -> Content:
    if i is None:
        return tag("td", colspan=2, class_="absent")
    text, statement = anatomy.lines[partition.name][i]
    kind, style = None, indent(text)
    match statement:
        case Wait() | Arrive() | ArriveAfterGathers() | Expect() | CopyIn():
            kind, style = "fused", f"{style}; {anatomy.style(statement.barrier)}"
        case Write() | GatherIn() | TileIn() | CopyOut():
            kind, style = "fused", f"{style}; {anatomy.style(statement.window.buffer)}"
        case Mma() | MmaWait() | WarpMma():
            kind = "mma"
    anchor = anatomy.anchor(partition.name, i + 1)
    return tag("th", i + 1), tag("td", python(text.lstrip()), id=anchor, class_=kind, style=style)


type _Site = tuple[str, int, Statement]


def _sites(
    anatomy: Anatomy, barrier: Barrier, *kinds: type[Wait | Arrive | ArriveAfterGathers | Expect]
) -> list[_Site]:
    return [
        (p.name, line, statement)
        for p in anatomy.partitions
        for line, statement in anatomy.statements(p)
        if isinstance(statement, kinds) and statement.barrier == barrier
    ]


def _links(anatomy: Anatomy, sites: list[_Site]) -> Iterator[Content]:
    for name, own in itertools.groupby(sites, lambda site: site[0]):
        links = (tag("a", n, href=f"#{anatomy.anchor(name, n)}") for _, n, _ in own)
        yield tag("div", name, " ", separated(links, ", "))
