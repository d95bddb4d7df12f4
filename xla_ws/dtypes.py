"""The element types that kernels handle, and their names in each dialect."""

from typing import Any

import jax.numpy as jnp
import numpy as np

type DType = np.dtype[Any]

BOOL: DType = np.dtype(bool)
U8: DType = np.dtype(np.uint8)
I32: DType = np.dtype(np.int32)
U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
BF16: DType = np.dtype(jnp.bfloat16)
F16: DType = np.dtype(np.float16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
HALVES = (BF16, F16)
F32_MAX = float(np.finfo(F32).max)

FROM_MLIR: dict[str, DType] = {
    "i1": BOOL,
    "bf16": BF16,
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_TO_MLIR = {dtype: name for name, dtype in FROM_MLIR.items()}


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BF16


def in_registers(dtype: DType) -> DType:
    """Kernels do 16-bit arithmetic in f32."""
    return F32 if dtype in HALVES else dtype


def in_memory(dtype: DType) -> DType:
    """XLA keeps a boolean in a byte."""
    return U8 if dtype == BOOL else dtype


def short_name(dtype: DType) -> str:
    return "bool" if dtype == BOOL else _TO_MLIR.get(dtype, "other")


def gluon_name(dtype: DType) -> str:
    return "gl.int1" if dtype == BOOL else f"gl.{dtype.name}"
