"""Finishes the reductions of an epilogue, of which each tile gives one part."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from xla_ws.dtypes import F32
from xla_ws.emitters.matmul.tiling import tiling_of
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import Id, Max, SquaredDeviations
from xla_ws.fusion.matmul.spec import MatmulSpec
from xla_ws.launch.host import merging, packing
from xla_ws.launch.host.code import HostCode, RawOutputs


class MatmulHostCode(HostCode):
    def merge(self, raw: RawOutputs) -> dict[int, Array]:
        spec = self.bound.spec
        assert isinstance(spec, MatmulSpec)
        unpacked = {y.id: packing.parts(*raw[y.output]) for y in spec.reduced}
        arrays = {i: parts.array for i, parts in unpacked.items()}

        def row_max_of(i: Id) -> Array:
            return arrays[i].max(unpacked[i].partial, keepdims=True)

        outputs = {}
        for y in spec.reduced:
            _, axes, partial = unpacked[y.id]
            parts = merging.moved_to_row_max(spec.expression, y.id, arrays, row_max_of)
            if isinstance(reduction := spec.expression[y.id], SquaredDeviations):
                parts += self._between_parts(unpacked[reduction.args[1]], extent(reduction.over))
            is_max = isinstance(spec.expression[y.id], Max)
            whole = parts.max(partial) if is_max else parts.sum(partial)
            outputs[y.output] = packing.laid_out(whole, axes, y.index, spec.outputs[y.output].shape)
        return outputs

    def _between_parts(self, sums: packing.Parts, terms: int) -> Array:
        """By Chan's formula, what each part's distance from the whole mean adds to a variance."""
        columns, width = extent(tiling_of(self.bound.spec).n), self.bound.parameters.tile_n
        counts = np.minimum(columns - np.arange(0, columns, width), width).astype(F32)
        counts = counts.reshape(-1, *[1] * (sums.array.ndim - 1))
        mean = sums.array.sum(sums.partial, keepdims=True) / terms
        return counts * jnp.square(sums.array / counts - mean)
