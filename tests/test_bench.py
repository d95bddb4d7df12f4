"""What the benchmarks race, as far as it can be checked without timing it."""

import pytest

import xla_ws
from xla_ws.bench.measure import abstract
from xla_ws.bench.suites import SUITES

CASES = [(kind, case) for kind, suite in SUITES.items() for case in suite.cases if case.sizes]


@pytest.mark.parametrize("kind, case", CASES, ids=[f"{c.name} {c.sizes}" for _, c in CASES])
def test_each_case_runs_our_kernels(kind, case):
    function, types = abstract(case.program)
    report = xla_ws.inspect(function, *types, force=case.force, strict=True).to_dict()
    expected = [kind, "attention_backward"] if "backward" in case.name else [kind]
    assert [fusion["kind"] for fusion in report["fusions"]] == expected
    assert not report["skipped"]
