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
from xla_ws.launch.rowwise.host import RowwiseHostCode
from xla_ws.launch.xla_cost import XlaProfile
from xla_ws.targets.cards import Card
from xla_ws.targets.mma import WARP, WARPGROUP_THREADS
from xla_ws.utils.integers import round_up

_MOST_PADDING = 1.15
_MOST_THREADS = 512
_REGISTERS = 2**16


class RowwiseFamily(KernelFamily[RowwiseSpec, RowwiseParameters]):
    spec_type = RowwiseSpec
    parameter_type = RowwiseParameters
    size_names = "batch", "m", "n"

    def emit(self, spec: RowwiseSpec, p: RowwiseParameters, sms: int) -> tuple[Program, Arguments]:
        return program.emit(spec, p, sms)

    def candidates(self, spec: RowwiseSpec, card: Card) -> Iterator[RowwiseParameters]:
        many = len(spec.tile_loads) > 5 or extent(spec.columns) > 2048
        if spec.column_sums:
            yield make(spec, 4 if many else 8, 1, 1, 4, True)
        else:
            one = extent(spec.columns) in (128, 1024, 2048) and not many
            yield make(spec, 8, 2 if one else 1, 1, 8, False)

    def seconds(self, spec: RowwiseSpec, p: RowwiseParameters, card: Card) -> Estimate:
        elements = extent(spec.batch + spec.rows) * round_up(extent(spec.columns), p.tile_n)
        slots = elements * roofline.issue_slots(spec, spec.expression) / 2
        cycles = slots / (roofline.ISSUE_SLOTS * card.sms)
        return Estimate(roofline.LAUNCH + roofline.busy_time(spec, cycles, card))

    def xla_profile(self, fusion: Fusion) -> XlaProfile:
        return XlaProfile()

    def host_code(self, bound: BoundKernel) -> HostCode:
        return RowwiseHostCode(bound)


def make(spec: RowwiseSpec, vector: int, vectors: int, repeats: int, occupancy: int, prefetch: bool) -> RowwiseParameters:
    width = extent(spec.columns)
    if any(spec.is_interleaved(x.index) for x in spec.tile_loads):
        vector = min(vector, 4)
    tile_n = 1 << (width - 1).bit_length()
    while round_up(width, tile_n) > _MOST_PADDING * width and tile_n > 8:
        tile_n //= 2
    row_threads = min(max(tile_n // vector // vectors, 1), 1024)
    threads = max(row_threads, WARPGROUP_THREADS)
    return RowwiseParameters(
        threads // row_threads * repeats,
        tile_n,
        warps=threads // WARP,
        row_threads=row_threads,
        vector=min(vector, tile_n),
        prefetch=prefetch,
        ctas_per_sm=max(occupancy * WARPGROUP_THREADS // threads, 1),
    )
