"""The tile schedulers of the convolutions whose tiles do not all take the same steps."""

import math

from xla_ws.emitters.ir.terms import Value
from xla_ws.emitters.matmul import patches
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.scheduler import Depth, TileScheduler
from xla_ws.emitters.matmul.tiling import Phase, Tiling
from xla_ws.emitters.parts.addressing import linearize
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.errors import ParameterError
from xla_ws.fusion.convolution.spec import PARTS, ConvolutionSpec
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, extent
from xla_ws.utils.integers import ceil_div


def scheduler_for(spec: ConvolutionSpec, tiling: Tiling) -> type[TileScheduler]:
    if spec.parts > 1:
        return SplitSum
    return LiveTaps if polyphases_in(tiling.phases[0]) else TileScheduler


def polyphases_in(loop: Phase) -> list[patches.Polyphase]:
    """Those of an input that has zeros between its elements, and is read in place."""
    in_place = (x.patches for x, placed in loop.operands.items() if x.patches and placed.vector)
    found = (y for x in in_place for y in patches.polyphases_of(x, loop.outer_k) or ())
    return [x for x in found if not x.coordinate.is_repeated]


class SplitSum(TileScheduler):
    """Each part of the sum has an even share of the steps."""

    def __init__(self, tiling: Tiling, p: MatmulParameters, sms: int, arguments: Arguments) -> None:
        super().__init__(tiling, p, sms, arguments)
        self._parts = next(axis for axis in tiling.outer if axis.range == PARTS)
        (self._steps,), self.deferred = self._counts.steps, 0
        if self._steps < self._parts.size:
            message = f"its sum has only {self._steps} steps, fewer than split_k={p.split_k}"
            raise ParameterError("split_k", message)

    def steps(self, phase: Phase) -> Value:
        return self._first_step(1) - self._first_step(0)

    def depth(self, phase: Phase, step: Value) -> Depth:
        return super().depth(phase, self._first_step(0) + step)

    def _first_step(self, later: int) -> Value:
        """That of this part, or of a `later` one."""
        quotient, remainder = divmod(self._steps, self._parts.size)
        part = self._outer[(self._parts,)] + later
        return part * quotient + part * remainder // self._parts.size


class LiveTaps(TileScheduler):
    """Skips the taps that would meet the zeros between a dilated input's elements."""

    def __init__(self, tiling: Tiling, p: MatmulParameters, sms: int, arguments: Arguments) -> None:
        super().__init__(tiling, p, sms, arguments)
        (loop,) = tiling.phases
        self._polyphases = {x.tap: x for x in polyphases_in(loop)}
        self._per_tap = ceil_div(extent(loop.k), p.tile_k)
        fewest = math.prod(axis.size // self._dilation(axis) for axis in loop.outer_k)
        self.deferred = min(self.deferred, fewest * self._per_tap)

    def steps(self, phase: Phase) -> Value:
        steps: Value = self._per_tap
        for axis in phase.outer_k:
            steps = steps * self._live(axis)
        return steps

    def depth(self, phase: Phase, step: Value) -> Depth:
        rest, taps = step // self._per_tap, dict[Axes, Value]()
        for axis in reversed(phase.outer_k):
            taps[(axis,)] = self._first(axis) + rest % self._live(axis) * self._dilation(axis)
            rest = rest // self._live(axis)
        return Depth(taps, step % self._per_tap * self._p.tile_k)

    def _dilation(self, tap: Axis) -> int:
        return self._polyphases[tap].coordinate.dilation if tap in self._polyphases else 1

    def _first(self, tap: Axis) -> Value:
        """The first tap for which the coordinate is a multiple of the dilation."""
        if tap not in self._polyphases:
            return 0
        at, dilation = self._polyphases[tap].coordinate.at, self._dilation(tap)
        sign = -at.stride(tap)
        terms = tuple((x, sign * at.stride(x) % dilation) for x in self._polyphases[tap].axes)
        return linearize(Index(sign * at.offset % dilation, terms), self._outer) % dilation

    def _live(self, tap: Axis) -> Value:
        dilation = self._dilation(tap)
        if tap.size % dilation == 0:
            return tap.size // dilation
        return (tap.size + dilation - 1 - self._first(tap)) // dilation
