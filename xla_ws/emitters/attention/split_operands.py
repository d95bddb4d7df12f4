"""Dots whose f32 operands may each come in two parts of 16 bits, a high one and a low one.

The low part is what rounding to the high part loses. The product of two low parts is too small to
matter, so a dot takes at most three MMAs:

    (a_high + a_low) @ (b_high + b_low) ~ a_high @ b_high + a_high @ b_low + a_low @ b_high
"""

from collections.abc import Sequence

from xla_ws.dtypes import BF16, DType
from xla_ws.emitters.ir.program import Let, Mma
from xla_ws.emitters.ir.terms import Value, Var, Window
from xla_ws.emitters.parts.pointwise import narrowed_in_pairs, widened
from xla_ws.fusion.ir.instructions import ChainedDot


def part_names(name: str, is_split: bool) -> list[str]:
    return [name, f"{name}_low"] if is_split else [name]


def part_variables(name: str, is_split: bool) -> list[Var]:
    return [Var(part) for part in part_names(name, is_split)]


def splits_tile(dot: ChainedDot, dtype: DType) -> bool:
    """Whether the computed tile comes in two parts. In f16, one has the accuracy of TF32."""
    return dot.is_wide and dtype == BF16


def narrow(parts: Sequence[Var], tile: Value, dtype: DType) -> tuple[Let, ...]:
    """Rounds a tile to 16 bits. A second part gets what the first has lost."""
    high = Let(parts[0], narrowed_in_pairs(tile, dtype))
    if len(parts) == 1:
        return (high,)
    lost = tile - widened(parts[0], dtype)
    return high, Let(parts[1], narrowed_in_pairs(lost, dtype))


def dot(
    target: Var,
    lhs: Sequence[Window | Var],
    rhs: Sequence[Window],
    zeros: Value | None = None,
    note: str = "",
) -> list[Mma]:
    """The MMAs that add `lhs @ rhs` to `target`, or to `zeros` if those are given."""
    (lhs_high, *lhs_low), (rhs_high, *rhs_low) = lhs, rhs
    addend = target if zeros is None else zeros
    return [
        Mma(target, lhs_high, rhs_high, addend, accumulate=zeros is None, note=note),
        *(Mma(target, lhs_high, low, target) for low in rhs_low),
        *(Mma(target, low, rhs_high, target) for low in lhs_low),
    ]


def transposed(parts: Sequence[Window]) -> list[Window]:
    return [part.T for part in parts]
