"""Fair timing on a power-limited GPU."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

ROUNDS = 7
INTERVAL = 0.15
"""The seconds for which a contender is timed in each round."""
UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
"""Compiler options that leave XLA's dots untuned, for a function that does not race XLA."""
AS_WRITTEN = UNTUNED | {"xla_allow_excess_precision": False}
"""With these, XLA also keeps every rounding that the program writes, as the contract assumes."""
_MIN_CALL_SECONDS = 150e-6
_MAX_REPEATS = 24


@dataclass(frozen=True)
class Timing:
    seconds: float
    """The median over the rounds."""
    spread: float
    """Half of the range, as a fraction of the median."""

    @classmethod
    def of(cls, times: Sequence[float]) -> "Timing":
        return cls(median := statistics.median(times), (max(times) - min(times)) / 2 / median)


def race(
    contenders: Mapping[str, Callable[..., Any]],
    args: Sequence[Any],
    rounds: int = ROUNDS,
    on_round: Callable[[], None] = lambda: None,
    seconds: float = INTERVAL,
) -> dict[str, Timing]:
    """Times each compiled contender on the same arguments.

    A kernel that follows a cool one runs faster for a while. So the order is shuffled in each
    round, and a contender runs for `seconds` before it is timed for as long. One that has several
    names runs once.
    """
    samples: dict[Callable[..., Any], list[float]] = {x: [] for x in contenders.values()}
    for _ in range(rounds):
        for function, times in random.sample(list(samples.items()), len(samples)):
            warm = _sustain(function, args, times[-1] if times else seconds, seconds)
            times.append(_sustain(function, args, warm, seconds))
        on_round()
    return {name: Timing.of(samples[function]) for name, function in contenders.items()}


def repeats_for(seconds: float) -> int:
    """How often to run work of this length in one call, so that the host keeps ahead of the GPU."""
    return min(math.ceil(_MIN_CALL_SECONDS / seconds), _MAX_REPEATS)


def repeated(
    function: Callable[..., Any], times: int, updated: Mapping[int, int] = {}
) -> Callable[..., Any]:
    """Runs `function` several times in one call, in such a way that XLA can drop none of the runs.

    The call gives the last run's result, and for each earlier result whether its first element is a
    number. If it gave those elements, the accuracy check would judge them, and one number's error
    can be large by chance.

    A result that is an `updated` argument takes its place in the next run, to save a copy.
    """
    function = jax.jit(function)

    def call(*args: Any) -> tuple[Any, Any]:
        samples = []
        for _ in range(times - 1):
            args, result = jax.lax.optimization_barrier((args, function(*args)))
            leaves = dict(enumerate(jax.tree.leaves(result)))
            replaced = {argument: leaves.pop(n) for n, argument in updated.items()}
            args = tuple(replaced.get(n, x) for n, x in enumerate(args))
            samples += [~jnp.isnan(y.ravel()[0]) for y in leaves.values()]
        return function(*args), jnp.stack(samples).astype(jnp.float32) if samples else None

    return call


def _sustain(
    function: Callable[..., Any], args: Sequence[Any], expected: float, seconds: float
) -> float:
    """Calls `function` for about `seconds`, and gives the mean time of a call.

    Calls are queued in batches. A batch is no longer than is needed if each takes `expected`.
    """
    start, calls, batch = time.perf_counter(), 0, min(20, math.ceil(seconds / expected))
    while not calls or time.perf_counter() - start < seconds:
        for _ in range(batch - 1):
            function(*args)
        jax.block_until_ready(function(*args))
        calls += batch
    return (time.perf_counter() - start) / calls
