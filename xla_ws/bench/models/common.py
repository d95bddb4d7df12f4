"""What the models share: random text, the rotary embedding and SGD with momentum."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

type Tree = Any
type Program = tuple[Callable[..., Any], tuple[Any, ...]]


def random_text(batch: int, seq: int, vocab: int) -> tuple[Array, Array]:
    """Tokens, and the token that follows each."""
    text = jax.random.randint(jax.random.key(1), (batch, seq + 1), 0, vocab)
    return text[:, :-1], text[:, 1:]


def rope(x: Array, positions: Array) -> Array:
    half = x.shape[-1] // 2
    angle = positions[..., None, None] * 10_000.0 ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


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
