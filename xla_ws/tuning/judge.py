"""Holds a fusion group's kernels to the numerics contract."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import jax
from jax import Array

from xla_ws.fusion.spec import Fusion
from xla_ws.judging import accuracy
from xla_ws.launch.host.code import Function
from xla_ws.tuning.extracted_module import Executable, ExtractedModule

_ROUNDING = 2.0**-8
"""The relative error that stands in for XLA's, where that is unknown or is no yardstick."""
_TF32_ROUNDING = 2.0**-11


class Judge:
    """`xla` keeps every rounding that the program writes, as the contract's does.

    If it or the exact version does not fit in memory, `leaders` give the reference.
    """

    def __init__(
        self,
        module: ExtractedModule,
        arguments: Sequence[Array],
        xla: Future[Executable],
        exact: Future[Executable],
        leaders: Sequence[Function],
    ) -> None:
        self._module, self._arguments = module, arguments
        theirs, truth = if_it_fits(xla, arguments), if_it_fits(exact, arguments)
        has_both = bool(theirs and truth)
        self._reference = truth if has_both else module.ours(leaders)(*arguments)
        yardstick = accuracy.distances(theirs if has_both else self._reference, self._reference)
        least = max(map(_least_error, module.fusions)) if has_both else _ROUNDING
        self._yardstick = [
            dataclasses.replace(x, error=max(x.error, least * x.norm)) for x in yardstick
        ]

    def verdict(self, kernels: Sequence[Function]) -> accuracy.Accuracy:
        """Judges one kernel for each fusion, run together."""
        result = self._module.ours(kernels)(*self._arguments)
        return accuracy.contract(accuracy.distances(result, self._reference), self._yardstick)


def _least_error(fusion: Fusion) -> float:
    """The relative error that its arithmetic may have, even where XLA happens to be exact."""
    other = [x for x in fusion.whole.expression.operands if x.dtype != fusion.spec.operand_type]
    if any(x.parts == 1 and not x.is_converted for x in other):
        return _ROUNDING
    return _TF32_ROUNDING if any(x.parts <= 2 for x in other) else 0


def if_it_fits(version: Future[Executable], arguments: Sequence[Array]) -> Any:
    """Its results, or None if it runs out of memory."""
    try:
        return jax.block_until_ready(version.result()(*arguments)[0])
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
