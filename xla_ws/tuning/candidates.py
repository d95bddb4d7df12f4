"""The parameters to try: the tiles that the cost model likes, then the winner's neighbours."""

from collections.abc import Iterable

from xla_ws.emitters.parameters import BlockLevelParameters, StoredParameters
from xla_ws.errors import ParameterError
from xla_ws.launch.choice import Choice
from xla_ws.launch.completion import completed

_MAX_TILES = 4
_MAX_SPLITS = 2
_HOPELESS = 1.5
"""A candidate whose estimate is this many times that of the cost model's choice is not tried."""
_TILE = "tile_m", "tile_n", "consumers", "warps", "split_k"
"""What is taken from a candidate. The rest is filled in again, to fit in shared memory."""


def tiles(modelled: Choice) -> list[Choice]:
    """The cost model's choice, and then its closest rivals."""
    whole = _promising(modelled, modelled.tiles(), _MAX_TILES)
    parts = _promising(modelled, modelled.splits(), _MAX_SPLITS)
    wanted = ({name: getattr(p, name) for name in _TILE} for p in (*whole, *parts))
    return _distinct(modelled, wanted)


def neighbours(winner: Choice) -> list[Choice]:
    """The winner, and then the kernels that differ from it by one change."""
    p = winner.parameters
    changes = list(winner.family.neighbours(p))
    if p.split_k > 1:
        changes += [{"split_k": p.split_k // 2}, {"split_k": 2 * p.split_k}]
    changes.append(p.unspecialized().to_dict())
    return _distinct(winner, ({**p.to_dict(), **change} for change in changes))


def _promising(
    modelled: Choice, parameters: Iterable[BlockLevelParameters], most: int
) -> list[BlockLevelParameters]:
    ranked = sorted(map(modelled.with_parameters, parameters), key=lambda x: x.unfitted_time)
    limit = _HOPELESS * modelled.unfitted_time
    return [x.parameters for x in ranked[:most] if x.unfitted_time < limit]


def _distinct(first: Choice, wanted: Iterable[StoredParameters]) -> list[Choice]:
    """`first`, and those that fit in shared memory and registers and print as other kernels."""
    by_source = {first.bound.kernel.source: first.bound.parameters}
    for given in wanted:
        try:
            p = completed(first.fusion, given, first.card)
        except ParameterError:
            continue
        by_source.setdefault(first.with_parameters(p).bound.kernel.source, p)
    return [first.with_parameters(p) for p in by_source.values()]
