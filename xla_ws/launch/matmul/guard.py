"""A matmul in scaled f16 is right if its product outweighs what f16 has lost."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from xla_ws.emitters.kernel import BoundKernel
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.tiling import Counts, tiling_of
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.matmul.spec import MatmulSpec
from xla_ws.launch.host.code import Records
from xla_ws.launch.scaled.guard import (
    TOLERANCE,
    Flags,
    Operands,
    RangeGuard,
    Search,
    is_normal,
    range_error,
    unit_of,
)
from xla_ws.launch.scaled.records import may_have_lost_terms

_TILE_K = 32
"""With two parts to an operand, a stage is then as large as the usual one."""
_FEW_TERMS, _SPARSE = 16, 1 / 8
"""A sum is short if zeros leave it fewer terms than this count, and than this share."""


class MatmulGuard(RangeGuard):
    def scales(self, operands: Operands) -> Array:
        return jnp.stack(
            [self._unit(operands), 2 / self._limit(operands), self._may_cancel(operands)]
        )

    def flags(self, operands: Operands, records: Records, inputs: Sequence[Array]) -> Flags:
        """A NaN or an infinity would pass for a large element, and hide the small ones."""
        is_unusable = ~(jnp.isfinite(self._limit(operands)) & is_normal(self._unit(operands)))
        lost = may_have_lost_terms(records, self._parameters)
        return Flags(is_unusable | lost.anywhere, is_unusable | lost.each)

    def flag_count(self, fallback: BoundKernel) -> int:
        """One for each tile."""
        assert isinstance(fallback.spec, MatmulSpec)
        assert isinstance(fallback.parameters, MatmulParameters)
        return Counts.of(tiling_of(fallback.spec), fallback.parameters).tiles

    def fallback_parameters(self, search: Search) -> MatmulParameters:
        return dataclasses.replace(self._parameters, tile_k=_TILE_K, deferred=0)

    @property
    def _parameters(self) -> MatmulParameters:
        assert isinstance(self.bound.parameters, MatmulParameters)
        return self.bound.parameters

    def _unit(self, operands: Operands) -> Array:
        (dot,) = self.bound.spec.dots
        return unit_of(dot, operands)

    def _may_cancel(self, operands: Operands) -> Array:
        """A short sum, as with a one-hot operand, is small because its terms are."""
        (dot,) = self.bound.spec.dots
        share = operands[dot.lhs.input].density * operands[dot.rhs.input].density
        return share >= min(_FEW_TERMS / extent(dot.over), _SPARSE)

    def _limit(self, operands: Operands) -> Array:
        """It is never zero, which would make NaNs of a product of zeros."""
        (dot,) = self.bound.spec.dots
        error = range_error(operands[dot.lhs.input], operands[dot.rhs.input], extent(dot.over))
        return jnp.maximum(error / TOLERANCE, 1)
