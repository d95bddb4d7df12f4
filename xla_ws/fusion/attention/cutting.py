"""Cuts one expression into kernels that run in turn, and pass reductions on through memory.

The forward and backward passes start as one expression, in which dV follows from the row max:

    m = max(S);  P = exp(S - m);  l = sum(P);  O = P @ V / l;  dV = (P / l).T @ dO

To `save` m and l and then `cut` O gives the forward kernel, with three outputs. To `cut` dV after
that gives a kernel that loads m and l, and computes S and P again.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypedDict

from xla_ws.dtypes import DType
from xla_ws.fusion.attention.numerics.arithmetic import Arithmetic
from xla_ws.fusion.ir.expression import Expression, Rewriter
from xla_ws.fusion.ir.indexing import Axes, Index, row_major
from xla_ws.fusion.ir.instructions import Dot, Id, Instruction, Load, Pointwise, Probability, Sum
from xla_ws.fusion.softmax.live_outs import Extracted, LiveOut
from xla_ws.fusion.spec import ArrayType
from xla_ws.hlo.graph import Node


@dataclass(frozen=True)
class Output:
    """An instruction of the whole expression, and where a kernel stores it."""

    id: Id
    live_out: LiveOut


class SpecFields(TypedDict):
    """The fields that the specs of both passes have, but for their batch, rows and columns."""

    expression: Expression
    inputs: tuple[ArrayType, ...]
    outputs: tuple[ArrayType, ...]
    output_indices: tuple[Index, ...]
    contracted: Axes
    operand_type: DType
    arithmetic: Arithmetic


def row_axes(extracted: Extracted) -> Axes:
    """The axes of a row value, such as the row max: all but the keys."""
    return tuple(axis for axis in extracted.axes if axis not in extracted.keys)


class Cutter:
    """Remembers what the kernels so far have saved, so cut them in the order in which they run."""

    def __init__(
        self,
        extracted: Extracted,
        first: Node,
        arithmetic: Arithmetic,
        operand_type: DType,
        exact: bool,
    ) -> None:
        """`exact` keeps the row sum out of the exponent, where a whole row shares its rounding."""
        self.extracted, self.arithmetic = extracted, arithmetic
        self._first, self._operand_type, self._exact = first, operand_type, exact
        self._inputs = list(extracted.inputs)
        self._saved: dict[Id, Load] = {}
        self._saved_by_next_kernel: dict[Id, Load] = {}

    def save(self, i: Id, axes: Axes) -> Output:
        """A further output for the next kernel to be cut, which the kernels after it load."""
        dtype = self.extracted.expression[i].dtype
        node = self._first.sibling(tuple(axis.size for axis in axes), dtype)
        output = Output(i, LiveOut(self._first, node, row_major(axes)))
        self.keep(output)
        return output

    def keep(self, output: Output) -> None:
        """Has the kernels after the next load one of its outputs."""
        node, index = output.live_out.node, output.live_out.index
        self._saved_by_next_kernel[output.id] = Load(len(self._inputs), index, node.dtype)
        self._inputs.append(node)

    def still_needed(self, roots: Iterable[Id]) -> set[Id]:
        """The instructions that the next kernel would have to compute, to give `roots`."""
        return self.extracted.expression.upstream(roots, stop=self._saved).difference(self._saved)

    def cut(
        self, outputs: Sequence[Output], transposed: bool = False
    ) -> tuple[SpecFields, tuple[Node, ...]]:
        """The next kernel, and its inputs. A `transposed` one has the keys as its rows."""
        expression = self._expression_for([y.id for y in outputs], transposed)
        expression, inputs = self._with_own_inputs(expression)
        self._saved |= self._saved_by_next_kernel

        # A constant's elements are of use where it may be a mask, which no MMA's operand is.
        may_be_masks = {load.input for load in expression.of_type(Load).values()}
        fields = SpecFields(
            expression=expression,
            inputs=tuple(_array_type(x, n in may_be_masks) for n, x in enumerate(inputs)),
            outputs=ArrayType.each(y.live_out.node for y in outputs),
            output_indices=tuple(y.live_out.index for y in outputs),
            contracted=next(iter(expression.of_type(Dot).values())).over,
            operand_type=self._operand_type,
            arithmetic=self.arithmetic,
        )
        return fields, inputs

    def _expression_for(self, results: Sequence[Id], transposed: bool) -> Expression:
        rewriter = Rewriter(Expression(self.extracted.expression.instructions, tuple(results)))
        loads = {i: rewriter.add(load) for i, load in self._saved.items()}

        def rule(new: Rewriter, i: Id, x: Instruction) -> Id | None:
            if i in loads:
                return loads[i]
            if isinstance(x, Dot) and transposed:
                return new.add(x.swapped)
            if isinstance(x, Probability) and not self._exact:
                row_sum = self._saved_divisor(i)
                return None if row_sum is None else _normalized(new, x, loads[row_sum])
            return None

        return rewriter.run(rule).pruned()

    def _saved_divisor(self, probability: Id) -> Id | None:
        """The row sum of `probability`, if that is saved and the program divides a tile by it."""
        expression = self.extracted.expression
        pointwise, sums = expression.of_type(Pointwise), expression.of_type(Sum)
        tiles = expression.downstream([probability], stop=self._saved)
        divisors = {x.args[1] for i, x in pointwise.items() if i in tiles and x.op == "divide"}
        # `online` has written the program's sum as `l * exp(m - r)`, for the program's shift `r`.
        products = [x for i, x in pointwise.items() if i in divisors and x.op == "multiply"]
        for i in self._saved:
            if i in sums and sums[i].args == (probability,) and any(i in x.args for x in products):
                return i
        return None

    def _with_own_inputs(self, expression: Expression) -> tuple[Expression, tuple[Node, ...]]:
        """Numbers the inputs that one kernel reads from zero, and lists them."""
        numbers: dict[int, int] = {}

        def renumbered(load: Load) -> Load:
            return dataclasses.replace(load, input=numbers.setdefault(load.input, len(numbers)))

        expression = expression.with_loads(renumbered)
        return expression, tuple(self._inputs[n] for n in numbers)


def _normalized(new: Rewriter, probability: Probability, row_sum: Id) -> Id:
    """Writes P as `(P / l) * l`.

    The division is free, since `log(l)` joins the row max in the exponent. The product cancels the
    program's own division, which `recompute` sees to.
    """
    divided = new.add(probability.with_args((*probability.args, row_sum)))
    return new.apply("multiply", divided, row_sum)


def _array_type(node: Node, with_elements: bool) -> ArrayType:
    read_elements = node.attributes.get("elements") if with_elements else None
    return ArrayType(node.shape, node.dtype, read_elements() if read_elements else None)
