"""What XLA computes around attention's kernels, and what its small kernels for that cost."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from jax import Array, lax

from xla_ws.dtypes import F32
from xla_ws.emitters.attention import backward
from xla_ws.emitters.parts.arguments import BLOCK_MAP
from xla_ws.fusion.analysis.dot_nodes import Sizes
from xla_ws.fusion.analysis.region import following
from xla_ws.fusion.attention.numerics.ranges import Scaling
from xla_ws.fusion.attention.spec import AttentionBackwardSpec
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import Load, Reduction
from xla_ws.fusion.spec import Fusion, KernelSpec
from xla_ws.hlo.graph import Node
from xla_ws.launch.attention import row_term, score_bound, vectors
from xla_ws.launch.attention.block_map import block_map
from xla_ws.launch.attention.tiling import tiling_of
from xla_ws.launch.host.code import Build, HostCode, Prepared, RawOutputs
from xla_ws.launch.host.packing import as_tf32, unpack
from xla_ws.launch.roofline import LAUNCH, SMALL_KERNEL
from xla_ws.targets.cards import Card

_MAX_NODES = 400
"""How far the graph is searched for other readers of a mask."""
_BOUNDS_KERNELS = 5
"""Once one kernel has classified the blocks, four find each tile's bounds and one joins those."""


class AttentionHostCode(HostCode):
    def table(self, inputs: Sequence[Array]) -> Array:
        return block_map(self.bound.spec, self.bound.parameters, inputs)

    def before_splitting(self, number: int, x: Array) -> Array:
        """Queries and keys in two parts are rounded to TF32, as XLA and scaled f16 round them.

        The scores may meet a logsumexp that either of those has computed. XLA does not round what
        it multiplies without its tensor cores, such as a single query.
        """
        spec, scores = self.bound.spec, self.bound.spec.dots[0]
        sizes = Sizes(*map(extent, (spec.batch, spec.rows, spec.columns, scores.over)))
        is_rounded = not sizes.skips_tensor_cores and any(
            side.input == number and side.parts == 2 for side in (scores.lhs, scores.rhs)
        )
        return as_tf32(x.astype(F32)) if is_rounded else x

    def seconds(self, fusion: Fusion, card: Card) -> float:
        """A block map's kernels are too small to have a ramp."""
        own = sum(SMALL_KERNEL + size / card.bandwidth for size in self.kernels())
        mapping = sum(LAUNCH + size / card.bandwidth for size in self.block_map_kernels())
        return own + mapping / self._block_map_readers(fusion.inputs)

    def kernels(self) -> list[int]:
        """The bytes that each one moves. The inputs' relayouts are in the kernel's own time."""
        return [*self._score_check(), *self._preparation(), *self._conversions()]

    def block_map_kernels(self) -> list[int]:
        """Likewise. The block map of a constant mask is worked out when the kernel is built."""
        loads = self._block_map_loads()
        if _are_constants(loads, self.bound.spec):
            return []
        return [sum(load.bytes for load in loads)] + [0] * _BOUNDS_KERNELS

    def _block_map_loads(self) -> list[Load]:
        has_block_map = any(binding.name == BLOCK_MAP for binding in self.bound.inputs)
        return _mask_loads(self.bound.spec) if has_block_map else []

    def _block_map_readers(self, inputs: Sequence[Node]) -> int:
        """How many attentions have this mask, as layers do. XLA makes their block map once."""
        if self._score_check():
            return 1  # The map then depends on the layer's own queries and keys.
        counts = (_softmaxes_after(inputs[load.input]) for load in self._block_map_loads())
        return max(min(counts, default=1), 1)

    def _score_check(self) -> list[int]:
        """A pass over each operand that `score_bound` reads, and a kernel to draw the verdict."""
        spec = self.bound.spec
        if not self._block_map_loads() and tiling_of(spec).key_range:
            return []
        passes = [load.bytes for load in score_bound.operands_read(spec, tiling_of(spec))]
        return [*passes, 0] if passes else []

    def _preparation(self) -> Iterator[int]:
        """The kernels of `prepare`."""
        return iter(())

    def _conversions(self) -> Iterator[int]:
        """An output that CTAs add to is zeroed first, and converted from f32 afterwards."""
        for binding in self.bound.outputs:
            if binding.array is None:
                continue
            elements = extent(binding.index.axes)
            wanted = self.bound.spec.outputs[binding.array].dtype.itemsize
            stored = binding.argument.dtype.itemsize
            if binding.zeroed:
                yield elements * stored
            if binding.packing or stored != wanted:
                yield elements * (stored + wanted)


class BackwardHostCode(AttentionHostCode):
    @property
    def _spec(self) -> AttentionBackwardSpec:
        assert isinstance(self.bound.spec, AttentionBackwardSpec)
        return self.bound.spec

    def prepare(self, inputs: Sequence[Array], build: Build) -> Prepared:
        kernel = row_term.kernel_for(self.bound)
        if kernel is None:
            return vectors.prepare(self._spec, inputs, {})
        sums, zeros = kernel.run(inputs, build)
        return dataclasses.replace(vectors.prepare(self._spec, inputs, sums), zeros=zeros)

    def merge(self, raw: RawOutputs) -> dict[int, Array]:
        """Fills in the parts of a concatenation that the kernel left, and gives each as a slice.

        XLA folds the program's concatenation of those adjacent slices back into the array.
        """
        whole = self._spec.concatenation
        shared = next((array for array, binding in raw.values() if binding.shared_shape), None)
        if whole is None or shared is None:
            return {}
        axis = whole.permutation.index(whole.dimension)
        length = shared.shape[axis] // len(whole.outputs)
        for part, n in enumerate(whole.outputs):
            if n in raw and not raw[n][1].shared_shape:
                own = unpack(*raw[n], self._spec.outputs[n].shape).astype(shared.dtype)
                own = own.transpose(whole.permutation)
                shared = lax.dynamic_update_slice_in_dim(shared, own, part * length, axis)
        # Without the barrier, XLA would take a slice from its update before it saw the others.
        joined = lax.optimization_barrier(shared).transpose(np.argsort(whole.permutation).tolist())
        return {
            n: lax.slice_in_dim(joined, part * length, (part + 1) * length, axis=whole.dimension)
            for part, n in enumerate(whole.outputs)
        }

    def _preparation(self) -> Iterator[int]:
        """One kernel for each reduction, one for all the vectors, two for each scaled operand."""
        arithmetic = backward.arithmetic(self._spec)
        source = arithmetic.source
        loads, reductions = source.of_type(Load), source.of_type(Reduction)
        for reduction in source.upstream(arithmetic.vectors.values()).intersection(reductions):
            yield sum(loads[i].bytes for i in source.upstream([reduction]).intersection(loads))
        if arithmetic.vectors:
            yield 2 * sum(load.bytes for load in arithmetic.vectors)
        if isinstance(arithmetic.scaling, Scaling):
            for operand in arithmetic.scaling.operands:
                yield operand.bytes
                yield 2 * operand.bytes
        else:  # The guard reads the rows and the channels of each operand, and the rows of dQ.
            for operand in self._spec.expression.operands:
                yield from (operand.bytes, operand.bytes, 0, 0)
            yield 2 * self._spec.dots[0].rhs.bytes


def needs_a_block_map(spec: KernelSpec) -> bool:
    """Whether XLA must make one at run time."""
    return has_run_time_mask(spec) and tiling_of(spec).key_range is None


def has_run_time_mask(spec: KernelSpec) -> bool:
    return not _are_constants(_mask_loads(spec), spec)


def _are_constants(loads: Sequence[Load], spec: KernelSpec) -> bool:
    return all(spec.inputs[load.input].elements is not None for load in loads)


def _mask_loads(spec: KernelSpec) -> list[Load]:
    mask = tiling_of(spec).mask
    return mask.loads(spec.expression) if mask else []


def _softmaxes_after(node: Node) -> int:
    """Each takes a maximum of what follows from `node`."""
    reached = node, *following(node, _MAX_NODES)
    maxima = [x for x in reached if x.op == "reduce" and x.attributes["reducer"] == "maximum"]
    return len(maxima)
