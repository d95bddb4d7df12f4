"""The Pallas Mosaic GPU kernels that come with JAX, as peers."""

import functools
from collections.abc import Callable

from jax import Array


def attention(causal: bool) -> Callable[..., Array]:
    from jax.experimental.pallas.ops.gpu import attention_mgpu as library

    config = library.TuningConfig(block_q=64, block_kv=128, max_concurrent_steps=2, causal=causal)
    return functools.partial(library.attention, config=config)


def matmul() -> Callable[..., Array]:
    from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as library

    config = library.TuningConfig(
        tile_m=128,
        tile_n=128,
        tile_k=64,
        max_concurrent_steps=4,
        grid_tile_width=8,
        cluster_dimension=library.MatmulDimension.M,
    )
    return functools.partial(library.matmul, c=None, config=config)
