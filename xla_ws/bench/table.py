"""Results as a table, with a line for each contender."""

from rich.table import Table
from rich.text import Text

from xla_ws.bench.measure import Row


def label(row: Row) -> str:
    fused = "" if row["fusions"] else " (not fused)"
    return row["work"] + fused + ("" if row["meets_contract"] else " (outside the contract)")


def table(title: str, sizes: str, rows: list[Row]) -> Table:
    """`sizes` says what a row's sizes are. Empty columns are left out."""
    lines = [_cells(row, name, sizes) for row in rows for name in row["timings"]]
    headings = [heading for heading in lines[0] if any(line[heading] for line in lines)]
    result = Table(title=Text(title), title_justify="left", box=None)
    for heading in headings:
        is_text = heading in ("work", sizes, "contender")
        result.add_column(heading, justify="left" if is_text else "right", overflow="fold")
    for line in lines:
        result.add_row(*(Text(line[heading]) for heading in headings))
    return result


def _cells(row: Row, name: str, sizes: str) -> dict[str, str]:
    timing, memory, is_ours = row["timings"][name], row["memory"][name], name == "xla_ws"
    speedup = row["speedup"].get(name, 1)
    return {
        "work": label(row) if is_ours else "",
        sizes: ", ".join(map(str, row["sizes"])) if is_ours else "",
        "contender": name,
        "ms": f"{timing['seconds'] * 1e3:.3f}",
        "spread": f"±{timing['spread']:.1%}",
        "our speedup": "" if is_ours else f"{speedup:.2f}x",
        "TFLOP/s": f"{row['tflops'] / speedup:.0f}" if row["tflops"] else "",
        "tokens/s": f"{row['tokens_per_second'][name]:,.0f}" if row["tokens_per_second"] else "",
        "of bandwidth": f"{row['bandwidth_share'] / speedup:.0%}" if row["bandwidth_share"] else "",
        "temporary MiB": f"{memory['temporary'] / 2**20:,.0f}" if memory else "",
        "peak MiB": f"{memory['peak'] / 2**20:,.0f}" if memory else "",
        "compile s": f"{row['compile_seconds'][name]:.1f}",
        "error (XLA's)": "{xla_ws:.1e} ({xla:.1e})".format(**row["error"]) if is_ours else "",
    }
