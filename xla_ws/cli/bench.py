"""Checks kernels, models or your own function against plain jax.jit on this GPU, and races them."""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

import jax
from rich.console import Console

from xla_ws import backend
from xla_ws.bench import custom, optional, overhead, plot, suites
from xla_ws.bench.case import Case, Suite
from xla_ws.bench.run import run, split_by_fusion
from xla_ws.bench.table import table
from xla_ws.bench.workloads import sweep
from xla_ws.cli import flags, targets
from xla_ws.errors import InputError, XlaWsError
from xla_ws.judging import race

_NAMED = *suites.SUITES, *suites.MODELS, "models", "overhead"
_TARGETS = f"{', '.join(_NAMED)}, a StableHLO file, file.py:name or module:name"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("programs", metavar="TARGET", nargs="+", help=_TARGETS)
    parser.add_argument("--mode", choices=suites.MODES, help="run models in this mode alone")
    parser.add_argument("--seed", type=int, help="draw other sizes for unseen")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--plot", metavar="FILE", type=Path, help="write a bar chart")


def main(arguments: argparse.Namespace) -> int:
    given = flags.given_options(arguments)
    simulate = backend.parse_options(given).simulate
    if arguments.plot:
        plot.check(arguments.plot)
    chosen = _chosen_suites(arguments)
    device = _device(simulate) if chosen else jax.local_devices()[0].device_kind

    results = _Results(device, Console(width=240, stderr=arguments.json))
    for target, suite in chosen.items():
        results.add_suite(target, suite, given)
    if "overhead" in arguments.programs:
        results.add_overhead(overhead.measure(given, _has_gpu(simulate)))

    if arguments.json:
        print(json.dumps(results.to_dict(), indent=2))
    if arguments.plot and results.rows:
        plot.write(arguments.plot, results.title, results.rows)
    return 1 if results.failures else 0


class _Results:
    """Prints each table as soon as it is measured, and collects the figures for `--json`."""

    def __init__(self, device: str, console: Console) -> None:
        self.title = f"{device}, median of {race.ROUNDS}"
        self.rows: list[dict[str, Any]] = []
        self.failures: list[dict[str, Any]] = []
        self._device, self._console = device, console
        self._sections: dict[str, Any] = {}

    def add_suite(self, target: str, suite: Suite, given: dict[str, Any]) -> None:
        with contextlib.redirect_stdout(sys.stderr):  # A user's function may print.
            timed, left = split_by_fusion(suite, given)
            rows = run(timed, given, functools.partial(self._add_failure, target))
        self.rows += [{"target": target, **row} for row in rows]
        if rows:
            self._console.print(table(f"{target} on {self.title}", suite.sizes, rows), "")
        if left:
            names = [_named(target, case) for case in left]
            self._sections.setdefault("left_to_xla", []).extend(names)
            self._print_text(_left_to_xla(target, suite, left))
        if rows and (suite.is_tuned or suite.times_only_fused):
            self._sections[target] = figures = sweep.summary(rows)
            self._print_text(sweep.describe(figures))

    def add_overhead(self, costs: list[overhead.Cost]) -> None:
        self._console.print(overhead.table(f"overhead on {self._device}", costs), "")
        self._sections["overhead"] = [dataclasses.asdict(cost) for cost in costs]

    def to_dict(self) -> dict[str, Any]:
        common = {"device": self._device, "results": self.rows, "failures": self.failures}
        return common | self._sections

    def _add_failure(self, target: str, case: Case, cause: str) -> None:
        self.failures.append({**_named(target, case), "cause": cause})
        print(f"xla-ws: {case.name}: {cause}", file=sys.stderr)

    def _print_text(self, text: str) -> None:
        self._console.print(text, "", markup=False, highlight=False)


def _chosen_suites(arguments: argparse.Namespace) -> dict[str, Suite]:
    """The suite of each target but `overhead`, which is measured in another way."""
    chosen = {x: _suite(x, arguments.mode) for x in arguments.programs if x != "overhead"}
    if arguments.seed is not None:
        if "unseen" not in chosen:
            raise InputError("only unseen draws its sizes: add it, or leave out --seed")
        chosen["unseen"] = sweep.unseen(arguments.seed)
    if arguments.plot and not chosen:
        raise InputError("overhead has no plot: leave out --plot")
    return chosen


def _named(target: str, case: Case) -> dict[str, Any]:
    return {"target": target, "work": case.name, "sizes": case.sizes}


def _left_to_xla(target: str, suite: Suite, left: list[Case]) -> str:
    heading = (
        f"{len(left)} of the {len(suite.cases)} cases of {target} are left to XLA. "
        "They run as they do without xla_ws, so they are not timed:"
    )
    lines = (f"  {case.name} ({', '.join(map(str, case.sizes))})" for case in left)
    return "\n".join((heading, *lines))


def _has_gpu(simulate: bool) -> bool:
    return not simulate and backend.card_of(jax.local_devices()[0]) is not None


def _device(simulate: bool) -> str:
    device = jax.local_devices()[0]
    if not _has_gpu(simulate):
        where = "the simulator" if simulate else device.device_kind
        raise XlaWsError(f"timings need kernels on a GPU; the device is {where}")
    return device.device_kind


def _suite(target: str, mode: str | None) -> Suite:
    if suite := suites.SUITES.get(target):
        for package in suite.needs:
            optional.load(package, target)
        return suite
    if target in (*suites.MODELS, "models"):
        names = suites.MODELS if target == "models" else [target]
        return suites.models(names, [mode] if mode else suites.MODES)
    if not targets.is_file(target):
        return Suite("", (targets.with_example(target, functools.partial(custom.case_of, target)),))
    if not os.path.exists(target):
        raise InputError(f"unknown target {target!r}: choose from {_TARGETS}")
    return Suite("", (custom.case_of_module(target, targets.load(target)),))
