"""Row-wise kernels, as the rest of the backend sees them."""

from collections.abc import Iterator

from xla_ws.emitters.ir.program import Program
from xla_ws.emitters.kernel import BoundKernel
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.rowwise import program
from xla_ws.emitters.rowwise.parameters import RowwiseParameters
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.rowwise.spec import RowwiseSpec
from xla_ws.fusion.spec import Fusion
from xla_ws.launch import roofline
from xla_ws.launch.family import Estimate, KernelFamily
from xla_ws.launch.host.code import HostCode
from xla_ws.launch.rowwise import tiling
from xla_ws.launch.rowwise.host import RowwiseHostCode
from xla_ws.launch.xla_cost import XlaProfile
from xla_ws.targets.cards import Card
from xla_ws.utils.integers import round_up

_ISSUED = 0.5
"""The share of an expression's issue slots that is left after FMAs and vector loads."""
_WITH_COLUMN_SUMS, _UNALIGNED, _SPILLING = 1.05, 1.5, 2.2
"""How much longer than its bytes such a kernel takes."""


class RowwiseFamily(KernelFamily[RowwiseSpec, RowwiseParameters]):
    spec_type = RowwiseSpec
    parameter_type = RowwiseParameters
    size_names = "batch", "m", "n"

    def emit(self, spec: RowwiseSpec, p: RowwiseParameters, sms: int) -> tuple[Program, Arguments]:
        return program.emit(spec, p, sms)

    def candidates(self, spec: RowwiseSpec, card: Card) -> Iterator[RowwiseParameters]:
        yield tiling.parameters(spec)

    def seconds(self, spec: RowwiseSpec, p: RowwiseParameters, card: Card) -> Estimate:
        elements = extent(spec.batch + spec.rows) * round_up(extent(spec.columns), p.tile_n)
        slots = elements * roofline.issue_slots(spec, spec.expression) * _ISSUED
        busy = roofline.busy_time(spec, slots / (roofline.ISSUE_SLOTS * card.sms), card)
        return Estimate(roofline.LAUNCH + busy * _slowdown(spec, p))

    def xla_profile(self, fusion: Fusion) -> XlaProfile:
        return XlaProfile()

    def host_code(self, bound: BoundKernel) -> HostCode:
        return RowwiseHostCode(bound)


def _slowdown(spec: RowwiseSpec, p: RowwiseParameters) -> float:
    if not tiling.fits_in_registers(spec, p):
        return _SPILLING
    if tiling.alignment(spec) == 1:
        return _UNALIGNED
    return _WITH_COLUMN_SUMS if spec.column_sums else 1
