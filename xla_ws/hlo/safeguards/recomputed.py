"""Finds scores that two dots compute, where one copy meets the logsumexp of the other.

XLA gives both copies the same bits. Kernels in scaled f16 need not, since each decides for itself
whether to fall back. At scores of 1e9, `exp(s - logsumexp(s))` would then be zero or infinite.
"""

import functools
from collections.abc import Container, Iterator

from jax.extend.mlir import ir

from xla_ws.hlo import decode, flow, walk
from xla_ws.hlo.boundaries import Boundaries
from xla_ws.hlo.safeguards.logits import (
    dots_before_exponentials,
    has_heads,
    length_of_sum,
    may_be_attention,
    towards_a_logsumexp,
)
from xla_ws.pointwise import EXPONENTIALS


class RecomputedScores:
    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._is_transparent = functools.cache(flow.is_transparent)

    def __contains__(self, dot: ir.Operation) -> bool:
        """Whether it must stay with XLA."""
        return dot in self._dots

    def separate(
        self, fused: Container[ir.Operation], as_attention: Container[ir.Operation]
    ) -> bool:
        """Adds each pair that a plan would give to unlike kernels, and says if there was one."""
        unlike = [
            pair
            for pair in self._all_pairs
            if any(x in fused for x in pair) and not all(x in as_attention for x in pair)
        ]
        known = len(self._dots)
        self._dots.update(dot for pair in unlike for dot in pair)
        return len(self._dots) > known

    @functools.cached_property
    def _dots(self) -> set[ir.Operation]:
        return {dot for pair in self._all_pairs if not _is_attention(*pair) for dot in pair}

    @functools.cached_property
    def _all_pairs(self) -> list[tuple[ir.Operation, ir.Operation]]:
        return list(self._pairs())

    def _pairs(self) -> Iterator[tuple[ir.Operation, ir.Operation]]:
        """Each dot that gives a logsumexp, with another from whose result that is subtracted."""
        boundaries = Boundaries(self._module)
        candidates = dots_before_exponentials(self._module)
        for first in (dot for dot in walk.dots(self._module) if dot in candidates):
            tile = set(flow.after(first.result, self._is_transparent))
            users = (op for x in filter(_is_exponential, tile) for op in flow.users(x))
            sums = [op.result for op in users if decode.name_of(op) == "reduce"]
            for shift in towards_a_logsumexp(sums, boundaries):
                for scores in _exponents_shifted_by(shift):
                    second = None if scores in tile else flow.dot_before(scores)
                    if second is None or second == first:
                        continue
                    if length_of_sum(second) == length_of_sum(first):
                        yield first, second


def _is_exponential(value: ir.Value) -> bool:
    return decode.name_of(value.owner.operation) in EXPONENTIALS


def _exponents_shifted_by(shift: ir.Value) -> Iterator[ir.Value]:
    """Each `s` in an `exp(s - shift)`."""
    for op in flow.users(shift):
        if decode.name_of(op) == "subtract" and op.operands[1] == shift:
            after = flow.after(op.result, flow.is_transparent)
            if any(map(_is_exponential, after)):
                yield op.operands[0]


def _is_attention(first: ir.Operation, second: ir.Operation) -> bool:
    """Whether they may be two passes of an attention, whose kernels agree on their scores."""
    return may_be_attention(first) and has_heads(second) and flow.feeds_a_dot(second.result)
