"""Writes out the transpose that a dot in 8 bits needs of an operand which the block quantizes.

The tensor cores read 8 bits only along the sum, so a weight's gradient needs its activations
transposed. As an operation of its own, the transpose can join the kernel that quantizes them.
If the program dequantizes the operand first, the transpose goes before that:

    (bf16(x8) * scale).T    ->    bf16(x8.T) * scale.T
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, decode, flow, frontend, walk

_MAX_STEPS = 16
_VIEWS = "reshape", "transpose"


class _Step(NamedTuple):
    """An operation between an operand and its elements, which pass through its operand `side`."""

    op: ir.Operation
    side: int = 0

    @property
    def scale(self) -> ir.Value | None:
        return self.op.operands[1 - self.side] if len(self.op.operands) > 1 else None


class _Operand(NamedTuple):
    """One in 8 bits, or one that is dequantized by scales which are the same all along the sum."""

    elements: ir.Value
    steps: tuple[_Step, ...]
    """From the elements to the dot."""
    is_k_major: bool


def transpose_operands(block: ir.Block) -> None:
    transposes: dict[tuple[ir.Value, tuple[int, ...]], ir.Value] = {}
    has_copied_steps = False
    for dot in walk.named(block, "stablehlo.dot_general"):
        for side, operand in enumerate(_operands_in_8_bits(dot)):
            if operand.is_k_major or not _is_quantized_in(operand, block):
                continue
            value, order = dot.operands[side], _k_major_order(dot, side)
            if (value, order) not in transposes:
                with ir.InsertionPoint.after(value.owner), value.owner.location:
                    transposes[value, order] = _transposed(operand, order)
            _read_transposed(dot, side, transposes[value, order], order)
            has_copied_steps |= bool(operand.steps)
    if has_copied_steps:
        flow.erase_unused(block)


def _operands_in_8_bits(dot: ir.Operation) -> list[_Operand]:
    """Both, if a kernel or XLA would multiply them in that width, and otherwise none."""
    operands = []
    for side, value in enumerate(dot.operands):
        summed = decode.dot_attributes(dot).contracted[side]
        operand = next(_ways_back(value, summed, ()), None) if summed else None
        if operand is None:
            return []
        operands.append(operand)
    scales = (step.scale for x in operands for step in x.steps if step.scale is not None)
    is_8_bit = decode.array_type(dot.result)[1] == dtypes.BF16 or all(map(_is_one_number, scales))
    return operands if is_8_bit and not frontend.pin(dot) else []


def _ways_back(
    value: ir.Value, summed: Collection[int], steps: tuple[_Step, ...]
) -> Iterator[_Operand]:
    """Behind a reshape, `summed` tells only of the last dimension, so a scale must be whole."""
    (shape, dtype), name, op = decode.array_type(value), decode.made_by(value), walk.owner(value)
    is_k_major = len(shape) - 1 in summed
    if dtype in dtypes.EIGHT_BITS and name not in _VIEWS:
        yield _Operand(value, steps, is_k_major)
    elif op is None or len(steps) == _MAX_STEPS:
        return
    elif name in (*_VIEWS, "convert", "widen"):
        source = op.operands[0]
        if name == "transpose":
            summed = [op.attributes["permutation"][d] for d in summed]
        elif name == "reshape":
            summed = [source.type.rank - 1] if is_k_major else []
        yield from _ways_back(source, summed, (_Step(op), *steps))
    elif name in ("multiply", "divide"):
        is_reshaped = any(step.op.name == "stablehlo.reshape" for step in steps)
        for side in (0, 1) if name == "multiply" else (0,):
            scale = op.operands[1 - side]
            leaves_the_sum = not any(flow.before_broadcasts(scale, d) for d in summed)
            if _is_one_number(scale) or (leaves_the_sum and not is_reshaped):
                yield from _ways_back(op.operands[side], summed, (_Step(op, side), *steps))


def _is_one_number(scale: ir.Value) -> bool:
    shape = decode.array_type(scale)[0]
    return not any(size > 1 and flow.before_broadcasts(scale, d) for d, size in enumerate(shape))


def _is_quantized_in(operand: _Operand, block: ir.Block) -> bool:
    """Steps are copied only for elements that an epilogue could give."""
    elements = operand.elements
    if decode.made_by(elements) not in ("to_fp8", "convert"):
        return False
    follows_a_dot = not operand.steps or flow.dot_before(elements) is not None
    return elements.owner.operation.block == block and follows_a_dot


def _k_major_order(dot: ir.Operation, side: int) -> tuple[int, ...]:
    """The operand's dimensions, with those that are summed last."""
    contracted = decode.dot_attributes(dot).contracted[side]
    order = range(dot.operands[side].type.rank)
    return tuple(order if order[-1] in contracted else sorted(order, key=lambda d: d in contracted))


def _transposed(operand: _Operand, order: tuple[int, ...]) -> ir.Value:
    """The elements take all of the views first, and each scale those that came after it."""
    value = _viewed(operand.elements, operand.steps, order)
    for n, step in enumerate(operand.steps):
        if decode.name_of(step.op) not in _VIEWS:
            operands = [value]
            if step.scale is not None:
                operands.insert(1 - step.side, _viewed(step.scale, operand.steps[n:], order))
            value = build.copy(step.op, operands, build.like(step.op.result, value.type.shape))
    return value


def _viewed(value: ir.Value, steps: Sequence[_Step], order: tuple[int, ...]) -> ir.Value:
    for view in (step.op for step in steps if decode.name_of(step.op) in _VIEWS):
        value = build.copy(view, [value], build.like(value, view.result.type.shape))
    return value if list(order) == sorted(order) else stablehlo.transpose(value, order)


def _read_transposed(dot: ir.Operation, side: int, value: ir.Value, order: tuple[int, ...]) -> None:
    attributes = decode.dot_attributes(dot)
    batch, contracted = list(attributes.batch), list(attributes.contracted)
    for dimensions in (batch, contracted):
        dimensions[side] = tuple(map(order.index, dimensions[side]))
    dot.operands[side] = value
    dot.attributes["dot_dimension_numbers"] = stablehlo.DotDimensionNumbers.get(*batch, *contracted)
