"""What XLA computes around a row-wise kernel."""

import jax.numpy as jnp
from jax import Array

from xla_ws.dtypes import F32
from xla_ws.emitters.parts.arguments import Binding
from xla_ws.emitters.rowwise.program import COLUMN_SUMS
from xla_ws.fusion.ir.indexing import Axes
from xla_ws.fusion.ir.instructions import Id, Stack
from xla_ws.fusion.rowwise.spec import RowwiseSpec
from xla_ws.fusion.spec import Fusion
from xla_ws.launch.host import packing
from xla_ws.launch.host.code import HostCode, Records
from xla_ws.launch.roofline import SMALL_KERNEL
from xla_ws.targets.cards import Card


class RowwiseHostCode(HostCode):
    @property
    def _spec(self) -> RowwiseSpec:
        assert isinstance(self.bound.spec, RowwiseSpec)
        return self.bound.spec

    def as_loaded(self, x: Array, binding: Binding) -> Array:
        """XLA cancels this conversion against the one that narrowed an earlier kernel's sum."""
        return x.astype(F32) if binding.argument.dtype == F32 else x

    def from_records(self, records: Records) -> dict[int, Array]:
        """The column sums. One kernel adds up the CTAs' parts of them all."""
        spec = self._spec
        if not spec.column_sums:
            return {}
        totals = records[COLUMN_SUMS].sum(1)
        outputs = {}
        for y in spec.results:
            if spec.is_column_sum(next(spec.pieces(y)).id):
                array, axes = self._stacked(y.id, totals)
                summed = [d for d, axis in enumerate(axes) if axis not in y.index.axes]
                kept = tuple(axis for axis in axes if axis in y.index.axes)
                shape = spec.outputs[y.output].shape
                outputs[y.output] = packing.laid_out(array.sum(summed), kept, y.index, shape)
        return outputs

    def _stacked(self, i: Id, totals: Array) -> tuple[Array, Axes]:
        """A result, with a dimension for each of the axes that come with it."""
        spec = self._spec
        if isinstance(stack := spec.expression[i], Stack):
            arrays, axes = zip(*(self._stacked(part, totals) for part in stack.args), strict=True)
            return jnp.stack(arrays), (stack.along, *axes[0])
        own = spec.batch + spec.columns
        return totals[:, spec.column_sums.index(i)].reshape([axis.size for axis in own]), own

    def seconds(self, fusion: Fusion, card: Card) -> float:
        return SMALL_KERNEL if self._spec.column_sums else 0
