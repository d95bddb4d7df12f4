"""The programs that `xla-ws bench` races, written as a user would write them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xla_ws.bench import flex, programs
from xla_ws.bench.programs import Program


@dataclass(frozen=True)
class Case:
    name: str
    sizes: tuple[int, ...]
    program: Callable[[], Program]
    flops: float | None = None
    force: bool = False
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Other JAX functions of the same arguments."""
    foreign: Mapping[str, Callable[..., Callable[..., Any] | None]] = field(default_factory=dict)
    """Each makes a contender of another framework for the arguments, if that is installed."""
    sample: Callable[[Array], Array] | None = None
    """For work too large for plain XLA: the part of each array on which to check it."""


@dataclass(frozen=True)
class Suite:
    sizes: str
    cases: tuple[Case, ...]


def _normal(*operands: tuple[tuple[int, ...], float]) -> tuple[Array, ...]:
    """From the shape and the standard deviation of each."""
    return tuple(
        (scale * jax.random.normal(jax.random.key(seed), shape)).astype(jnp.bfloat16)
        for seed, (shape, scale) in enumerate(operands)
    )


def _matmul(name: str, function: Callable[..., Array], m: int, n: int, k: int) -> Case:
    weights = (((k, n), k**-0.5),) * (function.__code__.co_argcount - 1)
    flops, force = 2 * len(weights) * m * n * k, name.endswith("forced")
    return Case(name, (m, n, k), lambda: (function, _normal(((m, k), 1), *weights)), flops, force)


def _gated(x: Array, w: Array, u: Array) -> Array:
    return jax.nn.silu(x @ w) * (x @ u)


def _with_backward(function: Callable[..., Array]) -> Callable[..., tuple[Array, ...]]:
    def both(q: Array, k: Array, v: Array, cotangent: Array) -> tuple[Array, ...]:
        out, pullback = jax.vjp(function, q, k, v)
        return out, *pullback(cotangent)

    return both


def _capped(q: Array, k: Array, v: Array) -> Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    causal = jnp.tri(q.shape[1], dtype=bool)
    scores = jnp.where(causal, flex.CAP * jnp.tanh(scores / flex.CAP), -2.38e38)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def _attention(name: str, shape: tuple[int, int, int, int], backward: bool) -> Case:
    """Causal work counts half, and the backward pass 2.5 times the forward."""
    (batch, length, heads, width), causal = shape, name != "full"
    whole: Callable[..., Any] = _with_backward if backward else lambda function: function
    library = functools.partial(jax.nn.dot_product_attention, is_causal=causal)
    plain, cudnn = (functools.partial(library, implementation=x) for x in ("xla", "cudnn"))
    is_capped = name.endswith("cap")
    return Case(
        f"{name}, {'with backward' if backward else 'forward'}",
        shape,
        lambda: (whole(_capped if is_capped else plain), _normal(*[(shape, 1)] * (3 + backward))),
        4 * batch * heads * length**2 * width / (1 + causal) * (3.5 if backward else 1),
        peers={} if is_capped else {"cudnn": whole(cudnn)},
        foreign={"flex": flex.capped_causal} if is_capped else {},
        sample=lambda x: x[-1:, :, -2:],
    )


def _model(builder: programs.Builder) -> Case:
    build = functools.partial(programs.build, builder, True, "full")
    return Case(f"{builder.__name__}_grad", (), build)


_LONG, _SHORT = (2, 8192, 16, 128), (8, 2048, 32, 64)
_KERNELS = ("full", _LONG), ("causal", _LONG), ("causal", _SHORT), ("causal, tanh cap", _LONG)

SUITES = {
    "matmul": Suite(
        "M, N, K",
        (
            _matmul("silu(x @ w) * (x @ u)", _gated, 16384, 5632, 2048),
            _matmul("silu(x @ w) * (x @ u)", _gated, 8192, 14336, 4096),
            _matmul("gelu(x @ w)", lambda x, w: jax.nn.gelu(x @ w), 32768, 3072, 768),
            _matmul("x @ w, forced", lambda x, w: x @ w, 8192, 8192, 8192),
        ),
    ),
    "attention": Suite(
        "batch, sequence, heads, head dim",
        (
            *(_attention(*kernel, backward) for kernel in _KERNELS for backward in (False, True)),
            *map(_model, programs.ATTENTION),
        ),
    ),
}
