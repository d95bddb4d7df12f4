"""Draws a kernel's shared memory: how it is divided, and when each part is in use."""

import collections
import itertools
from collections.abc import Iterator

from xla_ws import dtypes
from xla_ws.report.page.anatomy import Anatomy
from xla_ws.report.page.markup import Content, Markup, svg, table, tag
from xla_ws.report.page.schedule import Schedule, Span, trace
from xla_ws.utils.units import size

_WIDTH, _LABELS = 1200, 170
_BAR, _LANE, _SPACE, _TOTAL = 28, 14, 8, 48
_KINDS = {
    "write": "being written",
    "held": "held",
    "read": "being read",
    "wait": "waits",
    "compute": "arithmetic",
}


def division(anatomy: Anatomy, used: int, limit: int) -> Content:
    """A bar and a table of the rings, each of which keeps its space for the whole kernel."""
    slots = _slots(anatomy, scale=_WIDTH / max(limit, used))
    whole = tag("rect", width=_WIDTH, height=_BAR, class_="track")
    bar = svg(_WIDTH, _BAR, "shared memory by size", whole, list(slots), class_="chart")

    rows: list[tuple[Content, ...]] = [
        (
            tag("code", x.name, class_="badge fused", style=anatomy.style(x)),
            tag("code", f"{dtypes.short_name(x.dtype)}[{x.shape[0]},{x.shape[1]}]"),
            x.slots,
            size(x.slots * x.slot_bytes),
        )
        for x in anatomy.buffers
    ]
    in_rings = sum(x.slots * x.slot_bytes for x in anatomy.buffers)
    rows.append(("barriers, arguments and padding", None, None, size(used - in_rings)))
    rows.append((f"free, of {size(limit)}", None, None, size(limit - used)))
    return bar, table(("ring", "a slot", "slots", "size"), rows)


def timeline(anatomy: Anatomy) -> Content:
    """A chart with a lane for each partition, for its MMAs, and for each slot."""
    schedule = trace(anatomy)
    if not schedule.is_complete:
        return tag("p", "This kernel's order cannot be followed without its data.")
    scale = (_WIDTH - _LABELS) / schedule.end
    content, y = [], 0.0
    for group in _lanes(anatomy, schedule):
        for name, spans in group.items():
            lane = (
                tag("text", name, x=_LABELS - _SPACE, y=_LANE - 4, text_anchor="end"),
                tag("rect", x=_LABELS, width=_WIDTH - _LABELS, height=_LANE - 2, class_="track"),
                [_span(anatomy, x, scale) for x in sorted(spans, key=lambda x: x.kind != "held")],
            )
            content.append(tag("g", lane, transform=f"translate(0 {y:.0f})"))
            y += _LANE
        y += _SPACE
    content.append(tag("g", _total(anatomy, schedule, scale), transform=f"translate(0 {y:.0f})"))
    chart = svg(_WIDTH, y + _TOTAL + 18, "shared memory over time", content, class_="chart")
    return _legend(), chart


def _slots(anatomy: Anatomy, scale: float) -> Iterator[Markup]:
    """A rectangle for each slot, side by side, with its name where that fits."""
    start = 0
    for buffer in anatomy.buffers:
        for slot in range(buffer.slots):
            name, x, width = f"{buffer.name}[{slot}]", start * scale, buffer.slot_bytes * scale
            title, style = tag("title", f"{name}: {size(buffer.slot_bytes)}"), anatomy.style(buffer)
            yield tag("rect", title, x=x, width=width, height=_BAR, style=style, class_="slot")
            if width > 7 * len(name) + 4:
                yield tag("text", name, x=x + width / 2, y=18, text_anchor="middle")
            start += buffer.slot_bytes


def _lanes(anatomy: Anatomy, schedule: Schedule) -> Iterator[dict[str, list[Span]]]:
    yield schedule.partitions
    if mmas := {f"{name}'s MMAs": x for name, x in schedule.tensor_cores.items() if x}:
        yield mmas
    for x in anatomy.buffers:
        yield {f"{x.name}[{slot}]": schedule.slots[x, slot] for slot in range(x.slots)}


def _span(anatomy: Anatomy, span: Span, scale: float) -> Markup:
    words = _KINDS[span.kind] + (f": {span.memory.name}" if span.memory else "")
    bar = tag(
        "rect",
        tag("title", words, span.site and f", at line {span.site[1]} of {span.site[0]}"),
        x=_LABELS + span.start * scale,
        width=max((span.end - span.start) * scale - 0.5, 1),
        height=_LANE - 2,
        style=anatomy.style(span.memory) if span.memory else None,
        class_=span.kind,
    )
    return tag("a", bar, href=f"#{anatomy.anchor(*span.site)}", tabindex=-1) if span.site else bar


def _total(anatomy: Anatomy, schedule: Schedule, scale: float) -> Content:
    """The bytes of the slots in use, against those of all slots."""
    changes: dict[float, int] = collections.defaultdict(int)
    for (buffer, _), spans in schedule.slots.items():
        for span in (x for x in spans if x.kind == "held"):
            changes[span.start] += buffer.slot_bytes
            changes[span.end] -= buffer.slot_bytes
    times = sorted(changes)
    levels = list(itertools.accumulate(changes[time] for time in times))
    most = sum(x.slots * x.slot_bytes for x in anatomy.buffers)
    steps = (
        f"H{_LABELS + time * scale:.1f}V{_TOTAL * (1 - level / most):.1f}"
        for time, level in zip(times, levels, strict=True)
    )
    labels = "in use", f"at most {size(max(levels, default=0))}"
    return (
        [
            tag("text", label, x=_LABELS - _SPACE, y=20 + n * _LANE, text_anchor="end")
            for n, label in enumerate(labels)
        ],
        tag("rect", x=_LABELS, width=_WIDTH - _LABELS, height=_TOTAL, class_="track"),
        tag("path", d=f"M{_LABELS} {_TOTAL}{''.join(steps)}z", class_="total"),
        tag("text", "time →", x=_WIDTH, y=_TOTAL + _LANE, text_anchor="end"),
    )


def _legend() -> Markup:
    keys = (
        tag("span", tag("svg", tag("rect", width=22, height=_LANE - 2, class_=kind)), words)
        for kind, words in _KINDS.items()
    )
    return tag("p", keys, class_="legend")
