"""A matmul's key lists every array and every operation of its epilogue."""

import collections
from collections.abc import Sequence

from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch.keys.format import SCALED, KeyFormat
from xla_ws.launch.keys.outline import Outline, arrow
from xla_ws.launch.keys.terms import KeyTerm
from xla_ws.pointwise import RELATIONS

FUSES_INTO_CONSUMER = "rides"
_BLOCK_SCALES = "block scales"
_CUBLAS_EPILOGUE = "cublas epilogue"

_UNNAMED = {*RELATIONS, "load", "iota", "constant", "chained_dot", "negate", "and", "or", "not"}
_UNCOUNTED = {"add", "multiply", "divide", "maximum", "minimum", "abs", "select", "sum", "stack"}
"""These are cheap, and how many of them an expression has depends on its spelling."""


class MatmulFormat(KeyFormat):
    def dtypes(self, outline: Outline) -> str:
        lhs = {dot.args[0] for dot in outline.dots}
        rhs = {dot.args[1] for dot in outline.dots}
        inputs = []
        for loads in (lhs, rhs, outline.other_loads):
            inputs += sorted(load.dtype for load in loads)
        return arrow(inputs, sorted(outline.output_types))

    def layout(self, outline: Outline) -> str:
        operands = sorted(outline.operand_layouts, key=lambda layout: ("m" not in layout, layout))
        return arrow([*operands, *sorted(outline.other_layouts)], sorted(outline.output_layouts))

    def operations(self, outline: Outline) -> str:
        """Their names in alphabetical order, as in `add, 2 dot, tanh`."""
        counts = collections.Counter(filter(None, map(_name, outline.terms)))
        return ", ".join(
            name if name in _UNCOUNTED or count == 1 else f"{count} {name}"
            for name, count in sorted(counts.items())
        )

    def variant(self, outline: Outline) -> str:
        if outline.context:
            return outline.context
        return _CUBLAS_EPILOGUE if _fits_cublas(outline) else ""

    def context(self, spec: KernelSpec, is_saved: Sequence[bool], fuses_into_consumer: bool) -> str:
        words = {FUSES_INTO_CONSUMER: fuses_into_consumer, SCALED: spec.is_scaled}
        words[_BLOCK_SCALES] = any(dot.scales for dot in spec.dots)
        return ", ".join(word for word, applies in words.items() if applies)


def _name(term: KeyTerm) -> str | None:
    """What the key calls an operation. None leaves it out, as for a constant factor."""
    if term.op == "multiply" and any(arg.op == "constant" for arg in term.args):
        return None
    if term.op == "divide" and term.args[1].op == "constant":
        return None
    if term.op in _UNNAMED:
        return None
    return "add" if term.op == "subtract" else term.op


def _fits_cublas(outline: Outline) -> bool:
    """Whether it is one dot with at most a scale, an addend and a ReLU, in that order."""
    term = outline.results[0]
    for op in ("maximum", "add", "multiply"):
        others = [arg for arg in term.args if not arg.is_tile]
        if term.op == op and len(others) == 1:
            if op != "add" and others[0].op != "constant":
                return False
            term = next(arg for arg in term.args if arg.is_tile)
    return len(outline.results) == 1 and term.op == "dot"
