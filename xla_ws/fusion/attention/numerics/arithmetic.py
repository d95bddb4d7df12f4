"""Chooses how attention's dots multiply. One arithmetic serves all the dots of both passes."""

import enum
from collections.abc import Sequence

from xla_ws.dtypes import BF16, F16, F32, HALVES, DType
from xla_ws.errors import Refusal
from xla_ws.fusion.analysis import dot_nodes, quantized, scaled
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import ChainedDot, Dot
from xla_ws.fusion.softmax.live_outs import Extracted
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.hlo.graph import Node, Precision
from xla_ws.targets.limits import WIDEST_PAIRED_ACCUMULATOR


class Arithmetic(enum.Enum):
    NARROWED = enum.auto()
    """Each f32 operand is rounded once, as `narrow_float32` allows."""
    MIXED = enum.auto()
    """In the program's own 16-bit type. Any f32 operand is split for bf16, or scaled for f16."""
    SCALED = enum.auto()
    """All is in f16 under powers of two, and two parts take over where that lacks the range."""
    TWO_PARTS = enum.auto()
    """Whatever is not in bf16 is split into two parts that are, with more than TF32's accuracy."""
    THREE_PARTS = enum.auto()
    """Likewise into three, with the accuracy of f32."""

    @property
    def splits_all(self) -> bool:
        return self in (Arithmetic.TWO_PARTS, Arithmetic.THREE_PARTS)

    @property
    def parts(self) -> int:
        """How many an operand has, if it is split."""
        return 3 if self is Arithmetic.THREE_PARTS else 2


def choose(scores: Scores, extracted: Extracted, narrow_float32: bool) -> tuple[Arithmetic, DType]:
    """The cheapest arithmetic that is accurate enough, and the type of its MMAs.

    f32 leaks into attention, as when P is not cast before `P @ V`. So here one 16-bit operand
    decides the type of a dot. The dots for dQ, dK and dV read the same arrays as those for S, O
    and dP, and follow them.
    """
    deciding = [scores.first, *extracted.output_dots, *filter(None, [scores.gradient])]
    dots = dots_of(scores, extracted)
    for dot in dots:
        dot_nodes.check(dot)
    mixed = [dot for dot in dots if _own_type(dot) is None]
    precision = max((dot.attributes["dot"].precision for dot in mixed), default=Precision.DEFAULT)
    if precision == Precision.OTHER:
        raise Refusal("dot-algorithm", "it asks for an algorithm in a type that kernels lack")
    if precision == Precision.F32:
        _check_room_for_three_parts(extracted)
        return Arithmetic.THREE_PARTS, BF16

    narrows = narrow_float32 and bool(mixed) and precision == Precision.DEFAULT
    half = _shared_half(deciding)
    types = {dtype for dtype in map(_own_type, dots) if dtype is not None}
    if mixed:
        types.add(BF16 if half is None else half)
    if len(types) > 1 and not mixed:
        raise Refusal("mixed-halves", "one of its dots is in bf16 and another in f16")
    if len(types) > 1 or not all(map(dot_nodes.is_wide, mixed)):
        return Arithmetic.TWO_PARTS, BF16
    if narrows:
        return Arithmetic.NARROWED, types.pop()
    has_f32_dot = any(dot_nodes.stored_types(dot) == {F32} for dot in deciding if dot in mixed)
    f16_falls_short = half == F16 and any(dot_nodes.sizes(x).skips_tensor_cores for x in mixed)
    if has_f32_dot or f16_falls_short or (mixed and half is None):
        return Arithmetic.TWO_PARTS, BF16
    return Arithmetic.MIXED, types.pop()


def dots_of(scores: Scores, extracted: Extracted) -> list[Node]:
    """The program's dots that the kernels replace."""
    chained_dots = (x.source for x in extracted.live_outs if x.source in scores.chained_dots)
    return [scores.first, *filter(None, [scores.gradient]), *chained_dots]


def has_f16(dot: Node) -> bool:
    return F16 in (*dot_nodes.stored_types(dot), dot.attributes["dot"].rounds_to)


def _own_type(dot: Node) -> DType | None:
    """The 16-bit type in which XLA multiplies it, if there is one."""
    if quantized.is_direct_or_integer(dot):
        return scaled.widened_type(dot)
    rounds_to: DType | None = dot.attributes["dot"].rounds_to
    stored, *others = dot_nodes.stored_types(dot)
    if rounds_to is None and stored in HALVES and not others:
        return stored
    return rounds_to


def _shared_half(dots: Sequence[Node]) -> DType | None:
    """The 16-bit type of their operands, if there is exactly one."""
    halves = {dtype for dot in dots for dtype in dot_nodes.stored_types(dot)}.intersection(HALVES)
    return halves.pop() if len(halves) == 1 else None


def _check_room_for_three_parts(extracted: Extracted) -> None:
    expression = extracted.expression
    depths = (x.over for x in expression.of_type(Dot).values())
    widths = (x.along for x in expression.of_type(ChainedDot).values())
    if max(map(extent, (*depths, *widths))) > WIDEST_PAIRED_ACCUMULATOR:
        raise Refusal(
            "highest-precision",
            f"at the highest precision, a head dimension over {WIDEST_PAIRED_ACCUMULATOR}"
            " does not fit in an SM",
        )
