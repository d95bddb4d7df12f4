"""The Llama-style decoder with a mixture of experts in the place of each MLP."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from xla_ws.bench.models import llama
from xla_ws.bench.models.common import Tree


@dataclass(frozen=True)
class Config(llama.Config):
    layers: int = 4
    hidden: int = 1024
    experts: int = 16
    top: int = 4

    def mlp_shapes(self) -> dict[str, tuple[int, ...]]:
        each = {name: (self.experts, *shape) for name, shape in super().mlp_shapes().items()}
        return {"router": (self.width, self.experts), **each}

    def mlp(self, p: Tree, h: Array) -> Array:
        weights = p["router"], p["gate"], p["up"], p["down"]
        return experts(h.reshape(-1, self.width), *weights, top=self.top).reshape(h.shape)


SIZES = {
    "full": Config(),
    "tiny": Config(
        seq=128, layers=1, width=128, heads=4, kv_heads=2, hidden=64, vocab=251, experts=4, top=2
    ),
}


def experts(
    x: Array,
    router: Array,
    gate: Array,
    up: Array,
    down: Array,
    *,
    top: int,
    dot: Callable[..., Array] = lax.ragged_dot,
) -> Array:
    """Each token goes to its `top` experts, and none is dropped."""
    scores, chosen = lax.top_k(jnp.dot(x, router, preferred_element_type=jnp.float32), top)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=len(gate))
    rows = x[order // top]
    hidden = jax.nn.silu(dot(rows, gate, sizes)) * dot(rows, up, sizes)
    y = dot(hidden, down, sizes)[jnp.argsort(order)].reshape(len(x), top, -1)
    return (y * jax.nn.softmax(scores)[..., None]).sum(1).astype(x.dtype)


inference, training, generation = llama.inference, llama.training, llama.generation
