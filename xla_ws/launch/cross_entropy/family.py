"""Cross-entropy's kernels, which are tiled and priced as matmuls with reductions."""

import dataclasses
from collections.abc import Iterator

from xla_ws.emitters.cross_entropy import program
from xla_ws.emitters.ir.program import Program
from xla_ws.emitters.kernel import BoundKernel
from xla_ws.emitters.matmul.packed import waiting_values
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.fusion.cross_entropy.spec import CrossEntropySpec
from xla_ws.fusion.ir.instructions import Pointwise, Probability
from xla_ws.fusion.matmul.spec import MatmulSpec
from xla_ws.fusion.spec import Fusion
from xla_ws.fusion.wrappers import ChunkLoop
from xla_ws.launch.cross_entropy.guard import CrossEntropyGuard
from xla_ws.launch.cross_entropy.key_format import CrossEntropyFormat
from xla_ws.launch.family import Estimate
from xla_ws.launch.matmul import cost
from xla_ws.launch.matmul.family import MatmulFamily
from xla_ws.launch.scaled.guard import RangeGuard
from xla_ws.launch.xla_cost import XlaProfile
from xla_ws.pointwise import ALL_OPS
from xla_ws.targets.cards import Card
from xla_ws.targets.mma import MMA_ROWS, WARPGROUP

_MEMORY_PASS = MatmulParameters(2 * MMA_ROWS, 256, stages=2, warps=2 * WARPGROUP, piece=128, band=1)
"""For the gradient of saved logits, which has no dot. Only wide pieces keep its memory busy."""
_MAX_EXPONENTIALS = 2
"""With more, as of a teacher and two temperatures, such a piece does not fit in registers."""
_NARROW_MEMORY_PASS = dataclasses.replace(_MEMORY_PASS, piece=64, operand_stages=3)
_PLAIN_SOFTMAX_SLOTS = 18
"""The issue slots of an epilogue with a softmax, a label and perhaps a bias, but no cap."""


class CrossEntropyFamily(MatmulFamily):
    spec_type = CrossEntropySpec
    key_format = CrossEntropyFormat()

    def emit(self, spec: MatmulSpec, p: MatmulParameters, sms: int) -> tuple[Program, Arguments]:
        assert isinstance(spec, CrossEntropySpec)
        return program.emit(spec, p, sms)

    def candidates(self, spec: MatmulSpec, card: Card) -> Iterator[MatmulParameters]:
        if spec.dots:
            return (_for_saving(spec, p) for p in super().candidates(spec, card))
        exponentials = sum(
            x.op == "exponential" for x in spec.expression.of_type(Pointwise).values()
        )
        return iter([_MEMORY_PASS if exponentials <= _MAX_EXPONENTIALS else _NARROW_MEMORY_PASS])

    def splits(self, spec: MatmulSpec, fusion: Fusion, card: Card) -> Iterator[MatmulParameters]:
        """The softmax needs whole logits."""
        return iter(())

    def seconds(self, spec: MatmulSpec, p: MatmulParameters, card: Card) -> Estimate:
        """By measurement, the wait for its code does not shrink with more waves of tiles."""
        return cost.seconds(spec, p, card, amortizes_fetch=False)

    def xla_profile(self, fusion: Fusion) -> XlaProfile:
        exponentials = len(fusion.spec.expression.of_type(Probability))
        return XlaProfile(
            is_softmax_gradient=isinstance(fusion.wrapper, ChunkLoop),
            has_serial_epilogue=True,
            extra_slots=exponentials * ALL_OPS["exponential"].cost,
        )

    def range_guard(self, bound: BoundKernel) -> RangeGuard:
        return CrossEntropyGuard(bound)


def _for_saving(spec: MatmulSpec, p: MatmulParameters) -> MatmulParameters:
    """Beside a softmax a deferred epilogue tends to spill, and wider pieces gain nearly as much.

    Beside a plain one, there are registers for three quarters of a tile in 16 bits.
    """
    if not spec.reduced or not p.deferred or spec.is_scaled:
        return p
    if waiting_values(spec) and cost.epilogue_slots(spec) <= _PLAIN_SOFTMAX_SLOTS:
        most = p.tile_n * 3 // 4 // p.piece * p.piece
        return dataclasses.replace(p, deferred=min(p.deferred, most))
    return dataclasses.replace(p, deferred=0, piece=min(2 * p.piece, p.tile_n))
