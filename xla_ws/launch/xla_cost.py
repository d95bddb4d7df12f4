"""A roofline for what XLA would run in a fusion's place. Times are in seconds."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xla_ws.fusion.analysis.copies import Copy
from xla_ws.fusion.analysis.xla_baseline import Gemm
from xla_ws.fusion.ir.instructions import Pointwise
from xla_ws.fusion.spec import Fusion
from xla_ws.launch.roofline import (
    ISSUE_SLOTS,
    LAUNCH,
    OPERAND_BYTES,
    SMALL_KERNEL,
    copy_time,
    is_per_element,
    overlapped,
)
from xla_ws.pointwise import ALL_OPS
from xla_ws.targets.cards import ALIGNMENT, Card
from xla_ws.targets.mma import MMA_ROWS

_RAMP = 2.5e-6
"""The ramp of XLA's GEMM, once it has the rows of an MMA and a sum of `_RAMP_TERMS` terms."""
_RAMP_TERMS = 512
_GRADIENT_KERNELS = 5
"""Those that XLA runs between a softmax and the dots of its gradient, or transposes after them."""
_CUBLAS_OVERHEAD = 1.06
_STRADDLING_OVERHEAD = 1.18
_UNALIGNED_OVERHEAD = 2.1
_TRANSPOSING_OVERHEAD = 1.25
_TRANSPOSING_TILE = 128 * 128
_PROLOGUE_OVERHEAD = 1.3
"""Over cuBLAS, for XLA's own GEMM when it computes an operand on the way."""
_FP8_RATE = 2
_PROMOTING_OVERHEAD = 1.15
_BYTE_TRANSPOSE_OVERHEAD = 2
"""Over the time of its traffic, for XLA's transpose of an array in 8 bits."""


@dataclass(frozen=True, kw_only=True)
class XlaProfile:
    """How XLA's version of a fusion departs from a GEMM for each dot and one loop fusion."""

    merges_dots: bool = False
    """The dots share an operand, and XLA runs them as one GEMM."""
    is_softmax_gradient: bool = False
    slowdown: float = 1
    """That of its MMAs, against cuBLAS's."""
    further_launches: int = 0
    ramp: float | None = None
    """It replaces the ramp of the slowest GEMM."""
    small_kernel: float = SMALL_KERNEL
    """The time of each of the baseline's further kernels."""
    rearranged_bytes: float = 0
    """What the operands cost beyond being read once."""
    read_overhead: float = 0
    """The part of those that XLA pays for each byte of an operand, whatever its layout."""
    has_serial_epilogue: bool = False
    """The epilogue takes several kernels. Memory bounds some of them, and arithmetic the others."""
    extra_slots: int = 0
    """Issue slots for each element, beyond those of the expression's pointwise operations."""
    is_lower_bound_in_tf32: bool = False
    """If XLA multiplies in TF32, the estimate leaves out the kernels that widen its operands."""


class Change(NamedTuple):
    seconds: float
    bytes: int


def xla_time(fusion: Fusion, profile: XlaProfile, card: Card) -> float:
    gemms = sum(gemm_time(gemm, card, profile.slowdown) for gemm in fusion.baseline.gemms)
    gemms += profile.rearranged_bytes / card.bandwidth
    fixed = _launches(fusion, profile) * LAUNCH + _ramp(fusion, profile)
    fixed += fusion.baseline.further_kernels * profile.small_kernel
    epilogue = _epilogue_time(fusion, profile, card)
    return fixed + gemms + epilogue + from_sources(fusion, profile, card).seconds


def _launches(fusion: Fusion, profile: XlaProfile) -> int:
    """All but that of the epilogue."""
    baseline = fusion.baseline
    own_gemms = 1 if profile.merges_dots else len(baseline.gemms)
    launches = 0 if baseline.joins_a_gemm else own_gemms
    if profile.is_softmax_gradient and baseline.epilogue_bytes:
        launches += _GRADIENT_KERNELS
    return launches + profile.further_launches


def _ramp(fusion: Fusion, profile: XlaProfile) -> float:
    if profile.ramp is not None:
        return profile.ramp
    if fusion.baseline.joins_a_gemm:
        return 0
    return max(map(_gemm_ramp, fusion.baseline.gemms), default=0)


def _epilogue_time(fusion: Fusion, profile: XlaProfile, card: Card) -> float:
    spec, expression = fusion.spec, fusion.spec.expression
    transposing = (_BYTE_TRANSPOSE_OVERHEAD - 1) * 2 * fusion.baseline.transposed_bytes
    moving = (fusion.baseline.epilogue_bytes + transposing) / card.bandwidth
    if not fusion.baseline.epilogue_is_a_kernel:
        return moving
    slots = profile.extra_slots + sum(
        ALL_OPS[operation.op].cost
        for i, operation in expression.of_type(Pointwise).items()
        if is_per_element(spec, expression, i)
    )
    computing = slots * (spec.size / (ISSUE_SLOTS * card.sms * card.clock))
    if profile.has_serial_epilogue:
        return LAUNCH + moving + computing
    return LAUNCH + max(moving, computing)


def from_sources(fusion: Fusion, profile: XlaProfile, card: Card) -> Change:
    """What XLA's version gains or loses by starting from the sources of the fusion's copies.

    For the operands its autotuner takes the faster of its own GEMM, and a copy before cuBLAS.
    """
    operands = [copy for copy in fusion.copies if copy.operand_bytes]
    others = (copy for copy in fusion.copies if not copy.operand_bytes)
    spared = sum(_spared_bytes(copy, copy.read_bytes) for copy in others)
    best = Change(0, 0)
    if operands:
        best = min(_with_prologues(fusion, operands, profile, card), _with_copies(operands, card))
    return Change(best.seconds - spared / card.bandwidth, best.bytes - spared)


def _with_copies(operands: Sequence[Copy], card: Card) -> Change:
    """XLA would copy only the part that it reads."""
    parts = [(x, x.read_bytes / x.node.bytes) for x in operands if not x.is_shared]
    return Change(
        sum(copy_time(copy, card) * part for copy, part in parts),
        sum(int(copy.traffic * part) for copy, part in parts),
    )


def _with_prologues(
    fusion: Fusion, operands: Sequence[Copy], profile: XlaProfile, card: Card
) -> Change:
    """If every operand is dequantized from fp8, cuBLAS can multiply in that type."""
    gemms, loads = fusion.baseline.gemms, fusion.whole.expression.operands
    in_fp8 = {copy.node for copy in operands if copy.is_of_fp8}
    is_fp8 = all(fusion.inputs[load.input] in in_fp8 for load in loads)
    slowdown = 1 / _FP8_RATE if is_fp8 else _PROLOGUE_OVERHEAD
    total = sum(gemm.bytes for gemm in gemms)
    spared = min(sum(_spared_bytes(copy, copy.operand_bytes) for copy in operands), total)
    seconds = 0.0
    for gemm in gemms:
        lighter = dataclasses.replace(gemm, bytes=gemm.bytes * (total - spared) // total)
        seconds += gemm_time(lighter, card, slowdown) - gemm_time(gemm, card)
    unread = sum(_spared_bytes(copy, copy.read_bytes) for copy in operands)
    return Change(seconds - profile.read_overhead * unread / card.bandwidth, -spared)


def _spared_bytes(copy: Copy, read: int) -> int:
    """What reading a copy's sources saves, against `read` of its own bytes. It can be negative."""
    return read - read * copy.source_bytes // copy.node.bytes


def gemm_time(gemm: Gemm, card: Card, slowdown: float = 1) -> float:
    """XLA has tiles of every size and can split the sum, so assume that it fills the card."""
    passes: float = 2 if gemm.is_wide else 1  # TF32 has half the rate.
    if gemm.is_8_bit:
        passes = (_PROMOTING_OVERHEAD if gemm.is_promoted else 1) / _FP8_RATE
    elif gemm.is_full_f32:
        passes = card.fmas / card.architecture.f32_fmas
    elif gemm.is_wide and not gemm.has_k_major_operand and card.is_timed:
        slowdown *= _transposing_overhead(gemm, card)
    cycles = slowdown * gemm.groups * math.prod(gemm.sizes) * passes / (card.fmas * card.sms)
    # What cuBLAS loses on awkward operands is known only where it has been timed.
    overhead = _overhead(gemm) if card.is_timed else _CUBLAS_OVERHEAD
    running = overlapped(overhead * cycles / card.clock, gemm.bytes / card.bandwidth)
    copied = gemm.unaligned_bytes + _BYTE_TRANSPOSE_OVERHEAD * gemm.transposed_bytes
    return running + 2 * copied / card.bandwidth


def _transposing_overhead(gemm: Gemm, card: Card) -> float:
    """cuBLAS has only large tiles for this, and seldom splits the sum to fill a wave with them."""
    batch, m, n, _ = gemm.sizes
    waves = batch * m * n / _TRANSPOSING_TILE / card.sms
    return max(min(math.ceil(waves) / waves, 2), _TRANSPOSING_OVERHEAD)


def _gemm_ramp(gemm: Gemm) -> float:
    """Only a sum of unaligned length slows the first steps: a small result needs no padding."""
    _, m, n, k = gemm.sizes
    if k * OPERAND_BYTES % ALIGNMENT == 0:
        gemm = dataclasses.replace(gemm, unaligned_bytes=0)
    return _overhead(gemm) * _RAMP * min(m / MMA_ROWS, n / MMA_ROWS, 1) * min(k / _RAMP_TERMS, 1)


def _overhead(gemm: Gemm) -> float:
    if gemm.unaligned_bytes:
        return _UNALIGNED_OVERHEAD
    return _STRADDLING_OVERHEAD if gemm.straddles else _CUBLAS_OVERHEAD
