"""Cuts a long sum into parts, so that a fusion with few tiles can still fill the card.

The kernel gives each part in f32. XLA puts the parts together and does the rest, or else the last
CTA to finish does. Which sum is cut, and how it is merged, is up to the fusion's `Splitter`.
"""

import dataclasses
from collections.abc import Iterable

from xla_ws.errors import ParameterError
from xla_ws.fusion.ir.instructions import Operation, Pointwise, is_evaluable
from xla_ws.fusion.spec import Fusion
from xla_ws.fusion.wrappers import HostEpilogue


def allows(fusion: Fusion, parts: int) -> bool:
    return fusion.splitter is not None and fusion.splitter.obstacle(parts) is None


def split(fusion: Fusion, parts: int) -> Fusion:
    """The same fusion, as a kernel that gives the parts and any host epilogue to merge them."""
    if parts == 1:
        return fusion
    spec, splitter = fusion.spec, fusion.splitter
    if splitter is None:
        raise _refused(parts, f"a kernel for {spec.kind} has no sum to cut")
    if obstacle := splitter.obstacle(parts):
        raise _refused(parts, obstacle)

    kernel, whole, partial_results = splitter.split(parts)
    if whole is None:
        return dataclasses.replace(fusion, spec=kernel, splitter=None)
    given = (dataclasses.replace(y, id=partial_results[y.output]) for y in kernel.results)
    wrapper = HostEpilogue(
        whole,
        spec.inputs,
        spec.outputs,
        spec.output_indices,
        given=tuple(given),
        columns=spec.columns,
        across=(),
    )
    return dataclasses.replace(fusion, spec=kernel, wrapper=wrapper, splitter=None)


def obstacle_on_the_host(operations: Iterable[Operation]) -> str | None:
    """Why XLA could not take over these operations, which come after the sum."""
    for operation in operations:
        if not is_evaluable(operation):
            name = operation.op if isinstance(operation, Pointwise) else type(operation).__name__
            return f"its {name.lower()} cannot be handed back to XLA"
    return None


def _refused(parts: int, obstacle: str) -> ParameterError:
    return ParameterError("split_k", f"its sum cannot be cut in {parts}: {obstacle}")
