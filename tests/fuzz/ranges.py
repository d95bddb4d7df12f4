"""Gives f32 programs values that need the range of f32, in their inputs and between their steps."""

from dataclasses import dataclass

from tests.support import hard_data

from .program import Normal

_SMALL = (-5, 0), (-7, 0), (-9, 0), (-12, 0), (-15, 0), (-30, -30)
"""Ranges of exponents. A random program is likely to overflow on large inputs."""
_LARGE = (0, 9), (-15, 15)
_DECADES = 3, 4, 5, 6, 12
_KINDS = {
    "spread": 8,
    "one line": 2,
    "outlier": 1,
    "zeros": 2,
    "constant": 1,
    "positive": 1,
    "probabilities": 1,
    "labels": 1,
}


@dataclass(frozen=True)
class Distorted:
    """A normal distribution, changed along one axis."""

    normal: Normal
    kind: str
    axis: int
    exponents: tuple[int, int]

    @property
    def scale(self):
        return self.normal.scale

    def draw(self, rng, value):
        x, (low, high) = self.normal.draw(rng, value), self.exponents
        match self.kind:
            case "spread":
                return hard_data.spread(rng, x, self.axis, low, high)
            case "one line":
                return hard_data.one_scaled(rng, x, self.axis, 10.0 ** (high or low))
            case "outlier":
                return hard_data.with_element(rng, x, 10.0 ** max(high, 4))
            case "zeros":
                return hard_data.with_zeros(rng, x, self.axis)
            case "constant":
                return hard_data.constant(x, self.axis)
            case "positive":
                return abs(x)
            case "probabilities":
                return hard_data.with_probabilities(rng, x, self.axis)
            case "labels":
                return hard_data.with_labels(rng, x, self.axis)


def distorted_inputs(w, inputs):
    """`inputs`, with a quarter of the distributions distorted."""

    def distorted(x, normal):
        if x.dtype not in ("f32", "bf16") or not x.shape or not w.chance(0.25):
            return normal
        exponents = w.pick(*(_LARGE if w.chance(0.15) else _SMALL))
        return Distorted(normal, w.weighted(_KINDS), w.random.randrange(len(x.shape)), exponents)

    return {x: distorted(x, normal) for x, normal in inputs.items()}


def factors(w, count):
    """The source of a constant vector of many magnitudes, or `None` for most dots.

    A step multiplies an operand by it, and divides the other operand or the result. The dot then
    has data of any range, and the rest of the program still has values near one.
    """
    if not w.is_f32 or not w.chance(0.12):
        return None
    return f"magnitudes({count}, {w.pick(*_DECADES)})"


def scaled(w, x, axis, operator, vector):
    if vector is None:
        return x
    shape = [-1 if d == axis % len(x.shape) else 1 for d in range(len(x.shape))]
    return w.let("x", f"{x} {operator} {vector}.reshape({shape}).astype({x.dtype})")
