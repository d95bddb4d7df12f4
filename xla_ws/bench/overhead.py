"""What it costs to have the backend on: in lowering, in each call, and in a first compilation."""

import dataclasses
import multiprocessing
import os
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from rich.table import Table

from xla_ws import backend, options
from xla_ws.bench.measure import abstract
from xla_ws.bench.models import gpt2
from xla_ws.jax_internals import Lowering

MODEL = gpt2.Config(batch=8, layers=32)
"""Small enough that plain XLA need not rematerialize, which would slow its compilation."""
GROWTH = 10
DOTLESS = 10, 10_000
_CALLS, _ROUNDS = 50, 300


@dataclass(frozen=True)
class Cost:
    work: str
    xla: float
    """The seconds that plain JAX takes over the work."""
    extra: float
    """The seconds that the backend adds."""
    target: float


def measure(given: dict[str, Any], has_gpu: bool) -> list[Cost]:
    """Under the `given` options. Lowering is timed on the CPU's clock, beside the compilations."""
    costs = [*(_no_dot(count, given) for count in DOTLESS), _one_call(given)]
    # Each contender gets a new process: XLA remembers its autotuning for as long as one lives.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        contenders = (given, None) if has_gpu else ()
        compilations = [pool.submit(_first_compilation, MODEL, x) for x in contenders]
        costs += _analyses(given)
        if has_gpu:
            ours, xla = (future.result() for future in compilations)
            costs.append(Cost(f"first compilation, {MODEL.layers} layers", xla, ours - xla, 10))
    return costs


def table(title: str, costs: list[Cost]) -> Table:
    result = Table("work", title=title, title_justify="left", box=None)
    for heading in ("plain JAX", "xla_ws adds", "target", "met"):
        result.add_column(heading, justify="right")
    for cost in costs:
        figures = map(_duration, (cost.xla, cost.extra, cost.target))
        result.add_row(cost.work, *figures, "yes" if cost.extra <= cost.target else "no")
    return result


def _duration(seconds: float) -> str:
    for unit, scale in (("µs", 1e6), ("ms", 1e3)):
        if abs(seconds) * scale < 1e3:
            return f"{seconds * scale:.2f} {unit}"
    return f"{seconds:.2f} s"


def _no_dot(count: int, given: dict[str, Any]) -> Cost:
    def chain(x: Array) -> Array:
        for _ in range(count):
            x = lax.sin(x)
        return x

    xla, rewrite = _lowered(chain, [jax.ShapeDtypeStruct((128,), jnp.bfloat16)], given)
    extra = min(timeit.repeat(rewrite, number=1, repeat=_ROUNDS))
    return Cost(f"lowering {count:,} operations with no dot", xla, extra, 1e-3)


def _one_call(given: dict[str, Any]) -> Cost:
    """The cost of calling the identity function. The target is the noise of this measurement."""
    x, chosen = jnp.zeros(()), backend.parse_options(given)
    functions = {active: jax.jit(lambda x: x) for active in (None, chosen)}

    def seconds(active: options.Options | None) -> float:
        with options.active(active):
            (function := functions[active])(x).block_until_ready()
            return timeit.timeit(lambda: function(x), number=_CALLS) / _CALLS

    with backend.enabled(**given):
        rounds = [(seconds(None), seconds(chosen)) for _ in range(_ROUNDS)]
    off, on = map(min, zip(*rounds, strict=True))
    return Cost("one call", off, on - off, 0.05 * off)


def _analyses(given: dict[str, Any]) -> list[Cost]:
    """The cost of all that the backend does in lowering, except for Triton's compilation.

    Kernels are emitted only once, so the growth with depth is judged against a second run.
    """
    deep = dataclasses.replace(MODEL, layers=GROWTH * MODEL.layers)
    xla, rewrite = _lowered(*_training(MODEL), given)
    first, second = _cpu_seconds(rewrite), _cpu_seconds(rewrite)
    deep_xla, rewrite = _lowered(*_training(deep), given)
    return [
        Cost(f"lowering {MODEL.layers} layers", xla, first, 5),
        Cost(f"lowering {MODEL.layers} layers again", xla, second, 5),
        Cost(
            f"lowering {deep.layers} layers",
            deep_xla,
            _cpu_seconds(rewrite),
            1.25 * GROWTH * second,
        ),
    ]


def _first_compilation(model: gpt2.Config, given: dict[str, Any] | None) -> float:
    """From tracing to an executable, with every cache empty. With no options, of plain JAX."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The parent is on the GPU too.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.devices()
    if given is not None:
        backend.register(**{"strict": True, **given})
    function, types = _training(model)
    with tempfile.TemporaryDirectory() as kernels:
        os.environ["XLA_WS_CACHE_DIR"] = kernels
        start = time.perf_counter()
        jax.jit(function).lower(*types).compile()
        return time.perf_counter() - start


def _training(model: gpt2.Config) -> tuple[Callable[..., Any], Any]:
    return abstract(lambda: gpt2.training(model))


def _lowered(
    function: Callable[..., Any], types: Any, given: dict[str, Any]
) -> tuple[float, Callable[[], Any]]:
    """The time that JAX takes to trace and lower a function, and what the hook then does."""
    platform = "cuda" if jax.default_backend() == "gpu" else jax.default_backend()
    start = time.process_time()
    with options.active(None):
        module = jax.jit(function).lower(*types).compiler_ir()
    seconds = time.process_time() - start
    chosen = backend.parse_options({**given, "simulate": True, "strict": True})
    return seconds, lambda: backend.rewrite(chosen, Lowering(module, [], [platform], None, False))


def _cpu_seconds(work: Callable[[], Any]) -> float:
    return timeit.Timer(work, "import gc; gc.enable()", time.process_time).timeit(1)
