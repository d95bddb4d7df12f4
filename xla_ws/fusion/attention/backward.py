"""Shares attention's backward pass out among kernels, each of which computes P again from m and l.

Usually one kernel does it all, as in FlashAttention. Its keys are stationary: a CTA holds a tile of
them, sums dK and dV over the queries in registers, and adds its share of dQ to memory. It takes
more kernels if

- a sum over the keys is needed inside the tile, as an exact row term is. That one runs first.
- the accumulators do not fit in the registers together, as dK and dV do not at a head dimension
  of 256. dQ then joins dK, which has dP already.
- dQ may not be added to memory, since the result must be deterministic. A kernel whose queries are
  stationary then sums it in registers.

A statistic that needs the finished softmax, such as its entropy, gets a kernel like these too. It
needs no gradient, and runs before them.
"""

import enum
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from xla_ws.errors import Reason, Refusal
from xla_ws.fusion.analysis.dependence import Dependence
from xla_ws.fusion.analysis.xla_baseline import Gemm, XlaBaseline
from xla_ws.fusion.attention import concatenation
from xla_ws.fusion.attention.cutting import Cutter, Output, row_axes
from xla_ws.fusion.attention.spec import AttentionBackwardSpec
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, extent
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Dot,
    Id,
    Max,
    Operation,
    Probability,
    Reduction,
    Sum,
    is_evaluable,
)
from xla_ws.fusion.softmax.live_outs import Extracted
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo.graph import Node
from xla_ws.targets.limits import MAX_CHAINED_DOTS, WIDEST_PAIRED_ACCUMULATOR

_XLA_PASSES = 5
"""How often XLA's backward pass reads or writes an array as large as S, apart from its dots."""
_XLA_STATISTICS_PASSES = 1
_KEYS_FOR_WIDE_DQ = 2**14
"""With fewer in all heads a CTA takes only 64, and adding dQ so often costs more than it saves."""
_NO_SUCH_REDUCTION = Reason(
    "scores-reduced", "it reduces its scores or their gradient in a way that tiles cannot"
)


class Dq(enum.Enum):
    """When the kernel of dK also adds dQ to memory. Otherwise dQ gets a kernel of its own."""

    ADDED = enum.auto()
    ADDED_IF_NARROW = enum.auto()
    DETERMINISTIC = enum.auto()
    """Never, and no other sum is added to memory either."""


@dataclass
class _Kernel:
    outputs: list[Output]
    keys_are_stationary: bool
    adds_wide_dq: bool = False


def fuse(
    scores: Scores,
    cutter: Cutter,
    outputs: Sequence[Output],
    dependence: Dependence,
    dq: Dq,
) -> list[Fusion]:
    """The kernels that give `outputs`, in the order in which they run."""
    fusions = []
    if statistics := [y for y in outputs if _is_a_statistic(scores, y)]:
        fusions += _one_pass(scores, cutter, statistics, [scores.first], dependence, dq)
    if gradients := [y for y in outputs if y not in statistics]:
        sources = scores.gradient, *(y.live_out.source for y in gradients)
        dots = [x for x in sources if x is not None and x.op == "dot"]
        fusions += _one_pass(scores, cutter, gradients, dots, dependence, dq)
    return fusions


def _is_a_statistic(scores: Scores, y: Output) -> bool:
    return y.live_out.source.op != "dot" and y.live_out.source not in scores.after_gradient


def _one_pass(
    scores: Scores,
    cutter: Cutter,
    outputs: Sequence[Output],
    dots: Sequence[Node],
    dependence: Dependence,
    dq: Dq,
) -> list[Fusion]:
    """The kernels of the statistics, whose `dots` are the scores alone, or of the gradients."""
    first_dot, is_available = dots[0], dependence.available_to(dots)
    xla_passes = _XLA_STATISTICS_PASSES if first_dot is scores.first else _XLA_PASSES
    extracted = cutter.extracted
    reductions = _reductions_of_tiles(cutter, outputs)
    queries = _query_axes(extracted.expression, extracted.keys, reductions.values())
    fusions: list[Fusion] = []

    def add(kernel: _Kernel) -> None:
        stored = {
            n: y.live_out for n, y in enumerate(kernel.outputs) if _needs_a_kernel(cutter, y.id)
        }
        fields, inputs = cutter.cut(kernel.outputs, transposed=kernel.keys_are_stationary)
        if not all(map(is_available, inputs)):
            raise Refusal(
                "circular-operand", "an operand of its backward pass depends on that pass"
            )
        spec = AttentionBackwardSpec(
            batch=tuple(axis for axis in extracted.axes if axis not in extracted.keys + queries),
            rows=extracted.keys if kernel.keys_are_stationary else queries,
            columns=queries if kernel.keys_are_stationary else extracted.keys,
            keys_are_stationary=kernel.keys_are_stationary,
            deterministic=dq is Dq.DETERMINISTIC,
            concatenation=concatenation.find(stored),
            **fields,
        )
        own = [y.live_out.source for y in kernel.outputs]
        own = [x for x in own if x in scores.chained_dots]
        fused = tuple(dict.fromkeys([first_dot, *own]))
        # XLA computes dP and passes over the tiles only once, so only the first kernel saves that.
        replaced = own if fusions or first_dot is scores.first else list(fused)
        traffic = 0 if fusions else xla_passes * scores.first.bytes
        baseline = XlaBaseline(tuple(map(Gemm.of, replaced)), traffic, epilogue_is_a_kernel=True)
        nodes = tuple(y.live_out.node for y in kernel.outputs)
        fusions.append(Fusion(spec, fused, inputs, nodes, baseline, defers=kernel.adds_wide_dq))

    # What is left to compute depends on what has been saved, so the row sums are cut out first.
    for i in _read_again(extracted.expression, reductions):
        add(_row_sum_kernel(cutter, i))
    for kernel in _gradient_kernels(cutter, outputs, reductions, queries, dq):
        add(kernel)
    return fusions


def _reductions_of_tiles(cutter: Cutter, outputs: Sequence[Output]) -> dict[Id, Reduction]:
    """The reductions that backward kernels must do. Each sums over all of the keys, or none."""
    keys = set(cutter.extracted.keys)
    needed = cutter.still_needed(y.id for y in outputs)
    reductions = {
        i: x
        for i, x in cutter.extracted.expression.of_type(Reduction).items()
        if i in needed and not isinstance(x, Probability) and _needs_a_kernel(cutter, i)
    }
    for x in reductions.values():
        splits_the_keys = not keys.isdisjoint(x.over) and not keys.issubset(x.over)
        if isinstance(x, Max) or splits_the_keys:
            raise Refusal(*_NO_SUCH_REDUCTION)
    return reductions


def _needs_a_kernel(cutter: Cutter, i: Id) -> bool:
    """Whether it needs S or dP, and does not just follow from what earlier kernels have saved."""
    return not cutter.still_needed([i]).isdisjoint(cutter.extracted.expression.of_type(Dot))


def _query_axes(expression: Expression, keys: Axes, reductions: Collection[Reduction]) -> Axes:
    """The axes that only the queries have, and that each reduction sums over all or none of.

    In grouped-query attention, dK sums over the positions and over the heads of a group, so both
    count. If the gradient of a bias sums over the positions alone, the heads become a batch axis.
    """
    s, *dp = expression.of_type(Dot).values()
    axes = set(s.lhs.index.axes).difference(s.over, *(x.rhs.index.axes for x in (s, *dp)))
    for x in reductions:
        if isinstance(x, ChainedDot) and set(keys).isdisjoint(x.over):
            axes.intersection_update(x.over)
        elif isinstance(x, ChainedDot):
            axes.difference_update(x.values.index.axes)

    longest = max(sorted(axes), key=lambda axis: axis.size, default=None)
    for x in reductions:
        if longest in x.over:
            axes.intersection_update(x.over)
        else:
            axes.difference_update(x.over)
    return s.lhs.index.nested(sorted(axes))


def _read_again(expression: Expression, reductions: Collection[Id]) -> list[Id]:
    """The reductions that other instructions use, and so must be finished before those start."""
    args = {arg for x in expression.of_type(Operation).values() for arg in x.args}
    return sorted(args.intersection(reductions))


def _row_sum_kernel(cutter: Cutter, i: Id) -> _Kernel:
    extracted = cutter.extracted
    reduction = extracted.expression[i]
    if not isinstance(reduction, Sum) or reduction.over != extracted.keys:
        raise Refusal(*_NO_SUCH_REDUCTION)
    return _Kernel([cutter.save(i, row_axes(extracted))], keys_are_stationary=False)


def _gradient_kernels(
    cutter: Cutter,
    outputs: Sequence[Output],
    reductions: Mapping[Id, Reduction],
    queries: Axes,
    dq: Dq,
) -> list[_Kernel]:
    extracted = cutter.extracted
    for_kernels = [y for y in outputs if _needs_a_kernel(cutter, y.id)]
    for_xla = [y for y in outputs if y not in for_kernels]
    xla_computes = cutter.still_needed(y.id for y in for_xla)
    if not for_kernels or not all(is_evaluable(extracted.expression[i]) for i in xla_computes):
        raise Refusal(*_NO_SUCH_REDUCTION)

    like_dq = [y for y in for_kernels if _sums_over_keys_alone(extracted, y.id, queries)]
    like_dk = [y for y in for_kernels if y not in like_dq]
    kernels = [_Kernel(group, keys_are_stationary=True) for group in _grouped(extracted, like_dk)]

    is_only_dq = len(like_dq) == 1 and isinstance(extracted.expression[like_dq[0].id], ChainedDot)
    is_wide = any(x > WIDEST_PAIRED_ACCUMULATOR for x in _accumulator_widths(extracted, reductions))
    fills_the_card = extent(extracted.axes) >= _KEYS_FOR_WIDE_DQ * extent(queries)
    has_room = not is_wide or (
        dq is Dq.ADDED and fills_the_card and not cutter.arithmetic.splits_all
    )
    if kernels and is_only_dq and has_room and dq is not Dq.DETERMINISTIC:
        with_dp = max(reversed(kernels), key=lambda x: _dots_needed(cutter, x.outputs))
        with_dp.outputs.extend(like_dq)  # Each CTA adds its share to memory.
        with_dp.adds_wide_dq = is_wide
    else:
        kernels += [
            _Kernel(group, keys_are_stationary=False) for group in _grouped(extracted, like_dq)
        ]
    kernels[-1].outputs.extend(for_xla)
    return kernels


def _dots_needed(cutter: Cutter, outputs: Sequence[Output]) -> int:
    needed = cutter.still_needed(y.id for y in outputs)
    return len(needed.intersection(cutter.extracted.expression.of_type(Dot)))


def _sums_over_keys_alone(extracted: Extracted, i: Id, queries: Axes) -> bool:
    x = extracted.expression[i]
    over = set(x.over) if isinstance(x, Reduction) else set()
    return over.issuperset(extracted.keys) and over.isdisjoint(queries)


def _grouped(extracted: Extracted, outputs: Sequence[Output]) -> list[list[Output]]:
    """Fills one kernel after another, each with as many outputs as its registers can sum."""
    groups: list[list[Output]] = []
    for output in outputs:
        if groups and _fit_in_registers(extracted, [*groups[-1], output]):
            groups[-1].append(output)
        else:
            groups.append([output])
    return groups


def _fit_in_registers(extracted: Extracted, outputs: Sequence[Output]) -> bool:
    widths = _accumulator_widths(extracted, (y.id for y in outputs))
    if len(widths) <= 1:
        return True
    return len(widths) <= MAX_CHAINED_DOTS and max(widths) <= WIDEST_PAIRED_ACCUMULATOR


def _accumulator_widths(extracted: Extracted, ids: Iterable[Id]) -> list[int]:
    """The number of features of each chained dot among `ids`."""
    chained_dots = extracted.expression.of_type(ChainedDot)
    return [extent(chained_dots[i].along) for i in ids if i in chained_dots]
