"""Finishes the reductions of an epilogue, of which each tile gives one part."""

from jax import Array

from xla_ws.fusion.ir.instructions import Id, Max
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
            is_max = isinstance(spec.expression[y.id], Max)
            whole = parts.max(partial) if is_max else parts.sum(partial)
            outputs[y.output] = packing.laid_out(whole, axes, y.index, spec.outputs[y.output].shape)
        return outputs
