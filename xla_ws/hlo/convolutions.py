"""Decodes the dimensions and the window of a convolution."""

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo.graph import Convolution, Spatial


def decoded(op: ir.Operation) -> Convolution:
    numbers = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    rank = len(numbers.input_spatial_dimensions)

    def each(name: str, default: int) -> list[int]:
        return list(op.attributes[name]) if name in op.attributes else [default] * rank

    spatial = map(
        Spatial,
        numbers.input_spatial_dimensions,
        numbers.kernel_spatial_dimensions,
        numbers.output_spatial_dimensions,
        each("window_strides", 1),
        [low for low, _ in padding(op, rank)],
        each("lhs_dilation", 1),
        each("rhs_dilation", 1),
        each("window_reversal", False),
    )
    counts = (op.attributes[f"{name}_group_count"].value for name in ("feature", "batch"))
    return Convolution(
        batch=(numbers.input_batch_dimension, numbers.output_batch_dimension),
        features=(numbers.kernel_output_feature_dimension, numbers.output_feature_dimension),
        channels=(numbers.input_feature_dimension, numbers.kernel_input_feature_dimension),
        spatial=tuple(spatial),
        groups=max(counts),
        is_dynamic=len(op.operands) > 2,
    )


def padding(op: ir.Operation, rank: int) -> list[tuple[int, int]]:
    """Before and after each of `rank` spatial dimensions. It can be negative."""
    if "padding" not in op.attributes:
        return [(0, 0)] * rank
    edges = ir.DenseIntElementsAttr(op.attributes["padding"])
    return [(edges[2 * d], edges[2 * d + 1]) for d in range(rank)]
