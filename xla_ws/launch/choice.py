"""A fusion with its parameters, and the time that the cost model expects of it."""

import dataclasses
import functools
from dataclasses import dataclass

from xla_ws.emitters.kernel import BoundKernel
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.fusion.spec import Fusion, KernelSpec
from xla_ws.fusion.split import split
from xla_ws.launch import cost, xla_cost
from xla_ws.launch.family import Family, estimate
from xla_ws.launch.kinds import family_of
from xla_ws.targets.cards import Card

COST_MODEL = "cost model"


@dataclass(frozen=True)
class Choice:
    """Times are in seconds. From `running_time` on, each includes the one before it."""

    fusion: Fusion
    parameters: BlockLevelParameters
    card: Card
    origin: str = COST_MODEL
    """Where the parameters come from."""

    @classmethod
    def by_cost_model(cls, fusion: Fusion, card: Card) -> "Choice":
        return cls(fusion, best_parameters(fusion.spec, card), card)

    @property
    def family(self) -> Family:
        return family_of(self.fusion.spec)

    def with_parameters(self, parameters: BlockLevelParameters) -> "Choice":
        return dataclasses.replace(self, parameters=parameters)

    def tiles(self) -> list[BlockLevelParameters]:
        """Its family's candidates for this fusion."""
        return list(self.family.candidates(self.fusion.spec, self.card))

    def splits(self) -> list[BlockLevelParameters]:
        """The further candidates that split the sum."""
        return list(self.family.splits(self.fusion.spec, self.fusion, self.card))

    @functools.cached_property
    def launched(self) -> Fusion:
        """The fusion as it runs, which differs if its sum is split."""
        return split(self.fusion, self.parameters.split_k)

    @property
    def bound(self) -> BoundKernel:
        return self.family.bind(self.launched.spec, self.parameters, self.card)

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
        """A quick estimate, which takes the parameters to fit and leaves out the host code."""
        return cost.fusion_time(self.family, self.fusion, self.parameters, self.card)

    @property
    def host_time(self) -> float:
        """The small kernels that XLA runs around ours."""
        if not self.is_buildable:
            return 0
        return self.family.host_code(self.bound).seconds(self.fusion, self.card)

    @functools.cached_property
    def running_time(self) -> float:
        """The kernel that is built, with its host code."""
        seconds = cost.fusion_time(self.family, self.fusion, self.built_parameters, self.card)
        return seconds + self.host_time

    @property
    def kernel_time(self) -> float:
        """With its stalls."""
        stalls = estimate(self.family, self.fusion.spec, self.built_parameters, self.card).stalls
        return self.running_time + stalls

    @property
    def time(self) -> float:
        """With the copies of its inputs."""
        return self.kernel_time + cost.copying_time(self.fusion, self.card)

    @property
    def xla_time(self) -> float:
        return xla_time(self.fusion, self.card)

    @property
    def bytes_saved(self) -> int:
        """The memory traffic that it saves. It is negative if copies outweigh that."""
        return self.fusion.baseline.bytes - cost.traffic(self.family, self.launched)


@functools.lru_cache(maxsize=1024)
def best_parameters(spec: KernelSpec, card: Card) -> BlockLevelParameters:
    family = family_of(spec)

    def rank(p: BlockLevelParameters) -> float:
        expected = estimate(family, spec, p, card)
        return expected.running + expected.handicap

    return min(family.candidates(spec, card), key=rank)


def xla_time(fusion: Fusion, card: Card) -> float:
    """The seconds that XLA is expected to take in the fusion's place."""
    return xla_cost.xla_time(fusion, family_of(fusion.spec).xla_profile(fusion), card)
