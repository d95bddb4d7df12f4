"""What generating a token reads: a whole decoder, quantized weights, and caches of each form."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from xla_ws.bench.case import Case
from xla_ws.bench.models.common import Tree, rope
from xla_ws.bench.workloads.programs import BF16, F32, Program, normal

_HALF = 2
"""The bytes of a bf16."""


@dataclass(frozen=True)
class _Decoder:
    """By default it has 1.2 billion weights. A quarter of its cache is filled."""

    layers: int = 16
    heads: int = 32
    kv_heads: int = 8
    head: int = 64
    hidden: int = 8192
    vocab: int = 128256
    slots: int = 4096
    steps: int = 16

    @property
    def width(self) -> int:
        return self.heads * self.head

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        width, kv, up = self.width, self.kv_heads * self.head, (self.width, self.hidden)
        attention = {"q": (width, width), "k": (width, kv), "v": (width, kv), "out": (width, width)}
        return attention | {"gate": up, "up": up, "down": (self.hidden, width)}


def _rms_norm(x: Array, gain: Array) -> Array:
    wide = x.astype(F32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * gain


def _layer(model: _Decoder, p: Tree, x: Array, cache: Tree, position: Array) -> tuple[Array, Tree]:
    h = _rms_norm(x, p["attention_norm"])
    q, k, v = ((h @ p[name]).reshape(len(x), 1, -1, model.head) for name in "qkv")
    entries = zip(cache, (rope(k, position[None]), v), strict=True)
    k, v = (lax.dynamic_update_slice_in_dim(old, new, position, 1) for old, new in entries)
    mask = (jnp.arange(model.slots) <= position)[None, None, None]
    attended = jax.nn.dot_product_attention(rope(q, position[None]), k, v, mask=mask)
    x += attended.reshape(x.shape) @ p["out"]
    h = _rms_norm(x, p["mlp_norm"])
    return x + (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"], [k, v]


def _decoder(model: _Decoder, batch: int) -> Case:
    """Each step finds the greedy token, but goes on with a given one, so that results compare."""

    def generate(params: Tree, caches: Tree, tokens: Array, start: Array) -> Tree:
        def step(n: Array, state: Tree) -> Tree:
            x, updated = params["embedding"][tokens[n - start]][:, None], []
            for p, cache in zip(params["layers"], state[0], strict=True):
                x, cache = _layer(model, p, x, cache, n)
                updated.append(cache)
            logits = _rms_norm(x[:, 0], params["norm"]) @ params["embedding"].T
            return updated, logits.argmax(-1), logits

        state = caches, jnp.zeros(batch, jnp.int32), jnp.zeros((batch, model.vocab), BF16)
        return lax.fori_loop(start, start + model.steps, step, state)[1:]

    def program() -> Program:
        shapes, gain = list(model.matrices.values()) * model.layers, jnp.ones(model.width, BF16)
        cache = (batch, model.slots, model.kv_heads, model.head), 1
        table = (model.vocab, model.width), 1
        drawn = iter(
            normal(table, *((x, x[0] ** -0.5) for x in shapes), *[cache] * 2 * model.layers)
        )
        params = {"embedding": next(drawn), "norm": gain}
        norms = {"attention_norm": gain, "mlp_norm": gain}
        layers = [
            {name: next(drawn) for name in model.matrices} | norms for _ in range(model.layers)
        ]
        caches = [[next(drawn), next(drawn)] for _ in range(model.layers)]
        tokens = jnp.arange(model.steps * batch, dtype=jnp.int32).reshape(-1, batch) % model.vocab
        return generate, (params | {"layers": layers}, caches, tokens, jnp.int32(model.slots // 4))

    weights = (
        model.layers * sum(map(math.prod, model.matrices.values())) + model.vocab * model.width
    )
    filled = model.layers * 2 * batch * model.slots // 4 * model.kv_heads * model.head
    sizes = batch, model.layers, model.width, model.slots
    moved = model.steps * (weights + filled) * _HALF
    return Case("decoder", sizes, program, tokens=batch * model.steps, bytes=moved, is_brief=True)


def _quantized(bits: int, group: int | None, rows: int, width: int, hidden: int) -> Case:
    """Four gated MLPs, with a scale for each column, or for each `group` of a column's weights."""
    shapes = [(width, hidden), (width, hidden), (hidden, width)] * 4

    def stack(x: Array, stored: list[tuple[Array, Array]]) -> Array:
        weights = [(q.astype(BF16) * scale).reshape(-1, q.shape[-1]) for q, scale in stored]
        for gate, up, down in zip(weights[::3], weights[1::3], weights[2::3], strict=True):
            x += (jax.nn.silu(x @ gate) * (x @ up)) @ down * 0.1
        return x

    def quantize(w: Array) -> tuple[Array, Array]:
        groups = w.astype(F32).reshape(-1, group or len(w), w.shape[1])
        scale = abs(groups).max(1, keepdims=True) / (2 ** (bits - 1) - 1)
        return jnp.round(groups / scale).astype(f"int{bits}"), scale.astype(BF16)

    def program() -> Program:
        x, *weights = normal(((rows, width), 1), *((shape, shape[0] ** -0.5) for shape in shapes))
        return stack, (x, list(map(quantize, weights)))

    moved = sum(k * n * bits // 8 + k // (group or k) * n * _HALF for k, n in shapes)
    name = f"int{bits} weights"
    return Case(name, (rows, width, hidden), program, tokens=rows, bytes=moved, is_brief=True)


def _attend(q: Array, k: Array, v: Array, lengths: Array) -> Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=F32) * q.shape[-1] ** -0.5
    scores = jnp.where(jnp.arange(k.shape[1]) < lengths[:, None, None, None], scores, -1e30)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(BF16), v)


def _in_fp8(q: Array, k: Array, v: Array, lengths: Array) -> Program:
    def attend(q: Array, k: Array, v: Array, lengths: Array) -> Array:
        return _attend(q, k.astype(BF16), v.astype(BF16), lengths)

    return attend, (q, k.astype(jnp.float8_e4m3fn), v.astype(jnp.float8_e4m3fn), lengths)


def _in_pages(q: Array, k: Array, v: Array, lengths: Array) -> Program:
    def attend(q: Array, keys: Array, values: Array, table: Array, lengths: Array) -> Array:
        k, v = (x[table].reshape(len(q), -1, *q.shape[2:]) for x in (keys, values))
        return _attend(q, k, v, lengths)

    pools = [x.reshape(-1, 64, *x.shape[2:]) for x in (k, v)]
    table = jax.random.permutation(jax.random.key(0), len(pools[0])).reshape(len(q), -1)
    return attend, (q, *pools, table, lengths)


def _cache(
    name: str, stored: Callable[..., Program], itemsize: int, shape: tuple[int, ...]
) -> Case:
    """Four queries share each head of a cache that is three quarters full."""
    batch, keys, heads, head = shape

    def program() -> Program:
        q, k, v = normal(((batch, 4, heads, head), 1), (shape, 1), (shape, 1))
        return stored(q, k, v, jnp.full(batch, keys * 3 // 4))

    moved = 2 * math.prod(shape) * 3 // 4 * itemsize
    return Case(name, shape, program, tokens=batch, bytes=moved, is_brief=True)


def _latent(batch: int, keys: int, heads: int) -> Case:
    """One cache of 576 features is the keys of all heads, and its first 512 are their values."""

    def attend(q: Array, cache: Array, lengths: Array) -> Array:
        scores = jnp.einsum("bhc,btc->bht", q, cache).astype(F32) / 24
        p = jax.nn.softmax(jnp.where(jnp.arange(keys) < lengths[:, None, None], scores, -1e30))
        return jnp.einsum("bht,btc->bhc", p.astype(BF16), cache[..., :512])

    def program() -> Program:
        arrays = normal(((batch, heads, 576), 1), ((batch, keys, 576), 1))
        return attend, (*arrays, jnp.full(batch, keys * 3 // 4))

    moved = batch * keys * 3 // 4 * 576 * _HALF
    return Case(
        "latent cache", (batch, keys, heads), program, tokens=batch, bytes=moved, is_brief=True
    )


def cases(size: str = "full") -> tuple[Case, ...]:
    """At the size "tiny" they run on the simulator."""
    is_full = size == "full"
    model = _Decoder() if is_full else _Decoder(1, 4, 4, 64, 256, 512, 512, 2)
    quantized = functools.partial(_quantized, rows=16, width=4096, hidden=14336)
    if not is_full:
        quantized = functools.partial(quantized, width=256, hidden=256)
    cache = (32, 8192, 8, 128) if is_full else (2, 256, 2, 64)
    return (
        _decoder(model, 1),
        _decoder(model, 16 if is_full else 2),
        quantized(8, None),
        quantized(4, 128),
        _cache("fp8 cache", _in_fp8, 1, cache),
        _cache("paged cache", _in_pages, _HALF, cache),
        _latent(*cache[:2], 128 if is_full else 16),
    )
