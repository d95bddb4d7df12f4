"""Epilogues that read whole matrices: the steps of optimizers, and the gradient of a gate."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xla_ws.bench.workloads.programs import BF16, F32, Program, normal


def _accumulate(gradient: Array, total: Array) -> Array:
    return total + 0.25 * gradient


def _momentum(gradient: Array, weights: Array, velocity: Array) -> tuple[Array, Array]:
    velocity = 0.9 * velocity + gradient
    return weights - 0.01 * velocity, velocity


def _adam(gradient: Array, weights: Array, first: Array, second: Array) -> tuple[Array, ...]:
    gradient = gradient.astype(F32)
    first = 0.9 * first + 0.1 * gradient
    second = 0.999 * abs(second) + 0.001 * gradient**2
    return weights - 1e-3 * first / (jnp.sqrt(second) + 1e-8), first, second


def _gate_gradient(cotangent: Array, gate: Array, up: Array) -> tuple[Array, ...]:
    return jax.vjp(lambda gate, up: jax.nn.silu(gate) * up, gate, up)[1](cotangent)


UPDATES: dict[str, tuple[Callable[..., Any], int, Any]] = {
    "gradient accumulation": (_accumulate, 1, F32),
    "momentum": (_momentum, 2, F32),
    "Adam": (_adam, 3, F32),
    "gate's gradient": (_gate_gradient, 2, BF16),
}
"""Each epilogue, with the number and the type of the matrices that it reads."""


def program(name: str, m: int, n: int, k: int) -> Program:
    epilogue, count, dtype = UPDATES[name]

    def update(x: Array, y: Array, *matrices: Array) -> Any:
        return epilogue(x.T @ y, *matrices)

    operands = normal(((k, m), 1), ((k, n), k**-0.5))
    return update, (*operands, *normal(*[((m, n), 1)] * count, dtype=dtype))
