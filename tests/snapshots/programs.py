"""The programs that have a snapshot. Each makes a function, its arguments' types and options."""

import functools

import jax
import jax.numpy as jnp

from tests.fuzz.generator import generate
from xla_ws.bench import suites
from xla_ws.bench.measure import abstract

_SUITES = (
    "matmul",
    "attention",
    "mixed",
    "decode",
    "mlp",
    "loss",
    "stacks",
    "norms",
    "copies",
    "sweep",
    "moe",
)
_FUZZ_SEEDS = range(120)


def _bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def gated_matmul():
    def gate(x, w, u):
        return jax.nn.silu(x @ w) * (x @ u)

    return gate, (_bf16(1024, 4096), _bf16(4096, 2048), _bf16(4096, 2048)), {"force": True}


def attention():
    def with_gradients(q, k, v, cotangent):
        attend = functools.partial(jax.nn.dot_product_attention, is_causal=True)
        out, pullback = jax.vjp(attend, q, k, v)
        return out, pullback(cotangent)

    return with_gradients, [_bf16(4, 2048, 8, 128)] * 4, {}


def cross_entropy():
    def loss(x, w, labels):
        logits = (x @ w).astype(jnp.float32)
        return jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels, 1)[:, 0]

    labels = jax.ShapeDtypeStruct((4096, 1), jnp.int32)
    return loss, (_bf16(4096, 1024), _bf16(1024, 32768), labels), {"force": True}


EXAMPLES = {x.__name__: x for x in (gated_matmul, attention, cross_entropy)}
"""Their kernels are kept whole, for people to read."""


@functools.cache
def every():
    """The examples, the benchmarks, and some of the fuzzer's programs for their odd corners."""
    programs = {f"example/{name}": make for name, make in EXAMPLES.items()}
    benchmarks = {name: suites.SUITES[name] for name in _SUITES}
    for name, suite in {**benchmarks, "models": suites.models(suites.MODELS)}.items():
        for case in suite.cases:
            label = "_".join((case.name, *map(str, case.sizes)))
            programs[f"{name}/{label}"] = functools.partial(_benchmark, case)
    return programs | {f"fuzz/{seed}": functools.partial(_random, seed) for seed in _FUZZ_SEEDS}


def _benchmark(case):
    return *abstract(case.program, *case.given), {"force": case.force}


def _random(seed):
    program = generate(seed)
    return program.function(), [x.spec for x in program.inputs], {**program.options, "force": True}
