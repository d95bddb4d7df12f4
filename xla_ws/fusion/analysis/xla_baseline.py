"""What XLA would run in a fusion's place."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xla_ws.dtypes import EIGHT_BITS, FP8
from xla_ws.fusion.analysis import dot_nodes, quantized, region, variances
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import Constant, Dot, Load, Max, Operation, Pointwise, Reduction
from xla_ws.hlo.graph import Convolution, Node, Precision
from xla_ws.options import Options
from xla_ws.targets.cards import ALIGNMENT, CACHE_LINE

_LEAST_FOR_A_GEMM = 10**7
"""XLA's threshold on the elements of both operands."""
_REDUCING_OVERHEAD = 1.1
_SUMMING_GROUPS = 2**23
"""What a pass loses, in bytes, if it also sums along the last dimension, as GroupNorm's does."""


@dataclass(frozen=True)
class Gemm:
    """A dot as XLA runs it."""

    sizes: dot_nodes.Sizes
    bytes: int
    unaligned_bytes: int
    """The size of the arrays whose rows cuBLAS needs padded."""
    is_wide: bool
    """It runs in TF32."""
    straddles: bool
    """Some array's rows start in the middle of cache lines."""
    is_full_f32: bool = False
    """It is wide, and asks for more than TF32."""
    has_k_major_operand: bool = True
    """TF32's MMAs read no other, so without one cuBLAS must transpose both on the way."""
    groups: int = 1
    """XLA runs a ragged dot once for each group, on a copy in which the other groups are zero.
    It may multiply the zeros of a transposed convolution's input likewise."""
    is_8_bit: bool = False
    is_promoted: bool = False
    """It is in fp8, and asks for a precision at which cuBLAS adds up partial sums in f32."""
    transposed_bytes: int = 0
    """The size of the operands in 8 bits that XLA must first make K-major."""

    @property
    def is_a_reduction(self) -> bool:
        """XLA runs a small matrix times a vector as one, which computes its operands on the way."""
        _, m, n, k = self.sizes
        return min(m, n) == 1 and (m + n) * k < _LEAST_FOR_A_GEMM

    @classmethod
    def in_8_bits(cls, dot: Node) -> "Gemm":
        """For a dot of which XLA finds the operands in 8 bits, even if they are dequantized."""
        return _in_8_bits(cls.of(dot), dot)

    @classmethod
    def of(cls, dot: Node, merged: int = 1) -> "Gemm":
        """XLA puts the columns of `merged` dots side by side, which can align their rows."""

        def row_bytes(x: Node) -> int:
            has_columns = x.shape[-1:] == dot.shape[-1:]
            return x.shape[-1] * x.dtype.itemsize * (merged if has_columns else 1)

        arrays = dot, *dot.factors
        rows = [(x, row_bytes(x)) for x in arrays if len(x.shape) > 1]
        if convolution := dot.attributes["dot"].convolution:
            rows = _rows_for_cudnn(dot, convolution)
        total = sum(x.bytes for x in arrays)
        padded = sum(x.bytes for x, row in rows if row % ALIGNMENT)
        straddles = any(row % CACHE_LINE for _, row in rows)
        is_wide = dot_nodes.is_wide(dot)
        is_full_f32 = is_wide and dot.attributes["dot"].precision == Precision.F32
        summed = zip(dot.factors, dot.attributes["dot"].contracted, strict=True)
        is_k_major = bool(convolution) or any(
            len(x.shape) - 1 in dimensions for x, dimensions in summed
        )
        sizes, groups = dot_nodes.sizes(dot), dot_nodes.group_count(dot)
        groups *= _dilation_in_memory(dot, convolution) if convolution else 1
        total += (groups - 1) * dot.operands[0].bytes
        gemm = cls(sizes, total, padded, is_wide, straddles, is_full_f32, is_k_major, groups)
        return _in_8_bits(gemm, dot) if quantized.is_direct(dot) else gemm


def _rows_for_cudnn(node: Node, convolution: Convolution) -> list[tuple[Node, int]]:
    """The input and the result with the bytes of a pixel, since XLA puts their channels last."""
    image = node.operands[0]
    channels = image.shape[convolution.stored_channels]
    features = node.shape[convolution.features[1]]
    return [(image, channels * image.dtype.itemsize), (node, features * node.dtype.itemsize)]


def _dilation_in_memory(node: Node, convolution: Convolution) -> int:
    """XLA gives cuDNN a dilated input as it is only if the convolution looks like a gradient."""
    kernel, spatial = node.operands[1], convolution.spatial
    is_reversed = "reverses" in dot_nodes.origin(kernel).attributes or all(
        x.is_reversed for x in spatial
    )
    is_of_a_kernel = all(kernel.shape[x.kernel] > node.shape[x.result] for x in spatial)
    return 1 if is_reversed or is_of_a_kernel else math.prod(x.input_dilation for x in spatial)


def _in_8_bits(gemm: Gemm, dot: Node) -> Gemm:
    summed = zip(dot.factors, dot.attributes["dot"].contracted, strict=True)
    transposed = sum(x.size for x, dimensions in summed if _contiguous(x) not in dimensions)
    total = dot.bytes + sum(x.size for x in dot.factors)
    is_promoted = (
        dot.factors[0].dtype in FP8 and dot.attributes["dot"].precision != Precision.DEFAULT
    )
    return replace(
        gemm,
        bytes=total,
        is_wide=False,
        is_8_bit=True,
        is_promoted=is_promoted,
        transposed_bytes=transposed,
    )


def _contiguous(operand: Node) -> int:
    """The dimension that is last in memory. XLA folds a transpose into its dot."""
    if operand.op != "transpose":
        return len(operand.shape) - 1
    return int(operand.attributes["permutation"].index(_contiguous(operand.operands[0])))


@dataclass(frozen=True)
class XlaBaseline:
    """XLA runs the dots, and the epilogue in one of three ways.

    The epilogue is a kernel of its own, or it fuses into its consumer, or else cuBLAS applies it.
    """

    gemms: tuple[Gemm, ...]
    epilogue_bytes: int
    """The traffic that the epilogue adds to the dots' own."""
    epilogue_is_a_kernel: bool
    fuses_into_consumer: bool = False
    """The epilogue becomes part of the kernel that uses its result."""
    joins_a_gemm: bool = False
    """The epilogue reads another dot of the same operand, and XLA would run both as one."""
    further_kernels: int = 0
    """Those that XLA launches beside the dots and the epilogue, such as a norm's."""
    transposed_bytes: int = 0
    """The size of the results in 8 bits that some of those transpose."""
    spared_memory: int = 0
    """The bytes of the temporaries that XLA's version needs and the fusion does not."""

    @property
    def saves_a_pass(self) -> bool:
        is_one_gemm = sum(gemm.groups for gemm in self.gemms) <= 1
        return self.epilogue_is_a_kernel or self.further_kernels > 0 or not is_one_gemm

    @property
    def bytes(self) -> int:
        return sum(gemm.bytes for gemm in self.gemms) + self.epilogue_bytes


def baseline_of(
    expression: Expression,
    grown: region.Region,
    fused: Sequence[Node],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    options: Options,
) -> XlaBaseline:
    """It takes the `inputs` to be in memory. `copies.py` accounts for those that are not."""
    baseline = _from_its_operands(expression, grown, fused, inputs, outputs)
    baseline = _with_quantizing_passes(baseline, expression, fused, outputs)
    return _with_dequantized_operands(baseline, expression, fused, options)


def _with_dequantized_operands(
    baseline: XlaBaseline, expression: Expression, fused: Sequence[Node], options: Options
) -> XlaBaseline:
    """XLA may find their 8 bits again. Otherwise it writes them out wide."""
    if partial_bytes := sum(dot.attributes["dot"].partial_bytes for dot in fused):
        traffic = baseline.epilogue_bytes + 2 * partial_bytes
        gemms = tuple(map(_in_8_bits, baseline.gemms, fused))
        return XlaBaseline(gemms, traffic, epilogue_is_a_kernel=True, spared_memory=partial_bytes)
    is_8_bit = all(x.dtype in EIGHT_BITS for x in expression.operands)
    if not is_8_bit or all(map(quantized.is_direct, fused)):
        return baseline
    is_hidden = options.xla_has_own_gemms and any(map(quantized.is_widened_for_xlas_gemm, fused))
    if all(map(quantized.is_8_bit_for_xla, fused)) and not is_hidden:
        return replace(baseline, gemms=tuple(map(_in_8_bits, baseline.gemms, fused)))
    widened = {x for dot in fused for x in dot.factors}
    dequantizing = sum(x.size + x.bytes for x in widened)
    return replace(
        baseline,
        epilogue_bytes=baseline.epilogue_bytes + dequantizing,
        further_kernels=baseline.further_kernels + len(widened),
        fuses_into_consumer=False,
    )


def _with_quantizing_passes(
    baseline: XlaBaseline, expression: Expression, fused: Sequence[Node], outputs: Sequence[Node]
) -> XlaBaseline:
    """XLA takes a kernel each to find a greatest magnitude, to quantize and to transpose."""
    narrow = [y for y in outputs if y.dtype in EIGHT_BITS]
    passes = [y.bytes for y in narrow if y.op == "transpose"]
    baseline = replace(baseline, transposed_bytes=sum(passes))
    if narrow and expression.of_type(Max):
        loaded = sum(load.bytes for load in expression.of_type(Load).values())
        passes.append(loaded + sum(dot.bytes for dot in fused))
    return replace(
        baseline, epilogue_bytes=baseline.epilogue_bytes + sum(passes), further_kernels=len(passes)
    )


def _from_its_operands(
    expression: Expression,
    grown: region.Region,
    fused: Sequence[Node],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
) -> XlaBaseline:
    gemms = tuple(_gemm_of_views(dot, fused) for dot in fused)
    read = sum(load.bytes for load in expression.of_type(Load).values())
    if _is_only_scaled_in_fp8(expression):
        return XlaBaseline(gemms, read, epilogue_is_a_kernel=False)
    is_stored = any(region.must_be_stored(node, grown) for node in outputs)
    is_left_out = _has_a_bias_by_heads(expression, inputs, fused[0]) or (
        is_stored and _has_a_shared_residual(expression, inputs, fused[0])
    )
    if _fits_cublas(expression) and not is_left_out:
        return XlaBaseline(gemms, read, epilogue_is_a_kernel=False)

    read += sum(dot.bytes for dot in fused)
    computed = [node for node in outputs if node not in fused]
    if any(map(region.is_a_statistic, outputs)):
        read = of_sums([node for node in outputs if node.op == "reduce"], read)
    written = sum(node.bytes for node in computed)
    if any(node.op == "reduce" or region.must_be_stored(node, grown) for node in computed):
        joins_a_gemm = _reads_a_sibling(fused, inputs)
        return XlaBaseline(
            gemms, read + written, epilogue_is_a_kernel=True, joins_a_gemm=joins_a_gemm
        )
    added = read - sum(node.bytes for node in outputs)
    return XlaBaseline(gemms, added, epilogue_is_a_kernel=False, fuses_into_consumer=True)


def of_sums(totals: Sequence[Node], read: int) -> int:
    """The traffic that takes as long as XLA's passes for the sums of a norm, which each `read`.

    Sums share a pass if they are alike. A variance has to wait for its mean.
    """
    passes = {
        (x.operands[0].shape, x.attributes["dimensions"], x.dtype, bool(variances.sum_behind(x)))
        for x in totals
    }
    by_groups = sum(dimensions[-1] == len(shape) - 1 for shape, dimensions, *_ in passes)
    return int(len(passes) * read * _REDUCING_OVERHEAD) + by_groups * _SUMMING_GROUPS


def _reads_a_sibling(fused: Sequence[Node], inputs: Sequence[Node]) -> bool:
    return any(not dot_nodes.sharing_an_operand(dot).isdisjoint(inputs) for dot in fused)


def _gemm_of_views(dot: Node, fused: Sequence[Node]) -> Gemm:
    """XLA's GEMM reads a repeated operand where it lies, as ours does."""
    merged = sum(x.operands[0] is dot.operands[0] and x.shape == dot.shape for x in fused)
    gemm = Gemm.of(dot, merged)
    repeated = (
        x.bytes - min(y.size for y in dot_nodes.lineage(x)) * x.dtype.itemsize for x in dot.factors
    )
    return replace(gemm, bytes=gemm.bytes - sum(repeated))


def _has_a_bias_by_heads(expression: Expression, inputs: Sequence[Node], dot: Node) -> bool:
    """XLA hands cuBLAS a bias only if it is a vector or has the shape of the result."""
    loads = expression.of_type(Load).values()
    arrays = (inputs[x.input] for x in loads if x.bytes == inputs[x.input].bytes)
    return any(max(x.shape, default=1) < x.size < dot.size for x in arrays)


def _has_a_shared_residual(expression: Expression, inputs: Sequence[Node], dot: Node) -> bool:
    """XLA's GEMM takes in no computed array that is also read elsewhere. cuDNN does."""
    arrays = (inputs[x.input] for x in expression.of_type(Load).values())
    shared = (x for x in arrays if x.is_pointwise and len(x.users) > 1)
    return dot.op == "dot" and any(x.size == dot.size for x in shared)


def _is_only_scaled_in_fp8(expression: Expression) -> bool:
    """cuBLAS takes a scale for each of two whole operands."""
    dots = expression.of_type(Dot)
    if len(dots) > 1 or len(expression.results) > 1 or expression.operands[0].dtype not in FP8:
        return False
    after_dot = expression.downstream(dots)
    return all(
        isinstance(x, Pointwise)
        and x.op in ("multiply", "convert")
        and not any(expression.axes[arg] for arg in x.args if arg not in after_dot)
        for i, x in expression.of_type(Operation).items()
        if i in after_dot
    )


def _fits_cublas(expression: Expression) -> bool:
    """Whether the epilogue is at most a scale, a bias or a residual, and a ReLU, in that order."""
    dots = expression.of_type(Dot)
    if len(dots) > 1 or len(expression.results) > 1 or expression.of_type(Reduction):
        return all(result in dots for result in expression.results)
    is_in_cudnn = any(x.patches for x in expression.operands)  # That takes a bias and a residual.
    remaining = ["add", "add", "maximum"] if is_in_cudnn else ["multiply", "add", "maximum"]
    after_dot = expression.downstream(dots)
    for i, operation in expression.of_type(Operation).items():
        if i not in after_dot:
            continue
        others = [expression[arg] for arg in operation.args if arg not in after_dot]
        if (
            not isinstance(operation, Pointwise)
            or operation.op not in remaining
            or len(others) != 1
        ):
            return False
        if operation.op == "multiply" and not isinstance(others[0], Constant):
            return False
        if operation.op == "maximum" and others[0] != Constant("0.0", operation.dtype):
            return False
        remaining = remaining[remaining.index(operation.op) + 1 :]
    return True
