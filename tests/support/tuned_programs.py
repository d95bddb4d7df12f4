"""The programs that the files in `version_1/` were written for. Those files fix their sizes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

F16, BF16, F32, I32 = jnp.float16, jnp.bfloat16, jnp.float32, jnp.int32
LENGTH = 512
PROGRAMS = {}
"""Each name, with a function, its arguments and any options."""


def spec(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def with_gradient(fn, count):
    """Takes a cotangent first, and differentiates the first `count` of the other arguments."""

    def step(cotangent, *args):
        y, back = jax.vjp(lambda *xs: fn(*xs, *args[count:]), *args[:count])
        return y, back(cotangent)

    return step


def add(name, fn, *args, gradients=0, **options):
    PROGRAMS[name] = fn, args, options
    if gradients:
        cotangent = jax.eval_shape(fn, *args)
        PROGRAMS[f"{name}_grad"] = with_gradient(fn, gradients), (cotangent, *args), options


def mlp(x, up, bias, down, activation):
    return x + activation(x @ up + bias) @ down


def gated(x, gate, up, down, activation):
    return (activation(x @ gate) * (x @ up)) @ down


def momentum(w, velocity, x, dy):
    velocity = 0.9 * velocity + (x.T @ dy).astype(F32)
    return w - 0.01 * velocity, velocity


exact_gelu = functools.partial(jax.nn.gelu, approximate=False)
X, UP, DOWN = spec(1024, 256), spec(256, 768), spec(768, 256)
for name, fn in {"gelu": exact_gelu, "tanh_gelu": jax.nn.gelu, "relu": jax.nn.relu}.items():
    add(name, functools.partial(mlp, activation=fn), X, UP, spec(768), DOWN, gradients=4)
for name, fn in {"swiglu": jax.nn.silu, "geglu": jax.nn.gelu}.items():
    add(name, functools.partial(gated, activation=fn), X, UP, UP, DOWN, gradients=4)
add("residual", lambda x, w, r: r + 0.5 * (x @ w), X, UP, spec(1024, 768))
add("plus", lambda x, w, r: jnp.tanh(x @ w) + r, X, UP, spec(1024, 768))
add("times", lambda x, w, r: jnp.tanh(x @ w) * r, X, UP, spec(1024, 768))
add("momentum", momentum, *[spec(256, 768, dtype=F32)] * 2, X, spec(1024, 768))


def attention(q, k, v, *more, score=lambda s: s, scores_in=None):
    s = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=scores_in) * 0.125
    p = jax.nn.softmax(score(s, *more).astype(F32))
    return jnp.einsum("bhqk,bhkd->bhqd", p.astype(v.dtype), v)


def scored(score, **keywords):
    return functools.partial(attention, score=score, **keywords)


def masked(mask):
    return scored(lambda s: jnp.where(mask(), s, -jnp.inf))


def band(width, xp=np):
    distance = xp.arange(LENGTH)[:, None] - xp.arange(LENGTH)
    return (distance >= 0) & (distance < width)


def library(**keywords):
    return functools.partial(jax.nn.dot_product_attention, **keywords)


def decode(q, k, v, lengths):
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths)


QKV, HEADS = [spec(2, LENGTH, 4, 64)] * 3, [spec(2, 4, LENGTH, 64)] * 3
BIAS, MASK = spec(1, 4, LENGTH, LENGTH), spec(LENGTH, LENGTH, dtype=bool)
add("full", library(), *QKV, gradients=3)
add("causal", library(is_causal=True), *QKV, gradients=3)
add("local", library(local_window_size=(128, 0)), *QKV, gradients=3)
add("wide_local", library(local_window_size=(256, 0)), *QKV, gradients=3)
add("grouped", library(is_causal=True), QKV[0], *[spec(2, LENGTH, 2, 64)] * 2, gradients=3)
add("f16", library(is_causal=True), *[spec(2, LENGTH, 4, 64, dtype=F16)] * 3, gradients=3)
add("deterministic", library(), *[spec(1, LENGTH, 4, 128)] * 3, gradients=3, deterministic=True)
add("bias", jax.nn.dot_product_attention, *QKV, BIAS, gradients=4)
add("fixed_bias", jax.nn.dot_product_attention, *QKV, BIAS, gradients=3)
add("decode", decode, spec(4, 1, 8, 64), *[spec(4, 2048, 2, 64)] * 2, spec(4, dtype=I32))
add("bf16_scores", attention, *HEADS, gradients=3)
add("f32_scores", functools.partial(attention, scores_in=F32), *HEADS, gradients=3)
add("f32_queries", attention, spec(2, 4, LENGTH, 64, dtype=F32), *HEADS[1:], gradients=3)
add("cap", scored(lambda s: 30 * jnp.tanh(s / 30)), *HEADS, gradients=3)
add("constant_causal", masked(lambda: band(LENGTH)), *HEADS, gradients=3)
add("constant_window", masked(lambda: band(128)), *HEADS, gradients=3)
add("given_mask", scored(lambda s, mask: jnp.where(mask, s, -1e30)), *HEADS, MASK, gradients=3)
add("window", masked(lambda: band(128, jnp)), *HEADS, gradients=3)
add("wide_window", masked(lambda: band(256, jnp)), *HEADS, gradients=3)


def loss(x, w, labels, logits=lambda z: z.astype(F32), logits_in=None, total=jnp.mean):
    z = logits(jnp.matmul(x, w, preferred_element_type=logits_in))
    picked = jnp.take_along_axis(z, labels[:, None], -1)[:, 0]
    return total(jax.nn.logsumexp(z, -1) - picked)


def one_hot_loss(x, w, labels):
    log_p = jax.nn.log_softmax((x @ w.T).astype(F32))
    return -(jax.nn.one_hot(labels, w.shape[0]) * log_p).sum(-1).mean()


def add_loss(name, fn, tokens=1024, w=(256, 4096)):
    args = spec(tokens, 256), spec(*w), spec(tokens, dtype=I32)
    PROGRAMS[name] = fn, args, {}
    PROGRAMS[f"{name}_grad"] = jax.value_and_grad(fn, (0, 1)), args, {}


add_loss("loss", loss)
add_loss("scaled_loss", functools.partial(loss, total=lambda x: 128 * x.mean()))
add_loss("bf16_loss", functools.partial(loss, logits=lambda z: z))
add_loss("capped_loss", functools.partial(loss, logits=lambda z: 30 * jnp.tanh(z.astype(F32) / 30)))
add_loss("f32_loss", functools.partial(loss, logits_in=F32))
add_loss("one_hot_loss", one_hot_loss, w=(4100, 256))
add_loss("chunked_loss", loss, tokens=16384, w=(256, 131072))


@jax.jit
def project(x, w):
    return x @ w


@jax.jit
def score(q, k):
    return jnp.einsum("bhqd,bhkd->bhqk", q, k)


def shared_dots(x, ws, q, ks, v):
    """Each `jit` is one function of the module, so its dot is part of several fusions."""
    layers = [f(project(x, w)) for f, w in zip((jnp.tanh, jax.nn.silu), ws, strict=True)]
    heads = [
        jax.nn.softmax(jnp.where(band(width, jnp), score(q, k), -jnp.inf)) @ v
        for width, k in zip((64, 192), ks, strict=True)
    ]
    return layers, heads


def bias_gradient(x, w, labels, bias):
    return jax.value_and_grad(lambda b: loss(x, w, labels, lambda z: z.astype(F32) + b))(bias)


def with_digests(shared, heads, head):
    """Its annotations need the digests of keys, for each kind of fusion."""
    return shared_dots(*shared), with_gradient(library(), 3)(*heads), bias_gradient(*head)


add(
    "digests",
    with_digests,
    (X, [spec(256, 512)] * 2, HEADS[0], HEADS[1:], HEADS[0]),
    [spec(1, LENGTH, 4, 128)] * 4,
    (X, spec(256, 2048), spec(1024, dtype=I32), spec(2048, dtype=F32)),
    deterministic=True,
)
