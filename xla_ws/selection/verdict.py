"""Whether kernels pay, by the cost model or by a stored entry."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xla_ws.configs.entry import Entry
from xla_ws.errors import FinalRefusal, Refusal
from xla_ws.fusion.analysis.copies import Copy
from xla_ws.fusion.attention.forward import AttentionSpec
from xla_ws.fusion.spec import Fusion
from xla_ws.launch import cost, xla_cost
from xla_ws.targets.cards import Card


@dataclass(frozen=True)
class Margin:
    """How far the cost model may overrate a kind of kernel against XLA."""

    relative: float
    seconds: float

    def added_to(self, seconds: float) -> float:
        return seconds * (1 + self.relative) + self.seconds


MARGINS = {
    "matmul": Margin(0.01, 2.5e-6),
    "cross_entropy": Margin(0.02, 7.5e-6),
    "attention": Margin(0.05, 9e-6),
    "attention_backward": Margin(0.15, 2e-6),
}
"""Fitted to random sizes in bf16, on an H200."""
_LENIENT_MARGIN = Margin(0.02, 0.5e-6)

_WORTH_NAMING = 0.25
"""The copies' time over the kernels', from which a refusal names them."""


def expected_refusal(
    fusions: Sequence[Fusion], seconds: Sequence[float], card: Card
) -> Refusal | None:
    """`seconds` are the fusions' times without their copies."""
    if not any(x.baseline.saves_a_pass for x in fusions):
        return Refusal("cuBLAS does as well: a kernel would save no pass over memory")
    margins = [_LENIENT_MARGIN if is_lenient(fusions) else MARGINS[x.spec.kind] for x in fusions]
    at_worst = sum(margin.added_to(time) for margin, time in zip(margins, seconds, strict=True))
    copying = sum(cost.copying_time(x, card) for x in fusions)
    theirs = sum(xla_cost.xla_time(x, card) for x in fusions)
    if at_worst + copying <= theirs:
        return None
    reason = f"XLA is expected to do as well{_against(theirs, sum(seconds) + copying)}"
    if copying > _WORTH_NAMING * sum(seconds):
        return Refusal(f"{reason}: {_blame(fusions)}")
    return Refusal(reason)


def is_lenient(fusions: Sequence[Fusion]) -> bool:
    """Attention that XLA would multiply in TF32 has the benefit of the doubt.

    XLA's estimate is then a lower bound, which leaves out the kernels that widen its operands. So
    ours is taken without its stalls, and with a small margin. That can cost some microseconds.
    """
    is_attention = any(isinstance(x.spec, AttentionSpec) for x in fusions)
    return is_attention and any(gemm.is_wide for x in fusions for gemm in x.baseline.gemms)


def names_of(copies: Iterable[Copy]) -> tuple[str, ...]:
    """As an entry lists those that its times include."""
    return tuple(sorted(set(map(str, copies))))


def applies(entry: Entry, fusions: Sequence[Fusion]) -> bool:
    """The verdict of an entry that was timed with a copy says nothing of a program without it."""
    return set(entry.copies) <= {str(copy) for x in fusions for copy in x.copies}


def stored_refusal(entries: Sequence[Entry]) -> Refusal | None:
    if not (entry := next((x for x in entries if x.run == "xla"), None)):
        return None
    times = entry.xla_seconds and entry.seconds and _against(entry.xla_seconds, entry.seconds)
    return FinalRefusal(f"{entry.origin} leaves it to XLA{times or ''}")


def refusal_for_copies(
    entries: Sequence[Entry], fusions: Sequence[Fusion], seconds: Sequence[float], card: Card
) -> Refusal | None:
    """Overrules an entry's win if copies that it was not timed with turn that into a loss.

    An entry that a person wrote stands, and so does one that asks for a kernel that lost.
    """
    if any(entry.basis is None for entry in entries):
        return None
    entry, timed = entries[0], entries[0].copies
    known = [x.with_copies(c for c in x.copies if str(c) in timed) for x in fusions]

    def copying(group: Sequence[Fusion]) -> float:
        return sum(cost.copying_time(x, card) for x in group)

    def baseline(group: Sequence[Fusion]) -> float:
        return sum(xla_cost.xla_time(x, card) for x in group)

    if entry.basis != "estimated" and entry.seconds and entry.xla_seconds:
        ours, theirs = entry.seconds, entry.xla_seconds
    else:
        ours, theirs = sum(seconds) + copying(known), baseline(known)
    has_won = ours < theirs
    ours += copying(fusions) - copying(known)
    theirs += baseline(fusions) - baseline(known)
    if not has_won or ours < theirs:
        return None
    return Refusal(
        f"XLA is expected to do as well{_against(theirs, ours)}: {_blame(fusions)}, "
        f"which {entry.origin} does not count"
    )


def _blame(fusions: Sequence[Fusion]) -> str:
    written = sum({copy.node: copy.node.bytes for x in fusions for copy in x.copies}.values())
    size = f"{written / 2**20:.1f} MiB" if written >= 2**20 else f"{written:,} bytes"
    return f"a kernel would need {size} of its inputs copied first"


def _against(theirs: float, ours: float) -> str:
    return f" ({theirs * 1e6:.0f} µs against {ours * 1e6:.0f} µs)"
