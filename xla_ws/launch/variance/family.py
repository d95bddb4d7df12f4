"""The kernel of a variance, which is a matmul's with no main loop."""

from collections.abc import Iterator

from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.tiling import Counts, tiling_of
from xla_ws.emitters.parts import placement
from xla_ws.errors import Reason
from xla_ws.fusion.matmul.spec import MatmulSpec
from xla_ws.fusion.spec import Fusion
from xla_ws.fusion.variance.spec import VarianceSpec
from xla_ws.launch import roofline
from xla_ws.launch.family import Estimate
from xla_ws.launch.matmul.family import MatmulFamily
from xla_ws.launch.xla_cost import XlaProfile
from xla_ws.targets.cards import Card
from xla_ws.targets.limits import WIDEST_TILE
from xla_ws.targets.mma import MMA_ROWS
from xla_ws.utils.integers import ceil_div

_BYTES_IN_FLIGHT = 2**17
_ELEMENTS_A_CYCLE = {1: 10, 2: 16}
"""What an SM gets through, by its number of consumers."""
_MERGING_KERNELS = 2


class VarianceFamily(MatmulFamily):
    spec_type = VarianceSpec

    def obstacle(self, spec: MatmulSpec) -> Reason | None:
        (load,), tiling = spec.expression.loads, tiling_of(spec)
        if placement.in_place(load.index, load.dtype, tiling.m, tiling.n) is None:
            return Reason("input-copies", "a kernel cannot read its array in place")
        return super().obstacle(spec)

    def candidates(self, spec: MatmulSpec, card: Card) -> Iterator[MatmulParameters]:
        (load,), piece = spec.expression.loads, WIDEST_TILE // 2
        for consumers in _ELEMENTS_A_CYCLE:
            rows = consumers * MMA_ROWS
            slots = _BYTES_IN_FLIGHT // (rows * piece * load.dtype.itemsize)
            yield MatmulParameters(
                rows, WIDEST_TILE, consumers=consumers, piece=piece, operand_stages=slots
            )

    def splits(self, spec: MatmulSpec, fusion: Fusion, card: Card) -> Iterator[MatmulParameters]:
        return iter(())

    def seconds(self, spec: MatmulSpec, p: MatmulParameters, card: Card) -> Estimate:
        waves = ceil_div(Counts.of(tiling_of(spec), p).tiles, card.sms)
        cycles = waves * p.tile_m * p.tile_n / _ELEMENTS_A_CYCLE[p.consumers]
        fixed = roofline.LAUNCH + roofline.RAMP + _MERGING_KERNELS * roofline.SMALL_KERNEL
        return Estimate(fixed + roofline.busy_time(spec, cycles, card))

    def xla_profile(self, fusion: Fusion) -> XlaProfile:
        return XlaProfile()
