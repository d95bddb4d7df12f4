"""The shipped entries are for the benchmarks, so each must be taken by one of them."""

import pytest

import xla_ws
from xla_ws.bench import measure, suites
from xla_ws.configs import lookup
from xla_ws.report.report import Report

TUNED = "matmul", "attention", "decode", "mlp", "loss", "stacks", "peers"


def test_every_entry_steers_a_benchmark():
    pytest.importorskip("flax")
    pytest.importorskip("optax")
    cases = [case for name in TUNED for case in suites.SUITES[name].cases]
    cases += suites.models(["gpt2", "llama", "gemma"]).cases
    reports = []
    for case in cases:
        fn, args = measure.abstract(case.program, *case.given)
        path = lookup.SHIPPED / "h100.jsonl"
        reports.append(xla_ws.inspect(fn, *args, configs=path, target="h100"))
    report = Report.of_all(reports).to_dict()
    assert report["unmatched_configs"] == []
    assert [x["origin"] for x in report["fusions"] if "did not fit" in x["origin"]] == []
