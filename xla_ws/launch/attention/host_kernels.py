"""The small kernels that XLA runs around one of ours, as `dispatch` writes them."""

from collections.abc import Iterator, Sequence

from xla_ws.emitters.attention import backward
from xla_ws.emitters.kernel import BoundKernel, layout
from xla_ws.fusion.analysis.region import following
from xla_ws.fusion.attention.backward import AttentionBackwardSpec
from xla_ws.fusion.attention.forward import AttentionSpec
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import (
    Load,
    Reduction,
)
from xla_ws.fusion.spec import KernelSpec
from xla_ws.hlo.graph import Node
from xla_ws.launch.attention import score_bound

_MOST_NODES = 400
_BLOCK_MAP_KERNELS = 6
"""One classifies the blocks, four find each tile's bounds, and one puts those together."""


def kernels(bound: BoundKernel) -> list[int]:
    """The bytes that each one moves. Packing and merging are part of the kernel's own time."""
    if not isinstance(bound.spec, AttentionSpec | AttentionBackwardSpec):
        return []
    vectors = _vectors(bound.spec) if isinstance(bound.spec, AttentionBackwardSpec) else ()
    return [*_score_check(bound.spec), *vectors, *_outputs(bound)]


def block_map_kernels(bound: BoundKernel) -> list[int]:
    """Likewise. The block map of a constant mask is worked out when the kernel is built."""
    loads = _block_map_loads(bound)
    if _are_constants(loads, bound.spec):
        return []
    return [sum(load.bytes for load in loads), *[0] * (_BLOCK_MAP_KERNELS - 1)]


def has_run_time_mask(spec: AttentionSpec) -> bool:
    return not _are_constants(_mask_loads(spec), spec)


def block_map_readers(bound: BoundKernel, inputs: Sequence[Node]) -> int:
    """How many attentions have this mask, as layers do. XLA makes their block map once."""
    if isinstance(bound.spec, AttentionSpec | AttentionBackwardSpec) and _score_check(bound.spec):
        return 1  # The map then depends on the layer's own queries and keys.
    counts = (_softmaxes_after(inputs[load.input]) for load in _block_map_loads(bound))
    return max(min(counts, default=1), 1)


def _are_constants(loads: Sequence[Load], spec: KernelSpec) -> bool:
    return all(spec.inputs[load.input].elements is not None for load in loads)


def _block_map_loads(bound: BoundKernel) -> list[Load]:
    has_block_map = any(binding.array is None for binding in bound.inputs)
    return _mask_loads(bound.spec) if has_block_map else []


def _mask_loads(spec: KernelSpec) -> list[Load]:
    if not isinstance(spec, AttentionSpec | AttentionBackwardSpec) or not (
        mask := layout(spec).mask
    ):
        return []
    return mask.loads(spec.expression)


def _softmaxes_after(node: Node) -> int:
    """Each takes a maximum of what follows from `node`, or has become a call that reads it."""
    reached = node, *following(node, _MOST_NODES)
    maxima = [x for x in reached if x.op == "reduce" and x.attributes["reducer"] == "maximum"]
    return len(maxima) + sum(x.op == "func.call" for x in node.users)


def _score_check(spec: AttentionSpec | AttentionBackwardSpec) -> list[int]:
    """A pass over each operand that `score_bound` reads, and the kernel that draws the verdict."""
    passes = [load.bytes for load in score_bound.operands_read(spec, layout(spec))]
    return [*passes, 0] if passes else []


def _vectors(spec: AttentionBackwardSpec) -> Iterator[int]:
    """One kernel for each reduction, one for all the vectors, and two for each scaled operand."""
    plan = backward.arithmetic(spec)
    source, loads = plan.source, plan.source.of_type(Load)
    for fold in source.upstream(plan.vectors.values()).intersection(source.of_type(Reduction)):
        yield sum(loads[i].bytes for i in source.upstream([fold]).intersection(loads))
    if plan.vectors:
        yield 2 * sum(load.bytes for load in plan.vectors)
    for operand in plan.scaling.operands:
        yield operand.bytes
        yield 2 * operand.bytes


def _outputs(bound: BoundKernel) -> Iterator[int]:
    """An output that blocks add to is zeroed first, and converted from f32 afterwards."""
    for binding in bound.outputs:
        dtype, elements = bound.spec.outputs[binding.array or 0].dtype, extent(binding.index.axes)
        stored = binding.argument.dtype.itemsize
        if binding.zeroed:
            yield elements * stored
        if binding.packing or stored != dtype.itemsize:
            yield elements * (stored + dtype.itemsize)
