"""A decoder's block that returns its attention's probabilities, as a model does to log them.

xla-ws inspect examples/decoder_block.py:example
"""

import jax
import jax.numpy as jnp


def block(x, qkv, out, gate, up, down):
    q, k, v = jnp.einsum("btd,cdhf->cbhtf", x, qkv)
    p = jax.nn.softmax(q @ k.mT / 8)
    x += jnp.einsum("bhtf,hfd->btd", p @ v, out)
    return x + (jax.nn.silu(x @ gate) * (x @ up)) @ down, p


def example():
    attention = (3, 1024, 16, 64), (16, 64, 1024)
    mlp = (1024, 4096), (1024, 4096), (4096, 1024)
    shapes = (8, 2048, 1024), *attention, *mlp
    return block, [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
