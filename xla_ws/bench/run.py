"""Measures the cases of a suite, under a progress bar."""

import functools
import gc
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from xla_ws import backend, inspection
from xla_ws.bench.case import Case, Suite
from xla_ws.bench.measure import Row, abstract, measure, prepare, reporting
from xla_ws.configs import store
from xla_ws.configs.lookup import Lookup
from xla_ws.judging import race
from xla_ws.tuning.tuner import Tuner
from xla_ws.utils import progress

type OnCaseFailure = Callable[[Case, str], None]


def split_by_fusion(suite: Suite, given: dict[str, Any]) -> tuple[Suite, list[Case]]:
    """The suite with the cases that are to be timed, and the cases that are left to XLA."""
    if not suite.times_only_fused:
        return suite, []
    fused, left = [], []
    for case in suite.cases:
        function, types = abstract(case.program, *case.given)
        report = inspection.inspect(function, *types, **{"force": case.force, **given})
        # Tuning may find a kernel that the cost model does not expect.
        if report.fusions or backend.parse_options(given).tune:
            fused.append(case)
        else:
            left.append(case)
    return replace(suite, cases=tuple(fused)), left


def run(suite: Suite, given: dict[str, Any], on_failure: OnCaseFailure) -> list[Row]:
    """A row for each case that could be timed. `given` are the backend's options."""
    if not suite.is_tuned:
        return _run(suite.cases, given, on_failure)
    chosen, untuned = backend.parse_options(given), {**given, "configs": None, "tune": False}
    with tempfile.TemporaryDirectory() as scratch:
        store.check_writable(path := chosen.configs or Path(scratch, "configs.jsonl"))
        lookup = functools.partial(Lookup.in_file, inspection.card_for(chosen), path)
        programs = (abstract(case.program, *case.given) for case in suite.cases)
        Tuner(path, chosen, lookup).run([inspection.lower(*program, {}) for program in programs])
        cases = [replace(case, variants={"tuned": {"configs": path}}) for case in suite.cases]
        return _run(cases, untuned, on_failure)


def _run(cases: Sequence[Case], given: dict[str, Any], on_failure: OnCaseFailure) -> list[Row]:
    prepared, rows = [], []
    with progress.bar(2 * len(cases)) as bar:
        with ThreadPoolExecutor() as pool:  # It is drained before anything is timed.
            for i, case in enumerate(cases):
                bar.describe(f"compiling {case.name}", completed=i)
                with reporting(fail := functools.partial(on_failure, case)):
                    prepared.append((i, prepare(case, given, pool, fail)))
        on_round = functools.partial(bar.advance, 1 / race.ROUNDS)
        for i, ready in prepared:
            bar.describe(f"racing {ready.case.name}", completed=len(cases) + i)
            with reporting(fail := functools.partial(on_failure, ready.case)):
                rows.append(measure(ready, fail, on_round))
            gc.collect()  # A traceback's cycles would keep a failed case's arrays.
    return rows
