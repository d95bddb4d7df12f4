"""The forward fusion. Its kernel reduces each tile of logits, and XLA finishes the rows."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from xla_ws.dtypes import F32
from xla_ws.errors import Refusal
from xla_ws.fusion.analysis.xla_baseline import Gemm, XlaBaseline
from xla_ws.fusion.cross_entropy.agreement import Agreement
from xla_ws.fusion.cross_entropy.spec import CrossEntropySpec
from xla_ws.fusion.ir.expression import Expression, Rewriter
from xla_ws.fusion.ir.indexing import Axes, Inexpressible, row_major
from xla_ws.fusion.ir.instructions import (
    Dot,
    Id,
    Instruction,
    Reduction,
    ShiftedScore,
    is_evaluable,
)
from xla_ws.fusion.matmul.spec import tile_space
from xla_ws.fusion.softmax.online import online
from xla_ws.fusion.spec import ArrayType, Fusion
from xla_ws.fusion.wrappers import HostEpilogue
from xla_ws.hlo.graph import Node
from xla_ws.hlo.sharding.mesh import MeshAxes
from xla_ws.utils.closure import closure

_XLA_PASSES = 2
"""XLA reads the logits once for the maximum, and once for the sums."""


@dataclass(frozen=True)
class Statistics:
    """Reductions of the logits, as an online softmax with one result for each of the `nodes`."""

    nodes: Sequence[Node]
    inputs: tuple[Node, ...]
    expression: Expression
    in_kernel: list[Id]
    """The reductions that one pass over the vocabulary can give."""

    @classmethod
    def of(cls, nodes: Sequence[Node], agreement: Agreement) -> "Statistics":
        logits = agreement.logits
        own = logits.scores.own_nodes
        region = closure(nodes, lambda n: (x for x in n.operands if x in own), len(own))
        extractor = agreement.extractor(region)
        results = [extractor.evaluate(node, logits.reduced(node)[0]) for node in nodes]
        expression = _rows_first(agreement.expression(extractor, results), logits.vocabulary)
        if len(expression.of_type(Dot)) != 1:
            raise Inexpressible
        expression = online(expression, logits.vocabulary, linear=True)
        in_kernel = _in_one_pass(expression, logits.vocabulary)
        return cls(nodes, tuple(extractor.inputs), expression, in_kernel)

    def computable(self) -> list[Node]:
        """Those of the `nodes` that XLA can finish from what the kernel gives."""
        needing_a_kernel = (
            i
            for i, x in self.expression.items()
            if i not in self.in_kernel and (isinstance(x, Dot) or not is_evaluable(x))
        )
        beyond = self.expression.downstream(needing_a_kernel, stop=self.in_kernel)
        pairs = zip(self.nodes, self.expression.results, strict=True)
        return [node for node, result in pairs if result not in beyond]


def _rows_first(expression: Expression, vocabulary: Axes) -> Expression:
    """Reduces over the vocabulary before any other axis: `x.sum()` becomes `x.sum(-1).sum()`."""

    def rule(new: Rewriter, _: Id, reduction: Instruction) -> Id | None:
        if not isinstance(reduction, Reduction) or reduction.over == vocabulary:
            return None
        rows = new.add(dataclasses.replace(reduction, over=vocabulary))
        rest = tuple(axis for axis in reduction.over if axis not in vocabulary)
        return new.add(dataclasses.replace(reduction, args=(rows,), over=rest))

    return expression.rewrite(rule)


def _in_one_pass(expression: Expression, vocabulary: Axes) -> list[Id]:
    """The reductions along the vocabulary that need no other's final value."""
    reductions, probability = expression.of_type(Reduction), expression.probability
    if probability is None:
        raise Refusal("no-maximum", "it subtracts no maximum of its logits before the exponential")

    # These use the row max too, but can do with the running one.
    row_max = reductions[probability].args[1]
    shifted = (i for i, x in expression.of_type(ShiftedScore).items() if x.args[1] == row_max)
    running = {probability, *shifted}

    late = expression.downstream(set(reductions) - running, stop=running)
    found: set[Id] = set()
    for i, reduction in reductions.items():
        tile, *companions = reduction.args
        is_early = tile not in late and expression.axes[tile].issuperset(vocabulary)
        if reduction.over == vocabulary and is_early:
            found.update((i, *companions))
    return sorted(found)


def fusion(
    nodes: Sequence[Node], agreement: Agreement, for_xla: Node | None, across: MeshAxes
) -> Fusion:
    """Its outputs are the statistics `nodes`, the logits `for_xla`, and last what it saves."""
    logits, saved, tokens = agreement.logits, agreement.saved, agreement.tokens
    dot, (vocabulary,) = logits.scores.first, logits.vocabulary
    statistics = Statistics.of(nodes, agreement)
    whole, saved_ids = (
        saved.written(statistics.expression) if saved else (statistics.expression, [])
    )
    saved_arrays = saved.arrays(vocabulary) if saved else []

    kernel_ids = [*saved_ids, *statistics.in_kernel]
    row_array = ArrayType.over(tokens, F32), row_major(tokens)
    kernel_arrays = [*saved_arrays, *(row_array for _ in statistics.in_kernel)]
    spec = CrossEntropySpec(
        **tile_space(whole.giving(kernel_ids), logits.space.axes("scores")),
        operand_type=agreement.operand_type,
        inputs=ArrayType.each(statistics.inputs),
        outputs=tuple(array for array, _ in kernel_arrays),
        output_indices=tuple(index for _, index in kernel_arrays),
        grouped=vocabulary if saved and saved.is_relative else None,
        scaled_logits=agreement.scaled_logits,
    )

    results = list(whole.results)
    outputs = {node: logits.reduced(node)[0] for node in nodes}
    if for_xla:
        results.append(saved_ids[0])
        outputs[for_xla] = logits.at[for_xla]
    for i, (array, index) in zip(saved_ids, saved_arrays, strict=True):
        results.append(i)
        outputs[dot.sibling(array.shape, array.dtype)] = index
    given = (dataclasses.replace(y, id=i) for y, i in zip(spec.results, kernel_ids, strict=True))
    wrapper = HostEpilogue(
        Expression(whole.instructions, tuple(results)),
        spec.inputs,
        ArrayType.each(outputs),
        tuple(outputs.values()),
        given=tuple(given),
        columns=logits.vocabulary,
        across=across,
    )
    baseline = XlaBaseline((Gemm.of(dot),), _XLA_PASSES * dot.bytes, epilogue_is_a_kernel=True)
    return Fusion(spec, (dot,), statistics.inputs, tuple(outputs), baseline, wrapper, across)
