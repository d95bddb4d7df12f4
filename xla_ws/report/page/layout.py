"""Places a directed acyclic graph in rows, after Sugiyama.

An edge that passes a row takes a narrow place in it, which all edges from one vertex share.
"""

import collections
import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import isotonic_regression

_GAP, _EDGE_GAP, _ROW_GAP = 14, 6, 26
_FOR_EDGES = 120
"""The part of a row's width that its boxes leave to the edges which pass it."""
_MAX_IN_A_ROW = 3
_LONGEST_EDGE = 24
"""The limit, in rows. Edges from a forward pass to its backward pass would fill the page."""
_SWEEPS = 6

type Point = tuple[float, float]


@dataclass(frozen=True)
class Arrangement[T]:
    width: float
    height: float
    corners: dict[T, Point]
    edges: dict[tuple[T, T], list[Point]]
    """The points of each edge, from the top down. The longest edges are left out."""


@dataclass(eq=False)
class _Place:
    row: int
    width: float = 0
    x: float = 0
    """The position of its centre."""
    above: list["_Place"] = field(default_factory=list)
    below: list["_Place"] = field(default_factory=list)


def arrange[T](
    reads: Mapping[T, Sequence[T]], sizes: Mapping[T, Point], width: float
) -> Arrangement[T]:
    """In `reads`, a vertex comes after all that it reads.

    It is wider than `width` only where one box and the edges beside it need that.
    """
    places = {v: _Place(row, sizes[v][0]) for v, row in _rows(reads, sizes, width).items()}
    everything, routes = _routed(reads, places)
    rows: list[list[_Place]] = [[] for _ in {place.row for place in everything}]
    for place in everything:
        rows[place.row].append(place)
    _untangle(rows, width)

    heights = [0.0] * len(rows)
    for v, place in places.items():
        heights[place.row] = max(heights[place.row], sizes[v][1])
    tops = [0, *itertools.accumulate(height + _ROW_GAP for height in heights)]
    left = min((p.x - p.width / 2 for p in everything), default=0)
    right = max((p.x + p.width / 2 for p in everything), default=0)

    def points(source: T, route: list[_Place]) -> list[Point]:
        first, *passed, last = route
        found = [(first.x, tops[first.row] + sizes[source][1])]
        found += [(first.x, tops[first.row] + heights[first.row])]
        found += [(p.x, tops[p.row] + y) for p in passed for y in (0, heights[p.row])]
        found += [(_port(route[-2], last), tops[last.row])]
        return [(x - left, y) for x, y in found]

    corners = {v: (p.x - p.width / 2 - left, tops[p.row]) for v, p in places.items()}
    edges = {ends: points(ends[0], route) for ends, route in routes.items()}
    return Arrangement(right - left, max(tops[-1] - _ROW_GAP, 0), corners, edges)


def _rows[T](
    reads: Mapping[T, Sequence[T]], sizes: Mapping[T, Point], width: float
) -> dict[T, int]:
    """The first row with room, below all that a vertex reads."""
    rows: dict[T, int] = {}
    taken: dict[int, list[float]] = collections.defaultdict(list)

    def has_room(row: int, needed: float) -> bool:
        fits = sum(taken[row]) + needed <= width - _FOR_EDGES
        return not taken[row] or (fits and len(taken[row]) < _MAX_IN_A_ROW)

    for v, sources in reads.items():
        highest, needed = max((rows[x] + 1 for x in sources), default=0), sizes[v][0] + _GAP
        rows[v] = next(row for row in itertools.count(highest) if has_room(row, needed))
        taken[rows[v]].append(needed)
    return rows


def _routed[T](
    reads: Mapping[T, Sequence[T]], places: Mapping[T, _Place]
) -> tuple[list[_Place], dict[tuple[T, T], list[_Place]]]:
    """All places, with those added where edges pass a row, and the places along each edge."""
    trunks = {v: [place] for v, place in places.items()}
    routes = {}
    for target, sources in reads.items():
        for source in sources:
            trunk, length = trunks[source], places[target].row - places[source].row
            if length <= _LONGEST_EDGE:
                while len(trunk) < length:
                    trunk.append(_link(trunk[-1], _Place(trunk[-1].row + 1)))
                routes[source, target] = [*trunk[:length], _link(trunk[length - 1], places[target])]
    return list(itertools.chain(*trunks.values())), routes


def _link(upper: _Place, lower: _Place) -> _Place:
    upper.below.append(lower)
    lower.above.append(upper)
    return lower


def _port(source: _Place, target: _Place) -> float:
    """Edges meet a box side by side, in the order in which they come."""
    rank = sorted(target.above, key=lambda place: place.x).index(source)
    spacing = min(_GAP, target.width / len(target.above))
    return target.x + spacing * (rank - (len(target.above) - 1) / 2)


def _untangle(rows: list[list[_Place]], width: float) -> None:
    """Sweeps down and up, drawing each place toward its neighbours in the row before."""
    for _ in range(_SWEEPS):
        for row in reversed(rows):
            _settle(row, {place: place.below for place in row}, width)
        for row in rows:
            _settle(row, {place: place.above for place in row}, width)
    for row in rows * _SWEEPS:
        _settle(row, {place: place.above + place.below for place in row}, width)


def _settle(row: list[_Place], neighbours: dict[_Place, list[_Place]], width: float) -> None:
    """Moves a row's places as near to their neighbours as they can get without overlapping.

    Once each place's offset in a packed row is subtracted, that is an isotonic regression.
    Clipping its result keeps the row within `width`.
    """
    wanted = {p: statistics.fmean(x.x for x in neighbours[p] or [p]) for p in row}
    row.sort(key=wanted.__getitem__)
    widths = np.array([place.width + (_GAP if place.width else _EDGE_GAP) for place in row])
    offsets = widths.cumsum() - widths / 2
    weights = [len(neighbours[place]) + 0.01 for place in row]
    fitted = isotonic_regression(
        [wanted[place] + width / 2 for place in row] - offsets, weights=weights
    ).x
    spare = width - widths.sum()
    fitted = fitted.clip(min(spare / 2, 0), max(spare / 2, spare)) - width / 2
    for place, x in zip(row, (fitted + offsets).tolist(), strict=True):
        place.x = x
