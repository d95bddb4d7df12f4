"""The kernel before attention's backward pass. In one pass it sums `dO * O` and clears dQ.

XLA would run two, and its sum of such short rows reaches only two thirds of the bandwidth.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from jax import Array

from xla_ws.dtypes import F32, HALVES
from xla_ws.emitters import kernel
from xla_ws.emitters.attention import backward
from xla_ws.emitters.kernel import BoundKernel
from xla_ws.emitters.rowwise import program
from xla_ws.fusion.attention.spec import AttentionBackwardSpec
from xla_ws.fusion.ir.expression import Expression, Rewriter
from xla_ws.fusion.ir.indexing import Index, extent, row_major
from xla_ws.fusion.ir.instructions import Id, Load, Reduction, Sum
from xla_ws.fusion.rowwise.spec import RowwiseSpec
from xla_ws.fusion.spec import ArrayType
from xla_ws.launch.host.code import Build, HostCode
from xla_ws.launch.host.dispatch import Call
from xla_ws.launch.rowwise import tiling

WORTH_A_KERNEL = 2**20
"""With fewer elements in dO, XLA's kernels take no longer than the host does to launch ours."""


@dataclass(frozen=True)
class RowTermKernel:
    bound: BoundKernel
    row_term: Id
    """The instruction of the backward pass's arithmetic that it computes."""
    cleared: tuple[int, ...]
    """The outputs of the backward kernel for which it writes zeros."""

    def run(
        self, inputs: Sequence[Array], build: Build
    ) -> tuple[dict[Id, tuple[Array, Index]], dict[int, Array]]:
        """The row term with its index, and the zeros."""
        sums, *zeros = Call.of(HostCode(self.bound), build)(*inputs)
        known = {self.row_term: (sums, self.bound.spec.output_indices[0])}
        return known, dict(zip(self.cleared, zeros, strict=True))


@functools.lru_cache(maxsize=256)
def kernel_for(attention: BoundKernel) -> RowTermKernel | None:
    """There is one if dO is large, is multiplied as it is, and has its features contiguous."""
    spec = attention.spec
    assert isinstance(spec, AttentionBackwardSpec)
    if len(spec.dots) < 2 or spec.is_scaled or spec.is_conditional:
        return None
    dp = spec.dots[1]
    do = dp.rhs if spec.keys_are_stationary else dp.lhs
    is_copied = any(x.array == do.input and x.packing for x in attention.inputs)
    if do.dtype not in HALVES or do.parts > 1 or is_copied or extent(do.axes) < WORTH_A_KERNEL:
        return None
    source = backward.arithmetic(spec).source
    sums = (i for i in source.of_type(Sum) if _sums_rows_of(source, i, do, len(spec.inputs)))
    if (row_term := next(sums, None)) is None:
        return None

    axes = do.index.nesting
    columns = do.index.nested(source.of_type(Sum)[row_term].over)
    rows = axes[: -len(columns)]
    cleared = tuple(
        x.array
        for x in attention.outputs
        if x.zeroed and x.array is not None and x.argument.dtype == F32 and not x.packing
        if extent(x.index.axes) == extent(axes)
    )
    new = Rewriter(source.giving([row_term]))
    (total,) = new.run(lambda *_: None).results
    outputs = [rows, *[axes] * len(cleared)]
    own = RowwiseSpec(
        expression=new.expression([total, *[new.constant(0)] * len(cleared)]),
        inputs=tuple(dataclasses.replace(x, elements=None) for x in spec.inputs),
        outputs=tuple(ArrayType.over(x, F32) for x in outputs),
        output_indices=tuple(map(row_major, outputs)),
        batch=(),
        rows=rows,
        columns=columns,
        contracted=(),
        operand_type=spec.operand_type,
    )
    bound = kernel.bind(program.emit, own, tiling.parameters(own), attention.card)
    return RowTermKernel(bound, row_term, cleared)


def _sums_rows_of(expression: Expression, i: Id, do: Load, inputs: int) -> bool:
    """Whether it sums the rows of dO and of arrays that lie alike, among the first `inputs`."""
    terms = expression.giving([i])
    loads, (total, *others) = terms.loads, terms.of_type(Reduction).values()
    if others or do not in loads or set(do.index.nesting[-len(total.over) :]) != set(total.over):
        return False
    innermost = do.index.nesting[-1]
    return all(
        x.input < inputs and x.index.nesting == do.index.nesting and x.index.stride(innermost) == 1
        for x in loads
    )
