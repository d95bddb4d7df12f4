"""What the models share: random text, the rotary embedding, a KV cache and SGD with momentum."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

type Tree = Any
type Program = tuple[Callable[..., Any], tuple[Any, ...]]
type Attend = Callable[[int, Array, Array, Array], Array]
"""Attention in a layer, from its number and its queries, keys and values."""

NEW_TOKENS = 16


def random_text(batch: int, seq: int, vocab: int) -> tuple[Array, Array]:
    """Tokens, and the token that follows each."""
    text = jax.random.randint(jax.random.key(1), (batch, seq + 1), 0, vocab)
    return text[:, :-1], text[:, 1:]


def rope(x: Array, positions: Array) -> Array:
    half = x.shape[-1] // 2
    angle = positions[..., None, None] * 10_000.0 ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def generation_steps(
    logits: Callable[..., Array], params: Tree, config: Any, kv_heads: int
) -> Program:
    """Tokens one at a time, with the cache three quarters full.

    They are given and not sampled, so that all contenders' logits can be compared.
    """

    def step(params: Tree, cache: Tree, position: Array, token: Array) -> tuple[Tree, Array]:
        def attend(layer: int, q: Array, *kv: Array) -> Array:
            cache[layer] = [
                jax.lax.dynamic_update_slice_in_dim(old, new, position, 1)
                for old, new in zip(cache[layer], kv, strict=True)
            ]
            return jax.nn.dot_product_attention(
                q,
                *cache[layer],
                key_value_seq_lengths=jnp.full(config.batch, position + 1),
                implementation="cudnn" if config.cudnn else None,
            )

        return cache, logits(params, token[:, None], position[None], attend)[:, 0]

    def generate(params: Tree, cache: Tree, positions: Array, tokens: Array) -> Array:
        return jax.lax.scan(lambda c, x: step(params, c, *x), cache, (positions, tokens))[1]

    shape = config.batch, config.seq, kv_heads, config.width // config.heads
    keys = jax.random.split(jax.random.key(2), (config.layers, 2))
    cache = [[jax.random.normal(key, shape).astype(jnp.bfloat16) for key in pair] for pair in keys]
    tokens, _ = random_text(NEW_TOKENS, config.batch, config.vocab)
    return generate, (params, cache, config.seq * 3 // 4 + jnp.arange(NEW_TOKENS), tokens)


def loss_and_gradient(
    losses: Callable[..., Array], params: Tree, *batch: Array
) -> tuple[tuple[Array, Array], Tree]:
    """The mean of `losses(params, *batch)` and its terms, and the mean's gradient."""

    def mean(params: Tree) -> tuple[Array, Array]:
        each = losses(params, *batch)
        return each.mean(), each

    return jax.value_and_grad(mean, has_aux=True)(params)


def momentum_training(losses: Callable[..., Array], params: Tree, *batch: Array) -> Program:
    """The first step, so that the momentum it returns is the gradient."""

    def step(params: Tree, momentum: Tree, *batch: Array) -> Tree:
        (loss, each), gradient = loss_and_gradient(losses, params, *batch)
        momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, gradient)
        params = jax.tree.map(lambda p, m: p - 0.01 * m, params, momentum)
        return {"loss": loss, "losses": each, "params": params, "momentum": momentum}

    return step, (params, jax.tree.map(jnp.zeros_like, params), *batch)
