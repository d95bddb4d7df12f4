"""The kernel that gives the fallback an operand in two parts of bf16. It runs only if that does."""

import math

from xla_ws.dtypes import BF16, F32
from xla_ws.fusion.ir.expression import Builder, Rewriter
from xla_ws.fusion.ir.indexing import Axes, Space, extent, row_major
from xla_ws.fusion.ir.instructions import Id, Load, Pointwise
from xla_ws.fusion.matmul.spec import MatmulSpec
from xla_ws.fusion.spec import ArrayType, KernelSpec, Prologue
from xla_ws.targets.limits import WIDEST_TILE

_TF32 = ("exponent_bits", 8), ("mantissa_bits", 10)
_BF16_MAX = 2.0**128 - 2.0**120


def spec_for(spec: KernelSpec, operand: int) -> MatmulSpec:
    """A pass over memory, with the inputs of `spec`. It gives the high part and the low one.

    The operand is first rounded to TF32, so that the fallback multiplies the same numbers as the
    kernel in f16 does. One pass of a program may fall back, and the other not.
    """
    prologue = next((x for x in spec.prologues if x.input == operand), None)
    prologue = prologue or _plain_load(operand, spec.inputs[operand])
    new = Rewriter(prologue.expression)
    (value,) = new.run(lambda *_: None).results
    rows, columns = _rows_and_columns(prologue.axes)
    return MatmulSpec(
        expression=new.expression(_high_and_low(new, value)),
        inputs=spec.inputs,
        outputs=(ArrayType(spec.inputs[operand].shape, BF16),) * 2,
        output_indices=(row_major(prologue.axes),) * 2,
        batch=(),
        rows=rows,
        columns=columns,
        contracted=(),
        operand_type=BF16,
        is_conditional=True,
    )


def _plain_load(operand: int, array: ArrayType) -> Prologue:
    """The array as a matrix whose rows suit TMA, whatever its own are."""
    size = math.prod(array.shape)
    width = math.gcd(size, WIDEST_TILE)
    axes = Space(operand=(size // width, width)).axes("operand")
    builder = Builder()
    load = builder.add(Load(operand, row_major(axes), array.dtype))
    return Prologue(operand, builder.expression([load]), axes)


def _high_and_low(builder: Builder, value: Id) -> tuple[Id, Id]:
    """The high part is clipped, or it could round to infinity."""
    wide = builder.add(Pointwise("convert", (value,), F32))
    rounded = builder.add(Pointwise("reduce_precision", (wide,), F32, _TF32))
    bounds = builder.constant(-_BF16_MAX), builder.constant(_BF16_MAX)
    clipped = builder.apply("clamp", bounds[0], rounded, bounds[1])
    high = builder.add(Pointwise("convert", (clipped,), BF16))
    return high, builder.add(Pointwise("subtract", (rounded, high), BF16))


def _rows_and_columns(axes: Axes) -> tuple[Axes, Axes]:
    """The columns are the innermost axes that fill a tile, or else all but the outermost."""
    wide_enough = (n for n in range(1, len(axes)) if extent(axes[n:]) >= WIDEST_TILE)
    first = max(wide_enough, default=1 if len(axes) > 1 else 0)
    return axes[:first], axes[first:]
