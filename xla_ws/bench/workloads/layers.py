"""MLPs, losses and stacks as model code spells them. Flax and Optax are imported where needed."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from xla_ws.bench.workloads.programs import BF16, F32, Dims, Draw, Program, Tree


def linen_params(module: Any, r: Draw, x: Array) -> Tree:
    shapes = jax.eval_shape(module.init, r.key(), x)
    return r.like(shapes, x.shape[-1] ** -0.5)


def swiglu(x: Array, gate: Array, up: Array, down: Array) -> Array:
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def swiglu_weights(d: Dims, r: Draw, *lead: int) -> tuple[Array, ...]:
    shapes = (d.model, d.hidden), (d.model, d.hidden), (d.hidden, d.model)
    return tuple(r.weight(*lead, *shape) for shape in shapes)


def swiglu_mlp(d: Dims, r: Draw) -> Program:
    return lambda primal: swiglu(*primal), ((r.activations(), *swiglu_weights(d, r)),)


def gelu_mlp(d: Dims, r: Draw) -> Program:
    """Flax Dense layers with biases, float32 parameters and a residual."""
    import flax.linen as nn

    mlp = nn.Sequential([nn.Dense(d.hidden, dtype=BF16), nn.gelu, nn.Dense(d.model, dtype=BF16)])
    x = r.activations()
    return lambda primal: primal[1] + mlp.apply(*primal), ((linen_params(mlp, r, x), x),)


def cross_entropy(d: Dims, r: Draw) -> Program:
    import optax

    def fn(primal: Tree, labels: Array) -> Array:
        x, w = primal
        return optax.softmax_cross_entropy_with_integer_labels((x @ w).astype(F32), labels).mean()

    return fn, ((r.activations(), r.weight(d.model, d.vocab)), r.labels())


def one_hot_cross_entropy(d: Dims, r: Draw) -> Program:
    """Tied embedding, soft-capped logits, one-hot targets, z-loss and token weights."""

    def fn(primal: Tree, labels: Array, weights: Array) -> Array:
        x, table = primal
        logits = (30.0 * jnp.tanh(x @ table.T / 30.0)).astype(F32)
        nll = -(jax.nn.one_hot(labels, d.vocab) * jax.nn.log_softmax(logits)).sum(-1)
        loss = nll + 1e-4 * jax.nn.logsumexp(logits, -1) ** 2
        return (loss * weights).sum() / weights.sum()

    table = r.normal(d.vocab, d.model, scale=d.model**-0.5)
    weights = (jnp.arange(d.seq) < r.lengths()[:, None]).astype(F32)
    return fn, ((r.activations(), table), r.labels(), weights)


def _stack(d: Dims, r: Draw, remat: bool, scan: bool) -> Program:
    attend = jax.nn.dot_product_attention

    def norm(x: Array, scale: Array) -> Array:
        h = x.astype(F32)
        return (h * lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-6)).astype(BF16) * scale

    def block(x: Array, w: Tree) -> tuple[Array, None]:
        h = norm(x, w["norm"][0])
        qkv = ((h @ m).reshape(d.batch, d.seq, d.heads, -1) for m in w["qkv"])
        x += attend(*qkv, is_causal=True).reshape(x.shape) @ w["out"]
        return x + swiglu(norm(x, w["norm"][1]), *w["mlp"]), None

    def fn(primal: Tree) -> Array:
        x, weights = primal
        step = jax.checkpoint(block) if remat else block
        if scan:
            return lax.scan(step, x, weights)[0]
        for w in weights:
            x, _ = step(x, w)
        return x

    def layer(*lead: int) -> Tree:
        return {
            "norm": [1 + r.normal(*lead, d.model, scale=0.1) for _ in range(2)],
            "qkv": [r.weight(*lead, d.model, d.model) for _ in range(3)],
            "out": r.weight(*lead, d.model, d.model),
            "mlp": swiglu_weights(d, r, *lead),
        }

    weights = layer(d.layers) if scan else [layer() for _ in range(d.layers)]
    return fn, ((r.activations(), weights),)


def scan_stack(d: Dims, r: Draw) -> Program:
    return _stack(d, r, remat=False, scan=True)


def scan_remat_stack(d: Dims, r: Draw) -> Program:
    return _stack(d, r, remat=True, scan=True)


def unrolled_remat_stack(d: Dims, r: Draw) -> Program:
    return _stack(d, r, remat=True, scan=False)


MLP = swiglu_mlp, gelu_mlp
LOSS = cross_entropy, one_hot_cross_entropy
STACKS = scan_stack, scan_remat_stack, unrolled_remat_stack
