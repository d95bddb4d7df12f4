"""What a family must say of its kernels in scaled f16."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ws.dtypes import F32
from xla_ws.emitters.kernel import BoundKernel
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.fusion.ir.instructions import Dot
from xla_ws.launch.host.code import Records

SMALLEST = 2.0**-24
"""The least f16, and so the most by which the lack of range can move a scaled element."""
TOLERANCE = 2.0**-11
"""TF32's own rounding."""


@dataclass(frozen=True)
class Scaled:
    """An array as `elements * unit`, with the `greatest` magnitude among the elements.

    Only zero has become zero, so a product that is zero is so in the program too.
    """

    elements: Array
    unit: Array
    greatest: Array
    nonzeros: Array

    @property
    def density(self) -> Array:
        """The share of the elements that are not zero."""
        return self.nonzeros / float(self.elements.size)


@dataclass(frozen=True)
class Flags:
    """Where a kernel's results may be worse than TF32's."""

    anywhere: Array
    each: Array
    """For each head or tile, or else one for all."""


def range_error(lhs: Scaled, rhs: Scaled, terms: int) -> Array:
    """How far the lack of range is likely to move a dot of the elements, at the worst.

    The errors of each operand are independent, and are multiplied by the other's elements.
    """
    return SMALLEST * math.sqrt(terms) * jnp.maximum(lhs.greatest, rhs.greatest)


def is_normal(x: Array) -> Array:
    """Whether a positive f32 has neither overflowed nor underflowed."""
    return (x >= jnp.finfo(F32).tiny) & jnp.isfinite(x)


def reduced_together(
    merge: Callable[[Array, Array], Array], dimension: int, arrays: Sequence[Array]
) -> Sequence[Array]:
    """Reduces each array, starting from zero. As one reduction it takes XLA one kernel."""
    zeros = [np.zeros((), x.dtype) for x in arrays]
    return lax.reduce(list(arrays), zeros, lambda xs, ys: list(map(merge, xs, ys)), (dimension,))


type Operands = Mapping[int, Scaled]
"""The converted inputs of a kernel, by number."""


def unit_of(dot: Dot, operands: Operands) -> Array:
    """What the product of its converted operands counts in."""
    return operands[dot.lhs.input].unit * operands[dot.rhs.input].unit


type Search = Callable[[], BlockLevelParameters]
"""Finds the parameters that the cost model likes best for the fallback."""


class RangeGuard(abc.ABC):
    def __init__(self, bound: BoundKernel) -> None:
        self.bound = bound

    @abc.abstractmethod
    def scales(self, operands: Operands) -> Array:
        """The kernel's argument `scales`."""

    @abc.abstractmethod
    def flags(self, operands: Operands, records: Records, inputs: Sequence[Array]) -> Flags:
        """Where the fallback must run."""

    @abc.abstractmethod
    def flag_count(self, fallback: BoundKernel) -> int:
        """How many heads or tiles the fallback reads a flag for."""

    @abc.abstractmethod
    def fallback_parameters(self, search: Search) -> BlockLevelParameters:
        """It must lay out its results as the kernel does."""
