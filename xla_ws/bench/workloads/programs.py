"""Attention as model code spells it, at a size for tests and at one for an H100."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ws.bench.models.common import Program, Tree, rope

BF16, F32 = jnp.bfloat16, jnp.float32
type Builder = Callable[["Dims", "Draw"], Program]

_dpa = functools.partial(jax.nn.dot_product_attention, implementation="xla")


@dataclass(frozen=True)
class Dims:
    batch: int
    seq: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    vocab: int
    layers: int

    @property
    def model(self) -> int:
        return self.heads * self.head_dim


SIZES = {
    "small": Dims(2, 128, 6, 2, 64, hidden=512, vocab=1000, layers=3),
    "full": Dims(4, 2048, 16, 4, 128, hidden=8192, vocab=50304, layers=4),
}


def normal(*operands: tuple[tuple[int, ...], float], dtype: Any = BF16) -> tuple[Array, ...]:
    """Draws an array for each pair of a shape and a standard deviation."""
    return tuple(
        (scale * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)
        for seed, (shape, scale) in enumerate(operands)
    )


def with_backward(function: Callable[..., Array]) -> Callable[..., tuple[Array, ...]]:
    """The result and its gradients. The last argument is the cotangent."""

    def both(*args: Array) -> tuple[Array, ...]:
        out, pullback = jax.vjp(function, *args[:-1])
        return out, *pullback(args[-1])

    return both


def attention_flops(shape: tuple[int, ...], causal: bool, backward: bool) -> float:
    """Causal work counts half, and the backward pass 2.5 times the forward."""
    batch, length, heads, width = shape
    forward = 4 * batch * heads * length**2 * width * (0.5 if causal else 1.0)
    return 3.5 * forward if backward else forward


class Draw:
    """A reproducible stream of example arrays."""

    def __init__(self, dims: Dims) -> None:
        self.dims = dims
        self._seeds = itertools.count()

    def key(self) -> Array:
        return jax.random.key(next(self._seeds))

    def normal(self, *shape: int, scale: float = 1.0, dtype: Any = BF16) -> Array:
        return (scale * jax.random.normal(self.key(), shape)).astype(dtype)

    def weight(self, *shape: int) -> Array:
        return self.normal(*shape, scale=shape[-2] ** -0.5)

    def like(self, tree: Tree, scale: float) -> Tree:
        return jax.tree.map(lambda a: self.normal(*a.shape, scale=scale, dtype=a.dtype), tree)

    def activations(self) -> Array:
        return self.normal(self.dims.batch, self.dims.seq, self.dims.model)

    def qkv(self, grouped: bool = False) -> tuple[Array, ...]:
        d = self.dims
        kv = d.kv_heads if grouped else d.heads
        return tuple(self.normal(d.batch, d.seq, n, d.head_dim) for n in (d.heads, kv, kv))

    def lengths(self) -> Array:
        return jnp.linspace(0.6 * self.dims.seq, self.dims.seq, self.dims.batch).astype(jnp.int32)

    def labels(self) -> Array:
        d = self.dims
        return jax.random.randint(self.key(), (d.batch, d.seq), 0, d.vocab)


def build(builder: Builder, grad: bool, size: str) -> Program:
    """With `grad`, it also returns its first argument's gradient under a random cotangent."""
    draw = Draw(SIZES[size])
    fn, args = builder(draw.dims, draw)
    if not grad:
        return fn, args

    def fn_grad(cotangent: Array, primal: Tree, *rest: Any) -> tuple[Array, Tree]:
        out, pullback = jax.vjp(lambda p: fn(p, *rest), primal)
        return out, pullback(cotangent)[0]

    out = jax.eval_shape(fn, *args)
    cotangent = draw.like(out, 1.0) if out.ndim else jnp.ones((), out.dtype)
    return fn_grad, (cotangent, *args)


def dpa_causal(d: Dims, r: Draw) -> Program:
    return lambda qkv: _dpa(*qkv, is_causal=True), (r.qkv(),)


def dpa_window(d: Dims, r: Draw) -> Program:
    return lambda qkv: _dpa(*qkv, local_window_size=(d.seq // 4, 0)), (r.qkv(),)


def softcap_attention(d: Dims, r: Draw) -> Program:
    """Gemma style: heads between the two sequence axes, scores reshaped, mask an input."""
    merged = (d.batch, d.seq, d.heads, -1)
    grouped = (d.batch, d.seq, d.kv_heads, d.heads // d.kv_heads, -1)

    def fn(qkv: Tree, positions: Array, mask: Array) -> Array:
        q, k, v = qkv
        q, k = rope(q, positions) * d.head_dim**-0.5, rope(k, positions)
        s = jnp.einsum("bqngd,bknd->bqngk", q.reshape(grouped), k).reshape(merged)
        near = positions[:, None] > positions[..., None] - d.seq // 2
        s = jnp.where((mask & near)[:, :, None], 50.0 * jnp.tanh(s / 50.0), -2.38e38)
        p = jax.nn.softmax(s).reshape(grouped)
        return jnp.einsum("bqngk,bknd->bqngd", p, v).reshape(merged)

    positions = jnp.tile(jnp.arange(d.seq), (d.batch, 1))
    return fn, (r.qkv(grouped=True), positions, positions[..., None] >= positions[:, None])


def packed_attention(d: Dims, r: Draw) -> Program:
    """MaxText style: segment ids, a differentiated maximum, division after the second dot."""
    low = -0.7 * float(np.finfo(np.float32).max)

    def fn(qkv: Tree, segments: Array) -> Array:
        q, k, v = qkv
        q = (q * d.head_dim**-0.5).reshape(d.batch, d.seq, d.kv_heads, -1, d.head_dim)
        s = jnp.einsum("bqngd,bknd->bngqk", q, k)
        row, col = (lax.broadcasted_iota(jnp.int32, (d.seq, d.seq), axis) for axis in (0, 1))
        allowed = (segments[..., None] == segments[:, None]) & (col <= row)
        penalty = jnp.where(allowed, 0.0, low)[:, None, None]
        s = jnp.where(penalty >= low / 2, s, low)
        e = jnp.exp(s - s.max(-1, keepdims=True))
        total = jnp.moveaxis(e.sum(-1), -1, 1).reshape(d.batch, d.seq, d.heads, 1)
        return jnp.einsum("bngqk,bknd->bqngd", e, v).reshape(qkv[0].shape) / total

    segments = jnp.arange(d.seq) // (r.lengths()[:, None] // 2)
    return fn, (r.qkv(grouped=True), segments)


def dpa_bias(d: Dims, r: Draw) -> Program:
    """A learned bias shared by the batch."""
    return lambda qkvb: _dpa(*qkvb), ((*r.qkv(), r.normal(1, d.heads, d.seq, d.seq)),)


def pair_bias_attention(d: Dims, r: Draw) -> Program:
    """AlphaFold style: a projected pair bias shared by all rows, a key mask, an output gate."""
    rows, n, heads, width = (3, 128, 4, 64) if d.seq <= 256 else (256, 384, 8, 32)
    model = heads * width

    def fn(primal: Tree, valid: Array) -> Array:
        x, pair, w_pair, ws = primal
        q, k, v, gate = (jnp.einsum("rim,mhd->rihd", x, w) for w in ws)
        s = jnp.einsum("rihd,rjhd->rhij", q * width**-0.5, k)
        s += jnp.einsum("ijc,ch->hij", pair, w_pair)[None]
        p = jax.nn.softmax(jnp.where(valid[:, None, None], s, -1e9).astype(F32)).astype(BF16)
        return jnp.einsum("rhij,rjhd->rihd", p, v) * jax.nn.sigmoid(gate)

    ws = [r.normal(model, heads, width, scale=model**-0.5) for _ in range(4)]
    primal = r.normal(rows, n, model), r.normal(n, n, 128), r.weight(128, heads), ws
    # The last row is all padding.
    valid = (jnp.arange(n) < n - 9) & (jnp.arange(rows) < rows - 1)[:, None]
    return fn, (primal, valid.astype(BF16))


def gpt_attention(d: Dims, r: Draw) -> Program:
    """nanoGPT style: fused QKV, a NumPy mask, -inf, dropout on every probability."""
    causal = np.tri(d.seq, dtype=bool)

    def fn(primal: Tree, key: Array) -> Array:
        x, w_in, w_out = primal
        q, k, v = (
            t.reshape(d.batch, d.seq, d.heads, -1).swapaxes(1, 2)
            for t in jnp.split(x @ w_in, 3, axis=-1)
        )
        s = q @ k.swapaxes(-1, -2) / math.sqrt(d.head_dim)
        p = jax.nn.softmax(jnp.where(causal, s, -jnp.inf).astype(F32)).astype(BF16)
        p = jnp.where(jax.random.bernoulli(key, 0.9, p.shape), p / 0.9, 0)
        return (p @ v).swapaxes(1, 2).reshape(x.shape) @ w_out

    primal = r.activations(), r.weight(d.model, 3 * d.model), r.weight(d.model, d.model)
    return fn, (primal, jax.random.key_data(r.key()))


def decode_step(d: Dims, r: Draw) -> Program:
    """One new token against a KV cache."""

    def fn(qkv: Tree, cache: Tree, index: Array) -> tuple[Array, Tree]:
        q, *new = qkv
        k, v = (
            lax.dynamic_update_slice_in_dim(c, t, index, 1) for c, t in zip(cache, new, strict=True)
        )
        mask = (jnp.arange(k.shape[1]) <= index)[None, None, None]
        return _dpa(q, k, v, mask=mask), (k, v)

    batch, length = 4 * d.batch, 2 * d.seq
    qkv = tuple(r.normal(batch, 1, n, d.head_dim) for n in (d.heads, d.kv_heads, d.kv_heads))
    cache = tuple(r.normal(batch, length, d.kv_heads, d.head_dim) for _ in range(2))
    return fn, (qkv, cache, jnp.int32(length * 3 // 4))


ATTENTION = (
    dpa_causal,
    dpa_window,
    softcap_attention,
    packed_attention,
    dpa_bias,
    pair_bias_attention,
    gpt_attention,
)
