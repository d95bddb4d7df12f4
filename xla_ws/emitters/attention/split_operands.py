"""Dots whose operands may each come in two parts, a high and a low one."""

import itertools
from collections.abc import Sequence

from xla_ws.dtypes import BF16, DType
from xla_ws.emitters.ir.program import Let, Mma
from xla_ws.emitters.ir.terms import Value, Var, Window
from xla_ws.emitters.parts.pointwise import packed, widened
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
)


def part_names(name: str, is_split: bool) -> list[str]:
    return [name, f"{name}_low"] if is_split else [name]


def splits_tile(contraction: ChainedDot, dtype: DType) -> bool:
    return contraction.is_wide and dtype == BF16


def narrow(parts: Sequence[Var], tile: Value, dtype: DType) -> tuple[Let, ...]:
    """Rounds a tile to 16 bits. A second part gets what the first has lost."""
    high, *low = parts
    lost = tile - widened(high, dtype)
    return Let(high, packed(tile, dtype)), *(Let(x, packed(lost, dtype)) for x in low)


def dot(
    target: Var,
    lhs: Sequence[Window | Var],
    rhs: Sequence[Window],
    zeros: Value | None = None,
    note: str = "",
) -> list[Mma]:
    """Adds `lhs @ rhs` to `target`, or starts from `zeros`. It leaves out low times low."""
    pairs = itertools.product(enumerate(lhs), enumerate(rhs))
    first, *others = [(a, b) for (i, a), (j, b) in pairs if i + j < 2]
    addend = target if zeros is None else zeros
    return [
        Mma(target, *first, addend, accumulate=zeros is None, note=note),
        *(Mma(target, *pair, target) for pair in others),
    ]


def transposed(parts: Sequence[Window]) -> list[Window]:
    return [part.T for part in parts]
