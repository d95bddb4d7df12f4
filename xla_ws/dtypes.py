"""The element types that kernels handle, and their names in each dialect."""

from typing import Any

import jax.numpy as jnp
import numpy as np

type DType = np.dtype[Any]

BOOL: DType = np.dtype(bool)
I4: DType = np.dtype(jnp.int4)
U4: DType = np.dtype(jnp.uint4)
I8: DType = np.dtype(np.int8)
U8: DType = np.dtype(np.uint8)
U16: DType = np.dtype(np.uint16)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
E4M3: DType = np.dtype(jnp.float8_e4m3fn)
E5M2: DType = np.dtype(jnp.float8_e5m2)
BF16: DType = np.dtype(jnp.bfloat16)
F16: DType = np.dtype(np.float16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
HALVES = (BF16, F16)
FP8 = (E4M3, E5M2)
EIGHT_BITS = (*FP8, I8)
"""The tensor cores multiply these at twice the rate of `HALVES`."""
NIBBLES = (I4, U4)
STORAGE_ONLY = (*FP8, *NIBBLES)
"""No pointwise operation computes in these. A kernel can widen them, or round a value to fp8."""
F32_MAX = float(np.finfo(F32).max)

FROM_MLIR: dict[str, DType] = {
    "i1": BOOL,
    "i4": I4,
    "ui4": U4,
    "f8E4M3FN": E4M3,
    "f8E5M2": E5M2,
    "bf16": BF16,
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_TO_MLIR = {dtype: name for name, dtype in FROM_MLIR.items()}


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype in (BF16, E4M3)


def largest(dtype: DType) -> float:
    """The greatest finite magnitude of a float or a signed integer."""
    return float(jnp.finfo(dtype).max) if is_float(dtype) else -float(jnp.iinfo(dtype).min)


def bits(dtype: DType) -> int:
    """XLA keeps two nibbles in a byte, the first in its low half."""
    return 4 if dtype in NIBBLES else 8 * dtype.itemsize


def in_registers(dtype: DType) -> DType:
    """Kernels do 16-bit arithmetic in f32."""
    return F32 if dtype in HALVES else dtype


def in_memory(dtype: DType) -> DType:
    """XLA keeps a boolean in a byte."""
    return U8 if dtype == BOOL else dtype


def short_name(dtype: DType) -> str:
    return "bool" if dtype == BOOL else _TO_MLIR.get(dtype, "other")


def spelled(dtype: DType, shape: tuple[int, ...]) -> str:
    """An array's type, as in `bf16[8,128]`."""
    return f"{short_name(dtype)}[{','.join(map(str, shape))}]"


def gluon_name(dtype: DType) -> str:
    names = {BOOL: "int1", E4M3: "float8e4nv", E5M2: "float8e5"}
    return f"gl.{names.get(dtype, dtype.name)}"
