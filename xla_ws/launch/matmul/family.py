"""A matmul's kernels, as the rest of the backend sees them."""

from collections.abc import Collection, Iterator

from xla_ws.dtypes import F32
from xla_ws.emitters.ir.program import Program
from xla_ws.emitters.kernel import BoundKernel
from xla_ws.emitters.matmul import program
from xla_ws.emitters.matmul.packed import waiting_values
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.promotion import LONGEST_STEP, WIDEST_PART
from xla_ws.emitters.matmul.tiling import tiling_of
from xla_ws.emitters.parameters import StoredParameters
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.errors import ParameterError
from xla_ws.fusion.matmul.spec import MatmulSpec
from xla_ws.fusion.spec import Fusion
from xla_ws.launch import portable, roofline
from xla_ws.launch.family import Estimate, KernelFamily, Margin, check_accumulators
from xla_ws.launch.host.code import HostCode
from xla_ws.launch.keys.format import KeyFormat
from xla_ws.launch.matmul import candidates, cost
from xla_ws.launch.matmul.guard import MatmulGuard
from xla_ws.launch.matmul.host import MatmulHostCode
from xla_ws.launch.matmul.key_format import MatmulFormat
from xla_ws.launch.scaled.guard import RangeGuard
from xla_ws.launch.xla_cost import XlaProfile
from xla_ws.targets.cards import Card

_ONE_FOR_EACH_TILE = 2**31 - 1
"""With no producer to run ahead into the next tile, the hardware schedules tiles best."""
_WAITING_SPILL = 192
"""A few words of a packed tile can wait in local memory. That costs less than not deferring."""
_UNALIGNED_UPDATE_MARGIN = Margin(0.25, 2.5e-6)
"""For an optimizer's step whose results need relayout copies. On an H100 it takes up to a third
longer than its estimate, and XLA's unaligned GEMM up to a third less."""


class MatmulFamily(KernelFamily[MatmulSpec, MatmulParameters]):
    spec_type = MatmulSpec
    parameter_type = MatmulParameters
    key_format: KeyFormat = MatmulFormat()

    def margin_for(self, spec: MatmulSpec) -> Margin:
        loads_f32 = any(x.dtype == F32 for x in roofline.tile_loads(spec))
        if spec.kind != MatmulSpec.kind or spec.is_scaled or not loads_f32:
            return self.margin
        copies_f32 = any(y.dtype == F32 and x.packed for y, x in tiling_of(spec).outputs.items())
        return _UNALIGNED_UPDATE_MARGIN if copies_f32 else self.margin

    def emit(self, spec: MatmulSpec, p: MatmulParameters, sms: int) -> tuple[Program, Arguments]:
        return program.emit(spec, p, sms)

    def candidates(self, spec: MatmulSpec, card: Card) -> Iterator[MatmulParameters]:
        return candidates.tiles(spec, card)

    def most_ctas(self, spec: MatmulSpec, card: Card) -> int:
        """A fallback seldom has work, so it should be quick to launch."""
        if card.architecture.is_portable and spec.dots:
            return portable.CTAS_PER_SM * card.sms if spec.is_conditional else _ONE_FOR_EACH_TILE
        return card.sms

    def splits(self, spec: MatmulSpec, fusion: Fusion, card: Card) -> Iterator[MatmulParameters]:
        return candidates.splits(fusion, card)

    def splits_freely(self, spec: MatmulSpec) -> bool:
        """A split gives the epilogue back to XLA, so only faster MMAs than cuBLAS's can win."""
        return spec.is_scaled

    def neighbours(self, p: MatmulParameters) -> Iterator[StoredParameters]:
        yield {"stages": p.stages - 1}
        yield {"tile_k": 2 * p.tile_k, "stages": p.stages // 2}
        yield {"consumers": 1, "warps": p.consumers * p.warps}
        yield {"deferred": 0 if p.deferred else p.tile_n // 2}
        yield {"band": 8 if p.band > 16 else 32}
        yield {"piece": 2 * p.piece}

    def check(self, spec: MatmulSpec, p: MatmulParameters, given: Collection[str]) -> None:
        phases = tiling_of(spec).phases
        dots_at_once = len(phases[0].dots) if phases else 0
        partial = min(p.tile_n, WIDEST_PART) if phases and phases[0].is_promoted else 0
        check_accumulators(p, dots_at_once * p.tile_n + partial, given)
        if phases and p.tile_k < phases[0].atom.depth:
            depth = phases[0].atom.depth
            raise ParameterError(
                "tile_k", f"an MMA sums {depth} terms, more than tile_k={p.tile_k}"
            )
        if partial and p.tile_k > LONGEST_STEP:
            message = f"a sum in fp8 loses too many bits over tile_k={p.tile_k} terms"
            raise ParameterError("tile_k", message)
        if partial and p.piece > WIDEST_PART:
            message = f"this tile is added up in parts of {WIDEST_PART}, not piece={p.piece}"
            raise ParameterError("piece", message)

    def harmless_spill(self, spec: MatmulSpec, p: MatmulParameters) -> int:
        return _WAITING_SPILL if p.deferred == p.tile_n and waiting_values(spec) else 0

    def seconds(self, spec: MatmulSpec, p: MatmulParameters, card: Card) -> Estimate:
        return cost.seconds(spec, p, card, amortizes_fetch=True)

    def xla_profile(self, fusion: Fusion) -> XlaProfile:
        return XlaProfile(merges_dots=True, has_serial_epilogue=fusion.baseline.further_kernels > 0)

    def host_code(self, bound: BoundKernel) -> HostCode:
        return MatmulHostCode(bound)

    def range_guard(self, bound: BoundKernel) -> RangeGuard:
        return MatmulGuard(bound)
