"""What XLA computes before and after a kernel, beyond the relayout copies that any may need."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from jax import Array, ShapeDtypeStruct

from xla_ws.emitters.kernel import BoundKernel, Kernel
from xla_ws.emitters.parts.arguments import Binding
from xla_ws.fusion.spec import Fusion
from xla_ws.launch.host import packing
from xla_ws.targets.cards import Card

type Function = Callable[..., list[Array]]
type Launcher = Callable[
    [Sequence[Array], Sequence[Array], Sequence[ShapeDtypeStruct]], list[Array]
]
"""Runs a kernel, given its inputs, what its first outputs start as, and the types of the others."""
type Build = Callable[[Kernel], Launcher]
"""For the small kernels that run around a fusion's own."""
type RawOutputs = Mapping[int, tuple[Array, Binding]]
"""The arrays as the kernel wrote them, by the number of the output that each is for."""
type Records = Mapping[str, Array]
"""All that the kernel wrote, by its arguments' names. Some is for the host code alone."""


@dataclass(frozen=True)
class Prepared:
    inputs: Sequence[Array] = ()
    """Further inputs of the kernel, which are numbered on from the fusion's own."""
    outputs: Mapping[int, Array] = field(default_factory=dict)
    """The fusion's outputs that need no kernel, by number."""
    zeros: Mapping[int, Array] = field(default_factory=dict)
    """For outputs that the kernel adds to, by number. XLA makes any others."""


class HostCode:
    """The host code of a kernel that needs none. A family overrides the stages that it has."""

    def __init__(self, bound: BoundKernel) -> None:
        self.bound = bound

    def before_splitting(self, number: int, x: Array) -> Array:
        """An input as it is to be split into parts."""
        return x

    def as_loaded(self, x: Array, binding: Binding) -> Array:
        """An input in the type in which the kernel reads it."""
        return packing.in_bytes(x)

    def prepare(self, inputs: Sequence[Array], build: Build) -> Prepared:
        return Prepared()

    def table(self, inputs: Sequence[Array]) -> Array:
        """The table that steers the kernel, such as a block map."""
        raise NotImplementedError(f"{type(self).__name__} makes no table")

    def merge(self, raw: RawOutputs) -> dict[int, Array]:
        """Those of the fusion's outputs that are put together from several of the kernel's."""
        return {}

    def from_records(self, records: Records) -> dict[int, Array]:
        """Those that are put together from its records."""
        return {}

    def seconds(self, fusion: Fusion, card: Card) -> float:
        """The time of XLA's kernels for all this, unless the family's estimate includes it."""
        return 0
