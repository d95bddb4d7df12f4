"""A fusion with its parameters, and the time that the cost model expects of it."""

import functools
from dataclasses import dataclass

from xla_ws.emitters import kernel
from xla_ws.emitters.kernel import BoundKernel
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.fusion.spec import Fusion, KernelSpec
from xla_ws.fusion.split import split
from xla_ws.launch import cost, space, xla_cost
from xla_ws.targets.cards import Card

COST_MODEL = "cost model"


@dataclass(frozen=True)
class Choice:
    fusion: Fusion
    parameters: BlockLevelParameters
    card: Card
    origin: str = COST_MODEL

    @functools.cached_property
    def launched(self) -> Fusion:
        """What the kernel and its frame compute."""
        return split(self.fusion, self.parameters.split_k)

    @property
    def bound(self) -> BoundKernel:
        return kernel.emit(self.launched.spec, self.parameters, self.card)

    @functools.cached_property
    def is_buildable(self) -> bool:
        """If it is not, planning goes on, and building it reports why."""
        try:
            return bool(self.bound)
        except Exception:
            return False

    @property
    def built_parameters(self) -> BlockLevelParameters:
        """The parameters, cut down to fit in shared memory."""
        return self.bound.parameters if self.is_buildable else self.parameters

    @property
    def unfitted_time(self) -> float:
        """A quick estimate, which takes the parameters to fit and leaves out the wrapper."""
        return cost.fusion_time(self.fusion, self.parameters, self.card)

    @functools.cached_property
    def running_time(self) -> float:
        """Of the kernel that is built, with the small ones that XLA runs around it."""
        around = cost.wrapper_time(self.fusion, self.bound, self.card) if self.is_buildable else 0
        return cost.fusion_time(self.fusion, self.built_parameters, self.card) + around

    @property
    def kernel_time(self) -> float:
        """With its stalls."""
        stalls = cost.stall_time(self.fusion.spec, self.built_parameters, self.card)
        return self.running_time + stalls

    @property
    def time(self) -> float:
        """With the copies of its inputs."""
        return self.kernel_time + cost.copying_time(self.fusion, self.card)

    @property
    def xla_time(self) -> float:
        return xla_cost.xla_time(self.fusion, self.card)


@functools.lru_cache(maxsize=1024)
def best_parameters(spec: KernelSpec, card: Card) -> BlockLevelParameters:
    legal = space.legal_parameters(spec, card)
    return min(legal, key=lambda p: cost.time_to_choose_by(spec, p, card))
