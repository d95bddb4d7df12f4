"""A ragged dot's kernels, which are a matmul's with another tile scheduler."""

from collections.abc import Iterator

from xla_ws.emitters.ir.program import Program
from xla_ws.emitters.kernel import BoundKernel
from xla_ws.emitters.matmul import program
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.tiling import Counts, tiling_of
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.ragged_dot.rows import RaggedRows, most_slots
from xla_ws.emitters.ragged_dot.sums import RaggedSums
from xla_ws.fusion.matmul.spec import MatmulSpec
from xla_ws.fusion.ragged_dot.spec import RaggedDotSpec
from xla_ws.fusion.spec import Fusion
from xla_ws.launch.family import Estimate
from xla_ws.launch.host.code import HostCode
from xla_ws.launch.matmul.family import MatmulFamily
from xla_ws.launch.matmul.guard import MatmulGuard
from xla_ws.launch.ragged_dot import cost
from xla_ws.launch.ragged_dot.host import RaggedDotHostCode
from xla_ws.launch.ragged_dot.key_format import RaggedDotFormat
from xla_ws.launch.scaled.guard import RangeGuard
from xla_ws.targets.cards import Card


class RaggedDotFamily(MatmulFamily):
    spec_type = RaggedDotSpec
    key_format = RaggedDotFormat()
    size_names = *MatmulFamily.size_names, "groups"

    def emit(self, spec: MatmulSpec, p: MatmulParameters, sms: int) -> tuple[Program, Arguments]:
        return program.emit(spec, p, sms, RaggedRows if tiling_of(spec).row_groups else RaggedSums)

    def splits(self, spec: MatmulSpec, fusion: Fusion, card: Card) -> Iterator[MatmulParameters]:
        """The groups give the SMs work enough."""
        return iter(())

    def seconds(self, spec: MatmulSpec, p: MatmulParameters, card: Card) -> Estimate:
        assert isinstance(spec, RaggedDotSpec)
        return cost.seconds(spec, p, card)

    def host_code(self, bound: BoundKernel) -> HostCode:
        return RaggedDotHostCode(bound)

    def range_guard(self, bound: BoundKernel) -> RangeGuard:
        assert isinstance(bound.spec, RaggedDotSpec)
        return MatmulGuard(bound) if bound.spec.groups.are_contracted else _RowsGuard(bound)


class _RowsGuard(MatmulGuard):
    def flag_count(self, fallback: BoundKernel) -> int:
        """One for each tile that any sizes could give."""
        assert isinstance(fallback.parameters, MatmulParameters)
        tiling, p = tiling_of(fallback.spec), fallback.parameters
        return most_slots(tiling, p) * Counts.of(tiling, p).n
