"""Finishes the reductions of an epilogue, of which each tile gives one part."""

import numpy as np
from jax import Array

from xla_ws.dtypes import F32
from xla_ws.emitters.matmul.moments import Moments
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
                parts = self._about_the_mean(parts, unpacked[reduction.args[1]], reduction)
            is_max = isinstance(spec.expression[y.id], Max)
            whole = parts.max(partial) if is_max else parts.sum(partial)
            outputs[y.output] = packing.laid_out(whole, axes, y.index, spec.outputs[y.output].shape)
        return outputs

    def _about_the_mean(
        self, stored: Array, sums: packing.Parts, variance: SquaredDeviations
    ) -> Array:
        """Each tile's second moment about the mean of the whole, with the rank of `stored`."""
        columns, width = extent(tiling_of(self.bound.spec).n), self.bound.parameters.tile_n
        counts = np.minimum(columns - np.arange(0, columns, width), width).astype(F32)
        counts = counts.reshape(-1, *[1] * (sums.array.ndim - 1))
        moments = Moments(*stored)
        mean = sums.array.sum(sums.partial, keepdims=True) / extent(variance.over)
        shift = moments.pivot - mean
        return (moments.second + shift * (2 * moments.first + counts * shift))[None]
