"""Fusions of many sizes that no shipped config holds: a test of the cost model."""

import functools
import itertools
import math
import random
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xla_ws.bench.case import Case, Suite
from xla_ws.bench.measure import Row
from xla_ws.bench.programs import Program, attention_flops, normal, with_backward
from xla_ws.judging import race
from xla_ws.rounding import round_up

type _Sizes = tuple[int, ...]

_SIZES = "M, N, K; or batch, sequence, heads, head dim"
_LEAST_SPEEDUP = 0.95
_MOST_REGRET = 1.07
_PEAK_FLOPS = 600e12
_SHORTEST = 5e-6

_EPILOGUES: dict[str, Callable[..., Array]] = {
    "gelu": lambda x, w, u: jax.nn.gelu(x @ w + u[0]),
    "gated": lambda x, w, u: jax.nn.silu(x @ w) * (x @ u),
    "squared relu": lambda x, w, u: jnp.square(jax.nn.relu(x @ w)),
    "scaled residual": lambda x, w, u: x[:, :1] + u[0] * (x @ w),
}
_ROWS = 1, 7, 64, 333, 1024, 4099, 16384, 65536
_LAYERS = (256, 128), (1000, 520), (4096, 1024), (384, 8192), (2730, 1365), (8192, 2560)
"""N and K: small, ragged, usual, thin, unaligned and large."""
_ATTENTION = (
    (64, 64, 8, 64),
    (32, 197, 12, 64),
    (1, 512, 4, 128),
    (4, 1500, 20, 80),
    (1, 4096, 8, 256),
    (1, 16384, 4, 128),
)
_DECODING = (1, 1000, 8, 64), (2, 20000, 16, 128), (48, 700, 32, 128)
_LOSSES = (16, 32000, 1024), (1000, 5003, 256), (4096, 128256, 512)


def suite() -> Suite:
    names, grid = list(_EPILOGUES), itertools.product(enumerate(_ROWS), enumerate(_LAYERS))
    matmuls = (_matmul(names[(i + j) % len(names)], m, *layer) for (i, m), (j, layer) in grid)
    cases = *matmuls, *_attentions(_ATTENTION), *_decodings(_DECODING), *_losses(_LOSSES)
    return Suite(_SIZES, cases, is_tuned=True)


def unseen() -> Suite:
    """Random sizes, mostly small, where a kernel may lose. The cost model is not fitted to them."""
    rng = random.Random(0)

    def size(low: int, high: int) -> int:
        multiple = rng.choice((1, 8, 64, 128))
        return round_up(math.ceil(low * (high / low) ** rng.random()), multiple)

    def heads(*counts: int) -> _Sizes:
        return rng.choice(counts), rng.choice((64, 128))

    matmuls = [
        _matmul(name, size(64, 16384), size(256, 8192), size(128, 4096))
        for name in 8 * list(_EPILOGUES)
    ]
    attentions = [(rng.choice((1, 2, 8)), size(64, 1024), *heads(1, 4, 12)) for _ in range(8)]
    decodings = [(rng.choice((1, 4, 16)), size(512, 16384), *heads(8, 32)) for _ in range(4)]
    losses = [(size(64, 4096), size(2048, 65536), size(128, 2048)) for _ in range(6)]
    cases = *matmuls, *_attentions(attentions), *_decodings(decodings), *_losses(losses)
    return Suite(_SIZES, cases)


def summary(rows: Sequence[Row]) -> dict[str, Any]:
    worst = min(rows, key=lambda row: row["speedup"]["xla"])
    regrets = (max(1 / row["speedup"]["tuned"], 1) for row in rows if "tuned" in row["speedup"])
    return {
        "least_speedup": worst["speedup"]["xla"],
        "least_at": f"{worst['work']}, {', '.join(map(str, worst['sizes']))}",
        "regret": statistics.geometric_mean(list(regrets) or [1]),
    }


def describe(figures: dict[str, Any]) -> str:
    return (
        f"least speedup over plain XLA: {figures['least_speedup']:.2f}x ({figures['least_at']}); "
        f"target {_LEAST_SPEEDUP}x\n"
        f"time with default options over time when tuned, as a geometric mean: "
        f"{figures['regret']:.3f}; target {_MOST_REGRET}"
    )


def _case(name: str, sizes: _Sizes, flops: float, program: Callable[[], Program]) -> Case:
    repeats = race.repeats_for(_SHORTEST + flops / _PEAK_FLOPS)
    return Case(name, sizes, program, flops, is_brief=True).repeated(repeats)


def _matmul(name: str, m: int, n: int, k: int) -> Case:
    operands = ((m, k), 1), *[((k, n), k**-0.5)] * 2
    flops = 2 * m * n * k * (1 + (name == "gated"))
    return _case(name, (m, n, k), flops, functools.partial(_program, _EPILOGUES[name], *operands))


def _attentions(shapes: Iterable[_Sizes]) -> Iterator[Case]:
    for (n, shape), backward in itertools.product(enumerate(shapes), (False, True)):
        causal = n % 2 == 0
        function = functools.partial(jax.nn.dot_product_attention, is_causal=causal)
        flops = attention_flops(shape, causal, backward)
        whole = with_backward(function) if backward else function
        program = functools.partial(_program, whole, *[(shape, 1)] * (3 + backward))
        name = "causal " * causal + "attention" + " with backward" * backward
        yield _case(name, shape, flops, program)


def _decodings(shapes: Iterable[_Sizes]) -> Iterator[Case]:
    for batch, keys, heads, width in shapes:
        operands = ((batch, 1, heads, width), 1), *[((batch, keys, heads // 4, width), 1)] * 2
        program = functools.partial(_program, jax.nn.dot_product_attention, *operands)
        yield _case(
            "one query", (batch, keys, heads, width), 4 * batch * keys * heads * width, program
        )


def _losses(shapes: Iterable[_Sizes]) -> Iterator[Case]:
    def losses(x: Array, w: Array) -> Array:
        logits = (x @ w).astype(jnp.float32)
        labels = jnp.arange(len(x))[:, None] * 7 % w.shape[1]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels, 1)

    gradient = jax.value_and_grad(lambda x, w: losses(x, w).mean(), (0, 1))
    for (m, n, k), backward in itertools.product(shapes, (False, True)):
        operands = ((m, k), 1), ((k, n), k**-0.5)
        program = functools.partial(_program, gradient if backward else losses, *operands)
        flops = 2 * m * n * k * (3 if backward else 1)
        yield _case("loss" + " with backward" * backward, (m, n, k), flops, program)


def _program(function: Callable[..., Any], *operands: tuple[_Sizes, float]) -> Program:
    return function, normal(*operands)
