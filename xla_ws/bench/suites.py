"""The kernels that `xla-ws bench` races, written as a user would write them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True)
class Case:
    name: str
    sizes: tuple[int, ...]
    function: Callable[..., Array]
    operands: tuple[tuple[tuple[int, ...], float], ...]
    """The shape and the standard deviation of each."""
    flops: float
    force: bool = False
    peers: Mapping[str, Callable[..., Array]] = field(default_factory=dict)

    def arguments(self) -> list[Array]:
        return [
            (scale * jax.random.normal(jax.random.key(seed), shape)).astype(jnp.bfloat16)
            for seed, (shape, scale) in enumerate(self.operands)
        ]


@dataclass(frozen=True)
class Suite:
    sizes: str
    cases: tuple[Case, ...]


def _matmul(name: str, function: Callable[..., Array], m: int, n: int, k: int) -> Case:
    weights = (((k, n), k**-0.5),) * (function.__code__.co_argcount - 1)
    flops, force = 2 * len(weights) * m * n * k, name.endswith("forced")
    return Case(name, (m, n, k), function, (((m, k), 1.0), *weights), flops, force)


def _gated(x: Array, w: Array, u: Array) -> Array:
    return jax.nn.silu(x @ w) * (x @ u)


def _attention(batch: int, length: int, heads: int, width: int, causal: bool) -> Case:
    """Causal work counts half."""
    shape = batch, length, heads, width
    library = functools.partial(jax.nn.dot_product_attention, is_causal=causal)
    return Case(
        "causal forward" if causal else "forward",
        shape,
        functools.partial(library, implementation="xla"),
        ((shape, 1.0),) * 3,
        4 * batch * heads * length**2 * width / (1 + causal),
        peers={"cudnn": functools.partial(library, implementation="cudnn")},
    )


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
            _attention(2, 8192, 16, 128, causal=False),
            _attention(2, 8192, 16, 128, causal=True),
            _attention(8, 2048, 32, 64, causal=True),
        ),
    ),
}
