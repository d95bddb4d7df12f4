"""Whether kernels pay, by the cost model or by a stored entry."""

from collections.abc import Iterable, Sequence

from xla_ws.configs.entry import Entry
from xla_ws.dtypes import F32
from xla_ws.errors import FinalRefusal, Refusal
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.analysis.copies import Copy
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo.decode import UNHANDLED
from xla_ws.launch import cost
from xla_ws.launch.choice import xla_time
from xla_ws.launch.family import Margin
from xla_ws.launch.kinds import family_of
from xla_ws.launch.scaled import cost as scaled_cost
from xla_ws.targets.cards import Card
from xla_ws.utils.units import duration, size

_LENIENT_MARGIN = Margin(0.02, 0.5e-6)
"""Where `is_lenient`, it replaces each family's own margin, which is in `launch/kinds.py`."""
_DECISIVE_MEMORY = 2**28
"""Kernels that spare this many bytes need no margin: if the times tie, the memory decides."""
_SCALED_MARGIN = 0.1
"""The further share by which the cost model overrates a kernel in scaled f16 against TF32."""
_UNTIMED_SPEEDUP = 1.3
"""What a kernel must be expected to gain on a card to which the cost model is not fitted."""
_CALL = 10e-6
"""What the host takes to call a program of one kernel. It takes less for XLA's own kernels."""
_WORTH_NAMING = 0.25
"""The time to move the copies over the kernels' own, from which a refusal names them."""
_AS_WELL = "XLA is expected to do as well"


def expected_refusal(
    fusions: Sequence[Fusion], seconds: Sequence[float], card: Card, is_alone: bool
) -> Refusal | None:
    """Why the cost model leaves a group to XLA, if it does.

    `seconds` are the fusions' times without their copies.
    """
    if not any(x.baseline.saves_a_pass or (x.spec.is_scaled and card.is_timed) for x in fusions):
        library = (
            "cuDNN" if any(x.patches for x in fusions[0].spec.expression.operands) else "cuBLAS"
        )
        return Refusal(
            "nothing-to-fuse", f"{library} does as well: a kernel would save no pass over memory"
        )
    if is_lenient(fusions, card):
        margins = [_LENIENT_MARGIN] * len(fusions)
    elif sum(x.baseline.spared_memory for x in fusions) >= _DECISIVE_MEMORY:
        margins = [Margin(0, 0)] * len(fusions)
    else:
        margins = [family_of(x.spec).margin_for(x.spec) for x in fusions]
    at_worst = sum(margin.added_to(time) for margin, time in zip(margins, seconds, strict=True))
    scaled = (time for x, time in zip(fusions, seconds, strict=True) if x.spec.is_scaled)
    at_worst += _SCALED_MARGIN * sum(scaled)
    copying, theirs = _copying_time(fusions, card), _xla_time(fusions, card)
    ours = sum(seconds) + copying
    if at_worst + copying <= theirs:
        if not card.is_timed and _UNTIMED_SPEEDUP * ours > theirs:
            return Refusal(
                "no-gain",
                f"the expected gain ({_times(theirs, ours)}) is under the {_UNTIMED_SPEEDUP} times "
                f"that the {card.name.upper()} needs: its figures are not measured",
            )
        return _refusal_for_the_host(fusions, theirs, is_alone)
    reason = f"{_AS_WELL} ({_times(theirs, ours)}"
    if ours < theirs:
        reason += f", give or take {duration(at_worst - sum(seconds))}"
    # A small copy costs a launch, as any small input does. Its bytes are not what is at fault.
    moving = sum(copy.traffic for copy in _own_copies(fusions)) / card.bandwidth
    if moving > _WORTH_NAMING * sum(seconds):
        return Refusal("input-copies", f"{reason}): {_blame(fusions)}")
    return Refusal("no-gain", f"{reason})")


def _refusal_for_the_host(
    fusions: Sequence[Fusion], theirs: float, is_alone: bool
) -> Refusal | None:
    """Faster kernels gain nothing if the host cannot launch them in XLA's time."""
    dispatching = sum(scaled_cost.dispatch_seconds(x) for x in fusions if x.spec.is_scaled)
    if dispatching > theirs:
        return Refusal(
            "launch-time",
            f"{_AS_WELL}: it takes {duration(theirs)}, and the host would take "
            f"{duration(dispatching)} to launch the conversions and the fallback",
        )
    if is_alone and theirs < _CALL:
        return FinalRefusal(
            "launch-time",
            f"{_AS_WELL}: it takes {duration(theirs)}, the host would take "
            f"{duration(_CALL)} to launch a kernel, and the program has no other work to "
            "hide that",
        )
    return None


def is_lenient(fusions: Sequence[Fusion], card: Card) -> bool:
    """Kernels have the benefit of the doubt where XLA's estimate is only a lower bound.

    That is so for attention whose 16-bit operands XLA would widen, to multiply in TF32. Our
    estimate is then taken without its stalls, and with a small margin. That can cost some
    microseconds.
    """
    wide = (dot for x in fusions for dot in x.dots if dot_nodes.is_wide(dot))
    if not card.is_timed or all(dot_nodes.stored_types(dot) == {F32} for dot in wide):
        return False
    return any(family_of(x.spec).xla_profile(x).is_lower_bound_in_tf32 for x in fusions)


def names_of(copies: Iterable[Copy]) -> tuple[str, ...]:
    """The names under which an entry lists the copies that its times include."""
    return tuple(sorted(set(map(str, copies))))


def applies(entry: Entry, fusions: Sequence[Fusion]) -> bool:
    """The verdict of an entry that was timed with a copy says nothing of a program without it."""
    return set(entry.copies) <= {str(copy) for x in fusions for copy in x.copies}


def stored_refusal(entries: Sequence[Entry]) -> Refusal | None:
    entry = next((x for x in entries if x.run == "xla"), None)
    if entry is None:
        return None
    reason = f"{entry.origin} leaves it to XLA"
    if entry.xla_seconds and entry.seconds:
        reason += f" ({_times(entry.xla_seconds, entry.seconds)})"
    return FinalRefusal("stored-config", reason)


def refusal_for_copies(
    entries: Sequence[Entry], fusions: Sequence[Fusion], seconds: Sequence[float], card: Card
) -> Refusal | None:
    """Overrules an entry's win if copies that it was not timed with turn that into a loss.

    An entry that a person wrote stands, and so does one that asks for a kernel that lost.
    """
    if any(entry.basis is None for entry in entries):
        return None
    entry = entries[0]
    as_timed = [x.with_copies(c for c in x.copies if str(c) in entry.copies) for x in fusions]
    if entry.basis != "estimated" and entry.seconds and entry.xla_seconds:
        ours, theirs = entry.seconds, entry.xla_seconds
    else:
        ours, theirs = sum(seconds) + _copying_time(as_timed, card), _xla_time(as_timed, card)
    has_won = ours < theirs
    ours += _copying_time(fusions, card) - _copying_time(as_timed, card)
    theirs += _xla_time(fusions, card) - _xla_time(as_timed, card)
    if not has_won or ours < theirs:
        return None
    return Refusal(
        "input-copies",
        f"{_AS_WELL} ({_times(theirs, ours)}): {_blame(fusions)}, "
        f"which {entry.origin} does not count",
    )


def _copying_time(fusions: Sequence[Fusion], card: Card) -> float:
    return sum(cost.copying_time(fusion, card) for fusion in fusions)


def _xla_time(fusions: Sequence[Fusion], card: Card) -> float:
    return sum(xla_time(fusion, card) for fusion in fusions)


def _own_copies(fusions: Sequence[Fusion]) -> list[Copy]:
    """Those that no earlier fusion has paid for."""
    return [copy for fusion in fusions for copy in fusion.copies if not copy.is_shared]


def _blame(fusions: Sequence[Fusion]) -> str:
    """Names the largest copy, and what it is made from."""
    copies = _own_copies(fusions) or [copy for fusion in fusions for copy in fusion.copies]
    if not copies:
        return "a kernel would need its inputs copied first"
    written = sum({copy.node: copy.node.bytes for copy in copies}.values())
    largest = max(copies, key=lambda copy: copy.node.bytes)
    role = "the operand" if largest.operand_bytes else "the epilogue's"
    what = f"{role} {dot_nodes.spelled(largest.node)}"
    source = max(largest.sources, key=lambda node: node.size, default=None)
    if source and source.dtype not in (UNHANDLED, largest.node.dtype):
        what += f", made from {dot_nodes.spelled(source)}"
    return f"a kernel would need {size(written)} of its inputs copied first, such as {what}"


def _times(theirs: float, ours: float) -> str:
    return f"{duration(theirs)} for XLA and {duration(ours)} for a kernel"
