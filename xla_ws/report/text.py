"""A report's dictionary, laid out for a terminal. All of it is `Text`: none is read as markup."""

import collections
import io
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from xla_ws.report import summary, words
from xla_ws.report.words import Entry, count, local, pairs
from xla_ws.utils.printable import printable
from xla_ws.utils.units import duration, size

_SCALED_F16 = "scaled f16, with a fallback on the device for data that needs the range of f32"
_MOST_KERNELS, _MOST_SCOPES = 8, 4
_PER_LAYER = "scope", "starts_softmax"
"""The fields in which entries that are shown as one may differ."""


def render(report: Entry, in_detail: bool = False) -> RenderableType:
    parts = [*_summary(report), *(_details(report) if in_detail else _unmatched_briefly(report))]
    if others := other_cards(report):
        parts.append(Text(f"\n{others}", "dim"))
    return Group(*parts)


def plain(report: Entry, in_detail: bool = False) -> str:
    """Renders it with no colour and no folded lines, for files and pipes."""
    text = io.StringIO()
    console = Console(file=text, width=10_000, color_system=None, force_jupyter=False)
    console.print(render(report, in_detail))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _summary(report: Entry) -> Iterator[RenderableType]:
    yield Text(summary.headline(report), "bold")
    if figures := summary.figures(report):
        yield _grid(figures, width=0)
    if report["totals"]["left"]:
        yield Text("\nleft to XLA, by estimated time", "bold yellow")
        yield _left(report)
    if report["fusions"]:
        yield Text("\nkernels, by estimated gain", "bold green")
        yield _kernels(summary.kernels(report))


def _left(report: Entry) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    table.add_column(justify="right", no_wrap=True)
    table.add_column(overflow="fold")
    for group in summary.groups(report):
        table.add_row(Text(group.time), Text.assemble((group.name, "bold"), f": {group.what}"))
        for case in group.cases:
            table.add_row("", Text(case.reason))
            for place in case.places:
                table.add_row("", Text(f"  {place}", "dim"))
        if group.further_cases:
            table.add_row("", Text(f"and {count(group.further_cases, 'similar case')}", "dim"))
    if harmless := summary.harmless(report):
        table.add_row(*(Text(part, "dim") for part in harmless))
    return _indented(table)


def _kernels(kernels: list[summary.Kernel]) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    table.add_column(justify="right", no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for kernel in kernels[:_MOST_KERNELS]:
        name = Text.assemble((kernel.name, "green"), _times(len(kernel.uses)))
        table.add_row(Text(summary.gain(kernel.saved)), name, Text(summary.where(kernel.uses, 1)))
    if rest := kernels[_MOST_KERNELS:]:
        saved = summary.gain(sum(kernel.saved for kernel in rest))
        table.add_row(Text(saved, "dim"), Text(f"{len(rest)} more", "dim"))
    return _indented(table)


def _unmatched_briefly(report: Entry) -> Iterator[RenderableType]:
    if report["unmatched_configs"]:
        yield Text()
    for entry in report["unmatched_configs"]:
        what = "; ".join(f"{label} {value}" for label, value in mismatch(entry).items())
        yield Text.assemble(
            "  ", ("matched nothing", "yellow"), f"  {local(entry['entry'])}  {what}"
        )


def _details(report: Entry) -> Iterator[RenderableType]:
    for alike in _alike(report["fusions"]):
        yield _heading(alike[0]["kernel"], "bold green", alike)
        yield _grid(_inside(alike) | details(alike[0]))
    for alike in _alike(report["skipped"]):
        entry = alike[0]
        yield _heading("left to XLA", "bold yellow", alike)
        rows = {
            entry["operation"]: " @ ".join(entry["operands"]),
            "reason": _reason(entry),
            "estimated time": duration(entry["estimated_xla_seconds"]) + _runs(entry),
        }
        yield _grid(_inside(alike) | rows)
    for entry in report["unmatched_configs"]:
        yield Text.assemble("\n", ("matched nothing", "bold yellow"), "  ", local(entry["entry"]))
        yield _grid(mismatch(entry))


def mismatch(entry: Entry) -> dict[str, str]:
    """A config entry that no fusion took, the nearest fusion, and each field that differs."""
    rows = {"for": f"{entry['kind']} {pairs(entry['shape'])}".strip()}
    nearest = entry["nearest"]
    if not nearest:
        return {**rows, "nearest": "none, since the program has no fusion"}
    rows["nearest"] = f"{nearest['kind']} at {local(nearest['source'])}"
    for name, values in nearest["differences"].items():
        stored, found = values["entry"], values["fusion"]
        shown = (_unlike(stored, found), _unlike(found, stored))
        rows[name] = printable("is {} in the entry, and {} in the fusion".format(*shown))
    return rows


def _unlike(value: str | Entry, other: Entry) -> str:
    """The value as text. Of a shape, it shows only the sizes that differ."""
    if isinstance(value, str):
        return f'"{value}"'
    return pairs({name: size for name, size in value.items() if other.get(name) != size})


def other_cards(report: Entry) -> str:
    counts = report["configs_for_other_cards"]
    return printable(f"config entries for other cards: {pairs(counts)}") if counts else ""


def _alike(entries: list[Entry]) -> list[list[Entry]]:
    """The layers of a model repeat, so equal entries stand once."""
    groups = collections.defaultdict(list)
    for entry in entries:
        groups[repr({k: x for k, x in entry.items() if k not in _PER_LAYER})].append(entry)
    return list(groups.values())


def _heading(title: str, style: str, alike: list[Entry]) -> Text:
    return Text.assemble("\n", (title, style), "  ", local(alike[0]["source"]), _times(len(alike)))


def _times(number: int) -> str:
    return f" ({number} times)" if number > 1 else ""


def _inside(alike: list[Entry]) -> dict[str, str]:
    """Where they are within the user's line."""
    return {
        "scope": words.first_few(words.scopes(alike), _MOST_SCOPES),
        "library": printable(alike[0]["library_source"] or ""),
    }


def _reason(entry: Entry) -> str:
    return f"{entry['reason_name']}: {local(entry['reason'])}"


def _runs(entry: Entry) -> str:
    return f", in each of {entry['runs']} runs" if entry["runs"] > 1 else ""


def details(fusion: Entry) -> dict[str, str]:
    launch = fusion["launch"]
    arrays = [f"x{n}: {x}" for n, x in enumerate(fusion["inputs"])]
    arrays += [f"y{n}: {y}" for n, y in enumerate(fusion["outputs"])]
    ours, theirs = 1e6 * fusion["estimated_seconds"], 1e6 * fusion["estimated_xla_seconds"]
    return {
        "expression": fusion["expression"].replace("; ", "\n"),
        "shapes": f"{pairs(fusion['sizes'])}\n{'  '.join(arrays)}",
        "sharding": _sharding(fusion["sharding"]) if fusion["sharding"] else "",
        "arithmetic": _SCALED_F16 if fusion["scaled_f16"] else "",
        "packed by XLA": ", ".join(fusion["packed"]),
        "parameters": pairs(fusion["parameters"]),
        "origin": local(fusion["origin"]),
        "launch": f"grid={launch['grid']} threads={launch['threads']}",
        "partitions": ", ".join(map(_partition, launch["partitions"])),
        "shared memory": size(launch["shared_memory"]),
        "traffic saved": size(fusion["bytes_saved"]),
        "estimated time": f"{ours:.1f} µs (XLA: {theirs:.1f} µs){_runs(fusion)}",
        "shortfall": _reason(fusion["shortfall"]) if fusion["shortfall"] else "",
    }


def _partition(partition: Entry) -> str:
    registers = f", {partition['registers']} registers" if partition["registers"] else ""
    return f"{partition['role']} ({count(partition['warps'], 'warp')}{registers})"


def _sharding(sharding: Entry) -> str:
    mesh = f"mesh {pairs(sharding['mesh'])}"
    if sharding["manual"]:
        mesh += f", in a shard_map over {', '.join(sharding['manual'])}"
    if sharding["merged_over"]:
        mesh += f", rows merged over {sharding['merged_over']}"
    arrays = [f"x{n}: {x}" for n, x in enumerate(sharding["inputs"]) if x]
    for n, (y, axes) in enumerate(zip(sharding["outputs"], sharding["reduced_over"], strict=True)):
        if y:
            arrays.append(f"y{n}: {y} (reduced over {axes})" if axes else f"y{n}: {y}")
    return f"{mesh}\n{'  '.join(arrays)}".strip()


def _grid(rows: dict[str, str], width: int = 14) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True, min_width=width)
    table.add_column(overflow="fold")
    for label, value in rows.items():
        if value:
            table.add_row(Text(label), Text(value))
    return _indented(table)


def _indented(table: Table) -> RenderableType:
    return Padding(table, (0, 0, 0, 2), expand=False)
