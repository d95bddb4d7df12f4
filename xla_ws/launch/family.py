"""What the rest of the backend needs to know of a family of kernels."""

import abc
import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from xla_ws.emitters import kernel, registers
from xla_ws.emitters.ir.program import Program
from xla_ws.emitters.kernel import BoundKernel
from xla_ws.emitters.parameters import BlockLevelParameters, StoredParameters
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.errors import ParameterError, Reason
from xla_ws.fusion.spec import Fusion, KernelSpec
from xla_ws.launch.host.code import HostCode
from xla_ws.launch.keys.format import KeyFormat
from xla_ws.launch.scaled.guard import RangeGuard
from xla_ws.launch.xla_cost import XlaProfile
from xla_ws.targets.cards import Card
from xla_ws.targets.mma import WARPGROUP

SHORTEST_PART = 256
"""The fewest terms that a part of a split sum should have."""


@dataclass(frozen=True)
class Margin:
    """How far the cost model may overrate a family's kernels against XLA."""

    relative: float
    seconds: float

    def added_to(self, seconds: float) -> float:
        return seconds * (1 + self.relative) + self.seconds


@dataclass(frozen=True)
class Estimate:
    """The cost model's times for one launch of a kernel, in seconds."""

    running: float
    """The launch, the ramp and all the tiles, with the relayout copies that TMA needs."""
    stalls: float = 0
    """What the tensor cores wait for: the code, the epilogue's matrices and the last stores."""
    skipped_share: float = 0
    """The share of `running` that a mask should save."""
    handicap: float = 0
    """What is added to `running` when tiles are compared, but not against XLA."""


class KernelFamily[Spec: KernelSpec, Parameters: BlockLevelParameters](abc.ABC):
    """The kernels that compute one type of spec: how to write, choose, price and call them.

    Each family has one instance, in `launch/kinds.py`.
    """

    spec_type: type[Spec]
    parameter_type: type[Parameters]
    key_format: KeyFormat
    """Only a family whose fusions have dots needs this, `check` and `neighbours`."""
    size_names: ClassVar[tuple[str, ...]] = "batch", "m", "n", "k"
    """The keys of `spec.sizes`, which a config entry's shape must have."""

    def __init__(self, margin: Margin) -> None:
        self.margin = margin

    def margin_for(self, spec: Spec) -> Margin:
        return self.margin

    @abc.abstractmethod
    def emit(self, spec: Spec, p: Parameters, sms: int) -> tuple[Program, Arguments]:
        """The tile program, written for one thread of control."""

    def obstacle(self, spec: Spec) -> Reason | None:
        """Why no kernel can compute a spec, whatever its parameters are."""
        if max(spec.sizes.values()) >= 2**31:
            return Reason("too-long", "a dimension is too long for a kernel's 32-bit coordinates")
        return None

    @abc.abstractmethod
    def candidates(self, spec: Spec, card: Card) -> Iterator[Parameters]:
        """One set of parameters for each legal tile. Of two that are as fast, the first wins."""

    def splits(self, spec: Spec, fusion: Fusion, card: Card) -> Iterator[Parameters]:
        """Each tile that leaves SMs idle, with the values of `split_k` that put them to work."""
        return iter(())

    def splits_freely(self, spec: Spec) -> bool:
        """Whether a split sum is always considered, not only for a slow kernel that must run."""
        return False

    def neighbours(self, p: Parameters) -> Iterator[StoredParameters]:
        """The changes that the tuner tries on its winner. Those that do not fit are dropped."""
        return iter(())

    def check(self, spec: Spec, p: Parameters, given: Collection[str]) -> None:
        """Raises `ParameterError` if `p` cannot serve `spec`. Shared memory is checked apart.

        `given` names the parameters that the user chose, which are the first to be blamed.
        """
        raise NotImplementedError(f"no config gives {type(self).__name__} its parameters")

    @abc.abstractmethod
    def seconds(self, spec: Spec, p: Parameters, card: Card) -> Estimate:
        """The cost model. It takes the parameters to fit in shared memory."""

    @abc.abstractmethod
    def xla_profile(self, fusion: Fusion) -> XlaProfile:
        """How XLA would run the fusion, beyond what its baseline says."""

    def host_code(self, bound: BoundKernel) -> HostCode:
        """What XLA computes around the kernel."""
        return HostCode(bound)

    def range_guard(self, bound: BoundKernel) -> RangeGuard:
        """For a kernel in scaled f16."""
        raise NotImplementedError(f"{type(self).__name__} has no kernels in scaled f16")

    def harmless_spill(self, spec: Spec, p: Parameters) -> int:
        """The bytes of spill stores up to which a kernel is not compiled `with_fewer_registers`."""
        return 0

    def most_ctas(self, spec: Spec, card: Card) -> int:
        """How many CTAs share the tiles of a persistent kernel."""
        return card.sms

    def bind(self, spec: Spec, p: Parameters, card: Card) -> BoundKernel:
        """The kernel after all passes, with `p` cut down to fit. Equal fusions share one."""
        return kernel.bind(self.emit, spec, p, card, self.most_ctas(spec, card))


type Family = KernelFamily[Any, Any]
"""Any family. It is only ever given specs and parameters of its own types."""


@functools.lru_cache(maxsize=1024)
def estimate(family: Family, spec: KernelSpec, p: BlockLevelParameters, card: Card) -> Estimate:
    """`family.seconds`, remembered, since the layers of a model ask alike."""
    return family.seconds(spec, p, card)


def check_accumulators(
    p: BlockLevelParameters, columns: int, given: Collection[str], suspects: Sequence[str] = ()
) -> None:
    """Raises unless `columns` f32 columns of a tile fit in registers, as they cannot spill.

    It blames the first of the `suspects`, or else of the tile's sizes, that was `given`.
    """
    needed = registers.for_tile(p.tile_m, columns, p.warpgroups)
    available = registers.accumulator_limit(p)
    if needed <= available:
        return
    suspects = (*suspects, "tile_n", "tile_m", "consumers", "warps")
    raise ParameterError(
        next((name for name in suspects if name in given), "tile_n"),
        f"a tile of {p.tile_m} by {p.tile_n} over {p.warpgroups * WARPGROUP} warps takes "
        f"{needed} registers a thread for its accumulators, and there are {available}",
    )
