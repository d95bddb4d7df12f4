"""Shrinks a block to what is worth drawing.

Fusions, dots and regions are *landmarks*, with a box each. Any other operation goes into the box
that follows the last landmark on which it depends, so no cycle can form. Layers that repeat are
rolled up again.
"""

import bisect
import collections
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from xla_ws.hlo.overview.outline import Operation, Step

_FREE = {"reshape", "transpose", "slice", "broadcast_in_dim", "constant", "iota", "return"}
_FEWEST_ROLLED = 6
"""How many landmarks make a run worth rolling up."""
_PERIODS_TRIED = 32


@dataclass(eq=False)
class Box:
    steps: list[Step]
    reads: list["Box"] = field(default_factory=list, repr=False)


@dataclass(eq=False, kw_only=True)
class Repeat(Box):
    times: int
    first: list[Box]


def collapse(block: Sequence[Step], look: Callable[[Step], Hashable]) -> list[Box]:
    """Each box comes after all that it reads. Landmarks of one `look` count as repeats."""
    reads = _past_views(block)
    before, units, after = _grouped(reads)
    boxes: list[Box] = []
    for start, period, times in _runs([look(unit[0].steps[0]) for unit in units]):
        first = list(itertools.chain(*units[start : start + period]))
        if times > 1:
            covered = itertools.chain(*units[start : start + period * times])
            steps = [step for box in covered for step in box.steps]
            first = [Repeat(steps, times=times, first=_linked(first, reads))]
        boxes += first
    _linked(boxes, reads)
    _link_ends(before, boxes, after, reads)
    return [box for box in (before, *boxes, after) if box.steps]


def _link_ends(before: Box, boxes: list[Box], after: Box, reads: dict[Step, list[Step]]) -> None:
    """Joins the first and the last box only to the boxes that would otherwise hang loose.

    Nearly every box reads a weight, and many give a result. Such edges would bury the others.
    """
    read = {x for box in boxes for x in box.reads}
    results, prepared = {x for step in after.steps for x in reads[step]}, set(before.steps)
    givers = [box for box in boxes if not results.isdisjoint(box.steps)]
    takers = [box for box in boxes if any(prepared.intersection(reads[x]) for x in box.steps)]
    after.reads = [box for box in givers if box not in read] or givers[-1:]
    for box in [box for box in takers if not box.reads] or takers[:1]:
        box.reads.append(before)


def _past_views(block: Sequence[Step]) -> dict[Step, list[Step]]:
    """The steps that cost something, and those of them that each one reads."""
    reads: dict[Step, list[Step]] = {}
    behind: dict[Step, list[Step]] = {}
    for step in block:
        found = list(dict.fromkeys(y for x in step.reads for y in behind.get(x, [x])))
        if _is_free(step):
            behind[step] = found
        else:
            reads[step] = found
    return reads


def _is_free(step: Step) -> bool:
    return isinstance(step, Operation) and (step.name in _FREE or step.name.startswith("xla_ws."))


def _grouped(reads: dict[Step, list[Step]]) -> tuple[Box, list[list[Box]], Box]:
    """What needs no landmark; each landmark, with what follows it; and what no landmark needs."""
    needed: set[Step] = set()
    for step in reversed(reads):
        if step in needed or not isinstance(step, Operation):
            needed.update([step, *reads[step]])

    before, after = Box([]), Box([])
    units: list[tuple[Box, Box]] = []
    last: dict[Step, int] = {}
    for step, inputs in reads.items():
        if isinstance(step, Operation):
            last[step] = n = max((last[x] for x in inputs), default=-1)
            if step not in needed:
                after.steps.append(step)
            elif n < 0:
                before.steps.append(step)
            else:
                units[n][1].steps.append(step)
        else:
            last[step] = len(units)
            units.append((Box([step]), Box([])))
    return before, [[box for box in unit if box.steps] for unit in units], after


def _linked(boxes: list[Box], reads: dict[Step, list[Step]]) -> list[Box]:
    box_of = {step: box for box in boxes for step in box.steps}
    for box in boxes:
        found = (box_of.get(x, box) for step in box.steps for x in reads[step])
        box.reads = [x for x in dict.fromkeys(found) if x is not box]
    return boxes


def _runs(items: list[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Cuts a sequence greedily into runs, each with a start, a period and a number of times."""
    places = collections.defaultdict(list)
    for i, item in enumerate(items):
        places[item].append(i)

    def repeats(start: int, period: int) -> tuple[int, int]:
        end = start + period
        while end < len(items) and items[end] == items[end - period]:
            end += 1
        return period, (end - start) // period

    start = 0
    while start < len(items):
        twins = places[items[start]]
        n = bisect.bisect(twins, start)
        later = twins[n : n + _PERIODS_TRIED]
        found = (repeats(start, twin - start) for twin in later)
        worthy = ((p, times) for p, times in found if times > 1 and p * times >= _FEWEST_ROLLED)
        period, times = max(worthy, key=lambda run: run[0] * run[1], default=(1, 1))
        yield start, period, times
        start += period * times
