"""Attention as models write it: with shared biases, statistics, several dots and updated masks.

Each form takes the sequence length, and gives a program and its arguments.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.support.harness import BF16, F32, normal, with_gradients

BATCH, HEADS = 2, 2


def qkv(length, depth=32, dtype=BF16):
    return tuple(normal(n, BATCH, length, HEADS, depth, dtype=dtype) for n in range(3))


def scores(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=F32) * q.shape[-1] ** -0.5


def mix(s, v):
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(s).astype(v.dtype), v)


def causal(s):
    return jnp.where(jnp.tri(s.shape[-1], dtype=bool), s, -jnp.inf)


def attend(q, k, v):
    return mix(causal(scores(q, k)), v)


def _sharing(bias_of, *shape, layers=2, is_scanned=False):
    """Layers that add one bias, which `bias_of` makes from a learned array and the lengths."""

    def form(length):
        def model(learned, x, lengths):
            is_token = jnp.arange(length) < lengths[:, None, None, None]
            bias = bias_of(learned, is_token)

            def layer(x, _=None):
                return x + mix(scores(x, x) / 2 + bias, x), None

            if is_scanned:
                return lax.scan(jax.checkpoint(layer), x, length=layers)[0]
            for _ in range(layers):
                x, _ = layer(x)
            return x

        learned = normal(3, *(length if size is None else size for size in shape))
        lengths = jnp.array([length, length - 37])
        return with_gradients(model, 2), (learned, qkv(length)[0], lengths)

    return form


def _buckets(length):
    distance = jnp.arange(length)[:, None] - jnp.arange(length)
    return jnp.clip(distance // 4, -4, 3) + 4


def _from_a_table(table, is_token):
    bias = table[_buckets(is_token.shape[-1])].transpose(2, 0, 1)
    return bias.astype(F32) + jnp.where(is_token, 0, -1e9)


def _taken_by_heads(table, is_token):
    return jnp.where(is_token, table.take(_buckets(is_token.shape[-1]), 1), -1e9)


def _widened(table, is_token):
    return _taken_by_heads(table, is_token).astype(F32) * 0.5


def _slopes(slopes, is_token):
    positions = jnp.arange(is_token.shape[-1]) / is_token.shape[-1]
    return jnp.where(is_token, slopes[:, None, None] * abs(positions[:, None] - positions), -1e9)


SHARED_BIASES = {
    "a table plus padding": _sharing(_from_a_table, 8, HEADS),
    "a table by heads, under a where": _sharing(_taken_by_heads, HEADS, 8),
    "a table, in a scan": _sharing(_from_a_table, 8, HEADS, is_scanned=True),
    "under a where, in a scan": _sharing(_taken_by_heads, HEADS, 8, is_scanned=True),
    "widened after a where, in a scan": _sharing(_widened, HEADS, 8, is_scanned=True),
    "learned slopes": _sharing(_slopes, HEADS),
}


def _logging(statistic):
    def form(length):
        def logged(q, k, v):
            s = scores(q, k)
            return mix(causal(s), v), statistic(s)

        def both(q, k, v):
            y, backward, logs = jax.vjp(logged, q, k, v, has_aux=True)
            return y, backward(jnp.cos(y)), logs

        return both, qkv(length)

    return form


def _entropy(s):
    p = jax.nn.softmax(causal(s))
    return (jax.nn.logsumexp(causal(s), -1) - (p * s).sum(-1)).mean()


STATISTICS = {
    "each head's greatest": _logging(lambda s: causal(s).max((0, 2, 3))),
    "the greatest before the mask": _logging(jnp.max),
    "the greatest magnitude": _logging(lambda s: abs(s).max((-2, -1))),
    "the greatest of merged heads": _logging(lambda s: s.reshape(BATCH * HEADS, -1).max(1)),
    "the least": _logging(jnp.min),
    "the mean square": _logging(lambda s: (s * s).mean()),
    "the entropy": _logging(_entropy),
    "each key's share": _logging(lambda s: jax.nn.softmax(causal(s)).sum(-2)),
}


def _latent(joined, dtype=BF16, gradients=True):
    """The keys' rotary part is shared by the heads."""

    def form(length):
        def model(q, k, v, q_turned, k_turned):
            content = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=F32)
            turned = jnp.einsum("bqhd,bkd->bhqk", q_turned, k_turned, preferred_element_type=F32)
            return mix(causal(joined(content, turned)), v)

        q_turned, k_turned, _ = qkv(length, 16, dtype)
        args = *qkv(length, 32, dtype), q_turned, k_turned[:, :, 0]
        return with_gradients(model, 5) if gradients else model, args

    return form


def _padding(s):
    return jnp.where(jnp.arange(s.shape[-1]) < 100, 0, -1e9)


def _tangent(function):
    def form(length):
        directions = tuple(x[::-1] for x in qkv(length))
        return lambda *xs: jax.jvp(function, xs[:3], xs[3:]), (*qkv(length), *directions)

    return form


def _mean_flow(length):
    def loss(q, k, v, *directions):
        y, tangent = jax.jvp(attend, (q, k, v), directions)
        return ((y - lax.stop_gradient(tangent)).astype(F32) ** 2).sum()

    return jax.grad(loss, (0, 1, 2)), _tangent(attend)(length)[1]


SUMS_OF_DOTS = {
    "one scale": _latent(lambda a, b: (a + b) * 48**-0.5),
    "two scales": _latent(lambda a, b: a * 32**-0.5 + b / 4),
    "two scales, in f32": _latent(lambda a, b: b / 4 + a * 32**-0.5, F32, gradients=False),
    "a mask first": _latent(lambda a, b: _padding(a) + a / 8 + b / 8),
    "a mask between, and a difference": _latent(
        lambda a, b: (a + _padding(a)) / 6 - (b / 4 - jnp.cos(jnp.arange(b.shape[-1]))),
        gradients=False,
    ),
    "the gradient beside a tangent": _mean_flow,
    "dot_product_attention's tangent": _tangent(jax.nn.dot_product_attention),
}


def _masking(masked):
    def form(length):
        return with_gradients(lambda q, k, v: mix(masked(scores(q, k)), v)), qkv(length)

    return form


def _diagonal(s):
    return jnp.arange(s.shape[-1]), jnp.arange(s.shape[-1])


UPDATED_MASKS = {
    "a triangle of a matrix": _masking(
        lambda s: s + jnp.zeros(s.shape[2:]).at[np.triu_indices(s.shape[-1], 1)].set(-jnp.inf)
    ),
    "a prefix, at the scores' size": _masking(
        lambda s: jnp.where(causal(jnp.ones(s.shape)).at[..., :40].set(1) > 0, s, -jnp.inf)
    ),
    "the scores' last keys": _masking(lambda s: s.at[..., -30:].set(-1e9)),
    "the scores' diagonal": _masking(lambda s: s.at[..., *_diagonal(s)].set(-jnp.inf)),
    "a penalty on the diagonal": _masking(lambda s: s.at[..., *_diagonal(s)].add(-5)),
}


def _under_a_cond(length):
    def model(q, k, v, runs):
        return lax.cond(runs, attend, lambda q, k, v: v, q, k, v)

    return with_gradients(model), (*qkv(length), jnp.array(True))


def _alternating(length):
    """Layers of local and of global attention, in one scan."""

    def local(x):
        is_near = ~jnp.tri(length, k=-40, dtype=bool)
        return mix(causal(jnp.where(is_near, scores(x, x), -jnp.inf)), x)

    def model(x, kinds):
        def layer(x, kind):
            return x / 2 + lax.switch(
                kind, (local, lambda x: attend(x, x, x), jnp.sin), x
            ) / 2, None

        return lax.scan(layer, x, kinds)[0]

    return with_gradients(model, 1), (qkv(length)[0], jnp.arange(3))


def _pair_bias(length):
    """Its gradient has the size of the scores, and adds up those of two layers."""

    def model(x, bias):
        for _ in range(2):
            x += mix(scores(x, x) / 2 + bias, x)
        return x

    return with_gradients(model, 2), (qkv(length)[0], normal(3, BATCH, HEADS, length, length))


def _wide(length):
    return attend, tuple(x[:1, :, :1] for x in qkv(length, 512))


OTHERS = {
    "under a cond": _under_a_cond,
    "under a switch in a scan": _alternating,
    "a head of 512": _wide,
    "a learned bias for each example": _pair_bias,
}

FORMS = SHARED_BIASES | STATISTICS | SUMS_OF_DOTS | UPDATED_MASKS | OTHERS
