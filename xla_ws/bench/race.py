"""Fair timing on a power-limited GPU, and the check that comes before it."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

ROUNDS = 7
_SECONDS = 0.15


@dataclass(frozen=True)
class Timing:
    seconds: float
    """The median over the rounds."""
    spread: float
    """Half of the range, as a fraction of the median."""


def race(
    contenders: Mapping[str, Callable[..., Any]],
    args: Sequence[Any],
    rounds: int = ROUNDS,
    on_round: Callable[[], None] = lambda: None,
) -> dict[str, Timing]:
    """Times each compiled contender on the same arguments.

    A kernel that follows a cool one runs faster for a while. So the order is shuffled in each
    round, and a contender runs for as long again before its clock starts.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name in random.sample(list(contenders), len(contenders)):
            _sustain(contenders[name], args)
            samples[name].append(_sustain(contenders[name], args))
        on_round()
    return {
        name: Timing(median := statistics.median(times), (max(times) - min(times)) / 2 / median)
        for name, times in samples.items()
    }


def _sustain(function: Callable[..., Any], args: Sequence[Any]) -> float:
    """Seconds a call. Calls are queued in batches, of a size that a slow contender can finish."""
    start, calls, batch = time.perf_counter(), 0, 4
    while (elapsed := time.perf_counter() - start) < _SECONDS:
        batch = 20 if calls and elapsed / calls < _SECONDS / 20 else batch
        for _ in range(batch):
            result = function(*args)
        jax.block_until_ready(result)
        calls += batch
    return (time.perf_counter() - start) / calls


@dataclass(frozen=True)
class Accuracy:
    """Relative L2 errors against the same function on f32 inputs at the highest precision."""

    ours: float
    xla: float

    @property
    def meets_contract(self) -> bool:
        return self.ours <= 2 * self.xla + 1e-4


def accuracy(function: Callable[..., Any], args: Sequence[Any], ours: Any, xla: Any) -> Accuracy:
    """`function` returns one array, and computes in its arguments' type."""
    with jax.default_matmul_precision("highest"):
        exact = jax.jit(function)(*jax.tree.map(lambda x: x.astype(jnp.float32), args))
    return Accuracy(relative_error(ours, exact), relative_error(xla, exact))


def relative_error(got: jax.Array, want: jax.Array) -> float:
    got, want = got.astype(jnp.float32).ravel(), want.astype(jnp.float32).ravel()
    return float(jnp.linalg.norm(got - want) / jnp.linalg.norm(want))
