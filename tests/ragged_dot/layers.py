"""A layer of experts, in the spellings that people use for each of its steps."""

import jax
import jax.numpy as jnp
from jax import lax

from tests.support.harness import BF16, normal

TOKENS, WIDTH, HIDDEN, EXPERTS, TOP = 96, 128, 64, 6, 3

DISPATCHES = {
    "index": lambda x, order: x[order // TOP],
    "take": lambda x, order: jnp.take(x, order // TOP, axis=0),
    "repeat": lambda x, order: jnp.repeat(x, TOP, axis=0)[order],
    "repeat and take": lambda x, order: jnp.take(jnp.repeat(x, TOP, axis=0), order, axis=0),
    "cast": lambda x, order: (x.astype(jnp.float32) * 0.9)[order // TOP].astype(x.dtype),
    "token ids": lambda x, order: x[jnp.repeat(jnp.arange(len(x)), TOP)[order]],
}


def _weighted(y, weights):
    return (y.reshape(*weights.shape, -1) * weights[..., None]).sum(1)


def _scatter_add(y, order, weights):
    scaled = y * weights.ravel()[order, None]
    return jnp.zeros((len(weights), y.shape[-1]), scaled.dtype).at[order // TOP].add(scaled)


def _inverse(order):
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))


@jax.custom_vjp
def _sorted(x, order):
    """As in MaxText, whose gradient is a gather already."""
    return x[order]


_sorted.defvjp(lambda x, order: (x[order], order), lambda order, g: (g[jnp.argsort(order)], None))


def _choices_first(y, order, weights):
    back = jnp.argsort(order).reshape(weights.shape).T
    y = _sorted(y, back.ravel()).reshape(*back.shape, -1)
    return jnp.einsum("ktd,kt->td", y.astype(jnp.float32), weights.T)


COMBINES = {
    "argsort": lambda y, order, weights: _weighted(y[jnp.argsort(order)], weights),
    "inverse": lambda y, order, weights: _weighted(jnp.take(y, _inverse(order), axis=0), weights),
    "set": lambda y, order, weights: _weighted(
        jnp.zeros_like(y).at[order].set(y, unique_indices=True), weights
    ),
    "einsum": lambda y, order, weights: jnp.einsum(
        "tkd,tk->td", y[jnp.argsort(order)].reshape(*weights.shape, -1), weights.astype(y.dtype)
    ),
    "scatter add": _scatter_add,
    "choices first": _choices_first,
}


def summed_in_f32(rows, weights, sizes):
    return lax.ragged_dot(rows, weights, sizes, preferred_element_type=jnp.float32).astype(
        rows.dtype
    )


def layer(dispatch="index", combine="argsort", dot=lax.ragged_dot):
    """The choice of experts is an argument, so that no rounding can change it."""

    def fn(x, weights, w, u, v, chosen):
        order = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=len(w))
        rows = DISPATCHES[dispatch](x, order)
        y = dot(jax.nn.silu(dot(rows, w, sizes)) * dot(rows, u, sizes), v, sizes)
        return COMBINES[combine](y, order, weights).astype(x.dtype)

    return fn


def arguments(dtype=BF16, tokens=TOKENS, seed=0):
    """Some experts are favoured, and the last gets no token."""
    logits = normal(seed, tokens, EXPERTS, dtype=jnp.float32) + jnp.arange(EXPERTS) / 2
    scores, chosen = lax.top_k(logits.at[:, -1].set(-jnp.inf), TOP)
    shapes = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    matrices = (
        normal(seed + n, EXPERTS, *shape, scale=shape[0] ** -0.5, dtype=dtype)
        for n, shape in enumerate(shapes, 2)
    )
    return normal(seed + 1, tokens, WIDTH, dtype=dtype), jax.nn.softmax(scores), *matrices, chosen
