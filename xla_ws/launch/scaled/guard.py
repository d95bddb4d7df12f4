"""What a family must say of its kernels in scaled f16."""

import abc
from collections.abc import Mapping

from jax import Array

from xla_ws.emitters.kernel import BoundKernel
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.launch.host.code import Records
from xla_ws.launch.scaled.conversion import Scaled

type Operands = Mapping[int, Scaled]
"""The converted inputs of a kernel, by number."""


class RangeGuard(abc.ABC):
    def __init__(self, bound: BoundKernel) -> None:
        self.bound = bound

    @abc.abstractmethod
    def scales(self, operands: Operands) -> Array:
        """The kernel's argument `scales`."""

    @abc.abstractmethod
    def is_in_range(self, operands: Operands, records: Records) -> Array:
        """Whether the kernel's results are as good as TF32's."""

    @abc.abstractmethod
    def fallback_parameters(self) -> BlockLevelParameters:
        """The fallback overwrites the kernel's outputs, so it must lay them out alike."""
