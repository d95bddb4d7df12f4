"""Checks kernels against plain jax.jit on this GPU, and races them."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from xla_ws import backend, options
from xla_ws.bench import race
from xla_ws.bench.measure import measure, prepare
from xla_ws.bench.suites import SUITES
from xla_ws.cli import flags
from xla_ws.errors import XlaWsError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", choices=list(SUITES))
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def main(arguments: argparse.Namespace) -> int:
    given = flags.given_options(arguments)
    device = jax.local_devices()[0]
    if options.parse(given).simulate or backend.card_of(device) is None:
        raise XlaWsError(
            f"timings need kernels on a Hopper GPU; the device is {device.device_kind}"
        )
    suite = SUITES[arguments.suite]
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(arguments.suite, total=len(suite.cases) * race.ROUNDS)
        with ThreadPoolExecutor() as pool:
            prepared = list(pool.map(lambda case: prepare(case, given), suite.cases))
        rows = [measure(case, lambda: progress.advance(task)) for case in prepared]
    if arguments.json:
        print(json.dumps({"device": device.device_kind, "results": rows}, indent=2))
    else:
        Console(width=200).print(_table(device.device_kind, suite.sizes, rows))
    return 0


def _table(device: str, sizes: str, rows: list[dict[str, Any]]) -> Table:
    table = Table("work", sizes, title=f"{device}, bf16, median of {race.ROUNDS}", box=None)
    for heading in ("ms", "TFLOP/s", "peer", "its ms", "speedup", "error (XLA's)"):
        table.add_column(heading, justify="right")
    for row in rows:
        times = {
            name: f"{t['seconds'] * 1e3:.3f} ±{t['spread']:.1%}"
            for name, t in row["timings"].items()
        }
        table.add_row(
            row["work"] + ("" if row["fusions"] else " (not fused)"),
            ", ".join(map(str, row["sizes"])),
            times.pop("xla_ws"),
            f"{row['tflops']:.0f}" if row["tflops"] else "",
            "\n".join(times),
            "\n".join(times.values()),
            "\n".join(f"{speedup:.2f}x" for speedup in row["speedup"].values()),
            "{xla_ws:.1e} ({xla:.1e})".format(**row["error"]),
        )
    return table
