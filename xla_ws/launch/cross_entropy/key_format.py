"""The keys of a loss's two kernels, which are of one kind and differ in their `variant`."""

from collections.abc import Sequence

from xla_ws.fusion.cross_entropy.spec import CrossEntropySpec
from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch.keys.format import SCALED
from xla_ws.launch.keys.masks import Part
from xla_ws.launch.keys.outline import Outline, is_tile
from xla_ws.launch.keys.softmax import SoftmaxFormat
from xla_ws.launch.keys.terms import KeyTerm
from xla_ws.utils.closure import closure


class CrossEntropyFormat(SoftmaxFormat):
    def operations(self, outline: Outline) -> str:
        if _is_gradient(outline) and not outline.dots:
            return "derivative" if _differentiates_a_cap(outline) else ""
        return super().operations(outline)

    def variant(self, outline: Outline) -> str:
        return ", ".join(filter(None, (_role(outline), outline.context)))

    def context(self, spec: KernelSpec, is_saved: Sequence[bool], fuses_into_consumer: bool) -> str:
        assert isinstance(spec, CrossEntropySpec)
        return SCALED if spec.scaled_logits else ""

    def mask_parts(self, outline: Outline) -> list[Part]:
        return [] if _is_gradient(outline) else super().mask_parts(outline)


def _role(outline: Outline) -> str:
    if _is_gradient(outline):
        return "gradient, recomputes logits" if outline.dots else "gradient, loads logits"
    return "stores logits" if any(map(is_tile, outline.output_layouts)) else ""


def _is_gradient(outline: Outline) -> bool:
    """Only the forward kernel takes a maximum of a dot. The other may take one of saved logits."""
    has_maximum = any(term.op == "amax" and term.args[0].is_tile for term in outline.terms)
    return not has_maximum or not outline.dots


def _differentiates_a_cap(outline: Outline) -> bool:
    """Whether the saved logits are used outside the exponential.

    The cap itself need not show, since it may have been applied before they were saved.
    """

    def args(term: KeyTerm) -> tuple[KeyTerm, ...]:
        return () if term.op == "exponential" else term.args

    return any(is_tile(term.layout) for term in closure(outline.results, args, len(outline.terms)))
