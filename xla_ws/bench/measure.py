"""Compiles a case's contenders, checks their results, and then times them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.stages import Lowered

from xla_ws import backend, options
from xla_ws.bench import race
from xla_ws.bench.programs import Program
from xla_ws.bench.suites import Case
from xla_ws.errors import XlaWsError

_PEER_TOLERANCE = 0.05
"""A peer need only be shown to compute the same function."""


@dataclass(frozen=True)
class Prepared:
    case: Case
    contenders: dict[str, Lowered]
    exact: Callable[..., Any]
    xla: Callable[..., Any] | None
    """These two take the case's sample. If that is all of it, XLA is among the contenders."""
    fusions: int


def abstract(program: Callable[[], Program]) -> tuple[Callable[..., Any], Any]:
    """The function, and the types of its arguments."""
    functions = []

    def arguments() -> Any:
        function, args = program()
        functions.append(function)
        return args

    types = jax.eval_shape(arguments)
    return functions[0], types


def prepare(case: Case, given: dict[str, Any]) -> Prepared:
    """Does all that needs no autotuning, and so can run in parallel. `given` are options."""
    function, types = abstract(case.program)
    sample = jax.eval_shape(lambda xs: _sampled(case, xs), types)
    with backend.enabled(**{"force": case.force, **given}), backend.recording() as reports:
        contenders = {"xla_ws": jax.jit(lambda *xs: function(*xs)).lower(*types)}
    with options.active(None):
        peers = {**({} if case.sample else {"xla": function}), **case.peers}
        contenders |= {name: jax.jit(f).lower(*types) for name, f in peers.items()}
        xla = jax.jit(function).lower(*sample).compile(race.UNTUNED) if case.sample else None
        exact = race.in_float32(function, sample)
    return Prepared(case, contenders, exact, xla, sum(len(r.fusions) for r in reports))


def measure(prepared: Prepared, on_round: Callable[[], None]) -> dict[str, Any]:
    case = prepared.case
    contenders: dict[str, Any] = {name: x.compile() for name, x in prepared.contenders.items()}
    _, args = case.program()
    ours, sample = contenders["xla_ws"](*args), _sampled(case, args)
    xla = prepared.xla or contenders["xla"]
    accuracy = race.Accuracy.of(_sampled(case, ours), xla(*sample), prepared.exact(*sample))
    if not accuracy.meets_contract:
        raise XlaWsError(f"{case.name}: the error is {accuracy.ours:.2e}, XLA's {accuracy.xla:.2e}")
    results = {name: contenders[name](*args) for name in case.peers}
    for name, make in case.foreign.items():
        if contender := make(*args):
            contenders[name], results[name] = contender, contender(*args).arrays()
    for name, result in results.items():
        if not all(error < _PEER_TOLERANCE for error in race.relative_errors(result, ours)):
            raise XlaWsError(f"{case.name}: {name} computes something else")

    timings = race.race(contenders, args, on_round=on_round)
    seconds = timings["xla_ws"].seconds
    return {
        "work": case.name,
        "sizes": case.sizes,
        "fusions": prepared.fusions,
        "timings": {name: vars(timing) for name, timing in timings.items()},
        "tflops": case.flops and case.flops / seconds / 1e12,
        "speedup": {name: t.seconds / seconds for name, t in timings.items() if name != "xla_ws"},
        "error": {"xla_ws": accuracy.ours, "xla": accuracy.xla},
    }


def _sampled(case: Case, tree: Any) -> Any:
    return jax.tree.map(case.sample, tree) if case.sample else tree
