"""Finishes an argmax, of which each block of columns gives its best."""

import jax.numpy as jnp
from jax import Array

from xla_ws.fusion.ir.instructions import ArgMax
from xla_ws.fusion.spec import Fusion, Result
from xla_ws.launch.host import packing
from xla_ws.launch.host.code import HostCode, RawOutputs
from xla_ws.launch.roofline import SMALL_KERNEL
from xla_ws.targets.cards import Card

_LAST = 2**31 - 1
"""The lower half of a block's best is this, less its position. See `row_argmax` in the prelude."""


class SkinnyHostCode(HostCode):
    def merge(self, raw: RawOutputs) -> dict[int, Array]:
        outputs = {}
        for y in self._searches:
            parts, axes, partial = packing.parts(*raw[y.output])
            position = (_LAST - (parts.max(partial) & _LAST)).astype(jnp.int32)
            shape = self.bound.spec.outputs[y.output].shape
            outputs[y.output] = packing.laid_out(position, axes, y.index, shape)
        return outputs

    def seconds(self, fusion: Fusion, card: Card) -> float:
        return len(self._searches) * SMALL_KERNEL

    @property
    def _searches(self) -> list[Result]:
        spec = self.bound.spec
        return [y for y in spec.results if isinstance(spec.expression[y.id], ArgMax)]
