"""The family of attention's backward pass."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator

from xla_ws.emitters import registers
from xla_ws.emitters.attention import backward
from xla_ws.emitters.attention.parameters import AttentionParameters
from xla_ws.emitters.attention.tiling import padded
from xla_ws.emitters.ir.program import Program
from xla_ws.emitters.kernel import BoundKernel
from xla_ws.emitters.parameters import StoredParameters
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.fusion.attention.spec import AttentionBackwardSpec
from xla_ws.fusion.ir.instructions import ChainedDot, Dot
from xla_ws.fusion.spec import Fusion
from xla_ws.launch import portable, roofline
from xla_ws.launch.attention import common, cost, host
from xla_ws.launch.attention.guards.backward import BackwardGuard
from xla_ws.launch.attention.key_format import BackwardFormat
from xla_ws.launch.family import Estimate, KernelFamily, Margin, check_accumulators
from xla_ws.launch.host.code import HostCode
from xla_ws.launch.scaled.guard import RangeGuard
from xla_ws.launch.xla_cost import XlaProfile
from xla_ws.targets.cards import Card
from xla_ws.targets.mma import MMA_ROWS

_STAGES = 2
_VECTOR_BYTES = 32
"""For each query of a step, the slots of its row max, its row term and the like."""
_MASKED_INSTRUCTIONS = 40
"""For one score: a loop with the mask, and one without."""
_SCORES_PAST_L2 = 2**24
_MARGIN_PAST_L2 = Margin(0.03, 2e-6)
"""With so many scores XLA's passes over them go to memory, and its estimate is on the low side."""


class BackwardFamily(KernelFamily[AttentionBackwardSpec, AttentionParameters]):
    spec_type = AttentionBackwardSpec
    parameter_type = AttentionParameters
    key_format = BackwardFormat()

    def emit(
        self, spec: AttentionBackwardSpec, p: AttentionParameters, sms: int
    ) -> tuple[Program, Arguments]:
        return backward.emit(spec, p, sms)

    def margin_for(self, spec: AttentionBackwardSpec) -> Margin:
        return _MARGIN_PAST_L2 if spec.size >= _SCORES_PAST_L2 else self.margin

    def candidates(self, spec: AttentionBackwardSpec, card: Card) -> Iterator[AttentionParameters]:
        if card.architecture.is_portable:
            return self._portable_tiles(spec, card)
        return self._hopper_tiles(spec, card)

    def _portable_tiles(
        self, spec: AttentionBackwardSpec, card: Card
    ) -> Iterator[AttentionParameters]:
        """If none fits, it gives the smallest for the passes to cut down."""
        tiles = itertools.product(portable.ROWS_AND_WARPS, (128, 64, 32, 16))
        every = [
            dataclasses.replace(
                _with_tile(spec, tile_m, tile_n, card), warps=warps, warp_specialize=False
            )
            for (tile_m, warps), tile_n in tiles
        ]
        shared = [p for p in every if _consumers_can_share(spec, p)]
        held = [p for p in shared if _has_registers(spec, p)]
        size = functools.partial(_portable_shared_memory, spec)
        return iter(portable.fitting(held, size, card) or shared[-1:])

    def _hopper_tiles(
        self, spec: AttentionBackwardSpec, card: Card
    ) -> Iterator[AttentionParameters]:
        for consumers, tile_n in itertools.product((2, 1), (128, 64, 32)):
            tile_m = consumers * MMA_ROWS
            p = dataclasses.replace(_with_tile(spec, tile_m, tile_n, card), consumers=consumers)
            is_last_resort = consumers * tile_n <= (32 if spec.arithmetic.splits_all else 64)
            if (is_last_resort or _fits(spec, p, card)) and _consumers_can_share(spec, p):
                yield p

    def neighbours(self, p: AttentionParameters) -> Iterator[StoredParameters]:
        yield common.other_depth(p)
        yield from common.other_schedules(p)

    def check(
        self, spec: AttentionBackwardSpec, p: AttentionParameters, given: Collection[str]
    ) -> None:
        common.check_depth(spec, p)
        check_accumulators(p, common.accumulator_columns(spec, p), given)

    def seconds(self, spec: AttentionBackwardSpec, p: AttentionParameters, card: Card) -> Estimate:
        running = cost.running_time(spec, p, card, roofline.RAMP, _slots_per_score(spec))
        if not cost.masks_each_score(spec):
            return Estimate(running)
        fetching = roofline.fetch_time(_MASKED_INSTRUCTIONS, p)
        handicap = 0 if cost.fills_the_card(spec, card) else fetching
        return Estimate(running, skipped_share=cost.skipped_share(spec, card), handicap=handicap)

    def xla_profile(self, fusion: Fusion) -> XlaProfile:
        return XlaProfile(is_softmax_gradient=True)

    def host_code(self, bound: BoundKernel) -> HostCode:
        return host.BackwardHostCode(bound)

    def range_guard(self, bound: BoundKernel) -> RangeGuard:
        return BackwardGuard(bound)


def _widths(spec: AttentionBackwardSpec, over_rows: bool) -> list[int]:
    """Those of the chained dots that sum over the rows, as dQ does, or else of the others."""
    dots = spec.expression.of_type(ChainedDot).values()
    return [padded(dot.along) for dot in dots if bool(set(dot.over) & set(spec.rows)) == over_rows]


def _with_tile(
    spec: AttentionBackwardSpec, tile_m: int, tile_n: int, card: Card
) -> AttentionParameters:
    """What follows from the tile on every card."""
    return AttentionParameters(
        tile_m,
        tile_n,
        tile_k=padded(spec.contracted),
        stages=_STAGES,
        piece=min(tile_n, 64),
        band=common.band_of_heads(spec, tile_m, card),
        persistent=False,
    )


def _fits(spec: AttentionBackwardSpec, p: AttentionParameters, card: Card) -> bool:
    return _has_registers(spec, p) and _operand_bytes(spec, p) < 0.9 * card.shared_memory


def _has_registers(spec: AttentionBackwardSpec, p: AttentionParameters) -> bool:
    """A thread holds the sums over the columns, and a tile of each dot.

    If all operands are split, it holds the parts of those tiles, and its share of dQ beside them.
    """
    columns = sum(_widths(spec, over_rows=False))
    if spec.arithmetic.splits_all:
        columns += len(spec.dots) * p.tile_n * spec.arithmetic.parts // 2
        columns += sum(_widths(spec, over_rows=True)) * p.tile_n // p.tile_m
    else:
        columns += len(spec.dots) * p.tile_n
    held = registers.for_tile(p.tile_m, columns, p.warpgroups)
    return held <= registers.TILES_BESIDE_MODERATE_ARITHMETIC


def _operand_bytes(spec: AttentionBackwardSpec, p: AttentionParameters) -> int:
    def parts(dot: Dot) -> int:
        return max(dot.lhs.parts, dot.rhs.parts) if spec.arithmetic.splits_all else 1

    depth = sum(padded(dot.over) * parts(dot) for dot in spec.dots)
    return roofline.OPERAND_BYTES * depth * (p.tile_m + p.stages * p.tile_n)


def _portable_shared_memory(spec: AttentionBackwardSpec, p: AttentionParameters) -> int:
    """Its operands, and the tiles that it exchanges or loads."""
    per_score = p.stages * sum(x.dtype.itemsize for x in roofline.tile_loads(spec))
    per_score += roofline.OPERAND_BYTES * len(_widths(spec, over_rows=True))
    return _operand_bytes(spec, p) + per_score * p.tile_m * p.tile_n + _VECTOR_BYTES * p.tile_n


def _consumers_can_share(spec: AttentionBackwardSpec, p: AttentionParameters) -> bool:
    """A sum over the rows must have a side that gives each warpgroup the rows of an MMA."""
    least = MMA_ROWS * p.warpgroups
    return all(max(p.tile_n, width) >= least for width in _widths(spec, over_rows=True))


def _slots_per_score(spec: AttentionBackwardSpec) -> int:
    """Those of the loop with the mask, which computes the first half of the results."""
    expression = backward.arithmetic(spec).expression
    masked = expression.upstream(expression.results[: len(expression.results) // 2])
    ids = (i for i in masked if roofline.is_per_element(spec, expression, i))
    return sum(roofline.instruction_slots(expression, i) for i in ids) + roofline.SLOTS_TO_MOVE
