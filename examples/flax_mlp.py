"""A Flax MLP that knows nothing of xla_ws.

xla-ws inspect examples/flax_mlp.py:example
xla-ws run examples/flax_mlp.py
"""

import flax.linen as nn
import jax
import jax.numpy as jnp


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.gelu(nn.Dense(3072, dtype=jnp.bfloat16)(x))
        return x + nn.Dense(x.shape[-1], dtype=jnp.bfloat16)(hidden)


def example():
    x = jax.random.normal(jax.random.key(0), (16, 1024, 768), jnp.bfloat16)
    return Mlp().apply, (Mlp().init(jax.random.key(1), x[:1, :1]), x)


if __name__ == "__main__":
    apply, args = example()
    print("standard deviation:", jax.jit(apply)(*args).std())
