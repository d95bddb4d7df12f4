"""The arithmetic of an MMA."""

import numpy as np

from xla_ws import dtypes
from xla_ws.simulator.faults import SimulationError
from xla_ws.targets.architectures import HOPPER

_FP8_SUM_MASK = np.uint32(0xFFFFFFFF << 10 & 0xFFFFFFFF)
"""It keeps 14 of the 24 significant bits of an f32."""


def multiplied(lhs: np.ndarray, rhs: np.ndarray, addend: np.ndarray, adds: bool) -> np.ndarray:
    """As on the GPU, a sum depends neither on the tile's shape nor on which operand is left."""
    atom = HOPPER.mma(lhs.dtype, rhs.dtype)
    if atom is None or atom.accumulator_type != addend.dtype or lhs.shape[1] % atom.depth:
        raise SimulationError(f"no MMA adds {lhs.dtype}{lhs.shape} @ {rhs.dtype} to {addend.dtype}")
    is_fp8, (lhs, rhs) = lhs.dtype in dtypes.FP8, (x.astype(np.float64) for x in (lhs, rhs))
    if not is_fp8:
        product = (lhs @ rhs).astype(addend.dtype)
        return product + addend if adds else product
    # The GPU also truncates each product, so it loses somewhat more than this.
    total = addend if adds else np.zeros_like(addend)
    for start in range(0, lhs.shape[1], atom.depth):
        terms = slice(start, start + atom.depth)
        total = (total + lhs[:, terms] @ rhs[terms]).astype(np.float32)
        total = (total.view(np.uint32) & _FP8_SUM_MASK).view(np.float32)
    return total
