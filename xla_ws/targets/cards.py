"""The supported GPUs: their architecture, their limits and their measured rates."""

import dataclasses
import re
from dataclasses import dataclass

from xla_ws.dtypes import DType
from xla_ws.targets import cuda_driver
from xla_ws.targets.cuda_driver import Peaks
from xla_ws.targets.mma import WGMMA, MmaAtom

ALIGNMENT = 16
"""Bytes that divide each of TMA's strides and starting addresses."""
CACHE_LINE = 128


@dataclass(frozen=True)
class Architecture:
    """What all the cards of one generation share."""

    capability: int
    """The compute capability, as in `sm_90`."""
    mmas: tuple[MmaAtom, ...]
    registers_per_sm: int
    max_registers_per_thread: int

    def mma(self, operand_type: DType, rhs_type: DType | None = None) -> MmaAtom | None:
        types = operand_type, operand_type if rhs_type is None else rhs_type
        return next((atom for atom in self.mmas if atom.operand_types == types), None)


HOPPER = Architecture(90, WGMMA, registers_per_sm=65536, max_registers_per_thread=255)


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
    """The 16-bit multiplications that an SM's tensor cores do in a cycle."""
    architecture: Architecture = HOPPER

    @property
    def peak_bandwidth(self) -> float:
        """What its data sheet gives."""
        return self.bandwidth * _H100_PEAKS.bandwidth / DEFAULT_CARD.bandwidth


CARDS = {card.name: card for card in (Card("h100", 3.0e12), Card("h200", 4.3e12))}
DEFAULT_CARD = CARDS["h100"]

_REFERENCES = {"NVIDIA H100 80GB HBM3": CARDS["h100"], "NVIDIA H200": CARDS["h200"]}
_H100_PEAKS = Peaks(bandwidth=3.35e12, clock=1.98e9)


@dataclass(frozen=True)
class _Model:
    """A row of NVIDIA's data sheets. Its peaks count only where the driver cannot be asked."""

    pattern: str
    sms: int
    peaks: Peaks
    fmas: int = DEFAULT_CARD.fmas
    sustained: float = DEFAULT_CARD.clock / _H100_PEAKS.clock
    """The share of the boost clock that it holds under matrix work."""


_MODELS = (
    # No attribute shows that an H20's tensor cores are slow. They leave it power for its clock.
    _Model(r"\bH20-3e\b", 78, Peaks(4.8e12, 1.98e9), fmas=512, sustained=0.93),
    _Model(r"\bH20\b", 78, Peaks(4.0e12, 1.98e9), fmas=512, sustained=0.93),
    _Model(r"\bH[18]00 PCIe", 114, Peaks(2.04e12, 1.755e9)),
    _Model(r"\bH[18]00 NVL", 132, Peaks(3.9e12, 1.785e9)),
    _Model(r"\bH200 NVL", 132, Peaks(4.8e12, 1.785e9)),
    _Model(r"\bGH200 144G", 132, Peaks(4.9e12, 1.98e9)),
    _Model(r"\bGH200", 132, Peaks(4.0e12, 1.98e9)),
    _Model(r"\bH200", 132, Peaks(4.8e12, 1.98e9)),
    _Model(r"", 132, _H100_PEAKS),
)
"""The first whose pattern is in the device's name applies."""


def describe(device_kind: str, sms: int, shared_memory: int) -> Card:
    """The card of a Hopper GPU or of a MIG slice.

    The reference cards have measured figures. Any other is taken to reach the same share of its
    own peaks as the H100 does.
    """
    reference = _REFERENCES.get(device_kind)
    if reference and reference.sms == sms:
        return dataclasses.replace(reference, shared_memory=shared_memory)
    model = next(x for x in _MODELS if re.search(x.pattern, device_kind))
    share = sms / model.sms if "MIG" in device_kind else 1
    listed = Peaks(share * model.peaks.bandwidth, model.peaks.clock)
    peaks = cuda_driver.peaks(device_kind) or listed
    return Card(
        name="h200" if "H200" in device_kind else "h100",
        bandwidth=peaks.bandwidth * DEFAULT_CARD.bandwidth / _H100_PEAKS.bandwidth,
        sms=sms,
        shared_memory=shared_memory,
        clock=peaks.clock * model.sustained,
        fmas=model.fmas,
    )


def targeted(target: str | None, present: Card | None) -> Card | None:
    """The card to plan for. A target has no more SMs or shared memory than the GPU that runs it."""
    if target is None:
        return present
    card = CARDS[target]
    if present is None:
        return card
    return dataclasses.replace(
        card,
        sms=min(card.sms, present.sms),
        shared_memory=min(card.shared_memory, present.shared_memory),
    )
