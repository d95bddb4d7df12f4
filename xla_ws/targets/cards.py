"""The supported GPUs: their limits, and their measured or estimated rates."""

import dataclasses
import re
from dataclasses import dataclass

from xla_ws.targets import cuda_driver
from xla_ws.targets.architectures import ARCHITECTURES, HOPPER, Architecture
from xla_ws.targets.cuda_driver import Peaks

ALIGNMENT = 16
"""Bytes that divide each of TMA's strides and starting addresses, and `cp.async`'s widest copy."""
CACHE_LINE = 128

_RESERVED = 1024
"""The shared memory that the system takes for each CTA."""
_MMA_SYNC_FMAS = 1024
"""The most that `mma.sync` is taken to reach. Faster tensor cores need other instructions."""


@dataclass(frozen=True)
class Card:
    name: str
    """The product line, which is what config entries and `target` name."""
    bandwidth: float
    """Bytes a second that a large copy moves, reads and writes together."""
    sms: int = 132
    shared_memory: int = 227 * 1024
    """Bytes that one CTA may use."""
    clock: float = 1.35e9
    """Cycles a second under sustained matrix work, which the power limit holds below the boost."""
    fmas: int = 2048
    """The 16-bit multiplications that an SM's tensor cores do in a cycle, for sums in f32."""
    architecture: Architecture = HOPPER

    @property
    def peak_bandwidth(self) -> float:
        """What its data sheet gives."""
        return self.bandwidth * _H100_PEAKS.bandwidth / DEFAULT_CARD.bandwidth

    @property
    def own_fmas(self) -> int:
        """As `fmas`, for the instructions that our kernels use."""
        return min(self.fmas, _MMA_SYNC_FMAS) if self.architecture.is_portable else self.fmas

    @property
    def is_timed(self) -> bool:
        """Whether the cost model is fitted to timings on cards of its architecture."""
        return not self.architecture.is_portable

    def shared_memory_for(self, ctas: int) -> int:
        """What each of so many CTAs may use, if one SM is to hold them all."""
        return (self.shared_memory + _RESERVED) // ctas - _RESERVED


DEFAULT_CARD = Card("h100", 3.0e12)

_REFERENCES = {"NVIDIA H100 80GB HBM3": DEFAULT_CARD, "NVIDIA H200": Card("h200", 4.3e12)}
"""The cards that have been measured."""
_H100_PEAKS = Peaks(bandwidth=3.35e12, clock=1.98e9)


@dataclass(frozen=True)
class _Model:
    """A row of NVIDIA's data sheets. Its peaks count only where the driver cannot be asked."""

    name: str
    capability: int
    pattern: str
    sms: int
    peaks: Peaks
    fmas: int = DEFAULT_CARD.fmas
    sustained: float = DEFAULT_CARD.clock / _H100_PEAKS.clock
    """The share of the boost clock that it is taken to hold under matrix work."""
    shared_memory: int = DEFAULT_CARD.shared_memory

    def card(self, peaks: Peaks) -> Card:
        """It is taken to reach the same share of its peak bandwidth as the H100 does."""
        return Card(
            self.name,
            bandwidth=peaks.bandwidth * DEFAULT_CARD.bandwidth / _H100_PEAKS.bandwidth,
            sms=self.sms,
            shared_memory=self.shared_memory,
            clock=peaks.clock * self.sustained,
            fmas=self.fmas,
            architecture=ARCHITECTURES[self.capability],
        )


_99_KIB, _163_KIB = 99 * 1024, 163 * 1024

# No attribute shows how fast the tensor cores are. An H20's and a GeForce's are slowed, which
# leaves them power for their clock.
_MODELS = (
    _Model("h100", 90, r"\bH20-3e\b", 78, Peaks(4.8e12, 1.98e9), fmas=512, sustained=0.93),
    _Model("h100", 90, r"\bH20\b", 78, Peaks(4.0e12, 1.98e9), fmas=512, sustained=0.93),
    _Model("h100", 90, r"\bH[18]00 PCIe", 114, Peaks(2.04e12, 1.755e9)),
    _Model("h100", 90, r"\bH[18]00 NVL", 132, Peaks(3.9e12, 1.785e9)),
    _Model("h200", 90, r"\bH200 NVL", 132, Peaks(4.8e12, 1.785e9)),
    _Model("h200", 90, r"\bGH200 144G", 132, Peaks(4.9e12, 1.98e9)),
    _Model("h200", 90, r"\bGH200", 132, Peaks(4.0e12, 1.98e9)),
    _Model("h200", 90, r"\bH200", 132, Peaks(4.8e12, 1.98e9)),
    _Model("h100", 90, r"", 132, _H100_PEAKS),
    _Model("a100", 80, r"", 108, Peaks(2.039e12, 1.41e9), 1024, 0.93, _163_KIB),
    _Model("a10", 86, r"GeForce|\bA10G\b", 82, Peaks(0.936e12, 1.695e9), 256, 1, _99_KIB),
    _Model("a10", 86, r"", 72, Peaks(0.6e12, 1.695e9), 512, 0.75, _99_KIB),
    _Model("l4", 89, r"\bL4\b", 58, Peaks(0.3e12, 2.04e9), 512, 0.55, _99_KIB),
    _Model("rtx4090", 89, r"GeForce", 128, Peaks(1.008e12, 2.52e9), 256, 1, _99_KIB),
    _Model("l40s", 89, r"", 142, Peaks(0.864e12, 2.52e9), 512, 0.7, _99_KIB),
    _Model("b200", 100, r"", 148, Peaks(7.7e12, 1.965e9), 4096),
    _Model("rtx5090", 120, r"RTX PRO", 188, Peaks(1.792e12, 2.617e9), 512, 0.8, _99_KIB),
    _Model("rtx5090", 120, r"", 170, Peaks(1.792e12, 2.407e9), 256, 1, _99_KIB),
)
"""Of those for a device's architecture, the first whose pattern is in its name applies."""

CARDS = {
    **{card.name: card for card in _REFERENCES.values()},
    **{x.name: x.card(x.peaks) for x in _MODELS if x.capability != HOPPER.capability},
}
"""What `target` can name. Of the rows that share a name, the last is the card itself."""


def describe(device_kind: str, capability: int, sms: int, shared_memory: int | None) -> Card | None:
    """The card of a GPU or of a MIG slice, unless there are no kernels for its capability."""
    if capability not in ARCHITECTURES:
        return None
    card = _REFERENCES.get(device_kind)
    if card is None or card.sms != sms:
        model = _model_of(device_kind, capability)
        share = sms / model.sms if "MIG" in device_kind else 1
        listed = Peaks(share * model.peaks.bandwidth, model.peaks.clock)
        card = model.card(cuda_driver.peaks(device_kind) or listed)
    return dataclasses.replace(
        card,
        sms=sms,
        shared_memory=shared_memory or card.shared_memory,
        architecture=ARCHITECTURES[capability],
    )


def _model_of(device_kind: str, capability: int) -> _Model:
    """A capability with no rows of its own, such as 10.3, has those of the one before it."""
    listed = max(x.capability for x in _MODELS if x.capability <= capability)
    return next(x for x in _MODELS if x.capability == listed and re.search(x.pattern, device_kind))


def targeted(target: str | None, present: Card | None) -> Card | None:
    """The card to plan for.

    On a GPU that can run them, a target's kernels are assembled for that GPU, and have no more SMs
    or shared memory than it does. Portable ones fill all its SMs, so that they can be timed there.
    """
    if target is None:
        return present
    card = CARDS[target]
    if present is None or not present.architecture.runs(card.architecture):
        return card
    capability = present.architecture.capability
    return dataclasses.replace(
        card,
        sms=present.sms if card.architecture.is_portable else min(card.sms, present.sms),
        shared_memory=min(card.shared_memory, present.shared_memory),
        architecture=dataclasses.replace(card.architecture, capability=capability),
    )
