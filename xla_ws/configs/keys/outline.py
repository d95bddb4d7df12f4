"""The fields of a key, from what a fusion and a version 1 entry both tell of themselves."""

import collections
import functools
from collections.abc import Iterable
from dataclasses import dataclass

from xla_ws.configs.keys import masks
from xla_ws.configs.keys.terms import RELATIONS, Term, upstream
from xla_ws.utils.closure import closure

RIDES, CUBLAS = "rides", "cublas epilogue"
TRAINING = "saves for backward"
KEEPS_KEYS, KEEPS_QUERIES = "keeps keys", "keeps queries"

_UNNAMED = {*RELATIONS, "load", "iota", "constant", "contraction", "negate", "and", "or", "not"}
_CHEAP = {"add", "multiply", "divide", "maximum", "minimum", "abs", "select", "sum", "stack"}
"""How many of these an expression has depends on its spelling."""
_COSTLY_IN_SCORES = {
    *("exponential", "exponential_minus_one", "log", "log_plus_one", "logistic", "power"),
    *("tanh", "atan", "asinh", "erf", "erfc", "sine", "cosine", "sqrt", "rsqrt"),
}


@dataclass(frozen=True)
class Outline:
    """A layout has a letter for each run of axes in memory, outermost first. A scalar's is `1`."""

    kind: str
    results: tuple[Term, ...]
    first_dot: Term | None
    operand_layouts: tuple[str, ...]
    """Of the operands that the kernel loads, with those of the first dot first."""
    other_layouts: tuple[str, ...]
    """Of all else that it loads."""
    output_types: tuple[str, ...]
    output_layouts: tuple[str, ...]
    context: str
    """What the expression does not tell: `RIDES`, `TRAINING`, or what a backward kernel keeps."""

    @functools.cached_property
    def terms(self) -> list[Term]:
        return upstream(self.results)

    @property
    def dots(self) -> list[Term]:
        return [term for term in self.terms if term.op == "dot"]

    @property
    def is_matmul(self) -> bool:
        return self.kind == "matmul"

    @property
    def is_loss_gradient(self) -> bool:
        """Only the forward pass of a loss looks for the greatest logit."""
        is_forward = any(term.op == "amax" and term.args[0].is_tile for term in self.terms)
        return self.kind == "cross_entropy" and not is_forward

    @property
    def dtypes(self) -> str:
        if not self.is_matmul:
            return " ".join(self._operand_types())
        sides = (dict.fromkeys(dot.args[side] for dot in self.dots) for side in (0, 1))
        groups = (*sides, other_loads(self.results))
        inputs = (dtype for group in groups for dtype in sorted(load.dtype for load in group))
        return arrow(inputs, sorted(self.output_types))

    @property
    def layout(self) -> str:
        if self.is_matmul:
            operands = sorted(self.operand_layouts, key=lambda layout: ("m" not in layout, layout))
            return arrow([*operands, *sorted(self.other_layouts)], sorted(self.output_layouts))
        first, later = self.operand_layouts[:2], sorted(set(self.operand_layouts[2:]))
        tiles = sorted(filter(is_tile, self.other_layouts))
        outputs = sorted(filter(is_large, self.output_layouts))
        return arrow([*first, *later, *tiles], outputs if self.kind == "attention_backward" else ())

    @property
    def operations(self) -> str:
        """A matmul's, or the costly ones on a softmax's scores. A costly one has its count."""
        if self.is_matmul:
            counts = collections.Counter(filter(None, map(_operation, self.terms)))
            return ", ".join(
                name if name in _CHEAP or count == 1 else f"{count} {name}"
                for name, count in sorted(counts.items())
            )
        if self.is_loss_gradient and not self.dots:
            return "derivative" if self._differentiates_a_cap() else ""
        names = {term.op for term in self.terms if term.is_tile}
        has_softmax = bool(masks.softmax_weights(self.terms))
        wanted = _COSTLY_IN_SCORES if has_softmax else {*_COSTLY_IN_SCORES, "maximum"}
        return ", ".join(sorted(names & wanted))

    @property
    def mask_parts(self) -> list[masks.Part]:
        return [] if self.is_matmul or self.is_loss_gradient else masks.parts(self.terms)

    @property
    def variant(self) -> str:
        if self.is_loss_gradient:
            return "gradient, recomputes logits" if self.dots else "gradient, loads logits"
        if self.kind == "cross_entropy":
            return "stores logits" if any(map(is_tile, self.output_layouts)) else ""
        if self.kind == "attention_backward" and len(self.dots) == 1:
            return f"{self.context}, without dP"
        if self.is_matmul and not self.context and self._fits_cublas():
            return CUBLAS
        return self.context

    def _operand_types(self) -> list[str]:
        """Those of the first dot, and then each that the other operands have."""
        first = self.first_dot.args if self.first_dot else ()
        later = {load.dtype for load in operands(self.terms) if load not in first}
        return [*(load.dtype for load in first), *sorted(later)]

    def _differentiates_a_cap(self) -> bool:
        """Whether it uses the logits outside its exponential. The cap itself may be before them."""

        def args(term: Term) -> tuple[Term, ...]:
            return () if term.op == "exponential" else term.args

        return any(is_tile(term.layout) for term in closure(self.results, args, len(self.terms)))

    def _fits_cublas(self) -> bool:
        """Whether it is one dot with at most a scale, an addend and a ReLU, in that order."""
        term = self.results[0]
        for op in ("maximum", "add", "multiply"):
            others = [arg for arg in term.args if not arg.is_tile]
            if term.op == op and len(others) == 1:
                if op != "add" and others[0].op != "constant":
                    return False
                term = next(arg for arg in term.args if arg.is_tile)
        return len(self.results) == 1 and term.op == "dot"


def operands(terms: Iterable[Term]) -> set[Term]:
    """The loads that dots and contractions multiply."""
    products = (term for term in terms if term.op in ("dot", "contraction"))
    return {arg for term in products for arg in term.args if arg.op == "load"}


def other_loads(results: tuple[Term, ...]) -> set[Term]:
    pointwise = (term for term in upstream(results) if term.op not in ("dot", "contraction"))
    used = (*results, *(arg for term in pointwise for arg in term.args))
    return {term for term in used if term.op == "load"}


def is_tile(layout: str) -> bool:
    return "m" in layout and "n" in layout


def is_large(layout: str) -> bool:
    """Whether it is more than a number for each row or column, as statistics and scales are."""
    return "k" in layout or is_tile(layout)


def arrow(inputs: Iterable[str], outputs: Iterable[str]) -> str:
    return " -> ".join(filter(None, (" ".join(inputs), " ".join(outputs))))


def _operation(term: Term) -> str | None:
    """A constant factor is none."""
    has_constant = any(arg.op == "constant" for arg in term.args)
    if term.op == "multiply" and has_constant:
        return None
    if term.op == "divide" and term.args[1].op == "constant":
        return None
    if term.op in _UNNAMED:
        return None
    return "add" if term.op == "subtract" else term.op
