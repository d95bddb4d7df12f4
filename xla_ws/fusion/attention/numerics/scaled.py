"""Attention all in f32, with one MMA in scaled f16 where two parts in bf16 take three.

The kernels in two parts become its fallback. `launch/attention/guards/` decides when that runs.
"""

import dataclasses
from collections.abc import Sequence

from xla_ws.dtypes import BF16, F16, F32
from xla_ws.fusion.attention.numerics.arithmetic import Arithmetic
from xla_ws.fusion.attention.spec import AttentionBackwardSpec, AttentionSpec
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import ChainedDot, Load, Probability
from xla_ws.fusion.softmax.slope import slope
from xla_ws.fusion.spec import Fusion, KernelSpec
from xla_ws.targets.limits import ALIGNED_HALVES

_WORTH_CONVERTING = 2**33
"""With fewer multiplications in all its `Dot`s, the launches around a group outweigh the MMAs."""


def can_serve(group: Sequence[Fusion]) -> bool:
    return all(_can_serve(fusion.spec) for fusion in group)


def is_worth_it(group: Sequence[Fusion]) -> bool:
    multiplications = sum(x.spec.size * extent(dot.over) for x in group for dot in x.spec.dots)
    return multiplications >= _WORTH_CONVERTING


def in_scaled_f16(fusion: Fusion) -> Fusion:
    def converted(load: Load) -> Load:
        return dataclasses.replace(load, parts=1, is_converted=True) if load.parts > 1 else load

    spec = fusion.spec
    assert isinstance(spec, AttentionSpec | AttentionBackwardSpec)
    expression = spec.expression.with_loads(converted)
    spec = dataclasses.replace(
        spec, expression=expression, arithmetic=Arithmetic.SCALED, operand_type=F16
    )
    return dataclasses.replace(fusion, spec=spec)


def _can_serve(spec: KernelSpec) -> bool:
    """The guards need a softmax whose scores have a known slope, and results that lie in place."""
    assert isinstance(spec, AttentionSpec | AttentionBackwardSpec)
    expression = spec.expression
    probabilities = expression.of_type(Probability)
    if spec.arithmetic is not Arithmetic.TWO_PARTS or len(probabilities) != 1:
        return False
    ((probability, instruction),) = probabilities.items()
    chained_dots = expression.of_type(ChainedDot)
    return (
        all(load.dtype == F32 for load in expression.operands)
        and all(dot.dtype == F32 for dot in spec.dots)
        and all(x.tile_parts(BF16) > 1 for x in chained_dots.values())
        and all(extent(x.along) % ALIGNED_HALVES == 0 for x in chained_dots.values())
        and expression.downstream([probability]).issuperset(chained_dots)
        and slope(expression, instruction.args[0]) is not None
    )
