"""Checks one case, and then times it."""

from collections.abc import Callable
from typing import Any

import jax

from xla_ws import backend, options
from xla_ws.bench import race
from xla_ws.bench.suites import Case
from xla_ws.errors import XlaWsError


def measure(case: Case, given: dict[str, Any], on_round: Callable[[], None]) -> dict[str, Any]:
    """`given` are options for the backend."""
    args = case.arguments()
    with options.active(None):
        peers = {"xla": case.function, **case.peers}
        contenders = {name: jax.jit(f).lower(*args).compile() for name, f in peers.items()}
    with backend.enabled(**{"force": case.force, **given}), backend.recording() as reports:
        ours = contenders["xla_ws"] = jax.jit(lambda *xs: case.function(*xs)).lower(*args).compile()

    accuracy = race.accuracy(case.function, args, ours(*args), contenders["xla"](*args))
    if not accuracy.meets_contract:
        raise XlaWsError(f"{case.name}: the error is {accuracy.ours:.2e}, XLA's {accuracy.xla:.2e}")
    timings = race.race(contenders, args, on_round=on_round)
    seconds = timings["xla_ws"].seconds
    return {
        "work": case.name,
        "sizes": case.sizes,
        "fusions": sum(len(report.fusions) for report in reports),
        "timings": {name: vars(timing) for name, timing in timings.items()},
        "tflops": case.flops / seconds / 1e12,
        "speedup": {name: timings[name].seconds / seconds for name in peers},
        "error": {"xla_ws": accuracy.ours, "xla": accuracy.xla},
    }
