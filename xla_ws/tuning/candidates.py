"""The parameters to try: the tiles that the cost model likes, then the winner's neighbours."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.errors import ParameterError
from xla_ws.fusion.matmul.matcher import MatmulSpec
from xla_ws.launch import space
from xla_ws.launch.choice import Choice
from xla_ws.launch.completion import completed

_MOST_TILES = 4
_MOST_SPLITS = 2
_HOPELESS = 1.5
"""Times the best estimate."""


def tiles(modelled: Choice) -> list[Choice]:
    fusion, card = modelled.fusion, modelled.card

    def best(parameters: Iterable[BlockLevelParameters], most: int) -> list[Choice]:
        choices = sorted(
            (Choice(fusion, p, card) for p in parameters), key=lambda x: x.unfitted_time
        )
        return [x for x in choices[:most] if x.unfitted_time < _HOPELESS * modelled.unfitted_time]

    whole = best(space.legal_parameters(fusion.spec, card), _MOST_TILES)
    parts = best(space.split_parameters(fusion, card), _MOST_SPLITS)
    given = (_without_sizes_to_fit(x.parameters) for x in (*whole, *parts))
    return _distinct(modelled, given)


def neighbours(winner: Choice) -> list[Choice]:
    p = winner.parameters
    changes = _of_a_matmul(p) if isinstance(winner.fusion.spec, MatmulSpec) else _of_attention(p)
    splits = ({"split_k": parts} for parts in (p.split_k // 2, 2 * p.split_k) if p.split_k > 1)
    return _distinct(
        winner, (p.to_dict() | x for x in (*changes, *splits, p.unspecialized().to_dict()))
    )


def _of_a_matmul(p: BlockLevelParameters) -> Iterator[dict[str, Any]]:
    yield {"stages": p.stages - 1}
    yield {"tile_k": 2 * p.tile_k, "stages": p.stages // 2}
    yield {"consumers": 1, "warps": p.consumers * p.warps}
    yield {"deferred": 0 if p.deferred else p.tile_n // 2}
    yield {"band": 8 if p.band > 16 else 32}
    yield {"piece": 2 * p.piece}


def _of_attention(p: BlockLevelParameters) -> Iterator[dict[str, Any]]:
    yield {"stages": 2 if p.stages > 2 else 3}
    yield {"resident": not p.to_dict()["resident"]}
    yield {"band": 1}
    yield {"persistent": not p.persistent}
    yield {"alternate": not p.alternate}


def _without_sizes_to_fit(p: BlockLevelParameters) -> dict[str, Any]:
    return {name: getattr(p, name) for name in ("tile_m", "tile_n", "consumers", "split_k")}


def _distinct(first: Choice, wanted: Iterable[dict[str, Any]]) -> list[Choice]:
    """`first`, and those that fit in shared memory and registers and print as other kernels."""
    found = {first.bound.kernel.source: first.bound.parameters}
    for given in wanted:
        try:
            p = completed(first.fusion, given, first.card)
        except ParameterError:
            continue
        found.setdefault(dataclasses.replace(first, parameters=p).bound.kernel.source, p)
    return [dataclasses.replace(first, parameters=p) for p in found.values()]
