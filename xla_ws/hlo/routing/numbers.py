"""NumPy arrays of indices, which the rewrites work out while a program is compiled."""

from collections.abc import Sequence

import numpy as np


def counts_to(numbers: np.ndarray, count: int) -> bool:
    """Whether they are `arange(count)`, in any shape."""
    return np.array_equal(numbers.ravel(), np.arange(count))


def counts(numbers: np.ndarray) -> bool:
    return counts_to(numbers, numbers.size)


def broadcast(array: np.ndarray, dimensions: Sequence[int], shape: Sequence[int]) -> np.ndarray:
    """StableHLO's `broadcast_in_dim`."""
    sizes = dict(zip(dimensions, array.shape, strict=True))
    in_order = array.transpose(np.argsort(dimensions).tolist())
    return np.broadcast_to(in_order.reshape([sizes.get(d, 1) for d in range(len(shape))]), shape)
