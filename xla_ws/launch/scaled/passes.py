"""The passes over memory that prepare the arrays of a kernel in scaled f16, and of its fallback.

Their inputs are only the operand's sources. So each kernel that reads an operand asks for the same
calls, and XLA makes them once for all.
"""

import dataclasses
import math
from collections.abc import Sequence

from xla_ws.dtypes import BF16, F16, F32, DType
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.tiling import tiling_of
from xla_ws.fusion.ir.expression import Builder, Expression, Rewriter
from xla_ws.fusion.ir.indexing import Axes, Index, Space, extent, row_major
from xla_ws.fusion.ir.instructions import Id, Load, Pointwise
from xla_ws.fusion.matmul.spec import MatmulSpec
from xla_ws.fusion.spec import ArrayType, KernelSpec, Prologue
from xla_ws.launch import roofline
from xla_ws.targets.cards import Card
from xla_ws.targets.limits import ALIGNED_HALVES
from xla_ws.targets.mma import MMA_ROWS, WARPGROUP
from xla_ws.utils.integers import round_up

_ROWS, _COLUMNS = 2 * MMA_ROWS, 64
"""The tile is small, so that a long prologue's code stays in the instruction cache."""
_MAX_SLOTS = 5
_RING_SHARE = 0.75
"""The share of shared memory that the sources' tiles may take."""
_TF32 = ("exponent_bits", 8), ("mantissa_bits", 10)
_BF16_MAX = 2.0**128 - 2.0**120


def prologue_of(spec: KernelSpec, operand: int) -> Prologue:
    own = (prologue for prologue in spec.prologues if prologue.input == operand)
    return next(own, None) or _plain_load(operand, spec.inputs[operand])


def _plain_load(operand: int, array: ArrayType) -> Prologue:
    """The array as a matrix whose rows suit TMA, whatever its own are."""
    size = math.prod(array.shape)
    width = _width(array.shape)
    axes = Space(operand=(size // width, width)).axes("operand")
    builder = Builder()
    load = builder.add(Load(0, row_major(axes), array.dtype))
    return Prologue(operand, (operand,), builder.expression([load]), axes)


def conversion(spec: KernelSpec, prologue: Prologue) -> MatmulSpec:
    return _pass(spec.inputs, prologue, prologue.expression, F16, is_conditional=False)


def split(spec: KernelSpec, prologue: Prologue) -> MatmulSpec:
    """It gives a high and a low part in bf16, and runs only if the fallback does.

    The operand is first rounded to TF32, so that the fallback multiplies the same numbers as the
    kernel in f16 does. One pass of a program may fall back, and the other not.
    """
    new = Rewriter(prologue.expression)
    (value,) = new.run(lambda *_: None).results
    expression = new.expression(_high_and_low(new, value))
    return _pass(spec.inputs, prologue, expression, BF16, is_conditional=True)


def clearing(array: ArrayType) -> MatmulSpec:
    """It fills an array with zeros, and runs only if the fallback does."""
    builder = Builder()
    zero = builder.expression([builder.constant(0)])
    return _pass([array], _plain_load(0, array), zero, array.dtype, is_conditional=True)


def clearing_by_heads(array: ArrayType, index: Index, heads: Axes) -> MatmulSpec | None:
    """The same for only the flagged heads, if TMA can reach each where it lies."""
    within = tuple(axis for axis in index.nesting if axis not in heads)
    spec = dataclasses.replace(
        clearing(array), output_indices=(index,), batch=heads, rows=within[:-1], columns=within[-1:]
    )
    (placed,) = tiling_of(spec).outputs.values()
    return None if placed.packed else spec


def parameters(spec: MatmulSpec, card: Card) -> MatmulParameters:
    slot_bytes = _ROWS * _COLUMNS * sum(x.dtype.itemsize for x in roofline.tile_loads(spec))
    slots = int(_RING_SHARE * card.shared_memory) // max(slot_bytes, 1)
    return MatmulParameters(
        _ROWS,
        _COLUMNS,
        warps=2 * WARPGROUP,
        piece=_COLUMNS,
        band=1,
        operand_stages=max(min(slots, _MAX_SLOTS), 2),
    )


def _pass(
    inputs: Sequence[ArrayType],
    prologue: Prologue,
    expression: Expression,
    dtype: DType,
    is_conditional: bool,
) -> MatmulSpec:
    rows, columns = _rows_and_columns(prologue.axes)
    count = len(expression.results)
    return MatmulSpec(
        expression=expression,
        inputs=tuple(inputs[n] for n in prologue.sources),
        outputs=(ArrayType(inputs[prologue.input].shape, dtype),) * count,
        output_indices=(row_major(prologue.axes),) * count,
        batch=(),
        rows=rows,
        columns=columns,
        contracted=(),
        operand_type=dtype,
        is_conditional=is_conditional,
    )


def _high_and_low(builder: Builder, value: Id) -> tuple[Id, Id]:
    """The high part is clipped, or it could round to infinity."""
    wide = builder.add(Pointwise("convert", (value,), F32))
    rounded = builder.add(Pointwise("reduce_precision", (wide,), F32, _TF32))
    bounds = builder.constant(-_BF16_MAX), builder.constant(_BF16_MAX)
    clipped = builder.apply("clamp", bounds[0], rounded, bounds[1])
    high = builder.add(Pointwise("convert", (clipped,), BF16))
    return high, builder.add(Pointwise("subtract", (rounded, high), BF16))


def _width(shape: tuple[int, ...]) -> int:
    """The length of the rows into which an array is best cut: they should fill whole tiles."""
    size = math.prod(shape)
    if size % _COLUMNS == 0:
        return _COLUMNS

    def padded_size(width: int) -> int:
        tiled = round_up(size // width, _ROWS) * round_up(width, _COLUMNS)
        return tiled if width % ALIGNED_HALVES == 0 else 2 * tiled  # XLA then makes a copy.

    own_rows = [math.prod(shape[d:]) for d in range(len(shape) + 1)]
    return min((math.gcd(size, row * ALIGNED_HALVES) for row in own_rows), key=padded_size)


def _rows_and_columns(axes: Axes) -> tuple[Axes, Axes]:
    """The columns are the innermost axes that fill a tile, or else all but the outermost."""
    wide_enough = (n for n in range(1, len(axes)) if extent(axes[n:]) >= _COLUMNS)
    first = max(wide_enough, default=1 if len(axes) > 1 else 0)
    return axes[:first], axes[first:]
