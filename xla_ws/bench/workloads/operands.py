"""Operands that a program computes from what is in memory, as XLA would inside its own kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from xla_ws.bench.workloads.programs import BF16, F32, Program, normal

FORMS = "int8", "fp8", "f32", "sliced", "repeated"
_LEVELS = 32
"""The steps of a quantized operand in one standard deviation."""
_QUANTIZED = {"int8": jnp.int8, "fp8": jnp.float8_e4m3fn}


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    deviation: float = 1
    form: str | None = None
    """One of `FORMS`. With none, the operand is in memory as it is."""

    def stored(self, drawn: Array) -> Array:
        """The array in memory, given the operand in f32."""
        match self.form:
            case "int8" | "fp8":
                levels = jnp.clip(drawn * (_LEVELS / self.deviation), -127, 127)
                return levels.astype(_QUANTIZED[self.form])
            case "f32":
                return drawn
            case "sliced":
                return jnp.stack([-drawn, drawn], 1).astype(BF16)
            case "repeated":
                return drawn[..., ::2, :].astype(BF16)
        return drawn.astype(BF16)

    def computed(self, stored: Array) -> Array:
        """The operand in bf16. What repeats is attention's heads, or a matrix's rows."""
        match self.form:
            case "int8" | "fp8":
                return stored.astype(BF16) * (self.deviation / _LEVELS)
            case "sliced":
                return stored[:, 1]
            case "repeated":
                return jnp.repeat(stored, 2, -2)[..., : self.shape[-2], :]
        return stored.astype(BF16)


def from_memory(function: Callable[..., Any], operands: Sequence[Operand]) -> Program:
    """`function` of the operands, as a program of the arrays in memory."""

    def program(*arrays: Array) -> Any:
        return function(*(x.computed(array) for x, array in zip(operands, arrays, strict=True)))

    drawn = normal(*((x.shape, x.deviation) for x in operands), dtype=F32)
    return program, tuple(x.stored(array) for x, array in zip(operands, drawn, strict=True))
