"""The forward fusion. Its kernel reduces each tile of logits, and XLA finishes the rows."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from xla_ws.dtypes import F32
from xla_ws.errors import Refusal
from xla_ws.fusion.analysis import quantized
from xla_ws.fusion.analysis.xla_baseline import Gemm, XlaBaseline
from xla_ws.fusion.cross_entropy.agreement import Agreement
from xla_ws.fusion.cross_entropy.logits import Logits
from xla_ws.fusion.cross_entropy.spec import CrossEntropySpec
from xla_ws.fusion.ir.expression import Expression, Rewriter
from xla_ws.fusion.ir.indexing import Axes, Inexpressible, row_major
from xla_ws.fusion.ir.instructions import (
    Dot,
    Id,
    Instruction,
    Load,
    Probability,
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
        inputs = tuple(extractor.inputs)
        in_kernel = _in_one_pass(expression, logits.vocabulary)
        in_kernel = [i for i in in_kernel if not _is_better_in_xla(expression, i, inputs, logits)]
        return cls(nodes, inputs, expression, in_kernel)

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
    reductions, probabilities = expression.of_type(Reduction), expression.of_type(Probability)
    if not probabilities:
        raise Refusal("no-maximum", "it subtracts no maximum of its logits before the exponential")

    # These use a row max too, but can do with the running one.
    row_maxima = {x.args[1] for x in probabilities.values()}
    shifted = (i for i, x in expression.of_type(ShiftedScore).items() if x.args[1] in row_maxima)
    running = {*probabilities, *shifted}

    late = expression.downstream(set(reductions) - running, stop=running)
    found: set[Id] = set()
    for i, reduction in reductions.items():
        tile, *companions = reduction.args
        is_early = tile not in late and expression.axes[tile].issuperset(vocabulary)
        if reduction.over == vocabulary and is_early:
            found.update((i, *companions))
    return sorted(found)


def _is_better_in_xla(
    expression: Expression, i: Id, inputs: Sequence[Node], logits: Logits
) -> bool:
    """Whether a sum needs no logits, and does need a whole array that XLA would have to write.

    Such is a teacher's `sum(p * log(p))`, which XLA can compute from the teacher's logits.
    """
    terms = [expression[j] for j in expression.upstream([i])]
    is_a_companion = any(i in x.args[1:] for x in expression.of_type(Reduction).values())
    if is_a_companion or not all(is_evaluable(x) and not isinstance(x, Dot) for x in terms):
        return False
    loaded = (inputs[x.input] for x in terms if isinstance(x, Load))
    return any(x.is_pointwise and x.size == logits.scores.first.size for x in loaded)


def fusion(
    nodes: Sequence[Node],
    agreement: Agreement,
    for_xla: Node | None,
    has_gradient: bool,
    across: MeshAxes,
) -> Fusion:
    """Its outputs are the statistics `nodes`, the logits `for_xla`, and last what it saves.

    Logits that XLA reads as they are saved are one output, which serves the gradient too.
    """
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
    is_8_bit = quantized.is_direct(dot) and not has_gradient  # Both passes must multiply alike.
    spec = CrossEntropySpec(
        **tile_space(whole.giving(kernel_ids), logits.space.axes("scores")),
        operand_type=dot.operands[0].dtype if is_8_bit else agreement.operand_type,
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
        is_given = for_xla and (for_xla.shape, outputs[for_xla]) == (array.shape, index)
        if has_gradient and not is_given:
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
    baseline = XlaBaseline(
        (Gemm.in_8_bits(dot) if spec.is_8_bit else Gemm.of(dot),),
        _XLA_PASSES * dot.bytes,
        epilogue_is_a_kernel=True,
        spared_memory=0 if saved else dot.bytes,
    )
    return Fusion(spec, (dot,), statistics.inputs, tuple(outputs), baseline, wrapper, across)
