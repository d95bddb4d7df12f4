"""A report's dictionary, laid out for a terminal. All of it is `Text`: none is read as markup."""

import collections
import io
import os
import re
from collections.abc import Iterator
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from xla_ws.utils.printable import printable

type Entry = dict[str, Any]

_SCALED_F16 = "scaled f16, with a fallback on the device for data that needs the range of f32"


def render(report: Entry) -> RenderableType:
    return Group(*_sections(report))


def plain(report: Entry) -> str:
    """Renders it with no colour and no folded lines, for files and pipes."""
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(render(report))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def summary(report: Entry) -> RenderableType:
    """One line for each place in the user's code."""
    lines = [Text(headline(report), "bold")]
    for f, times in _distinct(report["fusions"]):
        what = f"{_place(f, times)}  {pairs(f['sizes'])}"
        lines.append(Text.assemble("  ", (f["kernel"], "green"), "  ", what))
    for dot, times in _distinct([{**dot, "operands": None} for dot in report["skipped"]]):
        why = f"{_place(dot, times)}  {local(dot['reason'])}"
        lines.append(Text.assemble("  ", ("left to XLA", "yellow"), "  ", why))
    for entry in report["unmatched_configs"]:
        what = "; ".join(f"{label} {value}" for label, value in mismatch(entry).items())
        what = f"{local(entry['entry'])}  {what}"
        lines.append(Text.assemble("  ", ("matched nothing", "yellow"), "  ", what))
    if others := other_cards(report):
        lines.append(Text(f"  {others}", "dim"))
    return Group(*lines)


def headline(report: Entry) -> str:
    fusions, skipped = report["fusions"], report["skipped"]
    kernels = len({fusion["kernel"] for fusion in fusions})
    return (
        f"xla_ws on {report['target']}: {count(len(fusions), 'fusion')} in "
        f"{count(kernels, 'kernel')}, {count(len(skipped), 'dot')} left to XLA"
    )


def _sections(report: Entry) -> Iterator[RenderableType]:
    yield Text(headline(report), "bold")
    for fusion, times in _distinct(report["fusions"]):
        yield Text.assemble("\n", (fusion["kernel"], "bold green"), "  ", _place(fusion, times))
        yield _grid(details(fusion))
    for dot, times in _distinct(report["skipped"]):
        yield Text.assemble("\n", ("left to XLA", "bold yellow"), "  ", _place(dot, times))
        yield _grid({"operands": " @ ".join(dot["operands"]), "reason": local(dot["reason"])})
    for entry in report["unmatched_configs"]:
        yield Text.assemble("\n", ("matched nothing", "bold yellow"), "  ", local(entry["entry"]))
        yield _grid(mismatch(entry))
    if others := other_cards(report):
        yield Text(f"\n{others}", "dim")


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


def _unlike(value: str | Entry, other: Any) -> str:
    """The value as text. Of a shape, it shows only the sizes that differ."""
    if isinstance(value, str):
        return f'"{value}"'
    return pairs({name: size for name, size in value.items() if other.get(name) != size})


def other_cards(report: Entry) -> str:
    counts = report["configs_for_other_cards"]
    return printable(f"config entries for other cards: {pairs(counts)}") if counts else ""


def _distinct(entries: list[Entry]) -> list[tuple[Entry, int]]:
    """The layers of a model repeat, so each entry stands once, with its count."""
    times = collections.Counter(map(repr, entries))
    return [(entry, times[key]) for key, entry in {repr(e): e for e in entries}.items()]


def _place(entry: Entry, times: int) -> str:
    return local(entry["source"]) + (f"  ({times} times)" if times > 1 else "")


def local(text: str) -> str:
    """Text that holds paths, with those under the current folder made relative."""
    text = re.sub(rf"(^| ){re.escape(os.getcwd() + os.sep)}", r"\1", text)
    return printable(text)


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
        "estimated time": f"{ours:.1f} µs (XLA: {theirs:.1f} µs)",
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


def _grid(rows: dict[str, str]) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True, min_width=14)
    table.add_column(overflow="fold")
    for label, value in rows.items():
        if value:
            table.add_row(Text(label), Text(value))
    return Padding(table, (0, 0, 0, 2), expand=False)


def pairs(entry: Entry) -> str:
    return " ".join(f"{name}={value}" for name, value in entry.items())


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def size(n: int) -> str:
    if n >= 2**30:
        return f"{n / 2**30:.1f} GiB"
    return f"{n / 2**20:.1f} MiB" if n >= 2**20 else f"{n / 2**10:.1f} KiB"
