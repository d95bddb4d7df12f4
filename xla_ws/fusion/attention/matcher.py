"""Matches a dot whose result goes on, element for element, into a second dot."""

import dataclasses
from collections.abc import Iterator, Sequence

from xla_ws.errors import Refusal
from xla_ws.fusion.attention import decoding, forward
from xla_ws.fusion.attention.backward import Dq
from xla_ws.fusion.attention.numerics import scaled
from xla_ws.fusion.attention.spec import AttentionSpec
from xla_ws.fusion.attention.split import KeySplitter
from xla_ws.fusion.matcher import Context
from xla_ws.fusion.softmax import live_outs
from xla_ws.fusion.softmax.matcher import SoftmaxMatcher
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo.graph import Node


class AttentionMatcher(SoftmaxMatcher):
    name = "attention"

    def applies(self, scores: Scores) -> bool:
        """With no softmax nobody is told why it is refused, so an MLP's width settles that."""
        if scores.has_block_scales:
            return True  # A barrier may hide the second dot. See `dots/block_sums`.
        return bool(scores.chained_dots) and (scores.has_softmax or live_outs.is_narrow(scores))

    def fuse(self, scores: Scores, context: Context) -> Sequence[Fusion]:
        if scores.has_block_scales:
            raise Refusal("scores-reduced", "its probabilities have a scale for each block of keys")
        dq = Dq.DETERMINISTIC if context.options.is_deterministic else Dq.ADDED
        return _both_passes(scores, context, dq)

    def match(self, anchor: Node, context: Context) -> Iterator[Sequence[Fusion]]:
        for group in super().match(anchor, context):
            if scaled.can_serve(group) and (context.options.force or scaled.is_worth_it(group)):
                yield [_with_splitter(scaled.in_scaled_f16(fusion)) for fusion in group]
            if in_place := decoding.in_place(group[0], context.options):
                yield [_with_splitter(in_place)]
            yield list(map(_with_splitter, group))
            if any(fusion.defers for fusion in group):
                plainer = _both_passes(Scores(anchor), context, Dq.ADDED_IF_NARROW)
                yield list(map(_with_splitter, plainer))


def _both_passes(scores: Scores, context: Context, dq: Dq) -> Sequence[Fusion]:
    first, *backward = forward.fuse(scores, context.dependence, context.options, dq)
    return decoding.checked(first) if backward else decoding.marked(first), *backward


def _with_splitter(fusion: Fusion) -> Fusion:
    """Only the forward kernel can share out its keys."""
    if isinstance(fusion.spec, AttentionSpec):
        return dataclasses.replace(fusion, splitter=KeySplitter(fusion.spec))
    return fusion
