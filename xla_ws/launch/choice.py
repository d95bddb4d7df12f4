"""Each fusion's block-level parameters, and the verdict on whether it pays."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from xla_ws.cards import Card
from xla_ws.configs.entry import Entry, field_error
from xla_ws.emitters import kernel
from xla_ws.emitters.kernel import BoundKernel
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.errors import FinalRefusal, ParameterError, Refusal
from xla_ws.fusion.attention import Attention
from xla_ws.fusion.frames import Chunks
from xla_ws.fusion.split import split
from xla_ws.fusion.work import Fusion, Work
from xla_ws.launch import cost, space
from xla_ws.launch.completion import completed
from xla_ws.options import Options

_MARGIN = 1.02
"""How much faster than XLA a kernel must be expected to run."""
_LEAST_GAIN = 1e-6
"""The model's error on the smallest kernels."""


@dataclass(frozen=True)
class Choice:
    fusion: Fusion
    parameters: BlockLevelParameters
    card: Card
    origin: str = "cost model"

    @functools.cached_property
    def launched(self) -> Fusion:
        """What the kernel and its frame compute."""
        return split(self.fusion, self.parameters.split_k)

    @property
    def bound(self) -> BoundKernel:
        return kernel.emit(self.launched.work, self.parameters, self.card)

    @property
    def time(self) -> float:
        return cost.fusion_time(self.fusion, self.parameters, self.card)

    @property
    def xla_time(self) -> float:
        return cost.xla_time(self.fusion, self.card)


def choose(
    fusions: Sequence[Fusion], entries: Sequence[Entry | None], options: Options, card: Card
) -> list[Choice]:
    """Raises `Refusal` if XLA is known or expected to do as well, unless the kernels are forced."""
    if not all(map(is_in_reach, fusions)):
        raise Refusal("a dimension is too long for TMA's 32-bit coordinates")
    if not options.force and (stored := _stored_refusal(entries)):
        raise stored
    choices = [_choice(*pair, options, card) for pair in zip(fusions, entries, strict=True)]
    is_settled = options.force or any(entries) or bounds_memory(fusions)
    if (expected := _expected_refusal(choices)) and not is_settled:
        raise expected
    # A split gives a matmul's epilogue back to XLA, so it is for one that must run and is slow.
    pairs = zip(choices, entries, strict=True)
    return [x if not expected or (entry and entry.parameters) else _split(x) for x, entry in pairs]


def is_in_reach(fusion: Fusion) -> bool:
    return max(fusion.work.sizes.values()) < 2**31


def bounds_memory(fusions: Sequence[Fusion]) -> bool:
    """Such kernels run even where XLA is faster."""
    return any(isinstance(x.frame, Chunks) and x.frame.count > 1 for x in fusions)


@functools.lru_cache(maxsize=1024)
def best_parameters(work: Work, card: Card) -> BlockLevelParameters:
    return min(space.legal_parameters(work, card), key=lambda p: cost.kernel_time(work, p, card))


def _choice(fusion: Fusion, entry: Entry | None, options: Options, card: Card) -> Choice:
    if entry and entry.parameters:
        try:
            choice = Choice(fusion, completed(fusion, entry.parameters, card), card, entry.origin)
        except ParameterError as error:
            if entry.is_shipped:  # The user could not mend it.
                return _choice(fusion, None, options, card)
            message = f"{error}, at {fusion.dots[0].locate()}"
            raise field_error(entry.place, error.field, message) from None
    else:
        choice = Choice(fusion, best_parameters(fusion.work, card), card)
        choice = _split(choice) if isinstance(fusion.work, Attention) else choice
    if options.warp_specialize:
        return choice
    return dataclasses.replace(choice, parameters=choice.parameters.unspecialized())


def _split(choice: Choice) -> Choice:
    splits = space.split_parameters(choice.fusion, choice.card)
    alike = (p if choice.parameters.warp_specialize else p.unspecialized() for p in splits)
    others = (dataclasses.replace(choice, parameters=p) for p in alike)
    return min((choice, *others), key=lambda x: x.time)


def _stored_refusal(entries: Sequence[Entry | None]) -> Refusal | None:
    if not (entry := next((x for x in entries if x and x.run == "xla"), None)):
        return None
    times = entry.xla_seconds and entry.seconds and _against(entry.xla_seconds, entry.seconds)
    return FinalRefusal(f"{entry.origin} leaves it to XLA{times or ''}")


def _expected_refusal(choices: Sequence[Choice]) -> Refusal | None:
    if not any(x.fusion.unfused.saves_a_pass for x in choices):
        return Refusal("cuBLAS does as well: a kernel would save no pass over memory")
    ours, theirs = sum(x.time for x in choices), sum(x.xla_time for x in choices)
    if ours * _MARGIN + _LEAST_GAIN > theirs:
        return Refusal(f"XLA is expected to do as well{_against(theirs, ours)}")
    return None


def _against(theirs: float, ours: float) -> str:
    return f" ({theirs * 1e6:.0f} µs against {ours * 1e6:.0f} µs)"
