"""Finds the dots whose operands the program has in 8 bits, however it widens and scales them.

    (f32(x8) * x_scale) @ (f32(w8) * w_scale)    is    (x8 @ w8) * x_scale * w_scale

A scale that varies along the sum cannot leave it. If it is the same for a whole block of terms,
the kernel applies it to each block's partial sum.
"""

from collections.abc import Iterator
from typing import NamedTuple

from xla_ws import dtypes
from xla_ws.hlo.graph import Node, Precision
from xla_ws.utils.closure import closure

SHORTEST_BLOCK = 64
"""With fewer terms to a scale, applying the scales would take longer than the MMAs do."""
_LONGEST_INTEGER_SUM = 2**17
"""No shorter sum of products of int8 leaves the range of int32."""
_MAX_DEPTH = 16


class Step(NamedTuple):
    """One operation between an operand and its elements."""

    node: Node
    scale: Node | None = None
    """What it multiplies or divides by, if it does."""


class Operand(NamedTuple):
    steps: tuple[Step, ...]
    """From the dot backwards."""
    elements: Node

    @property
    def scales(self) -> list[Node]:
        return [step.scale for step in self.steps if step.scale]


def operands(dot: Node) -> tuple[Operand, Operand] | None:
    """Those of a dot that 8-bit MMAs can compute as accurately as the program asks."""
    lhs, rhs = (next(_ways_back(x, ()), None) for x in dot.factors)
    if lhs is None or rhs is None:
        return None
    types = {lhs.elements.dtype, rhs.elements.dtype}
    if types == {dtypes.I8}:
        has_a_result = dot.dtype in (dtypes.I32, dtypes.F32, *dtypes.HALVES)
        return (lhs, rhs) if has_a_result and dot.contracted_size < _LONGEST_INTEGER_SUM else None
    if not types <= set(dtypes.FP8) or dot.dtype not in (dtypes.F32, *dtypes.HALVES):
        return None
    return (lhs, rhs) if _tolerates_fp8_sums(dot, (lhs, rhs)) else None


def obstacle(dot: Node) -> str:
    """Why a direct dot has no `operands`."""
    types = {x.dtype for x in dot.factors}
    if dtypes.I8 in types and len(types) > 1:
        return "it mixes int8 and fp8, which no MMA does"
    if dtypes.I8 in types and dot.contracted_size >= _LONGEST_INTEGER_SUM:
        return too_long(dot)
    wanted = "int32" if dtypes.I8 in types else "bf16 or f32"
    result = dtypes.short_name(dot.dtype)
    return f"its result is in {result}: ask for {wanted} with `preferred_element_type`"


def too_long(dot: Node) -> str:
    return f"its sum of {dot.contracted_size} products in int8 could leave the range of int32"


def is_direct(dot: Node) -> bool:
    """Whether the dot itself has operands in 8 bits."""
    return all(x.dtype in dtypes.EIGHT_BITS for x in dot.factors)


def is_direct_or_integer(dot: Node) -> bool:
    """Whether its types as written are none that a 16-bit MMA has."""
    return is_direct(dot) or dot.dtype == dtypes.I32


def is_multiplied(node: Node) -> bool:
    """Whether it is in int8, and is dequantized for a dot that could read it as it is."""
    if node.dtype != dtypes.I8:
        return False
    later = closure([node], lambda x: () if x.is_dot and x is not node else x.users, _MAX_DEPTH)
    pairs = (operands(x) or () for x in later if x.is_dot and not is_direct(x))
    return any(operand.elements is node for pair in pairs for operand in pair)


def rounds_to_int8(node: Node) -> bool:
    """Whether it is a conversion to int8, or a rounding or a clip that only leads to one."""
    if node.op in ("round_nearest_even", "round_nearest_afz", "minimum", "maximum", "clamp"):
        return all(map(rounds_to_int8, node.users))
    return node.op == "convert" and node.dtype == dtypes.I8


def is_widened_for_xlas_gemm(dot: Node) -> bool:
    """Whether XLA's own GEMM would get a dequantized copy, which hides the fp8 from cuBLAS.

    It takes in a scale only if that is a scalar of the operand's type. Flax's is an f32[1].
    """

    def is_taken_in(scale: Node) -> bool:
        source = scale.operands[0] if scale.op == "broadcast" else scale
        return source.op == "constant" or (not source.shape and source.op != "convert")

    return not all(is_taken_in(x) for operand in operands(dot) or () for x in operand.scales)


def is_8_bit_for_xla(dot: Node) -> bool:
    """XLA can find fp8 behind a scale for the whole tensor, and behind no other."""
    if is_direct(dot):
        return True
    pair = operands(dot)
    return pair is not None and pair[0].elements.dtype in dtypes.FP8 and _is_scaled_whole(pair)


def _tolerates_fp8_sums(dot: Node, pair: tuple[Operand, Operand]) -> bool:
    """They keep about 14 bits. That is lost in a rounding to bf16, and XLA's own keep no more."""
    is_plain = dot.attributes["dot"].precision == Precision.DEFAULT
    return dot.dtype == dtypes.BF16 or is_direct(dot) or (is_plain and _is_scaled_whole(pair))


def _is_scaled_whole(pair: tuple[Operand, Operand]) -> bool:
    return all(_origin(scale).size == 1 for operand in pair for scale in operand.scales)


def _ways_back(node: Node, steps: tuple[Step, ...]) -> Iterator[Operand]:
    if node.dtype in dtypes.EIGHT_BITS:
        yield Operand(steps, node)
    elif len(steps) == _MAX_DEPTH:
        return
    elif node.is_view or node.op == "widen" or _keeps_the_value(node):
        yield from _ways_back(node.operands[0], (*steps, Step(node)))
    elif node.op in ("multiply", "divide") and dtypes.is_float(node.dtype):
        first, second = node.operands
        orders = [(first, second), (second, first)] if node.op == "multiply" else [(first, second)]
        for value, scale in orders:
            if _origin(scale).size * SHORTEST_BLOCK <= node.size or _origin(scale).size == 1:
                yield from _ways_back(value, (*steps, Step(node, scale)))


def _keeps_the_value(node: Node) -> bool:
    """Whether it is a conversion that at most rounds."""
    if node.op != "convert":
        return False
    source = node.operands[0].dtype
    return dtypes.is_float(node.dtype) or (source, node.dtype) == (dtypes.I8, dtypes.I32)


def _origin(scale: Node) -> Node:
    while scale.is_view or scale.op == "convert":
        scale = scale.operands[0]
    return scale
