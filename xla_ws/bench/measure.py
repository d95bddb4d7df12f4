"""Compiles a case's contenders, checks their results, and then times them."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any

import jax
from jax.stages import Compiled, Lowered

from xla_ws import backend, options
from xla_ws.bench.case import Case
from xla_ws.bench.reference import widened
from xla_ws.bench.workloads.programs import Program
from xla_ws.errors import XlaWsError
from xla_ws.judging import accuracy, race

type Row = dict[str, Any]
type OnFailure = Callable[[str], None]


@dataclass(frozen=True)
class PreparedCase:
    """A case whose programs are compiled, or are being compiled."""

    case: Case
    contenders: dict[str, Future[tuple[Compiled, float]]]
    """Each comes with the seconds that it took to compile. Equal programs may share one."""
    fusions: int
    exact: Future[Compiled]
    """The reference, in f32. It takes the case's sample of the arguments."""
    xla: Future[Compiled] | None
    """Plain XLA on that sample. It is None if XLA is among the contenders."""
    as_written: Callable[[], Compiled]
    """Compiles plain XLA's version with all of the program's roundings, which XLA may skip."""


def abstract(program: Callable[..., Program], *given: Any) -> tuple[Callable[..., Any], Any]:
    """The function, and the types of its arguments."""
    functions = []

    def arguments(*given: Any) -> Any:
        function, args = program(*given)
        functions.append(function)
        return args

    types = jax.eval_shape(arguments, *given)
    return functions[0], types


def prepare(
    case: Case, given: dict[str, Any], pool: Executor, on_failure: OnFailure
) -> PreparedCase:
    """Compiles under the `given` options. Makes no array.

    The contenders compile one at a time, since their compile times are results, unless the case is
    brief.
    """
    contenders: dict[str, Future[tuple[Compiled, float]]] = {}
    by_text: dict[str, Future[tuple[Compiled, float]]] = {}

    def enter(name: str, function: Callable[..., Any]) -> None:
        start = time.perf_counter()
        lowered = jax.jit(lambda *xs: function(*xs)).lower(*types)
        submit = functools.partial(pool.submit, _compile, lowered, time.perf_counter() - start)
        if case.is_brief:
            text = lowered.as_text()
            if text not in by_text:
                by_text[text] = submit()
            contenders[name] = by_text[text]
        else:
            future = submit()
            future.result()
            contenders[name] = future

    def untuned(jitted: Any, args: Any) -> Future[Compiled]:
        return pool.submit(jitted.lower(*args).compile, race.UNTUNED)

    def as_written() -> Compiled:
        with options.active(None):
            return jax.jit(plain).lower(*sample).compile(race.AS_WRITTEN)

    with options.active(None):
        function, types = abstract(case.program, *case.given)
        sample = jax.eval_shape(lambda xs: _sampled(case, xs), types)
        reference = abstract(case.reference)[0] if case.reference else function
        exact = untuned(jax.jit(widened(reference)), sample)
        races_xla = not (case.sample or case.is_too_large_for_xla)
        plain = reference if case.is_too_large_for_xla else function
        xla = None if races_xla else untuned(jax.jit(plain), sample)
        given = {"force": case.force, **given}
        with backend.enabled(**given), backend.recording() as reports:
            enter("xla_ws", function)
        for name, changes in case.variants.items():
            with backend.enabled(**{**given, **changes}):
                enter(name, function)
        if races_xla:
            enter("xla", function)
        for name, peer in {**case.peers, **case.yardsticks}.items():
            with reporting(on_failure, f"{name} is left out: "):
                enter(name, abstract(peer)[0])
    fusions = sum(len(report.fusions) for report in reports)
    return PreparedCase(case, contenders, fusions, exact, xla, as_written)


def measure(prepared: PreparedCase, on_failure: OnFailure, on_round: Callable[[], None]) -> Row:
    case = prepared.case
    with options.active(None):  # As one jit, a model's initializers take minutes to compile.
        args = jax.device_put(case.program(*case.given)[1])
    contenders: dict[str, Any] = {name: x.result()[0] for name, x in prepared.contenders.items()}
    compile_seconds = {name: x.result()[1] for name, x in prepared.contenders.items()}
    for name, make in case.foreign.items():
        with reporting(on_failure, f"{name} is left out: "):
            start = time.perf_counter()
            if contender := make(*args):
                contenders[name], compile_seconds[name] = contender, time.perf_counter() - start

    ours, contenders = _check(prepared, contenders, args, on_failure)
    interval = case.interval or (race.INTERVAL / 3 if case.is_brief else race.INTERVAL)
    raced = race.race(contenders, args, on_round=on_round, seconds=interval)
    timings = {
        name: dataclasses.replace(timing, seconds=timing.seconds / case.repeats)
        for name, timing in raced.items()
    }
    seconds = timings["xla_ws"].seconds
    return {
        "work": case.name,
        "sizes": case.sizes,
        "fusions": prepared.fusions,
        "timings": {name: vars(timing) for name, timing in timings.items()},
        "tflops": case.flops and case.flops / seconds / 1e12,
        "tokens_per_second": case.tokens
        and {n: case.tokens / t.seconds for n, t in timings.items()},
        "bandwidth_share": case.bytes and _share_of_bandwidth(case.bytes / seconds),
        "speedup": {name: t.seconds / seconds for name, t in timings.items() if name != "xla_ws"},
        "memory": {name: _memory(contender) for name, contender in contenders.items()},
        "compile_seconds": {name: compile_seconds[name] for name in contenders},
        "error": {"xla_ws": ours.ours, "xla": ours.xla},
        "worst_array": ours.array,
        "meets_contract": ours.holds,
    }


@contextlib.contextmanager
def reporting(on_failure: OnFailure, prefix: str = "") -> Iterator[None]:
    """Turns any error into one line, so that it does not cost the other results."""
    try:
        yield
    except Exception as error:
        kind = "" if isinstance(error, XlaWsError) else f"{type(error).__name__}: "
        on_failure(prefix + kind + str(error).strip().partition("\n")[0])


def _share_of_bandwidth(rate: float) -> float | None:
    card = backend.card_of(jax.local_devices()[0])
    return rate / card.peak_bandwidth if card else None


def _compile(lowered: Lowered, seconds: float) -> tuple[Compiled, float]:
    start = time.perf_counter()
    return lowered.compile(), seconds + time.perf_counter() - start


def _check(
    prepared: PreparedCase, contenders: dict[str, Any], args: Any, on_failure: OnFailure
) -> tuple[accuracy.Accuracy, dict[str, Any]]:
    """Our accuracy, and the contenders that compute the function. It holds two results at most."""
    case = prepared.case
    sample = _sampled(case, args)
    exact = prepared.exact.result()(*sample)
    plain = prepared.xla.result() if prepared.xla else contenders["xla"]
    xla = accuracy.distances(plain(*sample), exact)

    def checked(name: str) -> list[accuracy.Distance]:
        result = contenders[name](*args)
        result = result.arrays() if name in case.foreign else result
        distances = accuracy.distances(_sampled(case, result), exact)
        if not (verdict := accuracy.same_function(distances, xla)).holds:
            raise XlaWsError(f"{name} computes something else: {verdict}")
        return distances

    distances = checked("xla_ws")
    ours = accuracy.contract(distances, xla)
    if not ours.holds:
        rounded = accuracy.distances(prepared.as_written()(*sample), exact)
        ours = accuracy.contract(distances, rounded)
    if not ours.holds:
        on_failure(f"xla_ws is outside the numerics contract: {ours}")
    settled = "xla_ws", "xla", *case.yardsticks
    kept = {name: f for name, f in contenders.items() if name in settled}
    for name in [name for name in contenders if name not in kept]:
        with reporting(on_failure, f"{name} is left out: "):
            checked(name)
            kept[name] = contenders[name]
    return ours, kept


def _memory(contender: Any) -> dict[str, int] | None:
    """In bytes. The peak counts the arguments and the results too."""
    if not isinstance(contender, Compiled) or not (use := contender.memory_analysis()):
        return None
    arrays = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return {"temporary": use.temp_size_in_bytes, "peak": use.temp_size_in_bytes + arrays}


def _sampled(case: Case, tree: Any) -> Any:
    return jax.tree.map(case.sample, tree) if case.sample else tree
