"""A roofline for what XLA would run in a fusion's place. Times are in seconds."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from xla_ws.emitters.parameters import MMA_ROWS
from xla_ws.fusion.analysis.copies import Copy
from xla_ws.fusion.analysis.xla_baseline import Gemm
from xla_ws.fusion.attention.backward import AttentionBackwardSpec
from xla_ws.fusion.attention.forward import AttentionSpec
from xla_ws.fusion.cross_entropy.matcher import CrossEntropySpec
from xla_ws.fusion.ir.instructions import (
    Load,
    Operation,
    Probability,
)
from xla_ws.fusion.matmul.matcher import MatmulSpec
from xla_ws.fusion.spec import Fusion
from xla_ws.fusion.wrappers import ChunkLoop
from xla_ws.launch.roofline import (
    ISSUE_SLOTS,
    LAUNCH,
    OPERAND_BYTES,
    SOFTMAX_RAMP,
    copy_time,
    is_per_element,
    overlapped,
)
from xla_ws.pointwise import ALL_OPS
from xla_ws.targets.cards import ALIGNMENT, Card

_XLA_RAMP = 2.5e-6
"""The ramp of XLA's GEMM, once it has the rows of an MMA and a sum of `_XLA_SUM` terms."""
_XLA_SUM = 512
_XLA_GRADIENT_KERNELS = 5
"""Those that XLA runs between a softmax and the dots of its gradient, or transposes after them."""
_CUBLAS_OVERHEAD = 1.06
_STRADDLING_OVERHEAD = 1.18
_UNALIGNED_OVERHEAD = 2.1
_PROLOGUE_OVERHEAD = 1.3
"""Over cuBLAS, for XLA's own GEMM when it computes an operand on the way."""
_FP8_RATE = 2
_BY_HEADS = 0.35
"""What XLA loses, at the least, on reading attention's operands a head at a time."""
_TRANSPOSED = 2.3
"""The same where it transposes an operand first, which reads and writes it once more."""


def xla_time(fusion: Fusion, card: Card) -> float:
    baseline, spec = fusion.baseline, fusion.spec
    # XLA merges a matmul's dots, which share an operand.
    launches = 1 if spec.kind == MatmulSpec.kind else len(baseline.gemms)
    gemms = sum(gemm_time(gemm, card) for gemm in baseline.gemms)
    ramp = max(map(_gemm_ramp, baseline.gemms), default=0)
    if baseline.joins_a_gemm:
        launches, ramp = 0, 0
    if isinstance(spec, AttentionSpec):
        ramp = SOFTMAX_RAMP
        gemms += _rearranged_bytes(fusion) / card.bandwidth
    is_gradient = isinstance(spec, AttentionBackwardSpec) or isinstance(fusion.wrapper, ChunkLoop)
    if is_gradient and baseline.epilogue_bytes:
        launches += _XLA_GRADIENT_KERNELS
    epilogue = _xla_epilogue_time(fusion, card)
    return launches * LAUNCH + ramp + gemms + epilogue + from_sources(fusion, card).seconds


def _xla_epilogue_time(fusion: Fusion, card: Card) -> float:
    spec, expression = fusion.spec, fusion.spec.expression
    moving = fusion.baseline.epilogue_bytes / card.bandwidth
    if not fusion.baseline.epilogue_is_a_kernel:
        return moving
    steps = expression.of_type(Operation)
    slots = sum(ALL_OPS[steps[i].op].cost for i in steps if is_per_element(spec, expression, i))
    slot = spec.size / (ISSUE_SLOTS * card.sms * card.clock)
    if not isinstance(spec, CrossEntropySpec):
        return LAUNCH + max(moving, slots * slot)
    # A loss takes several kernels, and memory bounds some of them and arithmetic the others.
    slots += len(expression.of_type(Probability)) * ALL_OPS["exponential"].cost
    return LAUNCH + moving + slots * slot


def _rearranged_bytes(fusion: Fusion) -> float:
    """What attention's operands cost XLA, beyond reading them once.

    A GEMM has one batch stride, so XLA transposes an operand whose sequence lies between its batch
    and its heads. A dot of one row is a reduction, which reads in place, and a copy that XLA has
    to make anyway can transpose on the way.
    """
    spec = fusion.spec
    are_gemms = all(min(gemm.sizes[1:3]) > 1 for gemm in fusion.baseline.gemms)
    copied = {copy.node for copy in fusion.copies}

    def is_transposed(load: Load) -> bool:
        runs = itertools.groupby(load.index.nesting, key=lambda axis: axis in spec.batch)
        strides = sum(is_batch for is_batch, _ in runs)
        return are_gemms and strides > 1 and fusion.inputs[load.input] not in copied

    loads = spec.expression.operands
    return sum(x.bytes * (_TRANSPOSED if is_transposed(x) else _BY_HEADS) for x in loads)


class Change(NamedTuple):
    seconds: float
    bytes: int


def from_sources(fusion: Fusion, card: Card) -> Change:
    """What XLA's version gains or loses by starting from the sources of the fusion's copies.

    For the operands its autotuner takes the faster of its own GEMM, and a copy before cuBLAS.
    """
    operands = [copy for copy in fusion.copies if copy.operand_bytes]
    others = (copy for copy in fusion.copies if not copy.operand_bytes)
    spared = sum(_spared_bytes(copy, copy.read_bytes) for copy in others)
    best = Change(0, 0)
    if operands:
        best = min(_with_prologues(fusion, operands, card), _with_copies(operands, card))
    return Change(best.seconds - spared / card.bandwidth, best.bytes - spared)


def _with_copies(operands: Sequence[Copy], card: Card) -> Change:
    """XLA would copy only the part that it reads."""
    parts = [(x, x.read_bytes / x.node.bytes) for x in operands if not x.is_shared]
    return Change(
        sum(copy_time(copy, card) * part for copy, part in parts),
        sum(int(copy.traffic * part) for copy, part in parts),
    )


def _with_prologues(fusion: Fusion, operands: Sequence[Copy], card: Card) -> Change:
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
    if isinstance(fusion.spec, AttentionSpec):
        by_heads = sum(_spared_bytes(copy, copy.read_bytes) for copy in operands)
        seconds -= _BY_HEADS * by_heads / card.bandwidth
    return Change(seconds, -spared)


def _spared_bytes(copy: Copy, read: int) -> int:
    """By reading a copy's sources in place of `read` of its bytes. It can be negative."""
    return read - read * copy.source_bytes // copy.node.bytes


def gemm_time(gemm: Gemm, card: Card, slowdown: float = 1) -> float:
    """XLA has tiles of every size and can split the sum, so assume that it fills the card."""
    rate = card.fmas * card.sms
    cycles = slowdown * math.prod(gemm.sizes) * (1 + gemm.is_wide) / rate
    running = overlapped(_overhead(gemm) * cycles / card.clock, gemm.bytes / card.bandwidth)
    return running + 2 * gemm.unaligned_bytes / card.bandwidth


def _gemm_ramp(gemm: Gemm) -> float:
    """Only a sum of unaligned length slows the first steps: a small result needs no padding."""
    _, m, n, k = gemm.sizes
    if k * OPERAND_BYTES % ALIGNMENT == 0:
        gemm = dataclasses.replace(gemm, unaligned_bytes=0)
    return _overhead(gemm) * _XLA_RAMP * min(m / MMA_ROWS, n / MMA_ROWS, 1) * min(k / _XLA_SUM, 1)


def _overhead(gemm: Gemm) -> float:
    if gemm.unaligned_bytes:
        return _UNALIGNED_OVERHEAD
    return _STRADDLING_OVERHEAD if gemm.straddles else _CUBLAS_OVERHEAD
