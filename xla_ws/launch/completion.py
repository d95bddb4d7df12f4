"""Makes whole parameters of those that a config gives, or names the one that is impossible."""

import itertools
from collections.abc import Iterator

from xla_ws.emitters.parameters import BlockLevelParameters, StoredParameters
from xla_ws.errors import BuildError, ParameterError
from xla_ws.fusion.spec import Fusion, KernelSpec
from xla_ws.fusion.split import split
from xla_ws.launch.family import Family, estimate
from xla_ws.launch.kinds import family_of
from xla_ws.targets.cards import Card

_TILE = "tile_m", "tile_n", "consumers", "warps"
"""The parameters that tell a family's candidates apart."""
_BY_APPETITE = "stages", "operand_stages", "tile_k", "tile_n", "tile_m", "piece"
"""The parameters that take shared memory, in the order in which they are blamed."""


def completed(fusion: Fusion, given: StoredParameters, card: Card) -> BlockLevelParameters:
    """The cost model fills in what is not `given`. Raises `ParameterError`.

    It lays `given` over each candidate in turn, from the one whose tile is most like it.
    """
    if card.architecture.is_portable:
        _check_unspecialized(given, card)
    spec = split(fusion, given.get("split_k", 1)).spec
    family = family_of(spec)

    def distance(base: BlockLevelParameters) -> tuple[int, float]:
        differences = sum(getattr(base, name) != given[name] for name in _TILE if name in given)
        return differences, estimate(family, spec, base, card).running

    faults = []
    for base in sorted(family.candidates(spec, card), key=distance):
        for whole in _overlaid(base, given):
            try:
                p = family.parameter_type.from_dict(whole)
                family.check(spec, p, given)
                return _fitted(family, spec, p, given, card)
            except ParameterError as fault:
                faults.append(fault)
    raise next((fault for fault in faults if fault.field in given), faults[0])


def _check_unspecialized(given: StoredParameters, card: Card) -> None:
    for name, only in {"consumers": 1, "warp_specialize": False, "alternate": False}.items():
        if given.get(name, only) != only:
            raise ParameterError(name, f"a kernel for the {card.name} has only one partition")


def _overlaid(base: BlockLevelParameters, given: StoredParameters) -> Iterator[StoredParameters]:
    """`given` over `base`, and then over leaner bases: what is not given yields to what is."""
    if not given.get("warp_specialize", True):
        base = base.unspecialized()
    stored = base.to_dict()
    stored["piece"] = min(base.piece, given.get("tile_n", base.piece))
    leaner = {
        "stages": range(base.stages, 1, -1),
        "resident": (True, False) if stored["resident"] else (False,),
        "exchange_stages": (2, 1),
    }
    free = {name: values for name, values in leaner.items() if name not in given}
    for values in itertools.product(*free.values()):
        yield {**stored, **dict(zip(free, values, strict=True)), **given}


def _fitted(
    family: Family, spec: KernelSpec, p: BlockLevelParameters, given: StoredParameters, card: Card
) -> BlockLevelParameters:
    """`p`, cut down to fit in shared memory. Raises if that would change one that is `given`."""
    try:
        fitted = family.bind(spec, p, card).parameters
    except ParameterError:
        raise
    except BuildError as error:
        raise ParameterError(_blamed(given), str(error)) from error
    kept = fitted.to_dict()
    if cut := {name: value for name, value in given.items() if kept[name] != value}:
        name = _blamed(cut)
        limit = f"{card.shared_memory // 1024} KiB of shared memory"
        raise ParameterError(name, f"with {name}={cut[name]} the kernel needs more than {limit}")
    return fitted


def _blamed(given: StoredParameters) -> str:
    return next((name for name in (*_BY_APPETITE, *given) if name in given), _BY_APPETITE[0])
