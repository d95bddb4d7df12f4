"""Draws the program: a box for each fusion and each dot, and a frame for each region."""

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from xla_ws.hlo.module import Module
from xla_ws.hlo.overview.outline import Boundary, Decision, Operation, Region, Step
from xla_ws.report.page import layout
from xla_ws.report.page.boxes import Box, Repeat, collapse
from xla_ws.report.page.entries import Item
from xla_ws.report.page.markup import Content, Markup, clipped, svg, tag
from xla_ws.report.page.sources import Sources, brief
from xla_ws.report.words import count, pairs

_FEWEST_LETTERS, _LETTERS = 12, 40
_LETTER, _LINE, _PADDING = 6.7, 15, 8
_MARGIN, _HEADING = 14, 34
_STUB = 11
_WIDTH = 800
"""With its frame, a graph this wide fits beside the source in a window of 1400 pixels."""
_NESTING = 100
"""What a frame's contents leave to its margins, and to the edges that pass it."""
_REGIONS = {"manual_computation": "shard_map", "while": "loop", "case": "branch", "if": "branch"}


@dataclass(frozen=True)
class _Picture:
    width: float
    height: float
    content: Content
    name: str = ""


class Drawing:
    def __init__(self, items: Sequence[Item], sources: Sources) -> None:
        self._items, self._sources = items, sources
        self._anchors: dict[Box, str] = {}

    def render(self, module: Module) -> Iterator[Markup]:
        head = tag("path", d="M0 0L6 3L0 6z")
        arrow = tag(
            "marker", head, id="arrow", refX=5, refY=3, markerWidth=6, markerHeight=6, orient="auto"
        )
        yield tag("svg", tag("defs", arrow), class_="definitions", aria_hidden="true")
        for function in module.outlined([item.site for item in self._items]):
            picture = self._landmark(function, _WIDTH + _NESTING)
            content = _moved(picture.content, 1, 1)
            yield svg(picture.width + 2, picture.height + 2, picture.name, content, class_="graph")

    def _look(self, step: Step) -> Hashable:
        """What two landmarks must share to count as repeats."""
        if not isinstance(step, Decision):
            return step
        item = self._items[step.site]
        return item.badge, repr(item.entry.get("operands"))

    def _boxes(self, boxes: list[Box], width: float) -> _Picture:
        pictures = {box: self._box(box, width) for box in boxes}
        sizes = {box: (x.width, x.height) for box, x in pictures.items()}
        placed = layout.arrange({box: box.reads for box in boxes}, sizes, width)
        content = [tag("path", d=_curve(x), class_="edge") for x in placed.edges.values()]
        for box, picture in pictures.items():
            self._anchors[box] = f"box-{len(self._anchors)}"
            far = [x for x in box.reads if (x, box) not in placed.edges]
            places = range(_STUB, int(picture.width / 2) - _STUB, _STUB)
            stubs = (self._stub(x, pictures[x], at) for x, at in zip(far, places, strict=False))
            parts = picture.content, list(stubs)
            content.append(_moved(parts, *placed.corners[box], anchor=self._anchors[box]))
        return _Picture(placed.width, placed.height, content)

    def _stub(self, box: Box, picture: _Picture, x: float) -> Markup:
        """A ring that stands for an edge from far above, and links to where that starts."""
        circle = tag("circle", tag("title", f"reads {picture.name}"), cx=x, r=4, class_="stub")
        return tag("a", circle, href=f"#{self._anchors[box]}")

    def _box(self, box: Box, width: float) -> _Picture:
        if isinstance(box, Repeat):
            first = self._boxes(box.first, width - _NESTING)
            return _frame(f"{box.times} times, the first drawn", [first], "repeat")
        if not isinstance(box.steps[0], Operation):
            return self._landmark(box.steps[0], width)
        operations = (step.name for step in box.steps if isinstance(step, Operation))
        names = collections.Counter(operations).most_common()
        each = [name if times == 1 else f"{times} {name}" for name, times in names]
        title = count(len(box.steps), "operation")
        return _card([", ".join(each) if len(each) < 3 else title], [title, *each], "operations")

    def _landmark(self, step: Step, width: float) -> _Picture:
        if isinstance(step, Boundary):
            words = "forward ends, backward begins"
            return _card([words], [words], "boundary")
        if isinstance(step, Region):
            return self._region(step, width)
        assert isinstance(step, Decision)
        return self._decision(self._items[step.site])

    def _decision(self, item: Item) -> _Picture:
        entry, badge = item.entry, item.badge
        if badge.kind == "fused":
            name, more = badge.name, entry["expression"].split("; ")
            shapes = pairs(entry["sizes"]).removeprefix("batch=1 ")
        else:
            name, more, shapes = "XLA's dot", [entry["reason"]], " @ ".join(entry["operands"])
        tooltip = [f"{name} at {item.source}", self._sources.text(item.source), shapes, *more]
        lines = [name, shapes]
        if entry["library_source"] and entry["scope"]:
            tooltip[1:1] = entry["scope"], entry["library_source"]
            lines.append("/".join(entry["scope"].split("/")[-2:]))
        elif item.source.line:
            lines.append(brief(item.source))
        card = _card(lines, tooltip, badge.kind)
        link = tag("a", card.content, href=f"#{badge.anchor}", style=badge.style)
        return _Picture(card.width, card.height, link, card.name)

    def _region(self, region: Region, width: float) -> _Picture:
        name = _REGIONS.get(region.name, region.name)
        title = f"{name}  {brief(region.source)}" if region.source.line else name
        if region.is_joined and not region.blocks:
            lines = [title, f"drawn inside its forward {name}"]
            return _card(lines, lines, "boundary")
        each = (width - _NESTING) / max(len(region.blocks), 1)
        blocks = [self._boxes(collapse(block, self._look), each) for block in region.blocks]
        if region.is_joined:
            title += ", with its backward pass"
        return _frame(title, blocks, "region")


def _card(lines: Sequence[str], tooltip: Sequence[str], kind: str) -> _Picture:
    lines = [clipped(line, _LETTERS) for line in lines]
    width = max(_FEWEST_LETTERS, *map(len, lines)) * _LETTER + 2 * _PADDING
    height = len(lines) * _LINE + _PADDING
    content = (
        tag("title", "\n".join(clipped(line, 200) for line in tooltip if line)),
        tag("rect", width=width, height=height, rx=5),
        [tag("text", line, x=_PADDING, y=n * _LINE) for n, line in enumerate(lines, 1)],
    )
    return _Picture(width, height, tag("g", content, class_=f"card {kind}"), tooltip[0])


def _frame(title: str, parts: Sequence[_Picture], kind: str) -> _Picture:
    """Draws a titled frame around some pictures, which stand side by side."""
    heading = clipped(title, 2 * _LETTERS)
    lefts = list(itertools.accumulate((x.width + 2 * _MARGIN for x in parts), initial=0.0))
    width = max(lefts[-1], len(heading) * _LETTER + 2 * _MARGIN)
    height = _HEADING + max((x.height for x in parts), default=0) + _MARGIN
    spare = (width - lefts[-1]) / 2
    content = (
        tag("rect", width=width, height=height, rx=8, class_=f"frame {kind}"),
        tag("text", heading, x=_MARGIN, y=20, class_="heading"),
        [tag("path", d=f"M{x:.0f} {_HEADING}V{height:.0f}", class_="frame") for x in lefts[1:-1]],
        [
            _moved(part.content, x + spare + _MARGIN, _HEADING)
            for part, x in zip(parts, lefts, strict=False)
        ],
    )
    return _Picture(width, height, content, title)


def _moved(content: Content, x: float, y: float, anchor: str | None = None) -> Markup:
    return tag("g", content, transform=f"translate({x:.0f} {y:.0f})", id=anchor)


def _curve(points: list[layout.Point]) -> str:
    """The SVG path through the points. It ends straight down, so its arrowhead does too."""
    *way, (x, y) = points
    path = f"M{way[0][0]:.0f} {way[0][1]:.0f}"
    for (x0, y0), (x1, y1) in itertools.pairwise([*way, (x, y - 6)]):
        middle = (y0 + y1) / 2
        bend = f"C{x0:.0f} {middle:.0f} {x1:.0f} {middle:.0f} {x1:.0f} {y1:.0f}"
        path += f"V{y1:.0f}" if x0 == x1 else bend
    return f"{path}V{y:.0f}"
