"""The family of attention's forward pass."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator

from xla_ws.emitters import registers
from xla_ws.emitters.attention import cache, forward
from xla_ws.emitters.attention.parameters import ForwardParameters
from xla_ws.emitters.attention.tiling import depth as depth_of
from xla_ws.emitters.attention.tiling import padded
from xla_ws.emitters.ir.program import Program
from xla_ws.emitters.kernel import BoundKernel
from xla_ws.emitters.parameters import StoredParameters
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.errors import ParameterError, Reason
from xla_ws.fusion import split
from xla_ws.fusion.attention.spec import AttentionSpec
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import Load
from xla_ws.fusion.spec import Fusion
from xla_ws.launch import roofline
from xla_ws.launch.attention import common, cost, host, portable
from xla_ws.launch.attention.guards.forward import ForwardGuard
from xla_ws.launch.attention.key_format import ForwardFormat
from xla_ws.launch.attention.tiling import tiling_of
from xla_ws.launch.family import SHORTEST_PART, Estimate, KernelFamily, Margin, check_accumulators
from xla_ws.launch.host.code import HostCode
from xla_ws.launch.scaled.guard import RangeGuard
from xla_ws.launch.xla_cost import XlaProfile
from xla_ws.targets.cards import Card
from xla_ws.targets.limits import MAX_HEAD_DIMENSION
from xla_ws.targets.mma import MMA_ROWS

_LONG_MMA = 128
"""A head dimension from which the MMAs set the pace, so that it pays to keep them fed."""
_RAMP = 4e-6
"""From the launch to the first MMA and from the last to the end, in our kernel or in XLA's."""
_DECODING_RAMP = 0.5e-6
"""Ours, with one tile of queries and a few blocks of keys."""
_DECODING_MARGIN = Margin(0.05, 0.5e-6)
_LIGHT_SLOTS = 12
"""The issue slots of a score with little but a scale and a mask, which needs few registers."""
_MOST_STAGES = 8
_BARRIERS = 4096
_MASKED_INSTRUCTIONS = 54
"""For one score: a first step, a loop with the mask, one without, and the final division."""
_UNFILLED = 0.25
"""The share of a cache that its lengths are taken to hide. Over a generation it is up to half."""
_BY_HEADS = 0.35
"""What XLA loses, at the least, on reading an operand a head at a time."""
_TRANSPOSED = 2.3
"""The same where it transposes the operand first, which reads and writes it once more."""


class ForwardFamily(KernelFamily[AttentionSpec, ForwardParameters]):
    spec_type = AttentionSpec
    parameter_type = ForwardParameters
    key_format = ForwardFormat()
    size_names = "batch", "m", "n", "k", "v"

    def emit(
        self, spec: AttentionSpec, p: ForwardParameters, sms: int
    ) -> tuple[Program, Arguments]:
        return forward.emit(spec, p, sms)

    def obstacle(self, spec: AttentionSpec) -> Reason | None:
        return super().obstacle(spec) or cache.obstacle(spec)

    def margin_for(self, spec: AttentionSpec) -> Margin:
        return (
            _DECODING_MARGIN
            if spec.is_decoding and not host.needs_a_block_map(spec)
            else self.margin
        )

    def candidates(self, spec: AttentionSpec, card: Card) -> Iterator[ForwardParameters]:
        if card.architecture.is_portable:
            return portable.forward_tiles(spec, card, _slots_per_score(spec) <= _LIGHT_SLOTS)
        return self._hopper_tiles(spec, card)

    def _hopper_tiles(self, spec: AttentionSpec, card: Card) -> Iterator[ForwardParameters]:
        """A thread holds the output, a tile of scores, and the last probabilities in 16 bits.

        Beside the widest output, there are no registers left for a loop over tiles.
        """
        depth, width = padded(spec.contracted), padded(spec.features)
        is_light = width <= 128 and _slots_per_score(spec) <= _LIGHT_SLOTS
        is_cramped = not is_light or (_splits_probabilities(spec) and width > 64)
        query_columns = depth * spec.dots[0].lhs.parts
        has_room_for_stages = max(depth, width) < _LONG_MMA and not roofline.tile_loads(spec)
        for consumers, tile_n in itertools.product((2, 1), (128, 64, 32)):
            if (is_cramped and tile_n > 64) or (consumers > 1 and _needs_one_consumer(spec)):
                continue
            if (
                any(x.is_computed for x in spec.cache)
                and tile_n * max(depth, width) > common.MOST_DECODED
            ):
                continue
            resident = is_light and query_columns <= 128 and not _needs_one_consumer(spec)
            if spec.arithmetic.splits_all:
                spare = _spare_columns(spec, tile_n)
                if spare < 0:
                    continue
                resident = is_light and query_columns // 2 <= spare
            tile_m, stages = consumers * MMA_ROWS, 4 if has_room_for_stages else 2
            if spec.is_decoding and consumers == 1:
                stages = min(_room_for_the_cache(spec, tile_n, card), _MOST_STAGES)
                if stages < (2 if tile_n == 32 else 3):
                    continue
            yield ForwardParameters(
                tile_m,
                tile_n,
                tile_k=depth,
                stages=stages,
                consumers=consumers,
                piece=min(tile_n, width, 64),
                band=common.band_of_heads(spec, tile_m, card),
                persistent=width <= 128,
                alternate=depth >= _LONG_MMA,
                resident=resident,
            )

    def splits(
        self, spec: AttentionSpec, fusion: Fusion, card: Card
    ) -> Iterator[ForwardParameters]:
        for p in self.candidates(spec, card):
            sms_per_tile = card.sms // tiling_of(spec).tiles(p.tile_m)
            most = min(sms_per_tile, extent(spec.columns) // SHORTEST_PART)
            for parts in (most, most // 2):
                if parts > 1 and split.allows(fusion, parts):
                    yield dataclasses.replace(p, split_k=parts)

    def splits_freely(self, spec: AttentionSpec) -> bool:
        return True

    def neighbours(self, p: ForwardParameters) -> Iterator[StoredParameters]:
        yield common.other_depth(p)
        yield {"resident": not p.resident}
        yield from common.other_schedules(p)

    def check(self, spec: AttentionSpec, p: ForwardParameters, given: Collection[str]) -> None:
        common.check_depth(spec, p)
        if p.consumers > 1 and _needs_one_consumer(spec):
            raise ParameterError("consumers", "a lone consumer decodes this cache")
        width = padded(spec.features)
        if p.piece > width:
            message = f"a piece of {p.piece} is wider than its {width} features"
            raise ParameterError("piece", message)
        columns = common.accumulator_columns(spec, p)
        if p.resident:  # Two 16-bit queries share a register.
            check_accumulators(p, columns + p.tile_k // 2, given, suspects=["resident"])
        else:
            check_accumulators(p, columns, given)

    def seconds(self, spec: AttentionSpec, p: ForwardParameters, card: Card) -> Estimate:
        ramp = _DECODING_RAMP if spec.is_decoding else _RAMP
        running = cost.running_time(spec, p, card, ramp, _slots_per_score(spec))
        if spec.parts:
            running += roofline.FIXUP if spec.merge else roofline.SOFTMAX_MERGE
        if cost.masks_each_score(spec):
            fetching = roofline.fetch_time(_MASKED_INSTRUCTIONS, p)
            handicap = 0 if cost.fills_the_card(spec, card) else fetching
            return Estimate(running, fetching, cost.skipped_share(spec, card), handicap)
        # Any mask is on the keys alone, as the lengths of a cache are.
        return Estimate(running, skipped_share=_UNFILLED if host.has_run_time_mask(spec) else 0)

    def xla_profile(self, fusion: Fusion) -> XlaProfile:
        operands = fusion.spec.expression.operands
        rearranged = sum(
            load.bytes * (_TRANSPOSED if _xla_transposes(fusion, load) else _BY_HEADS)
            for load in operands
        )
        return XlaProfile(
            ramp=_RAMP,
            rearranged_bytes=rearranged,
            read_overhead=_BY_HEADS,
            is_lower_bound_in_tf32=True,
        )

    def host_code(self, bound: BoundKernel) -> HostCode:
        return host.AttentionHostCode(bound)

    def range_guard(self, bound: BoundKernel) -> RangeGuard:
        return ForwardGuard(bound)


def _needs_one_consumer(spec: AttentionSpec) -> bool:
    return any(x.is_computed for x in spec.cache) or extent(spec.contracted) > MAX_HEAD_DIMENSION


def _room_for_the_cache(spec: AttentionSpec, tile_n: int, card: Card) -> int:
    """How many blocks of keys and values fit in shared memory, beside the other buffers."""
    keys, values = depth_of(spec.contracted), padded(spec.features)
    stored = (
        width * (load.stored_itemsize if load.is_computed else 2)
        for load, width in zip(spec.cache, (keys, values), strict=True)
    )
    decoded = keys if spec.cache[0].is_computed else 0
    others = 2 * (MMA_ROWS * (keys + 2 * min(values, 64)) + tile_n * (decoded + values))
    return int((card.shared_memory - _BARRIERS - others) // (tile_n * sum(stored)))


def _slots_per_score(spec: AttentionSpec) -> int:
    return roofline.issue_slots(spec, spec.expression) + roofline.SLOTS_TO_MOVE


def _spare_columns(spec: AttentionSpec, tile_n: int) -> int:
    """The columns of f32 for which a consumer still has registers, beside its tiles in parts."""
    outputs = padded(spec.features) * (2 if forward.adds_by_threads(spec) else 1)
    parts = spec.chained_dot.tile_parts(spec.operand_type) if spec.chained_dot else 0
    room = registers.columns_within(registers.TILES_BESIDE_MODERATE_ARITHMETIC, MMA_ROWS, 1)
    unrounded = max(parts - 1, 1)  # The scores, and with three parts what the first has lost.
    return room - outputs - unrounded * tile_n - parts * tile_n // 2


def _splits_probabilities(spec: AttentionSpec) -> bool:
    """Whether they go into the second dot in several parts."""
    dot = spec.chained_dot
    return dot is not None and dot.tile_parts(spec.operand_type) > 1


def _xla_transposes(fusion: Fusion, operand: Load) -> bool:
    """A GEMM has one batch stride, so XLA transposes a sequence that lies between batch and heads.

    A dot of one row is a reduction, which reads in place, and a copy that XLA has to make anyway
    can transpose on the way.
    """
    are_gemms = all(min(gemm.sizes[1:3]) > 1 for gemm in fusion.baseline.gemms)
    is_copied = any(copy.node is fusion.inputs[operand.input] for copy in fusion.copies)
    runs = itertools.groupby(operand.index.nesting, key=lambda axis: axis in fusion.spec.batch)
    batch_strides = sum(is_batch for is_batch, _ in runs)
    return are_gemms and batch_strides > 1 and not is_copied
