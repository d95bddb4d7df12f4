"""Judges results by the numerics contract, array by array."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xla_ws.judging.race import UNTUNED

_FEW = 16
"""With fewer elements than this, XLA's error can be small by luck."""
_ROUNDING = 2.0**-9
_NOISE_FACTOR = 32
"""Rounding noise depends on the order of the sums, so only its magnitude is compared."""


@dataclass(frozen=True)
class Distance:
    """How far one array is from the reference."""

    array: str
    elements: int
    is_float: bool
    error: float
    """For floats, the L2 norm of the difference. Otherwise, the number of elements that differ."""
    norm: float
    """For floats, the L2 norm of the reference. Otherwise, the number of elements."""

    @property
    def relative(self) -> float:
        return self.error / self.norm if self.norm else self.error

    @property
    def is_noise(self) -> bool:
        """Whether the array is zero but for rounding, as a key bias's gradient is."""
        return self.is_float and self.error > self.norm / 2


@dataclass(frozen=True)
class Accuracy:
    """The relative errors of the array that is nearest to its bound, or furthest over it."""

    array: str
    ours: float
    xla: float
    holds: bool

    def __str__(self) -> str:
        return f"the error in result{self.array} is {self.ours:.2e}, and XLA's is {self.xla:.2e}"


def distances(result: Any, exact: Any) -> list[Distance]:
    """All that the checks need of a result, so that it can be dropped."""
    named = jax.tree.leaves_with_path(result)
    norms = [_norms(x, y) for (_, x), y in zip(named, jax.tree.leaves(exact), strict=True)]
    return [
        Distance(jax.tree_util.keystr(path), x.size, _is_float(x), unit * error, unit * norm)
        for (path, x), (unit, error, norm) in zip(named, (n.tolist() for n in norms), strict=True)
    ]


def contract(ours: Sequence[Distance], xla: Sequence[Distance]) -> Accuracy:
    return _worst(ours, xla, factor=2, slack=1e-4)


def same_function(peer: Sequence[Distance], xla: Sequence[Distance]) -> Accuracy:
    """A loose check that a peer computes the same function. It is not held to our contract."""
    return _worst(peer, xla, factor=10, slack=0.05)


def _worst(
    ours: Sequence[Distance], xla: Sequence[Distance], factor: float, slack: float
) -> Accuracy:
    usual = max([_ROUNDING, *(x.relative for x in xla if x.is_float and x.error <= x.norm / 2)])

    def bound(x: Distance) -> float:
        if not x.is_float:  # Rounding can tip a near tie in an argmax.
            return factor * x.error + _FEW / 2
        if x.is_noise:
            return _NOISE_FACTOR * factor * x.error
        typical_error = max(x.error, usual * x.norm) if x.elements < _FEW else x.error
        return factor * typical_error + slack * x.norm

    def share(pair: tuple[Distance, Distance]) -> float:
        """Our error as a share of its bound. Where XLA's result is not finite, it is zero."""
        error, limit = pair[0].error, bound(pair[1])
        if not error or not math.isfinite(limit):
            return 0
        return error / limit if limit and math.isfinite(error) else math.inf

    a, b = worst = max(zip(ours, xla, strict=True), key=share)
    return Accuracy(a.array, a.relative, b.relative, share(worst) <= 1)


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


@jax.jit(compiler_options=UNTUNED)
def _norms(x: Array, exact: Array) -> Array:
    """A unit, and then the error and the reference's norm as multiples of that unit.

    Without it, the squares of tiny values such as Adam's moments would underflow.
    """
    if not _is_float(x):
        return jnp.array([1, (x != exact).sum(dtype=float), float(x.size)])
    x, finite = x.astype(exact.dtype), jnp.isfinite(exact)
    x, exact = jnp.where(finite, x, 0), jnp.where(finite, exact, 0)
    largest = abs(exact).max(initial=0)
    unit = jnp.where(largest > 0, jnp.minimum(largest, 1e30), 1)
    return jnp.array([unit, *(jnp.linalg.vector_norm(y / unit) for y in (x - exact, exact))])
