"""Kernels that compute an attention's tile again, from the folds that the forward kernel saved.

A block keeps a tile of keys and sums over the queries, which gives dK and dV. It adds its share
of dQ to memory. Where that would not do, another kernel keeps the queries and sums over the keys.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from xla_ws.errors import Refusal
from xla_ws.fusion.analysis.dependence import Dependence
from xla_ws.fusion.analysis.xla_baseline import Gemm, XlaBaseline
from xla_ws.fusion.attention.cutting import Results, Stages
from xla_ws.fusion.ir.indexing import Axes, extent
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Dot,
    Operation,
    Reduction,
    is_evaluable,
)
from xla_ws.fusion.softmax import live_outs
from xla_ws.fusion.softmax.live_outs import LiveOut
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.spec import Fusion, KernelSpec

_WIDEST_WITH_COMPANY = 128
"""A wider accumulator takes all the registers that a thread has for those."""
_XLA_PASSES = 5
_NO_SUCH_REDUCTION = "its backward pass has a reduction that tiles cannot do"


@dataclass(frozen=True)
class AttentionBackwardSpec(KernelSpec):
    """A result is a tile, or one fold of a tile. The last few may follow from no product."""

    kind: ClassVar[str] = "attention_backward"

    keys_are_stationary: bool
    """The keys are the rows. Otherwise the queries are."""
    deterministic: bool

    @property
    def keys(self) -> Axes:
        return self.rows if self.keys_are_stationary else self.columns

    @property
    def queries(self) -> Axes:
        return self.columns if self.keys_are_stationary else self.rows


def fuse(
    scores: Scores, stages: Stages, results: Results, dependence: Dependence, deterministic: bool
) -> list[Fusion]:
    if not results:
        return []
    if any(e.source.op != "dot" and e.source not in scores.after_gradient for _, e in results):
        raise Refusal(live_outs.ELSEWHERE)
    dots = [
        *filter(None, [scores.gradient]),
        *(e.source for _, e in results if e.source.op == "dot"),
    ]
    available, planner = dependence.available_to(dots), _Planner(stages, results, deterministic)

    fusions: list[Fusion] = []
    for keeps_keys, group in planner.kernels():
        fields, inputs = stages.cut(group, swap=keeps_keys)
        if not all(map(available, inputs)):
            raise Refusal("an operand of its backward pass depends on that pass")
        rows, columns = (stages.whole.keys, planner.queries)[:: 1 if keeps_keys else -1]
        batch = tuple(axis for axis in stages.whole.axes if axis not in rows + columns)
        spec = AttentionBackwardSpec(
            batch=batch,
            rows=rows,
            columns=columns,
            keys_are_stationary=keeps_keys,
            deterministic=deterministic,
            **fields,
        )
        own = [exit.source for _, exit in group if exit.source in scores.chained_dots]
        fused = tuple(dict.fromkeys([dots[0], *own]))
        gemms = tuple(map(Gemm.of, own if fusions else fused))
        baseline = XlaBaseline(gemms, 0 if fusions else _XLA_PASSES * scores.first.bytes, True)
        fusions.append(Fusion(spec, fused, inputs, tuple(e.node for _, e in group), baseline))
    return fusions


class _Planner:
    def __init__(self, stages: Stages, results: Results, deterministic: bool) -> None:
        self._stages, self._results, self._deterministic = stages, results, deterministic
        self._steps, self._keys = stages.expression.instructions, set(stages.whole.keys)
        needed = stages.still_needed([step for step, _ in results])
        self._folds = {
            i: fold
            for i, fold in stages.expression.of_type(Reduction).items()
            if i in needed and fold.op != "weight" and self._needs_a_kernel(i)
        }
        for fold in self._folds.values():
            cuts_keys = self._keys.intersection(fold.over) not in (set(), self._keys)
            if fold.op == "maximum" or cuts_keys:
                raise Refusal(_NO_SUCH_REDUCTION)
        self.queries = self._queries()

    def kernels(self) -> Iterator[tuple[bool, Results]]:
        """For each kernel, whether it keeps the keys, and its results. Cut each before the next."""
        stages = self._stages
        outer = tuple(axis for axis in stages.whole.axes if axis not in self._keys)
        read = {arg for step in stages.expression.of_type(Operation).values() for arg in step.args}
        for i in sorted(read.intersection(self._folds)):
            if (self._folds[i].op, self._folds[i].over) != ("add", stages.whole.keys):
                raise Refusal(_NO_SUCH_REDUCTION)
            yield False, [stages.save(i, outer)]

        rest = [result for result in self._results if self._needs_a_kernel(result[0])]
        by_xla = [result for result in self._results if result not in rest]
        for_xla = stages.still_needed([step for step, _ in by_xla])
        if not rest or not all(is_evaluable(self._steps[i]) for i in for_xla):
            raise Refusal(_NO_SUCH_REDUCTION)
        by_keys = self._grouped([r for r in rest if not self._sums_keys_alone(r[0])])
        by_queries = [r for r in rest if self._sums_keys_alone(r[0])]
        if by_keys and len(by_queries) == 1 and self._can_be_added(by_queries[0][0]):
            by_keys[-1].append(by_queries.pop())
        kernels = [(True, g) for g in by_keys] + [(False, g) for g in self._grouped(by_queries)]
        kernels[-1][1].extend(by_xla)
        yield from kernels

    def _needs_a_kernel(self, step: int) -> bool:
        return any(isinstance(self._steps[i], Dot) for i in self._stages.still_needed([step]))

    def _queries(self) -> Axes:
        """The axes that only the queries have, and that every fold takes or leaves together."""
        first, *others = self._stages.expression.of_type(Dot).values()
        own = set(first.lhs.index.axes).difference(*(x.rhs.index.axes for x in (first, *others)))
        for fold in self._folds.values():
            if isinstance(fold, ChainedDot):
                is_by_keys = self._keys.isdisjoint(fold.over)
                own = own & set(fold.over) if is_by_keys else own - set(fold.values.index.axes)
        own -= set(first.over)
        longest = max(sorted(own), key=lambda axis: axis.size, default=None)
        for fold in self._folds.values():
            own = own & set(fold.over) if longest in fold.over else own - set(fold.over)
        return first.lhs.index.nested(sorted(own))

    def _sums_keys_alone(self, step: int) -> bool:
        over = set(self._folds[step].over) if step in self._folds else set()
        return self._keys <= over and over.isdisjoint(self.queries)

    def _width(self, step: int) -> int:
        return extent(x.along) if isinstance(x := self._steps[step], ChainedDot) else 0

    def _can_be_added(self, step: int) -> bool:
        has_room = max(map(self._width, self._folds)) <= _WIDEST_WITH_COMPANY
        return has_room and self._width(step) > 0 and not self._deterministic

    def _grouped(self, results: Sequence[tuple[int, LiveOut]]) -> list[list[tuple[int, LiveOut]]]:
        """At most two accumulators to a kernel."""
        groups: list[list[tuple[int, LiveOut]]] = []
        for result in results:
            widths = [w for r in (*(groups or [[]])[-1], result) if (w := self._width(r[0]))]
            has_room = len(widths) < 2 or (len(widths) == 2 and max(widths) <= _WIDEST_WITH_COMPANY)
            if groups and has_room:
                groups[-1].append(result)
            else:
                groups.append([result])
        return groups
