"""A skinny matmul's kernels, as the rest of the backend sees them."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator

from xla_ws.emitters.ir.program import Program
from xla_ws.emitters.kernel import BoundKernel
from xla_ws.emitters.parameters import StoredParameters
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.skinny_matmul import program, tiling
from xla_ws.emitters.skinny_matmul.operands import is_decoded
from xla_ws.emitters.skinny_matmul.parameters import SkinnyParameters
from xla_ws.errors import ParameterError, Reason
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import Reduction
from xla_ws.fusion.skinny_matmul.spec import SkinnySpec
from xla_ws.fusion.spec import Fusion
from xla_ws.launch.family import Estimate, KernelFamily, check_accumulators
from xla_ws.launch.host.code import HostCode
from xla_ws.launch.roofline import LAUNCH, SMALL_KERNEL
from xla_ws.launch.skinny_matmul import cost
from xla_ws.launch.skinny_matmul.cost import Counts
from xla_ws.launch.skinny_matmul.host import SkinnyHostCode
from xla_ws.launch.skinny_matmul.key_format import SkinnyFormat
from xla_ws.launch.xla_cost import XlaProfile
from xla_ws.pointwise import OPS
from xla_ws.targets.cards import ALIGNMENT, Card
from xla_ws.targets.mma import MMA_ROWS, WARPGROUP
from xla_ws.utils.integers import ceil_div, round_up

_RING = 192 * 1024
"""The bytes of weights that a CTA keeps in flight."""
_BESIDE_THE_RING = 35 * 1024
_COSTLY = 16
"""The issue slots of an operation that XLA does not repeat in each of its consumers."""
_MOST_STAGES = 16
_MOST_PARTS = 16
_MOST_SUMS = 64
"""The parts of all accumulators that the fix-up can load without spilling."""
_MOST_PADDING = 1.15
"""The terms that a step must decode in all, over those of one that is half as deep."""
_SPARE_REGISTERS = 200
"""What a thread can spend on accumulators and operands without spilling."""


class SkinnyFamily(KernelFamily[SkinnySpec, SkinnyParameters]):
    spec_type = SkinnySpec
    parameter_type = SkinnyParameters
    key_format = SkinnyFormat()

    def emit(self, spec: SkinnySpec, p: SkinnyParameters, sms: int) -> tuple[Program, Arguments]:
        return program.emit(spec, p, sms)

    def obstacle(self, spec: SkinnySpec) -> Reason | None:
        if reason := super().obstacle(spec) or tiling.obstacle(spec):
            return reason
        if not _tiles(spec):
            return Reason("registers", "its accumulators do not fit in registers")
        return None

    def candidates(self, spec: SkinnySpec, card: Card) -> Iterator[SkinnyParameters]:
        for p in _tiles(spec, _ring(card)) or _tiles(spec):
            counts = Counts.of(spec, p)
            stages = min(
                _ring(card) // counts.step_bytes, _MOST_STAGES, counts.steps * counts.waves(card)
            )
            is_specialized = not card.architecture.is_portable
            yield dataclasses.replace(p, stages=max(stages, 2), warp_specialize=is_specialized)

    def splits(self, spec: SkinnySpec, fusion: Fusion, card: Card) -> Iterator[SkinnyParameters]:
        for p in self.candidates(spec, card):
            counts = Counts.of(spec, p)
            fitting = _MOST_SUMS // (counts.panels * counts.lanes)
            most = min(ceil_div(2 * card.sms, counts.items), counts.steps, fitting, _MOST_PARTS)
            yield from (dataclasses.replace(p, split_k=parts) for parts in range(2, most + 1))

    def splits_freely(self, spec: SkinnySpec) -> bool:
        return True

    def neighbours(self, p: SkinnyParameters) -> Iterator[StoredParameters]:
        yield {"stages": max(p.stages // 2, 2)}
        yield {"tile_k": 2 * p.tile_k, "stages": max(p.stages // 2, 2)}
        yield {"tile_k": p.tile_k // 2, "stages": min(2 * p.stages, _MOST_STAGES)}

    def check(self, spec: SkinnySpec, p: SkinnyParameters, given: Collection[str]) -> None:
        if p.tile_m != p.warpgroups * MMA_ROWS:
            name = "warps" if "warps" in given else "tile_m"
            raise ParameterError(name, f"{p.warps} warps take a panel of {p.warps * 16} words")
        if fault := _fault(spec, p):
            raise fault
        counts = Counts.of(spec, p)
        if spec.parts > counts.steps:
            raise ParameterError("split_k", f"its sum has only {counts.steps} steps of {p.tile_k}")
        check_accumulators(p, counts.accumulator_columns, given)

    def seconds(self, spec: SkinnySpec, p: SkinnyParameters, card: Card) -> Estimate:
        return Estimate(cost.seconds(spec, p, card))

    def xla_profile(self, fusion: Fusion) -> XlaProfile:
        """XLA writes out weights that are scaled or shifted, and converts others in its GEMM.

        It has a kernel of its own for a costly input too, such as a rotary embedding's cosines.
        """
        pairs = zip(fusion.spec.dots, fusion.baseline.gemms, strict=True)
        scaled = (x.rhs for x, gemm in pairs if len(x.rhs.sources) > 1 and not gemm.is_a_reduction)
        written = sum(x.bytes + extent(x.index.axes) * x.dtype.itemsize for x in scaled)
        inputs = (x.node.op for x in fusion.copies if not x.is_shared)
        costly = sum(op in OPS and OPS[op].cost >= _COSTLY for op in inputs)
        ramp = cost.XLA_RAMP + costly * SMALL_KERNEL
        return XlaProfile(
            merges_dots=True, ramp=ramp, small_kernel=LAUNCH, rearranged_bytes=written
        )

    def host_code(self, bound: BoundKernel) -> HostCode:
        return SkinnyHostCode(bound)


def _ring(card: Card) -> int:
    return min(_RING, card.shared_memory - _BESIDE_THE_RING)


def _tiles(spec: SkinnySpec, ring: int = _RING) -> list[SkinnyParameters]:
    """For each number of rows, the deepest step that leaves room. With few rows there is one."""
    rows = extent(spec.rows)
    widest = min(max(2 ** (rows - 1).bit_length(), 16), 256)
    heights = (n for n in (widest, widest // 2, widest // 4) if n >= 16)
    decodes = is_decoded(spec.dots[0].rhs, spec)
    found: list[SkinnyParameters] = []
    for warpgroups, tile_n in itertools.product((1, 2) if decodes else (1,), heights):
        tiles = (
            SkinnyParameters(
                warpgroups * MMA_ROWS, tile_n, tile_k, warps=warpgroups * WARPGROUP, piece=16
            )
            for tile_k in (256, 128, 64, 32)
        )
        fitting = (p for p in tiles if not _fault(spec, p) and _is_roomy(spec, p, ring))
        found += itertools.islice(fitting, 1)
    return found


def _is_roomy(spec: SkinnySpec, p: SkinnyParameters, ring: int) -> bool:
    counts = Counts.of(spec, p)
    is_short = counts.panel_bytes <= 256 * p.tile_m and p.tile_k < 2 * max(counts.run, 32)
    padded, by_halves = (round_up(counts.run, n) for n in (p.tile_k, p.tile_k // 2))
    is_short &= p.tile_k <= 64 or padded <= _MOST_PADDING * by_halves
    return is_short and counts.registers <= _SPARE_REGISTERS and 3 * counts.step_bytes <= ring


def _fault(spec: SkinnySpec, p: SkinnyParameters) -> ParameterError | None:
    rows = extent(spec.rows)
    if Expression.of_prologue(spec.activations).of_type(Reduction) and p.tile_n < rows:
        return ParameterError("tile_n", f"its norm needs all {rows} rows in one tile")
    if Counts.of(spec, p).panel_bytes < 2 * ALIGNMENT * p.tile_m:
        return ParameterError("tile_k", f"{p.tile_k} terms are too few bytes of a row of weights")
    return None
