"""Spellings of attention, and inputs for them."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import softmax

from tests.support.harness import BF16, F16, F32, normal
from tests.support.programs import PROGRAMS
from xla_ws.bench.measure import abstract

DIFFERENTIABLE = [
    *("dpa_causal", "dpa_gqa", "dpa_window", "dpa_bias", "dpa_lengths"),
    *("linen_mha", "linen_dropout", "nnx_mha", "equinox_mha"),
    *("softcap_attention", "packed_attention", "gpt_attention", "pair_bias_attention"),
]
LOWEST = float(jnp.finfo(BF16).min)


def full_size(name):
    return abstract(lambda: PROGRAMS[name]("full"))


def plain_offset_and_peaked(primal):
    """Weights, which are small, stay as they are."""

    def moved(scale, shift):
        is_weight = lambda x: np.asarray(x, np.float32).std() < 0.5
        return jax.tree.map(lambda x: x if is_weight(x) else np.asarray(x * scale + shift), primal)

    return primal, moved(1, 1), moved(4, 0)


def positions(s):
    return jnp.arange(s.shape[-2])[:, None], jnp.arange(s.shape[-1])


def causal(s):
    i, j = positions(s)
    return j <= i + max(s.shape[-1] - s.shape[-2], 0)


def with_a_sink(s, sink):
    top = jnp.maximum(s.max(-1, keepdims=True), sink)
    e = jnp.exp(s - top)
    return e / (e.sum(-1, keepdims=True) + jnp.exp(sink - top))


def with_an_appended_sink(s, sink):
    return softmax(jnp.concatenate([s, jnp.broadcast_to(sink, (*s.shape[:-1], 1))], -1))[..., :-1]


def masked_late(s, mask):
    top = jax.lax.stop_gradient(jnp.where(mask, s, LOWEST).max(-1, keepdims=True))
    e = jnp.where(mask, jnp.exp(s - top), 0)
    return e / e.sum(-1, keepdims=True)


def renormalized(s):
    """The factor's sign alternates, so the sum's terms cancel."""
    e = jnp.exp(s - jax.lax.stop_gradient(s.max(-1, keepdims=True))) * jnp.cos(2 * positions(s)[1])
    return e / e.sum(-1, keepdims=True)


def retention(s):
    w = s * jnp.cos(2 * positions(s)[1])
    return w / jnp.maximum(abs(w.sum(-1, keepdims=True)), 0.1)


def with_a_free_maximum(s, m):
    """Unlike `jax.nn.softmax`, it lets the gradient flow through the row max."""
    masked = jnp.where(m, s, LOWEST)
    e = jnp.exp(masked - masked.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


MASKS = {
    "none": lambda s, lengths: True,
    "causal": lambda s, lengths: causal(s),
    "window": lambda s, lengths: abs(jnp.subtract(*positions(s))) < 70,
    "prefix": lambda s, lengths: causal(s) | (positions(s)[1] < 150),
    "constant": lambda s, lengths: np.tri(*s.shape[-2:], 3, dtype=bool),
    "key lengths": lambda s, lengths: positions(s)[1] < lengths[:, None, None, None],
    "both lengths": lambda s, lengths: jnp.maximum(*positions(s)) < lengths[:, None, None, None],
    "segments": lambda s, lengths: jnp.equal(
        *(i // lengths[:, None, None, None] for i in positions(s))
    ),
}
SOFTMAXES = {
    "finite fill": lambda s, m: softmax(jnp.where(m, s, LOWEST)),
    "infinite fill": lambda s, m: softmax(jnp.where(m, s, -jnp.inf)),
    "fill first": lambda s, m: softmax(jnp.where(jnp.logical_not(m), -1e9, s)),
    "where=": lambda s, m: softmax(s, where=jnp.broadcast_to(m, s.shape)),
    "log_softmax": lambda s, m: jnp.exp(jax.nn.log_softmax(jnp.where(m, s, LOWEST))),
    "cap": lambda s, m: softmax(jnp.where(m, 5 * jnp.tanh(s / 5), LOWEST)),
    "alibi": lambda s, m: softmax(jnp.where(m, s - abs(jnp.subtract(*positions(s))) / 16, LOWEST)),
    "sink": lambda s, m: with_a_sink(
        jnp.where(m, s, -jnp.inf), jnp.arange(s.shape[1])[:, None, None]
    ),
    "appended sink": lambda s, m: with_an_appended_sink(
        jnp.where(m, s, LOWEST), jnp.arange(2.0)[:, None, None]
    ),
    "two maxima": lambda s, m: softmax((x := jnp.where(m, s, LOWEST)) - x.max(-1, keepdims=True)),
    "mask after exp": masked_late,
    "free maximum": with_a_free_maximum,
    "no maximum": lambda s, m: (e := jnp.where(m, jnp.exp(s), 0)) / (1 + e.sum(-1, keepdims=True)),
}
PENALTIES = {
    "operand": lambda s, mask: s + mask,
    "constant": lambda s, mask: s + np.triu(np.full(mask.shape, -1e9, np.float32), 1),
    "of indices": lambda s, mask: s * (b := jnp.tri(*mask.shape)) - 1e10 * (1 - b),
    "of ones and zeros": lambda s, mask: s + (1 - jnp.exp(mask)) * LOWEST,
}


def attention(weigh, layout, q, k, v, *rest):
    """`layout` orders batch, sequence and heads. A head of keys may serve several of queries."""
    heads = layout.index("h")
    k, v = (jnp.repeat(x, q.shape[heads] // x.shape[heads], heads) for x in (k, v))
    queries, keys = layout.replace("s", "q"), layout.replace("s", "k")
    s = jnp.einsum(f"{queries}d,{keys}d->bhqk", q, k, preferred_element_type=F32)
    p = weigh(s / np.sqrt(q.shape[-1], dtype=np.float32), *rest).astype(v.dtype)
    return jnp.einsum(f"bhqk,{keys}v->{queries}v", p, v)


def qkv(queries=256, keys=256, depth=64, width=64, group=1, layout="bsh", dtype=BF16):
    def draw(seed, length, heads, features):
        shape = [{"b": 2, "s": length, "h": heads}[axis] for axis in layout]
        return normal(seed, *shape, features, mean=0.2, dtype=dtype)

    return (
        draw(0, queries, 2, depth),
        draw(1, keys, 2 // group, depth),
        draw(2, keys, 2 // group, width),
    )


def random_attention(seed, differentiated=False):
    """Of q, k, v and lengths. Consecutive seeds go through all the spellings of a softmax."""
    choose = random.Random(seed).choice
    mask, spelling = choose(list(MASKS)), list(SOFTMAXES)[seed % len(SOFTMAXES)]
    # An appended sink needs 16 keys, and the gradient over a few is too small to judge.
    fewest = 127 if differentiated else 20 if spelling == "appended sink" else 2
    queries = choose([1, 127, 129, 300, 1025])
    long_keys = [384, 1025] if queries < 300 else []
    keys = choose([fewest, 127, 129, *long_keys])
    layout, depth = choose(["bsh", "bhs", "sbh"]), choose([32, 40, 64, 72, 128, 256])
    dtype = BF16 if spelling == "no maximum" else choose([BF16, BF16, F16])
    is_mapped = seed % 4 == 3  # If only the values are, their batch counts as part of their width.
    width = choose([48] if is_mapped else [depth, 48, 136])
    args = qkv(queries, keys, depth, width, choose([1, 2]), layout, dtype)

    def weigh(s, lengths):
        kept = MASKS[mask](s, lengths)
        if differentiated and spelling == "mask after exp":  # An empty row would be 0 / 0.
            kept = kept | (positions(s)[1] == 0)
        return SOFTMAXES[spelling](s, kept)

    fn = lambda *xs: attention(weigh, layout, *xs)
    if is_mapped:
        axes = choose([(0, None, None), (None, 0, None), (None, None, 0), (None, 0, 0)])
        args = [x if a is None else np.stack([x, x[::-1]]) for x, a in zip(args, axes, strict=True)]
        fn = jax.vmap(fn, (*axes, None))
    return fn, (*args, np.array([keys, keys // 3 + 1], np.int32))
