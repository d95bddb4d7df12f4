"""A `ChunkLoop` as a loop in JAX."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from xla_ws.dtypes import F32, DType
from xla_ws.fusion.ir.indexing import Axes, Index
from xla_ws.fusion.ir.instructions import ChainedDot, Id, Load
from xla_ws.fusion.spec import Result
from xla_ws.fusion.wrappers import ChunkLoop
from xla_ws.launch.host.code import Function
from xla_ws.launch.host.packing import as_rounded, resized, strided


class Chunks:
    """Runs a kernel on one chunk at a time, and has XLA multiply the tiles that it gives."""

    def __init__(self, loop: ChunkLoop, inputs: Sequence[Array], kernel: Function) -> None:
        self._loop, self._inputs, self._kernel = loop, inputs, kernel
        values = (dot.values for dot in loop.expression.of_type(ChainedDot).values())
        self._arrays = {x: self._padded(x, inputs[x.input]) for x in (*loop.sliced, *values)}
        self._transposed = {
            dot: self._k_major(dot)
            for dot in loop.expression.of_type(ChainedDot).values()
            if loop.operand_type == F32 and loop.cut not in dot.over + dot.values.index.axes
        }

    def run(self) -> list[Array]:
        loop = self._loop
        if loop.count == 1:
            totals = self._parts(jnp.int32(0))
        else:
            types = jax.eval_shape(self._parts, jnp.int32(0))
            zeros = [jnp.zeros_like(x) for x in types]
            zeros = self._with_length(zeros, loop.count * loop.width)
            totals = lax.fori_loop(0, loop.count, self._add_chunk, zeros)
        return self._with_length(totals, loop.cut.size)

    def _dimension(self, index: Index) -> int | None:
        """The one that is cut into chunks, if an array has it."""
        axes, cut = index.nesting, self._loop.cut
        return axes.index(cut) if cut in axes else None

    def _padded(self, load: Load, array: Array) -> Array:
        """An input with a dimension for each axis, padded to whole chunks."""
        x = strided(array, load.index, load.index.nesting)
        dimension = self._dimension(load.index)
        if dimension is None:
            return x
        return resized(x, self._loop.count * self._loop.width, dimension)

    def _k_major(self, dot: ChainedDot) -> tuple[Array, Axes]:
        """A copy of its values that runs along the sum. TF32 is slow unless one operand does.

        XLA would fold a plain transpose into the GEMM, but it cannot see through a flat barrier.
        """
        nesting = dot.values.index.nesting
        axes = tuple(sorted(nesting, key=lambda axis: axis in dot.over))
        x = self._arrays[dot.values].transpose([nesting.index(axis) for axis in axes])
        return lax.optimization_barrier(x.ravel()).reshape(x.shape), axes

    def _with_length(self, results: Sequence[Array], length: int) -> list[Array]:
        dimensions = (self._dimension(y.index) for y in self._loop.results)
        pairs = zip(results, dimensions, strict=True)
        return [x if d is None else resized(x, length, d) for x, d in pairs]

    def _chunk(self, load: Load, padded: Array, start: Array) -> Array:
        dimension = self._dimension(load.index)
        if dimension is None or self._loop.count == 1:
            return padded
        return lax.dynamic_slice_in_dim(padded, start, self._loop.width, dimension)

    def _add_chunk(self, n: Array, totals: list[Array]) -> list[Array]:
        """A result that runs along the cut gets its next slice, and any other a further term."""
        start = (n * self._loop.width).astype(jnp.int32)
        updated = []
        for y, total, part in zip(self._loop.results, totals, self._parts(start), strict=True):
            dimension = self._dimension(y.index)
            if dimension is None:
                updated.append(total + part)
            else:
                updated.append(lax.dynamic_update_slice_in_dim(total, part, start, dimension))
        return updated

    def _parts(self, start: Array) -> list[Array]:
        """What the chunk at `start` gives to each result."""
        chunks = (self._chunk(load, self._arrays[load], start) for load in self._loop.sliced)
        # XLA fails to compile a call that takes both a slice in place and that slice's start.
        argument = lax.optimization_barrier(start) if self._loop.count > 1 else start
        outputs = self._launch([*self._inputs, argument, *chunks], start)
        given = dict(zip(self._loop.kernel_results, outputs, strict=True))
        return self._in_order(given, start)

    def _in_order(self, given: Mapping[Id, Array], start: Array) -> list[Array]:
        """Has XLA compute dX before dW, so that it can free a cast of W before dW needs memory."""
        results = self._loop.results
        first = [y for y in results if self._dimension(y.index) is None]
        parts = [self._part(y, given, start) for y in first]
        if self._loop.count == 1 and 0 < len(first) < len(results):
            given, parts = lax.optimization_barrier((given, parts))
        known = dict(zip(first, parts, strict=True))
        return [known[y] if y in known else self._part(y, given, start) for y in results]

    def _launch(self, inputs: Sequence[Array], start: Array) -> list[Array]:
        return self._kernel(*inputs)

    def _part(self, y: Result, given: Mapping[Id, Array], start: Array) -> Array:
        loop = self._loop
        dot = loop.expression[y.id]
        if not isinstance(dot, ChainedDot):
            return given[y.id]
        chunk = self._chunk(dot.values, self._arrays[dot.values], start)
        values, axes = self._transposed.get(dot, (chunk, dot.values.index.nesting))
        is_final = loop.count == 1 or loop.cut in y.index.axes
        return _contracted(
            (given[dot.args[0]], loop.axes),
            (as_rounded(values).astype(F32 if dot.is_wide else loop.operand_type), axes),
            y.index.nesting,
            y.dtype if is_final else F32,
        )


def _contracted(
    lhs: tuple[Array, Axes], rhs: tuple[Array, Axes], result: Axes, dtype: DType
) -> Array:
    """An einsum over named axes. The result is the same along an axis that neither operand has."""
    (a, a_axes), (b, b_axes) = lhs, rhs
    known = sorted({*a_axes, *b_axes})

    def subscripts(axes: Axes) -> list[int]:
        return [known.index(axis) for axis in axes if axis in known]

    y = jnp.einsum(
        a,
        subscripts(a_axes),
        b,
        subscripts(b_axes),
        subscripts(result),
        precision="default",
        preferred_element_type=dtype if dtype == a.dtype else F32,  # cuBLAS gives no other type.
    ).astype(dtype)
    sizes = iter(y.shape)
    shape = [next(sizes) if axis in known else axis.size for axis in result]
    return lax.broadcast_in_dim(y, shape, [d for d, axis in enumerate(result) if axis in known])
