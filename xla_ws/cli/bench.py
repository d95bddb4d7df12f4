"""Checks kernels against plain jax.jit on this GPU, and races them."""

import argparse
import json
from typing import Any

import jax
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from xla_ws import backend, options
from xla_ws.bench import matmul, race
from xla_ws.cli import flags
from xla_ws.errors import XlaWsError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", choices=["matmul"])
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def main(arguments: argparse.Namespace) -> int:
    given = flags.given_options(arguments)
    device = jax.local_devices()[0]
    if options.parse(given).simulate or backend.card_of(device) is None:
        raise XlaWsError(
            f"timings need kernels on a Hopper GPU; the device is {device.device_kind}"
        )
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(arguments.suite, total=len(matmul.CASES) * race.ROUNDS)
        rows = [
            matmul.measure(case, given, lambda: progress.advance(task)) for case in matmul.CASES
        ]
    if arguments.json:
        print(json.dumps({"device": device.device_kind, "results": rows}, indent=2))
    else:
        Console(width=120).print(_table(device.device_kind, rows))
    return 0


def _table(device: str, rows: list[dict[str, Any]]) -> Table:
    table = Table("work", "M, N, K", title=f"{device}, bf16, median of {race.ROUNDS}", box=None)
    for heading in ("XLA ms", "xla_ws ms", "TFLOP/s", "speedup", "error (XLA's)"):
        table.add_column(heading, justify="right")
    for row in rows:
        xla, ours = row["xla"], row["xla_ws"]
        table.add_row(
            row["work"] + ("" if row["fusions"] else " (not fused)"),
            ", ".join(map(str, row["sizes"])),
            *(f"{t['seconds'] * 1e3:.3f} ±{t['spread']:.1%}" for t in (xla, ours)),
            f"{ours['tflops']:.0f}",
            f"{row['speedup']:.2f}x",
            f"{ours['error']:.1e} ({xla['error']:.1e})",
        )
    return table
