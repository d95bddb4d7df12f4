"""Matmul fusions against plain `jax.jit`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xla_ws import backend, options
from xla_ws.bench import race
from xla_ws.errors import XlaWsError


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Array]
    weights: int
    m: int
    n: int
    k: int
    force: bool = False

    def arguments(self) -> list[Array]:
        keys = jax.random.split(jax.random.key(0), 1 + self.weights)
        x = jax.random.normal(keys[0], (self.m, self.k))
        weights = (jax.random.normal(key, (self.k, self.n)) * self.k**-0.5 for key in keys[1:])
        return [array.astype(jnp.bfloat16) for array in (x, *weights)]


def _gated(x: Array, w: Array, u: Array) -> Array:
    return jax.nn.silu(x @ w) * (x @ u)


CASES = (
    Case("silu(x @ w) * (x @ u)", _gated, 2, 16384, 5632, 2048),
    Case("silu(x @ w) * (x @ u)", _gated, 2, 8192, 14336, 4096),
    Case("gelu(x @ w)", lambda x, w: jax.nn.gelu(x @ w), 1, 32768, 3072, 768),
    Case("x @ w, forced", lambda x, w: x @ w, 1, 8192, 8192, 8192, force=True),
)


def measure(case: Case, given: dict[str, Any], on_round: Callable[[], None]) -> dict[str, Any]:
    """Checks the result, and then times it. `given` are options for the backend."""
    args = case.arguments()
    with options.active(None):
        xla = jax.jit(case.function).lower(*args).compile()
    with backend.enabled(**{"force": case.force, **given}), backend.recording() as reports:
        ours = jax.jit(lambda *xs: case.function(*xs)).lower(*args).compile()

    accuracy = race.accuracy(case.function, args, ours(*args), xla(*args))
    if not accuracy.meets_contract:
        raise XlaWsError(f"{case.name}: the error is {accuracy.ours:.2e}, XLA's {accuracy.xla:.2e}")
    timings = race.race({"xla": xla, "xla_ws": ours}, args, on_round=on_round)
    flops = 2 * case.weights * case.m * case.n * case.k
    errors = {"xla": accuracy.xla, "xla_ws": accuracy.ours}
    return {
        "work": case.name,
        "sizes": [case.m, case.n, case.k],
        "fusions": sum(len(report.fusions) for report in reports),
        **{
            name: {**vars(t), "tflops": flops / t.seconds / 1e12, "error": errors[name]}
            for name, t in timings.items()
        },
        "speedup": timings["xla"].seconds / timings["xla_ws"].seconds,
    }
