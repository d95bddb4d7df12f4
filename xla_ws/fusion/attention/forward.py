"""A dot, an expression with reductions along its rows, and a second dot that contracts them.

The tile space's columns are the keys. Its values never reach memory: they are reduced or
contracted. What one sweep of the keys cannot give is left to the kernels of `backward`.
"""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from xla_ws import dtypes
from xla_ws.dtypes import DType
from xla_ws.errors import Refusal
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.analysis.dependence import Dependence
from xla_ws.fusion.analysis.region import passes
from xla_ws.fusion.analysis.xla_baseline import Gemm, XlaBaseline
from xla_ws.fusion.attention import backward, precision, ranges
from xla_ws.fusion.attention.cutting import Results, Stages
from xla_ws.fusion.attention.probabilities import cannot_cancel, fit_f16
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, extent
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Dot,
    Probability,
    Reduction,
)
from xla_ws.fusion.numerics import roundings
from xla_ws.fusion.softmax import live_outs, softmax_scale
from xla_ws.fusion.softmax.online import online
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.spec import Fusion, KernelSpec
from xla_ws.hlo.graph import Node
from xla_ws.options import Options
from xla_ws.utils.closure import closure

_XLA_PASSES = 3
"""XLA reads the scores twice and writes the probabilities, on top of the two dots' own traffic."""
_FEW = 256
_NOT_IN_ONE_PASS = "what it does between its softmax and its second dot takes a pass of its own"


@dataclass(frozen=True)
class AttentionSpec(KernelSpec):
    """A result that does not follow from the contraction is a row's.

    Under `grad` there may be no contraction, if nothing needs the output.
    """

    kind: ClassVar[str] = "attention"

    parts: Axes = ()
    """A batch axis along which the blocks share out a row's keys. See `split`."""

    @property
    def chained_dot(self) -> ChainedDot | None:
        return next(iter(self.expression.of_type(ChainedDot).values()), None)

    @property
    def features(self) -> Axes:
        return self.chained_dot.along if self.chained_dot else ()

    @property
    def divisor(self) -> int | None:
        """The sum of the contraction's weights, if it may see them as that does, in 16 bits.

        A sum that the program keeps in f32 cannot be so coarse, nor one that is saved alone,
        nor one whose terms may cancel.
        """
        folds, contractions = (
            self.expression.of_type(Reduction),
            self.expression.of_type(ChainedDot),
        )
        harmless = self.expression.downstream(contractions).union(folds if self.saves_mean else ())
        if any(y.id not in harmless and y.dtype not in dtypes.HALVES for y in self.results):
            return None
        tiles = (x.args for x in contractions.values())
        weights = [args for args in tiles if cannot_cancel(self.expression, args[0])]
        return next((i for i, x in folds.items() if x.op == "add" and x.args in weights), None)

    @property
    def saves_mean(self) -> bool:
        """Whether the backward pass divides the saved contraction by its sum.

        All that the values share must cancel in that mean, so the two must see the same weights.
        """
        contractions = self.expression.of_type(ChainedDot)
        return not self.parts and not contractions.keys().isdisjoint(self.expression.results)

    @property
    def sizes(self) -> dict[str, int]:
        return {**super().sizes, "v": extent(self.features)}


def fuse(scores: Scores, dependence: Dependence, options: Options) -> tuple[Fusion, ...]:
    """The forward kernel, then any for the backward pass. Raises `Refusal` if there are none."""
    whole = live_outs.whole(scores)
    # The rounding in a row's `dO * O` averages out in neither a few numbers nor that row's own sum.
    exact = any(
        _ends_small(e.node) or set(whole.keys).isdisjoint(e.index.axes)
        for e in whole.exits
        if e.source.op != "dot" and e.source in scores.after_gradient
    )
    rounded = roundings.in_attention(whole.expression, options)
    rewritten = online(rounded, whole.keys, whole.has_output, exact)
    rewritten = softmax_scale.factored(rewritten)
    operand_type = _operand_type(scores, whole, options.narrow_float32)
    if operand_type == dtypes.F16 and (wide := _wide_contractions(scores, whole)):
        rewritten = ranges.bounded(rewritten, whole.keys, [rewritten.results[n] for n in wide])
    whole = dataclasses.replace(whole, expression=rewritten)
    if not options.narrow_float32:
        marked = precision.with_wide_operands(scores, whole, operand_type, exact)
        whole = dataclasses.replace(whole, expression=marked)
    stages = Stages(whole, scores.first, operand_type, exact)

    folds = _one_sweep(whole)
    expression, (_, *gradient) = whole.expression, whole.expression.of_type(Dot)
    others = set(expression.of_type(Reduction)).difference(folds).union(gradient)
    beyond = expression.downstream(others)
    results = list(zip(expression.results, whole.exits, strict=True))
    if whole.has_output and results[0][0] in beyond:
        raise Refusal(_NOT_IN_ONE_PASS)
    now, later = ([r for r in results if (r[0] in beyond) == wanted] for wanted in (False, True))

    forward = _forward(scores, stages, folds, now, later)
    if not all(map(dependence.available_to([scores.first]), forward.inputs)):
        raise Refusal("an operand of its softmax depends on the scores")
    return forward, *backward.fuse(scores, stages, later, dependence, options.is_deterministic)


def _ends_small(gradient: Node) -> bool:
    """Whether it is summed into a few numbers, in which no error averages out."""
    return any(n.size < _FEW for n in closure([gradient], lambda n: filter(passes, n.users), _FEW))


def _operand_type(scores: Scores, whole: live_outs.Whole, narrow_float32: bool) -> DType:
    """f32 leaks into attention, so here one 16-bit operand decides the type of a dot.

    The backward contractions read the same arrays as the other dots, and follow those.
    """
    contractions = [exit.source for exit in whole.exits if exit.source.op == "dot"]
    leading = [scores.first, *contractions[: whole.has_output], *filter(None, [scores.gradient])]
    stored = {dot_nodes.origin(x).dtype for dot in leading for x in dot.operands}
    halves = stored.intersection(dtypes.HALVES)
    half = halves.pop() if len(halves) == 1 else dtypes.BF16 if narrow_float32 else None

    def narrowed(dot: Node) -> DType | None:
        is_wide = dot in leading and all(
            dot_nodes.origin(x).dtype == dtypes.F32 for x in dot.operands
        )
        return None if is_wide and not narrow_float32 else half

    types = {dot_nodes.operand_type(dot, narrowed(dot)) for dot in (*leading, *contractions)}
    if len(types) > 1:
        raise Refusal("one of its dots is in bf16 and another in f16")
    return types.pop()


def _wide_contractions(scores: Scores, whole: live_outs.Whole) -> list[int]:
    """The backward pass's results that are dots with an operand in f32."""
    return [
        n
        for n, dot in enumerate(exit.source for exit in whole.exits)
        if n >= whole.has_output and dot in scores.chained_dots and dot_nodes.is_wide(dot)
    ]


def _one_sweep(whole: live_outs.Whole) -> list[int]:
    """The folds that need no other's final value, and no gradient. At most one is a contraction."""
    expression, folds = whole.expression, whole.expression.of_type(Reduction)
    weights = list(expression.of_type(Probability))
    if len(weights) > 1:
        raise Refusal("it takes the exponential of two different scores")
    _, *gradient = expression.of_type(Dot)
    late = expression.downstream({*folds, *gradient}.difference(weights), stop=weights)
    ready = [i for i, x in folds.items() if x.over == whole.keys and x.args[0] not in late]
    contractions = [i for i in ready if isinstance(folds[i], ChainedDot)]
    return [i for i in (*weights, *ready) if i not in contractions[1:]]


def _forward(
    scores: Scores, stages: Stages, folds: list[int], now: Results, later: Results
) -> Fusion:
    whole, expression = stages.whole, stages.expression
    first, *gradient = expression.of_type(Dot).values()
    contractions = {i: x for i, x in expression.of_type(ChainedDot).items() if i in folds}
    outer = tuple(axis for axis in whole.axes if axis not in whole.keys)

    # The sum over features reads the saved output beside its gradient, so they lie alike.
    like = (*gradient, first)[0].lhs.index
    if whole.has_output and not gradient:
        like = whole.exits[0].index
    outer_as_output = like.nested(outer)
    raw = [i for i in folds if expression.of_type(Reduction)[i].op != "weight"]
    needed = expression.upstream([step for step, _ in later], stop=raw)
    saved = [
        stages.save(i, outer_as_output + contractions[i].along if i in contractions else outer)
        for i in sorted(needed.intersection(raw))
    ]
    if not (results := [*now, *saved]):
        raise Refusal("nothing sums over its keys")
    fields, inputs = stages.cut(results)

    on_keys = first.rhs, *(step.values for step in contractions.values())
    shared = {axis for load in on_keys for axis in load.index.axes}
    rows = tuple(a for a in outer_as_output if a in first.lhs.index.axes and a not in shared)
    batch = tuple(axis for axis in outer_as_output if axis not in rows)
    spec = AttentionSpec(batch=batch, rows=rows, columns=whole.keys, **fields)
    fused = scores.first, *(exit.source for exit in whole.exits[: whole.has_output])
    if spec.operand_type == dtypes.F16:
        _check_range(spec, scores, fused[-1])
    if not scores.has_softmax and not _has_heads(spec):
        raise Refusal("it is an MLP")

    traffic = (_XLA_PASSES if scores.has_softmax else 2) * scores.first.bytes
    baseline = XlaBaseline(tuple(map(Gemm.of, fused)), traffic, epilogue_is_a_kernel=True)
    return Fusion(spec, fused, inputs, tuple(exit.node for _, exit in results), baseline)


def _check_range(spec: AttentionSpec, scores: Scores, second: Node) -> None:
    """Refuses what no scaling in the backward pass would keep within f16."""
    if not _fits_f16(spec.expression, scores, second):
        raise Refusal("before they are normalized, its weights could leave the range of f16")
    contraction = spec.chained_dot
    if (
        contraction
        and contraction.is_wide
        and not cannot_cancel(spec.expression, contraction.args[0])
    ):
        raise Refusal("it multiplies in f16, and its f32 weights need more range")
    # With no softmax, any two dots in a row may pass for attention, and any operand be a gradient.
    if not scores.has_softmax and any(x.dtype == dtypes.F32 for x in spec.expression.operands):
        raise Refusal("it has no softmax, and an f32 operand could leave the range of f16")


def _fits_f16(expression: Expression, scores: Scores, second: Node) -> bool:
    """With no maximum subtracted, the weights must be those that the program itself rounds."""
    if (contraction := next(iter(expression.of_type(ChainedDot)), None)) is None:
        return True
    for weight in expression.upstream([contraction]).intersection(expression.of_type(Probability)):
        return fit_f16(expression, weight, contraction)
    weights = second.operands[scores.chained_dots.get(second, 0)]
    return len(expression.of_type(Reduction)) == 1 and dot_nodes.origin(weights).dtype == dtypes.F16


def _has_heads(spec: AttentionSpec) -> bool:
    """Without a softmax, only layout tells attention from an MLP, whose weights lie crosswise."""
    _, keys, *values = (load.index for load in spec.expression.operands)
    crosswise = any(index.stride(axis) == 1 for index in (keys, *values) for axis in spec.columns)
    return bool(set(spec.batch) & set(keys.axes)) and not crosswise
