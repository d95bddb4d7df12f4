"""Makes whole parameters of those that a config gives, or names the one that is impossible."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from xla_ws.emitters import kernel
from xla_ws.emitters.attention.kv_loop import padded
from xla_ws.emitters.matmul.tiling import tile
from xla_ws.emitters.parameters import WARPGROUP, BlockLevelParameters
from xla_ws.emitters.passes.partition import consumer_registers
from xla_ws.errors import BuildError, ParameterError
from xla_ws.fusion.attention.forward import AttentionSpec
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
)
from xla_ws.fusion.matmul.matcher import MatmulSpec
from xla_ws.fusion.spec import Fusion, KernelSpec
from xla_ws.fusion.split import split
from xla_ws.launch import cost, space
from xla_ws.targets.cards import Card
from xla_ws.targets.mma import WARP

_SPARE_REGISTERS = 24
"""For addresses and counters."""
_BY_APPETITE = "stages", "operand_stages", "tile_k", "tile_n", "tile_m", "piece"
"""The parameters that take shared memory, in the order in which they are blamed."""


def completed(fusion: Fusion, given: Mapping[str, Any], card: Card) -> BlockLevelParameters:
    """The cost model fills in what is not `given`. Raises `ParameterError`."""
    spec = split(fusion, given.get("split_k", 1)).spec
    tiles = given.keys() & {"tile_m", "tile_n", "consumers"}

    def distance(base: BlockLevelParameters) -> tuple[int, float]:
        return sum(getattr(base, x) != given[x] for x in tiles), cost.kernel_time(spec, base, card)

    faults = []
    for base in sorted(space.legal_parameters(spec, card), key=distance):
        for fields in _overlaid(base, given):
            try:
                return _fitted(spec, type(base).from_dict(fields), given, card)
            except ParameterError as fault:
                faults.append(fault)
    raise min(faults, key=lambda fault: fault.field not in given)


def _overlaid(base: BlockLevelParameters, given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """`given` over `base`; then over leaner bases, since what is not given yields to what is."""
    base = base if given.get("warp_specialize", True) else base.unspecialized()
    piece = min(base.piece, given.get("tile_n", base.piece))
    depths = [base.stages] if "stages" in given else range(base.stages, 1, -1)
    holds = (True, False) if base.to_dict()["resident"] and "resident" not in given else (False,)
    for stages, resident, exchanges in itertools.product(depths, holds, (2, 1)):
        leaner = {"stages": stages, "resident": resident, "exchange_stages": exchanges}
        yield {**base.to_dict(), "piece": piece, **leaner, **given}


def _fitted(
    spec: KernelSpec, p: BlockLevelParameters, given: Mapping[str, Any], card: Card
) -> BlockLevelParameters:
    _check_kind(spec, p)
    _check_registers(spec, p, given)
    try:
        fitted = kernel.emit(spec, p, card).parameters
    except ParameterError:
        raise
    except BuildError as error:
        raise ParameterError(_blamed(given), str(error)) from error
    if cut := {name: value for name, value in given.items() if fitted.to_dict()[name] != value}:
        name = _blamed(cut)
        limit = f"{card.shared_memory // 1024} KiB of shared memory"
        raise ParameterError(name, f"with {name}={cut[name]} the kernel needs more than {limit}")
    return fitted


def _blamed(given: Mapping[str, Any]) -> str:
    return next((name for name in (*_BY_APPETITE, *given) if name in given), _BY_APPETITE[0])


def _check_kind(spec: KernelSpec, p: BlockLevelParameters) -> None:
    if isinstance(spec, MatmulSpec):
        return
    if p.tile_k != (depth := padded(spec.contracted)):
        message = f"attention takes a whole head in one step, so tile_k is {depth}, not {p.tile_k}"
        raise ParameterError("tile_k", message)
    if isinstance(spec, AttentionSpec) and p.piece > (width := padded(spec.features)):
        raise ParameterError("piece", f"a piece of {p.piece} is wider than its {width} features")


def _check_registers(spec: KernelSpec, p: BlockLevelParameters, given: Mapping[str, Any]) -> None:
    """An MMA's accumulator cannot spill."""
    if isinstance(spec, MatmulSpec):
        columns = sum(len(phase.dots) for phase in tile(spec).phases[:1]) * p.tile_n
    else:
        kept = spec.expression.of_type(ChainedDot).values()
        widest = max((padded(x.along) for x in kept), default=0)
        columns = widest + len(spec.dots) * p.tile_n + p.to_dict()["resident"] * p.tile_k // 2
    needed = p.tile_m * columns // (p.warpgroups * WARPGROUP * WARP)
    if needed > (most := consumer_registers(p) - _SPARE_REGISTERS):
        suspects = ("resident",) * p.to_dict()["resident"] + (
            "tile_n",
            "tile_m",
            "consumers",
            "warps",
        )
        name = next((x for x in suspects if x in given), "tile_n")
        raise ParameterError(
            name,
            f"a tile of {p.tile_m} by {p.tile_n} over {p.warpgroups * WARPGROUP} warps takes "
            f"{needed} registers a thread for its accumulators, and there are {most}",
        )
