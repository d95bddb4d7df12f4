"""What one MLIR operation means, as a Graph node's `op` and `attributes`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import chlo, stablehlo

from xla_ws import dtypes
from xla_ws.hlo import convolutions, frontend, walk
from xla_ws.hlo.graph import CONVOLUTION, RAGGED_DOT, DotAttributes, Node, Precision, Ragged
from xla_ws.pointwise import OPS

type Meaning = tuple[str, dict[str, Any]]
"""A node's `op` and its `attributes`."""

PARTIAL_BYTES = "xla_ws.partial_bytes"
"""An attribute that `canonicalize/dots/block_sums` puts on a dot."""

_PRECISIONS = {"DEFAULT": Precision.DEFAULT, "HIGH": Precision.TF32, "HIGHEST": Precision.F32}

UNHANDLED: dtypes.DType = np.dtype(object)
_IRREGULAR = frozenset({UNHANDLED, *dtypes.STORAGE_ONLY})
_COMMON = {ir.BF16Type: dtypes.BF16, ir.F32Type: dtypes.F32}
"""A shortcut for the usual types, since the general way prints the type, which is slow."""
_VIEWS = "reshape", "transpose", "slice", "dynamic_slice", "broadcast", "broadcast_in_dim"
_RELATIONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}


def array_type(value: ir.Value) -> tuple[tuple[int, ...], dtypes.DType]:
    """A value's shape and type. The type is `UNHANDLED` if no kernel could take the value."""
    return shape_and_dtype(value.type)


def shape_and_dtype(tensor: ir.Type) -> tuple[tuple[int, ...], dtypes.DType]:
    if not isinstance(tensor, ir.RankedTensorType) or not tensor.has_static_shape:
        return (), UNHANDLED
    shape = tuple(tensor.shape)
    if 0 in shape:
        return shape, UNHANDLED
    element = tensor.element_type
    return shape, _COMMON.get(type(element)) or dtypes.FROM_MLIR.get(str(element), UNHANDLED)


def size(value: ir.Value) -> int:
    return math.prod(array_type(value)[0])


def nbytes(value: ir.Value) -> int:
    shape, dtype = array_type(value)
    return math.prod(shape) * dtype.itemsize


def tensor_type(node: Node) -> ir.Type:
    element = next(name for name, dtype in dtypes.FROM_MLIR.items() if dtype == node.dtype)
    return ir.RankedTensorType.get(node.shape, ir.Type.parse(element))


def meaning(op: ir.Operation, types: list[dtypes.DType]) -> Meaning | None:
    """Decodes `op`, or gives None to leave it opaque.

    `types` are those of the operands, and then that of the result.
    """
    dialect, _, name = op.name.partition(".")
    if dialect not in ("stablehlo", "chlo"):
        return None
    if name in ("dot", "dot_general"):
        return "dot", {"dot": dot_attributes(op)}
    if op.name == walk.CHLO_RAGGED_DOT:
        return RAGGED_DOT, {"dot": ragged_dot_attributes(op)}
    if op.name in walk.CONVOLUTIONS:
        return CONVOLUTION, {"dot": convolution_attributes(op)}
    if len(op.attributes) and (frontend.pin(op) or "result_accuracy" in op.attributes):
        return None
    if not _IRREGULAR.isdisjoint(types):
        if UNHANDLED in types:
            return None
        if (
            name == "convert"
            and types[0] in (dtypes.F32, *dtypes.HALVES)
            and types[1] in dtypes.FP8
        ):
            return "to_fp8", {}
        if name not in _VIEWS:
            return ("widen", {}) if name == "convert" and _widens(*types) else None
    if name in _DECODERS:
        return _DECODERS[name](op)
    if name == "bitcast_convert" and not _have_equal_widths(*types):
        return None
    return (name, {}) if name in OPS and OPS[name].template(types[0]) else None


def _widens(source: dtypes.DType, target: dtypes.DType) -> bool:
    if target in dtypes.STORAGE_ONLY:
        return False
    return dtypes.is_float(target) or source in dtypes.NIBBLES


def _have_equal_widths(a: dtypes.DType, b: dtypes.DType) -> bool:
    return a.itemsize == b.itemsize and dtypes.BOOL not in (a, b)


def meaning_of(op: ir.Operation | None) -> Meaning:
    """Decodes any operation. The name is empty if it is opaque."""
    if op is None or len(op.results) != 1:
        return "", {}
    return meaning(op, [array_type(value)[1] for value in (*op.operands, op.result)]) or ("", {})


def name_of(op: ir.Operation) -> str:
    return meaning_of(op)[0]


def made_by(value: ir.Value) -> str:
    """The name of the operation that gives `value`. It is empty if that is opaque, or is none."""
    return meaning_of(walk.owner(value))[0]


def reducer_of(op: ir.Operation) -> str | None:
    """The one operation with which a reduction or a scatter combines two values."""
    combine, *rest = walk.operations(walk.blocks(op)[0])
    is_plain = len(rest) == 1 and list(rest[0].operands) == list(combine.results)
    if not is_plain or set(combine.operands) != set(combine.block.arguments):
        return None
    return combine.name.removeprefix("stablehlo.")


def replaces(scatter: ir.Operation) -> bool:
    """Whether a scatter puts its updates in place of the old values, as `.at[].set` does."""
    (body,) = walk.blocks(scatter)
    return list(walk.operations(body)[-1].operands) == [body.arguments[1]]


def takes_rows(op: ir.Operation) -> bool:
    """Whether it is `x[indices]`: a gather of whole entries along the first dimension."""
    if op.name != "stablehlo.gather" or frontend.pin(op):
        return False
    numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    row, rank = op.operands[0].type.shape[1:], op.result.type.rank
    return (
        all(array_type(x)[1] != UNHANDLED for x in op.operands)
        and numbers.start_index_map == numbers.collapsed_slice_dims == [0]
        and numbers.offset_dims == list(range(rank - len(row), rank))
        and _ints(op, "slice_sizes") == (1, *row)
        and not numbers.operand_batching_dims
    )


def row_scatter(op: ir.Operation) -> str | None:
    """For `x.at[indices].add(rows)` or `.set(rows)`, which of the two it is."""
    if op.name != "stablehlo.scatter" or len(op.results) != 1:
        return None
    if any(array_type(x)[1] == UNHANDLED for x in op.operands):
        return None
    numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    row, updates = op.result.type.shape[1:], op.operands[2].type.shape
    window = range(len(updates) - len(row), len(updates))
    moves_rows = (
        numbers.scattered_dims_to_operand_dims == numbers.inserted_window_dims == [0]
        and numbers.update_window_dims == list(window)
        and updates[window.start :] == row
        and not numbers.input_batching_dims
    )
    (body,) = walk.blocks(op)
    if not moves_rows or body.arguments[0].type.element_type != op.result.type.element_type:
        return None
    if replaces(op):
        return "set"
    return "add" if reducer_of(op) == "add" else None


def opaque_attributes(op: ir.Operation, dtype: dtypes.DType) -> dict[str, Any]:
    """What is known of an opaque node. A constant that NumPy can read has a way to its bytes."""
    if takes_rows(op):
        return {"takes_rows": True}
    if op.name == "stablehlo.reverse":
        return {"reverses": _ints(op, "dimensions")}
    if op.name != "stablehlo.constant" or dtype in (UNHANDLED, dtypes.BF16, *dtypes.STORAGE_ONLY):
        return {}
    value = op.attributes["value"]
    if not isinstance(value, ir.DenseElementsAttr):
        return {}
    return {"elements": functools.cache(lambda: np.array(value, dtype).tobytes())}


def _ints(op: ir.Operation, name: str) -> tuple[int, ...]:
    return tuple(op.attributes[name])


def precision_names(op: ir.Operation) -> list[str]:
    """What a dot asks for each of its operands, such as `HIGHEST`."""
    dialect = chlo if op.name == walk.CHLO_RAGGED_DOT else stablehlo
    asked = op.attributes["precision_config"] if "precision_config" in op.attributes else ()  # noqa: SIM401
    return [dialect.PrecisionAttr(p).value for p in asked]


def _precision(op: ir.Operation) -> Precision:
    return max((_PRECISIONS[name] for name in precision_names(op)), default=Precision.DEFAULT)


def ragged_dot_attributes(op: ir.Operation) -> DotAttributes:
    numbers = chlo.RaggedDotDimensionNumbers(op.attributes["ragged_dot_dimension_numbers"])
    (dimension,), groups = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    return DotAttributes(
        (tuple(numbers.lhs_batching_dimensions), tuple(numbers.rhs_batching_dimensions)),
        (tuple(numbers.lhs_contracting_dimensions), tuple(numbers.rhs_contracting_dimensions)),
        _precision(op),
        None,
        frontend.pin(op),
        Ragged(dimension, groups[0] if groups else None),
    )


def convolution_attributes(op: ir.Operation) -> DotAttributes:
    convolution = convolutions.decoded(op)
    summed = (convolution.channels[0],), (convolution.channels[1],)
    return DotAttributes(
        ((), ()), summed, _precision(op), None, frontend.pin(op), convolution=convolution
    )


def dot_attributes(op: ir.Operation) -> DotAttributes:
    attributes, precision = op.attributes, _precision(op)
    if op.name == "stablehlo.dot":
        last = op.operands[0].type.rank - 1
        return DotAttributes(((), ()), ((last,), (0,)), precision, None, frontend.pin(op))

    rounds_to = None
    if "algorithm" in attributes:
        algorithm = stablehlo.DotAlgorithm(attributes["algorithm"])
        operand = str(algorithm.lhs_precision_type)
        one_pass = algorithm.num_primitive_operations == 1 and operand in ("bf16", "f16")
        rounds_to = dtypes.FROM_MLIR[operand] if one_pass else None
        precision = Precision.DEFAULT if one_pass else _precision_of(algorithm)
    numbers = stablehlo.DotDimensionNumbers(attributes["dot_dimension_numbers"])
    return DotAttributes(
        (tuple(numbers.lhs_batching_dimensions), tuple(numbers.rhs_batching_dimensions)),
        (tuple(numbers.lhs_contracting_dimensions), tuple(numbers.rhs_contracting_dimensions)),
        precision,
        rounds_to,
        frontend.pin(op),
        partial_bytes=attributes[PARTIAL_BYTES].value if PARTIAL_BYTES in attributes else 0,
    )


def _precision_of(algorithm: stablehlo.DotAlgorithm) -> Precision:
    operand = str(algorithm.lhs_precision_type)
    if operand not in ("bf16", "tf32", "f32"):
        return Precision.OTHER
    is_tf32 = operand == "tf32" and algorithm.num_primitive_operations == 1
    return Precision.TF32 if is_tf32 else Precision.F32


def _constant(op: ir.Operation) -> Meaning | None:
    value = op.attributes["value"]
    if not isinstance(value, ir.DenseElementsAttr) or not value.is_splat:
        return None
    return "constant", {"value": value.get_splat_value().value}


def splat(value: ir.Value) -> Any:
    """The value of every element, if it is a constant of a type that we handle; else None."""
    op = walk.owner(value)
    if not op or op.name != "stablehlo.constant":
        return None
    if array_type(value)[1] in _IRREGULAR:
        return None
    _, attributes = _constant(op) or ("", {})
    return attributes.get("value")


def _dynamic_slice(op: ir.Operation) -> Meaning | None:
    """With constant starts it is a slice. StableHLO clamps them, so that it lies in the array."""
    whole, *indices = op.operands
    starts = [splat(index) for index in indices]
    if None in starts:
        return None
    room = np.subtract(whole.type.shape, op.results[0].type.shape)
    clamped = tuple(int(start) for start in np.clip(starts, 0, room))
    return "slice", {"starts": clamped, "strides": (1,) * len(starts)}


def _broadcast(op: ir.Operation) -> Meaning:
    """One that repeats and reorders nothing is a reshape."""
    before, after = op.operands[0].type.shape, op.results[0].type.shape
    if op.name == "stablehlo.broadcast":
        dimensions = tuple(range(len(after) - len(before), len(after)))
    else:
        dimensions = _ints(op, "broadcast_dimensions")
    if math.prod(before) == math.prod(after) and dimensions == tuple(sorted(dimensions)):
        return "reshape", {}
    return "broadcast", {"dimensions": dimensions}


def _reduce(op: ir.Operation) -> Meaning | None:
    """Only a plain sum or maximum of floats is decoded. `repr` tells 0.0 from 0 and -0.0."""
    name = reducer_of(op)
    if (name, repr(splat(op.operands[1]))) not in (("add", "0.0"), ("maximum", "-inf")):
        return None
    return "reduce", {"reducer": name, "dimensions": tuple(sorted(_ints(op, "dimensions")))}


def _concatenate(op: ir.Operation) -> Meaning | None:
    """Only a concatenation of equal parts is decoded."""
    is_even = len(op.operands) > 1 and len({x.type for x in op.operands}) == 1
    return ("concatenate", {"dimension": op.attributes["dimension"].value}) if is_even else None


def _pad(op: ir.Operation) -> Meaning | None:
    """A pad is decoded only if it adds whole multiples of the operand along one dimension.

    It is then like a concatenation.
    """
    low, high = _ints(op, "edge_padding_low"), _ints(op, "edge_padding_high")
    padded = [d for d, edges in enumerate(zip(low, high, strict=True)) if any(edges)]
    if len(padded) != 1 or any(_ints(op, "interior_padding")) or min(low + high) < 0:
        return None
    (d,) = padded
    part = op.operands[0].type.shape[d]
    if part == 0 or low[d] % part or high[d] % part:
        return None
    return "pad", {"dimension": d, "start": low[d]}


def _compare(op: ir.Operation) -> Meaning:
    direction = stablehlo.ComparisonDirectionAttr(op.attributes["comparison_direction"]).value
    total = "compare_type" in op.attributes and "TOTALORDER" in str(op.attributes["compare_type"])
    return "compare_total_order" if total else "compare", {"relation": _RELATIONS[direction]}


_DECODERS: dict[str, Callable[[ir.Operation], Meaning | None]] = {
    "constant": _constant,
    "broadcast_in_dim": _broadcast,
    "broadcast": _broadcast,
    "dynamic_slice": _dynamic_slice,
    "compare": _compare,
    "reduce": _reduce,
    "concatenate": _concatenate,
    "pad": _pad,
    "iota": lambda op: ("iota", {"dimension": op.attributes["iota_dimension"].value}),
    "reshape": lambda op: ("reshape", {}),
    "transpose": lambda op: ("transpose", {"permutation": _ints(op, "permutation")}),
    "slice": lambda op: (
        "slice",
        {"starts": _ints(op, "start_indices"), "strides": _ints(op, "strides")},
    ),
    "reduce_precision": lambda op: (
        "reduce_precision",
        {name: op.attributes[name].value for name in ("exponent_bits", "mantissa_bits")},
    ),
}
