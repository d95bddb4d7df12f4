"""Fusions of many sizes that no other benchmark has: a test of the cost model."""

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
from xla_ws.bench.workloads import updates
from xla_ws.bench.workloads.operands import FORMS, Operand, from_memory
from xla_ws.bench.workloads.programs import Program, attention_flops, with_backward
from xla_ws.judging import race
from xla_ws.utils.integers import round_up

type _Sizes = tuple[int, ...]

_SIZES = "M, N, K; or batch, sequence, heads, head dim"
_MIN_SPEEDUP = 0.97
_MAX_REGRET = 1.07
"""Regret is the time with default options over the time when tuned."""
_PEAK_FLOPS = 600e12
_SHORTEST = 5e-6

EPILOGUES: dict[str, Callable[..., Array]] = {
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
    names, grid = list(EPILOGUES), itertools.product(enumerate(_ROWS), enumerate(_LAYERS))
    matmuls = (matmul(names[(i + j) % len(names)], (m, *layer)) for (i, m), (j, layer) in grid)
    cases = *matmuls, *_attentions(_ATTENTION), *map(decoding, _DECODING), *_losses(_LOSSES)
    return Suite(_SIZES, cases, is_tuned=True)


def unseen(seed: int = 0) -> Suite:
    """Random sizes, mostly small, where a kernel may lose. The cost model is not fitted to them."""
    rng = random.Random(seed)

    def size(low: int, high: int) -> int:
        multiple = rng.choice((1, 8, 64, 128))
        return round_up(math.ceil(low * (high / low) ** rng.random()), multiple)

    def heads(*counts: int) -> _Sizes:
        return rng.choice(counts), rng.choice((64, 128))

    def of_matmul(fewest_rows: int) -> _Sizes:
        return size(fewest_rows, 16384), size(256, 8192), size(128, 4096)

    def of_attention() -> _Sizes:
        return rng.choice((1, 2, 8)), size(64, 1024), *heads(1, 4, 12)

    def of_decoding() -> _Sizes:
        return rng.choice((1, 4, 16)), size(512, 16384), *heads(8, 32)

    def of_loss() -> _Sizes:
        return size(64, 4096), size(2048, 65536), size(128, 2048)

    cases = [matmul(name, of_matmul(64)) for name in 8 * list(EPILOGUES)]
    cases += _attentions([of_attention() for _ in range(8)])
    cases += [decoding(of_decoding()) for _ in range(4)]
    cases += _losses([of_loss() for _ in range(6)])
    for form in FORMS:
        cases += [
            matmul("gated", of_matmul(8), form),
            matmul(rng.choice(list(EPILOGUES)), of_matmul(64), form),
            attention(of_attention(), rng.random() < 0.5, rng.random() < 0.5, form),
            decoding(of_decoding(), form),
            loss(of_loss(), rng.random() < 0.5, form),
        ]
    for name in 4 * list(updates.UPDATES):
        cases.append(update(name, (size(1024, 8192), size(1024, 8192), size(512, 8192))))
    return Suite(_SIZES, tuple(cases), times_only_fused=True)


def summary(rows: Sequence[Row]) -> dict[str, Any]:
    worst = min(rows, key=lambda row: row["speedup"]["xla"])
    figures = {
        "least_speedup": worst["speedup"]["xla"],
        "least_at": f"{worst['work']}, {', '.join(map(str, worst['sizes']))}",
    }
    regrets = [max(1 / row["speedup"]["tuned"], 1) for row in rows if "tuned" in row["speedup"]]
    if regrets:
        figures["regret"] = statistics.geometric_mean(regrets)
    return figures


def describe(figures: dict[str, Any]) -> str:
    least = (
        f"least speedup over plain XLA: {figures['least_speedup']:.2f}x ({figures['least_at']}); "
        f"target {_MIN_SPEEDUP}x"
    )
    if "regret" not in figures:
        return least
    return (
        f"{least}\ntime with default options over time when tuned, as a geometric mean: "
        f"{figures['regret']:.3f}; target {_MAX_REGRET}"
    )


def brief_case(name: str, sizes: _Sizes, flops: float, program: Callable[[], Program]) -> Case:
    repeats = race.repeats_for(_SHORTEST + flops / _PEAK_FLOPS)
    return Case(name, sizes, program, flops, is_brief=True).repeated(repeats)


def matmul(epilogue: str, sizes: _Sizes, form: str | None = None) -> Case:
    """`form` is that of the weights."""
    m, n, k = sizes
    operands = Operand((m, k)), *[Operand((k, n), k**-0.5, form)] * 2
    dots = 2 if epilogue == "gated" else 1
    return _case(epilogue, sizes, 2 * m * n * k * dots, EPILOGUES[epilogue], operands)


def update(name: str, sizes: _Sizes) -> Case:
    program = functools.partial(updates.program, name, *sizes)
    return brief_case(name, sizes, 2 * math.prod(sizes), program)


def attention(shape: _Sizes, causal: bool, backward: bool, form: str | None = None) -> Case:
    """`form` is that of the keys and the values."""
    function = functools.partial(jax.nn.dot_product_attention, is_causal=causal)
    operands = [Operand(shape), *[Operand(shape, form=form)] * 2]
    name = "causal attention" if causal else "attention"
    flops = attention_flops(shape, causal, backward)
    if not backward:
        return _case(name, shape, flops, function, operands)
    operands.append(Operand(shape))
    return _case(f"{name} with backward", shape, flops, with_backward(function), operands)


def decoding(sizes: _Sizes, form: str | None = None) -> Case:
    batch, keys, heads, width = sizes
    cache = Operand((batch, keys, heads // 4, width), form=form)
    operands = Operand((batch, 1, heads, width)), cache, cache
    return _case("one query", sizes, 4 * math.prod(sizes), jax.nn.dot_product_attention, operands)


def loss(sizes: _Sizes, backward: bool, form: str | None = None) -> Case:
    def losses(x: Array, w: Array) -> Array:
        logits = (x @ w).astype(jnp.float32)
        labels = jnp.arange(len(x))[:, None] * 7 % w.shape[1]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels, 1)

    m, n, k = sizes
    operands = Operand((m, k)), Operand((k, n), k**-0.5, form)
    if not backward:
        return _case("loss", sizes, 2 * m * n * k, losses, operands)
    gradient = jax.value_and_grad(lambda x, w: losses(x, w).mean(), (0, 1))
    return _case("loss with backward", sizes, 6 * m * n * k, gradient, operands)


def _attentions(shapes: Iterable[_Sizes]) -> Iterator[Case]:
    for (n, shape), backward in itertools.product(enumerate(shapes), (False, True)):
        yield attention(shape, n % 2 == 0, backward)


def _losses(shapes: Iterable[_Sizes]) -> Iterator[Case]:
    return itertools.starmap(loss, itertools.product(shapes, (False, True)))


def _case(
    name: str,
    sizes: _Sizes,
    flops: float,
    function: Callable[..., Any],
    operands: Sequence[Operand],
) -> Case:
    forms = dict.fromkeys(x.form for x in operands if x.form)
    program = functools.partial(from_memory, function, operands)
    return brief_case(", ".join((name, *forms)), sizes, flops, program)
