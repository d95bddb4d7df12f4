"""Which dots the tensor cores may run, in what type, and where their operands' elements lie."""

import math
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from xla_ws import dtypes
from xla_ws.errors import Reason, Refusal
from xla_ws.fusion.analysis import quantized
from xla_ws.fusion.ir.indexing import Index, ravel, unravel
from xla_ws.hlo.graph import CONVOLUTION, Convolution, DotAttributes, Node

_MULTIPLIED = *dtypes.HALVES, dtypes.F32
_LEAST_GEMM = 100
"""The default of `xla_gpu_gemm_rewrite_size_threshold`, in elements of both operands."""


def check(dot: Node) -> None:
    """Raises `Refusal` if no kernel could take `dot`, in whatever type it multiplied."""
    attributes: DotAttributes = dot.attributes["dot"]
    if obstacle := dot.attributes.get("obstacle"):
        raise Refusal(*obstacle)
    if attributes.pinned_by:
        raise Refusal(
            "xla-metadata", f"a fusion would break its XLA metadata `{attributes.pinned_by}`"
        )
    if is_empty(dot):
        raise Refusal("empty", "it is empty")
    if quantized.is_direct_or_integer(dot) and quantized.operands(dot):
        return
    if any(x.dtype not in _MULTIPLIED for x in (*dot.factors, dot)):
        raise Refusal(*_wrong_type(dot))


def _wrong_type(dot: Node) -> Reason:
    roles = "left operand", "right operand", "result"
    arrays = zip(roles, (*dot.factors, dot), type_names(dot), strict=True)
    role, name = next((role, name) for role, x, name in arrays if x.dtype not in _MULTIPLIED)
    if "?" in name:
        return Reason("dynamic-shape", f"its {role} is {name}, and kernels need fixed sizes")
    if quantized.is_direct(dot):
        return Reason("element-type", quantized.obstacle(dot))
    element, _, _ = name.partition("[")
    sources = {
        x.operands[0].dtype if x.op in ("convert", "widen") else x.dtype for x in dot.factors
    }
    if dot.dtype == dtypes.I32 and sources == {dtypes.I8}:
        return Reason("element-type", quantized.too_long(dot))
    if dot.dtype == dtypes.I32 and dtypes.I32 not in sources and role != "result":
        names = " and ".join(sorted(map(dtypes.short_name, sources)))
        return Reason("element-type", f"it multiplies {names}, and kernels take no integers but i8")
    return Reason(
        "element-type",
        f"its {role} is in {element}, and kernels multiply bf16, f16, f32, or two operands in"
        " e4m3, e5m2 or int8",
    )


def type_names(dot: Node) -> tuple[str, ...]:
    """Those of its two operands and of its result."""
    return dot.attributes.get("types") or tuple(map(spelled, (*dot.factors, dot)))


def spelled(node: Node) -> str:
    return dtypes.spelled(node.dtype, node.shape)


def is_empty(node: Node) -> bool:
    """Whether it is a dot with an empty operand or result."""
    return node.is_dot and any(x.size == 0 for x in (node, *node.operands))


def has_sizes(dot: Node) -> bool:
    """Whether all of its sizes are known, and none is zero."""
    is_dynamic = any("?" in name for name in dot.attributes.get("types", ()))
    return not is_dynamic and not is_empty(dot)


def stored_types(dot: Node) -> set[dtypes.DType]:
    return {origin(x).dtype for x in dot.factors}


def is_wide(dot: Node) -> bool:
    """Whether XLA runs it in TF32."""
    return dtypes.F32 in stored_types(dot) and dot.attributes["dot"].rounds_to is None


def lineage(operand: Node) -> Iterator[Node]:
    """`operand`, then each value that it merely views or widens."""
    yield operand
    while operand.is_view or _widens(operand):
        operand = operand.operands[0]
        yield operand


def origin(operand: Node) -> Node:
    """The value behind all of its views and widenings."""
    *_, first = lineage(operand)
    return first


def readers(value: Node) -> Iterator[Node]:
    """The dots with an operand whose origin is `value`."""
    for user in value.users:
        if user.is_dot:
            yield user
        elif user.is_view or _widens(user):
            yield from readers(user)


def sharing_an_operand(dot: Node) -> set[Node]:
    """The dots with an operand of the same origin as one of `dot`'s, itself among them."""
    return {reader for operand in dot.factors for reader in readers(origin(operand))}


def is_worth_sharing(value: Node, left_to_xla: Container[Node]) -> bool:
    """Whether XLA would compute and write a kernel's input again, for a dot of its own."""
    return value.is_pointwise and any(dot in left_to_xla for dot in readers(value))


def _widens(node: Node) -> bool:
    if node.op != "convert":
        return False
    return node.dtype == dtypes.F32 and node.operands[0].dtype in dtypes.HALVES


def group_count(dot: Node) -> int:
    """A dense dot has one group."""
    return dot.operands[2].shape[-1] if dot.attributes["dot"].ragged else 1


def group_dimension(dot: Node) -> int | None:
    """The dimension along which the right operand has a matrix for each group, if it has one."""
    attributes: DotAttributes = dot.attributes["dot"]
    return attributes.ragged.group_dimension if attributes.ragged else None


class Sizes(NamedTuple):
    """A ragged dot has the sizes of a dense one with as many multiplications."""

    batch: int
    m: int
    n: int
    k: int

    @property
    def skips_tensor_cores(self) -> bool:
        """XLA runs such a dot as products and sums, and so does not round f32 to TF32."""
        return min(self.m, self.n, self.k) == 1 or (self.m + self.n) * self.k < _LEAST_GEMM


def sizes(dot: Node) -> Sizes:
    lhs, rhs = dot.factors
    if dot.op == CONVOLUTION:
        return _sizes_of_convolution(dot, dot.attributes["dot"].convolution)
    batch = math.prod(lhs.shape[d] for d in dot.attributes["dot"].batch[0])
    k = dot.contracted_size
    matrices = 1 if group_dimension(dot) is None else group_count(dot)
    return Sizes(batch, lhs.size // (batch * k), rhs.size // (batch * k * matrices), k)


def _sizes_of_convolution(node: Node, convolution: Convolution) -> Sizes:
    """The zeros between a dilated input's elements do not count, since no one multiplies them."""
    kernel = node.operands[1]
    features = kernel.shape[convolution.features[0]]
    dilation = math.prod(x.input_dilation for x in convolution.spatial)
    terms = max(kernel.size // features // dilation, 1)
    return Sizes(convolution.groups, node.size // features, features // convolution.groups, terms)


def operand_indices(dot: Node, index: Index, contracted: Index) -> list[Index]:
    """The positions in the operands of the term `contracted` of the result's element `index`.

    For `x @ w`, the element `[m, n]` and the term `k` give `x[m, k]` and `w[k, n]`.
    """
    coordinates = operand_coordinates(dot, unravel(index, dot.shape), contracted)
    return [ravel(at, x.shape) for at, x in zip(coordinates, dot.factors, strict=True)]


def operand_coordinates(
    dot: Node, result: Iterable[Index], contracted: Index, group: Index | None = None
) -> list[list[Index]]:
    """As `operand_indices`, by dimensions. `group` is the place along a `group_dimension`."""
    attributes: DotAttributes = dot.attributes["dot"]
    at = iter(result)
    shared = [next(at) for _ in attributes.batch[0]] + unravel(contracted, dot.contracted_shape)
    coordinates = []
    for side, operand in enumerate(dot.factors):
        known = dict(zip(attributes.batch[side] + attributes.contracted[side], shared, strict=True))
        if side == 1 and group is not None and (d := group_dimension(dot)) is not None:
            known[d] = group
        coordinates.append(
            [known[d] if d in known else next(at) for d in range(len(operand.shape))]
        )
    return coordinates


def other_indices(dot: Node, side: int, index: Index, free: Index) -> tuple[Index, Index]:
    """The positions in the other operand and in the result, given `index` in the operand `side`.

    `free` runs over the dimensions that only the other operand has. For `p @ v` and side 0,
    `p[m, k]` and `n` give `v[k, n]` and the result's `[m, n]`.
    """
    attributes: DotAttributes = dot.attributes["dot"]
    given, other = dot.operands[side], dot.operands[1 - side]
    given_shared = attributes.batch[side] + attributes.contracted[side]
    other_shared = attributes.batch[1 - side] + attributes.contracted[1 - side]
    other_free = [d for d in range(len(other.shape)) if d not in other_shared]

    at = unravel(index, given.shape)
    free_at = unravel(free, [other.shape[d] for d in other_free])
    other_at = {b: at[a] for a, b in zip(given_shared, other_shared, strict=True)}
    other_at.update(zip(other_free, free_at, strict=True))

    batch = [at[d] for d in attributes.batch[side]]
    own = [coordinate for d, coordinate in enumerate(at) if d not in given_shared]
    result_at = batch + own + free_at if side == 0 else batch + free_at + own
    return ravel([other_at[d] for d in sorted(other_at)], other.shape), ravel(result_at, dot.shape)
