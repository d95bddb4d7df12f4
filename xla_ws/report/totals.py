"""A report's entries added up: what fusion gains, and what the rest costs for each reason."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from xla_ws.hlo.graph import CONVOLUTION

type Entry = dict[str, Any]

HARMLESS = frozenset(
    {"nothing-to-fuse", "no-gain", "no-matrix", "launch-time", "plain-softmax", "unused", "empty"}
)
"""The reasons for which a kernel would gain nothing, so that there is nothing to act on."""


class Left(NamedTuple):
    """A dot or a convolution that XLA runs, or a fusion that has a shortfall."""

    noun: str
    name: str
    reason: str
    seconds: float
    """For all of its runs."""
    entry: Entry


def of(report: Entry) -> Entry:
    fusions = report["fusions"]
    every = [*fusions, *report["skipped"]]
    flops, fused_flops = _sum(every, "flops"), _sum(fusions, "flops")
    ours, theirs = _sum(fusions, "estimated_seconds"), _sum(fusions, "estimated_xla_seconds")
    return {
        "flops": flops,
        "fused_flops": fused_flops,
        "fused_dots": sum(fusion["dots"] for fusion in fusions),
        "estimated_seconds": ours,
        "estimated_xla_seconds": theirs,
        "bytes_saved": _sum(fusions, "bytes_saved"),
        "largest_unstored_bytes": max((x["unstored_bytes"] for x in fusions), default=0),
        "has_uncounted_loops": not all(entry["runs_known"] for entry in every),
        "left": [_group(name, group) for name, group in by_reason(report).items()],
    }


def by_reason(report: Entry) -> dict[str, list[Left]]:
    """The costliest reason is first, and the harmless ones are last."""
    groups = collections.defaultdict(list)
    for left in _left(report):
        groups[left.name].append(left)
    names = sorted(groups, key=lambda name: (name in HARMLESS, -seconds(groups[name])))
    return {name: groups[name] for name in names}


def seconds(group: Iterable[Left]) -> float:
    return sum(left.seconds for left in group)


def noun_of(skipped: Entry) -> str:
    return CONVOLUTION if skipped["operation"] == CONVOLUTION else "dot"


def _left(report: Entry) -> Iterator[Left]:
    for x in report["skipped"]:
        time = _sum([x], "estimated_xla_seconds")
        yield Left(noun_of(x), x["reason_name"], x["reason"], time, x)
    for x in report["fusions"]:
        if (missed := x["shortfall"]) and missed["reason_name"] not in HARMLESS:
            time = _sum([x], "estimated_seconds")
            yield Left("fusion", missed["reason_name"], missed["reason"], time, x)


def _group(name: str, group: list[Left]) -> Entry:
    counts = collections.Counter(left.noun for left in group)
    return {
        "reason_name": name,
        "harmless": name in HARMLESS,
        "dots": counts["dot"],
        "convolutions": counts[CONVOLUTION],
        "fusions": counts["fusion"],
        "estimated_seconds": seconds(group),
    }


def _sum(entries: Iterable[Entry], field: str) -> Any:
    return sum(entry[field] * entry["runs"] for entry in entries)
