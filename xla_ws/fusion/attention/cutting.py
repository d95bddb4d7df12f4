"""Cuts one expression into kernels that run in turn, and pass folds on through memory."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from xla_ws.dtypes import F32, DType
from xla_ws.fusion.ir.expression import Builder, Expression, renumbered
from xla_ws.fusion.ir.indexing import Axes, row_major
from xla_ws.fusion.ir.instructions import (
    Dot,
    Load,
    Operation,
    Pointwise,
    Reduction,
)
from xla_ws.fusion.softmax.live_outs import LiveOut, Whole
from xla_ws.fusion.spec import ArrayType
from xla_ws.hlo.graph import Node

type Results = Sequence[tuple[int, LiveOut]]


class Stages:
    def __init__(self, whole: Whole, first: Node, operand_type: DType, exact: bool) -> None:
        """`exact` keeps a row's sum out of the exponent, whose rounding the whole row shares."""
        self.whole, self.expression = whole, whole.expression
        self._first, self._operand_type, self._exact = first, operand_type, exact
        self._inputs = list(whole.inputs)
        self._stored: dict[int, Load] = {}
        self._promised: dict[int, Load] = {}

    def save(self, fold: int, axes: Axes) -> tuple[int, LiveOut]:
        """A result for the next kernel to be cut. Those after it load the fold in f32."""
        node = self._first.sibling(tuple(axis.size for axis in axes), F32)
        self._promised[fold] = Load(len(self._inputs), row_major(axes), F32)
        self._inputs.append(node)
        return fold, LiveOut(self._first, node, row_major(axes))

    def still_needed(self, roots: Sequence[int]) -> set[int]:
        return self.expression.upstream(roots, stop=self._stored).difference(self._stored)

    def cut(self, results: Results, swap: bool = False) -> tuple[dict[str, Any], tuple[Node, ...]]:
        """The fields that every `KernelSpec` has but for its axes, and its inputs."""
        expression = self._copy([step for step, _ in results], swap)
        self._stored |= self._promised
        numbers: dict[int, int] = {}
        expression = expression.with_loads(
            lambda x: dataclasses.replace(x, input=numbers.setdefault(x.input, len(numbers)))
        )
        inputs = tuple(self._inputs[number] for number in numbers)
        loaded = {load.input for load in expression.of_type(Load).values()}
        return {
            "contracted": next(iter(expression.of_type(Dot).values())).over,
            "operand_type": self._operand_type,
            "expression": expression,
            "inputs": tuple(_array(node, n in loaded) for n, node in enumerate(inputs)),
            "outputs": ArrayType.each(exit.node for _, exit in results),
            "output_indices": tuple(exit.index for _, exit in results),
        }, inputs

    def _copy(self, results: Sequence[int], swap: bool) -> Expression:
        steps = Builder()
        number = {i: steps.add(load) for i, load in self._stored.items()}
        known = {} if self._exact else self._stored
        for i in sorted(self.still_needed(results)):
            step = renumbered(self.expression.instructions[i], number.__getitem__)
            if swap and isinstance(step, Dot):
                step = step.swapped
            if (
                isinstance(step, Reduction)
                and (total := _total(self.expression, i, known)) is not None
            ):
                step = dataclasses.replace(step, args=(*step.args, number[total]))
                step = Pointwise("multiply", (steps.add(step), number[total]), F32)
            number[i] = steps.add(step)
        return steps.expression(number[i] for i in results).pruned()


def _array(node: Node, with_elements: bool) -> ArrayType:
    read = node.attributes.get("elements") if with_elements else None
    return ArrayType(node.shape, node.dtype, read and read())


def _total(expression: Expression, weight: int, stored: Mapping[int, Load]) -> int | None:
    """The sum of a weight, if it is known and the program divides by it.

    The weight then becomes `(weight / sum) * sum`. The division is free, since it goes into the
    exponent, and the product cancels the program's own division.
    """
    applied = expression.of_type(Operation)
    if applied[weight].op != "weight":
        return None
    sums = [i for i in stored if (applied[i].op, applied[i].args) == ("add", (weight,))]
    tile = expression.downstream([weight], stop=stored)
    divisors = (applied.get(x.args[1]) for i in tile if (x := applied[i]).op == "divide")
    for total, divisor in itertools.product(sums, divisors):
        if divisor and divisor.op == "multiply" and total in divisor.args:
            return total
    return None
