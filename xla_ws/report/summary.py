"""The words with which a report opens, for the text and the page alike."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xla_ws.hlo.graph import CONVOLUTION
from xla_ws.report import totals, words
from xla_ws.report.totals import Left
from xla_ws.report.words import Entry, count
from xla_ws.utils.units import duration, size

_MOST_CASES, _MOST_PLACES = 2, 2


class Case(NamedTuple):
    """One wording of a reason, and where it applies."""

    reason: str
    places: list[str]


class Group(NamedTuple):
    """All that one reason leaves to XLA."""

    name: str
    time: str
    what: str
    cases: list[Case]
    """The costliest."""
    further_cases: int


class Kernel(NamedTuple):
    name: str
    saved: float
    uses: list[Entry]


def headline(report: Entry) -> str:
    fusions, left = report["fusions"], _dots(map(totals.noun_of, report["skipped"]))
    kernels = len({fusion["kernel"] for fusion in fusions})
    return (
        f"xla_ws on {report['target']}: {count(len(fusions), 'fusion')} in "
        f"{count(kernels, 'kernel')}, {left} left to XLA"
    )


def _dots(nouns: Iterable[str]) -> str:
    """Such as `1 dot and 3 convolutions`."""
    counts = collections.Counter(nouns)
    present = [x for x in ("dot", CONVOLUTION) if counts[x]] or ["dot"]
    return " and ".join(count(counts[noun], noun) for noun in present)


def figures(report: Entry) -> dict[str, str]:
    total, rows = report["totals"], {}
    if total["flops"]:
        fused = words.share(total["fused_flops"], total["flops"])
        rows["fused"] = f"{fused} of {words.flops(total['flops'])}"
    if report["fusions"]:
        ours, theirs = total["estimated_seconds"], total["estimated_xla_seconds"]
        rows["time"] = (
            f"an estimated {gain(theirs - ours)}: {duration(ours)} for the fusions, "
            f"and {duration(theirs)} for XLA in their place"
        )
        if ours > theirs:
            rows["slower"] = (
                "a loss in chunks runs all the same to bound its memory, as does any kernel that "
                "is forced or that a config entry asks for"
            )
        rows["memory"] = f"{size(total['bytes_saved'])} less traffic"
        if unstored := total["largest_unstored_bytes"]:
            rows["memory"] += f", and arrays of up to {size(unstored)} are never stored"
    if total["has_uncounted_loops"]:
        rows["loops"] = "one of unknown length counts as a single step"
    return rows


def gain(seconds: float) -> str:
    return f"{duration(abs(seconds))} {'saved' if seconds >= 0 else 'lost'}"


def groups(report: Entry) -> list[Group]:
    """Those that a user may want to act on, costliest first."""
    reasons = totals.by_reason(report).items()
    return [_group(name, group) for name, group in reasons if name not in totals.HARMLESS]


def harmless(report: Entry) -> tuple[str, str] | None:
    """The time of the dots that lose little or nothing with XLA, and a line about them all."""
    reasons = {k: x for k, x in totals.by_reason(report).items() if k in totals.HARMLESS}
    dots = [left for group in reasons.values() for left in group]
    if not dots:
        return None
    time, what = duration(totals.seconds(dots)), _dots(x.noun for x in dots) + _softmaxes(dots)
    if len({left.reason for left in dots}) == 1:
        return time, f"{dots[0].name}: {what}; {words.local(dots[0].reason)}"
    return time, f"{what} for which a kernel promises no clear gain ({', '.join(reasons)})"


def kernels(report: Entry) -> list[Kernel]:
    """The one that changes the time most is first. A forced kernel may lose time."""
    uses = collections.defaultdict(list)
    for fusion in report["fusions"]:
        uses[fusion["kernel"]].append(fusion)

    def saved(fusion: Entry) -> float:
        seconds = fusion["estimated_xla_seconds"] - fusion["estimated_seconds"]
        return float(fusion["runs"] * seconds)

    found = (Kernel(name, sum(map(saved, each)), each) for name, each in uses.items())
    return sorted(found, key=lambda kernel: -abs(kernel.saved))


def where(entries: Sequence[Entry], most: int) -> str:
    """What best tells them apart. An installed model's dots all share the user's line."""
    scopes = words.scopes(entries)
    if scopes and all(x["library_source"] for x in entries):
        return words.first_few(scopes, most)
    return words.first_few(_distinct([x["library_source"] or x["source"] for x in entries]), most)


def _group(name: str, group: list[Left]) -> Group:
    nouns = collections.Counter(left.noun for left in group)
    counts = (count(n, "lesser fusion" if noun == "fusion" else noun) for noun, n in nouns.items())
    what = " and ".join(counts) + _softmaxes(group)
    alike = collections.defaultdict(list)
    for left in sorted(group, key=lambda left: -left.seconds):
        alike[left.reason].append(left)
    cases = sorted(alike.values(), key=lambda case: -totals.seconds(case))
    shown = [Case(words.local(x[0].reason), _places(x)) for x in cases[:_MOST_CASES]]
    return Group(name, duration(totals.seconds(group)), what, shown, len(cases) - len(shown))


def _softmaxes(group: list[Left]) -> str:
    """How many attentions and losses they hold, as an addition to their count."""
    number = sum(left.entry.get("starts_softmax", False) for left in group)
    return f" (with {number} {'softmax' if number == 1 else 'softmaxes'})" if number else ""


def _places(case: list[Left]) -> list[str]:
    """For softmaxes, only those of the dots that give their scores."""
    entries = [left.entry for left in case]
    entries = [x for x in entries if x.get("starts_softmax")] or entries
    found = (
        ("at", _distinct([x["source"] for x in entries])),
        ("in", words.scopes(entries)),
        ("by", _distinct([x["library_source"] for x in entries if x["library_source"]])),
    )
    return [f"{word} {words.first_few(items, _MOST_PLACES)}" for word, items in found if items]


def _distinct(places: list[str]) -> list[str]:
    return list(map(words.local, dict.fromkeys(places)))
