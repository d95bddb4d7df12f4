"""Measures the cases of a suite, under a progress bar."""

import functools
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from xla_ws.bench import race
from xla_ws.bench.case import Case, Suite
from xla_ws.bench.measure import Row, measure, prepare, reporting


def run(suite: Suite, given: dict[str, Any], on_failure: Callable[[Case, str], None]) -> list[Row]:
    """A row for each case that could be timed. `given` are the backend's options."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    prepared, rows = [], []
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=2 * len(suite.cases))
        with ThreadPoolExecutor() as pool:  # It is drained before anything is timed.
            for i, case in enumerate(suite.cases):
                progress.update(task, description=f"compiling {case.name}", completed=i)
                with reporting(fail := functools.partial(on_failure, case)):
                    prepared.append((i, prepare(case, given, pool, fail)))
        on_round = functools.partial(progress.advance, task, 1 / race.ROUNDS)
        for i, ready in prepared:
            done = len(suite.cases) + i
            progress.update(task, description=f"racing {ready.case.name}", completed=done)
            with reporting(fail := functools.partial(on_failure, ready.case)):
                rows.append(measure(ready, fail, on_round))
            gc.collect()  # A traceback's cycles would keep a failed case's arrays.
    return rows
