"""Dots whose f32 operands may each come in several parts of 16 bits, from high to low.

Each part is what rounding to the ones before it loses. A product of parts that is as small as what
the last part loses does not matter. So a dot takes three MMAs with two parts, and six with three:

    (a_high + a_low) @ (b_high + b_low) ~ a_high @ b_high + a_high @ b_low + a_low @ b_high
"""

from collections.abc import Sequence

from xla_ws.dtypes import DType
from xla_ws.emitters.ir.program import Let, Mma
from xla_ws.emitters.ir.terms import Value, Var, Window
from xla_ws.emitters.parts.pointwise import narrowed_in_pairs, widened

F32_PARTS = 3
"""So many parts in bf16 hold all the bits of an f32."""

_SUFFIXES = {1: ("",), 2: ("", "_low"), 3: ("", "_middle", "_low")}


def part_names(name: str, parts: int) -> list[str]:
    return [name + suffix for suffix in _SUFFIXES[parts]]


def part_variables(name: str, parts: int) -> list[Var]:
    return [Var(part) for part in part_names(name, parts)]


def narrow(parts: Sequence[Var], tile: Value, dtype: DType) -> tuple[Let, ...]:
    """Rounds a tile to 16 bits. Each further part gets what those before it have lost."""
    statements = []
    for part in parts:
        statements.append(Let(part, narrowed_in_pairs(tile, dtype)))
        tile = tile - widened(part, dtype)
    return tuple(statements)


def products(lhs_parts: int, rhs_parts: int) -> list[tuple[int, int]]:
    """The pairs of parts that a dot multiplies, in order.

    The tensor cores truncate each sum to the accumulator's last bit. That matters only with three
    parts, and then the smallest products go first, while the accumulator is small too.
    """
    depth = max(lhs_parts, rhs_parts)
    pairs = [(a, b) for a in range(lhs_parts) for b in range(rhs_parts) if a + b < depth]
    return sorted(pairs, key=sum, reverse=True) if depth == F32_PARTS else pairs


def dot(
    target: Var,
    lhs: Sequence[Window | Var],
    rhs: Sequence[Window],
    zeros: Value | None = None,
    note: str = "",
    mirrored: bool = False,
) -> list[Mma]:
    """The MMAs that add `lhs @ rhs` to `target`, or to `zeros` if those are given.

    A `mirrored` dot adds its products in the order of `rhs.T @ lhs.T`, and so has the same bits.
    """
    if mirrored:
        pairs = [(a, b) for b, a in products(len(rhs), len(lhs))]
    else:
        pairs = products(len(lhs), len(rhs))
    first, *others = ((lhs[a], rhs[b]) for a, b in pairs)
    addend = target if zeros is None else zeros
    return [
        Mma(target, *first, addend, accumulate=zeros is None, note=note),
        *(Mma(target, *pair, target) for pair in others),
    ]


def transposed(parts: Sequence[Window]) -> list[Window]:
    return [part.T for part in parts]
