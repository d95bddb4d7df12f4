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
UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
"""Compiler options for a function that is never timed."""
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

    @classmethod
    def of(cls, ours: Any, xla: Any, exact: Any) -> "Accuracy":
        """Of the array that does worst under the contract."""
        each = map(cls, relative_errors(ours, exact), relative_errors(xla, exact))
        return max(each, key=lambda x: (not x.meets_contract, x.ours / (2 * x.xla + 1e-4)))

    @property
    def meets_contract(self) -> bool:
        return self.ours <= 2 * self.xla + 1e-4


def in_float32(function: Callable[..., Any], args: Sequence[Any]) -> Callable[..., Any]:
    """`function` compiled with its float arguments widened, at the highest precision."""

    def widened(x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x

    with jax.default_matmul_precision("highest"):
        return (
            jax.jit(lambda *xs: function(*jax.tree.map(widened, xs))).lower(*args).compile(UNTUNED)
        )


def relative_errors(got: Any, want: Any) -> list[float]:
    """One for each array."""
    return list(map(float, _relative_errors(jax.tree.leaves(got), jax.tree.leaves(want))))


@jax.jit
def _relative_errors(got: list[jax.Array], want: list[jax.Array]) -> list[jax.Array]:
    pairs = ((x.astype(jnp.float32), y.astype(jnp.float32)) for x, y in zip(got, want, strict=True))
    return [jnp.linalg.vector_norm(x - y) / jnp.linalg.vector_norm(y) for x, y in pairs]
