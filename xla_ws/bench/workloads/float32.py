"""Programs in f32, which is what most frameworks compute in unless they are told otherwise."""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from xla_ws.bench.case import Case
from xla_ws.bench.models import gpt2
from xla_ws.bench.workloads.programs import (
    BF16,
    F32,
    Program,
    attention_flops,
    normal,
    with_backward,
)

_NARROWED = {"narrow_float32": {"narrow_float32": True}}
_DECADES = 15
_STEPS_INTERVAL = 1.0
"""The host takes milliseconds to dispatch a step, which only a queue of steps hides."""


def _spread_rows(x: Array, axis: int, seed: int) -> Array:
    """Each index along `axis` gets a magnitude of its own, far beyond the range of f16."""
    shape = [n if i == axis else 1 for i, n in enumerate(x.shape)]
    exponents = jax.random.uniform(jax.random.key(seed), shape, F32, -_DECADES, _DECADES)
    return x * 10**exponents


def _with_wide_rows(case: Case, arguments: tuple[int, ...], axis: int) -> Case:
    """The case on data that one scale cannot fit into f16."""

    def program() -> Program:
        function, args = case.program()
        return function, tuple(
            _spread_rows(x, axis, seed=i) if i in arguments else x for i, x in enumerate(args)
        )

    return replace(case, name=f"{case.name}, rows of 1e±{_DECADES}", program=program, variants={})


def _attention(shape: tuple[int, ...], backward: bool, precision: str | None = None) -> Case:
    def attend(q: Array, k: Array, v: Array) -> Array:
        with jax.default_matmul_precision(precision):
            return jax.nn.dot_product_attention(q, k, v, is_causal=True)

    def program() -> Program:
        if backward:
            return with_backward(attend), normal(*[(shape, 1)] * 4, dtype=F32)
        return attend, normal(*[(shape, 1)] * 3, dtype=F32)

    name = f"attention, {'with backward' if backward else 'forward'}"
    flops = attention_flops(shape, causal=True, backward=backward)
    if precision:
        return Case(f"{name}, {precision}", shape, program, flops, is_brief=True)
    return Case(name, shape, program, flops, variants=_NARROWED, is_brief=True)


def _matmul(name: str, function: Callable[[Array, Array], Array], m: int, n: int, k: int) -> Case:
    def program() -> Program:
        return function, normal(((m, k), 1), ((k, n), k**-0.5), dtype=F32)

    return Case(name, (m, n, k), program, 2 * m * n * k, variants=_NARROWED, is_brief=True)


def _mlp(tokens: int, width: int, hidden: int) -> Case:
    def mlp(x: Array, w: Array, v: Array) -> Array:
        return x + jax.nn.gelu(x @ w) @ v

    def program() -> Program:
        x = (tokens, width), 1
        weights = ((width, hidden), width**-0.5), ((hidden, width), hidden**-0.5)
        return with_backward(mlp), normal(x, *weights, x, dtype=F32)

    sizes, flops = (tokens, width, hidden), 12 * tokens * width * hidden
    return Case("MLP, with backward", sizes, program, flops, variants=_NARROWED, is_brief=True)


def _loss(name: str, activations: type, tokens: int, width: int, vocab: int) -> Case:
    """The table is in f32, whatever the type of the activations."""

    def loss(x: Array, table: Array, labels: Array) -> Array:
        log_p = jax.nn.log_softmax(x @ table.T)
        return -jnp.take_along_axis(log_p, labels[:, None], -1).mean()

    def program() -> Program:
        x, table = normal(((tokens, width), 1), ((vocab, width), width**-0.5), dtype=F32)
        labels = jax.random.randint(jax.random.key(2), (tokens,), 0, vocab)
        return jax.value_and_grad(loss, (0, 1)), (x.astype(activations), table, labels)

    sizes, flops = (tokens, width, vocab), 6 * tokens * width * vocab
    return Case(name, sizes, program, flops, variants=_NARROWED, is_brief=True)


def _gpt2(config: gpt2.Config) -> Case:
    return Case(
        "gpt2, training",
        (config.batch, config.seq, config.layers, config.width),
        functools.partial(gpt2.training, config, F32),
        tokens=config.batch * config.seq,
        variants=_NARROWED,
        reference=functools.partial(gpt2.training, replace(config, remat=True), F32),
        is_brief=True,
        interval=_STEPS_INTERVAL if config == gpt2.SIZES["full"] else None,
    )


def cases(size: str = "full") -> tuple[Case, ...]:
    """At the size "tiny" they run on the simulator."""

    def sized(*full: int, tiny: tuple[int, ...]) -> tuple[int, ...]:
        return full if size == "full" else tiny

    shapes = (
        sized(8, 2048, 16, 64, tiny=(1, 128, 2, 64)),
        sized(2, 4096, 16, 128, tiny=(1, 128, 1, 128)),
    )
    matrices = 128, 128, 64
    mlp = _mlp(*sized(16384, 1024, 4096, tiny=matrices))
    return (
        *(_attention(shape, backward) for shape in shapes for backward in (False, True)),
        *(_attention(shape, backward=True, precision="highest") for shape in shapes),
        _with_wide_rows(_attention(shapes[0], backward=True), arguments=(2, 3), axis=1),
        _matmul("x @ w", jnp.matmul, *sized(8192, 8192, 8192, tiny=matrices)),
        _matmul(
            "gelu(x @ w)", lambda x, w: jax.nn.gelu(x @ w), *sized(32768, 3072, 768, tiny=matrices)
        ),
        mlp,
        _with_wide_rows(mlp, arguments=(0, 3), axis=0),
        _loss("loss, with backward", F32, *sized(8192, 2048, 50304, tiny=(128, 64, 520))),
        _loss("loss of bf16, with backward", BF16, *sized(4096, 2048, 151936, tiny=(128, 64, 520))),
        _gpt2(gpt2.SIZES[size]),
    )
