"""Moves a softmax's constant scale from its scores into its exponent.

    exp(x * s - max(x * s)) = exp((x - max(x)) * s)

The multiplication then merges with the one that `exp2` needs. And every kernel subtracts the same
maximum from the same unrounded scores, so that their probabilities agree however large those are.
"""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from xla_ws.dtypes import F32, F32_MAX
from xla_ws.fusion.ir.expression import Builder, Expression, renumbered
from xla_ws.fusion.ir.instructions import (
    Dot,
    Operation,
    Probability,
    Reduction,
)
from xla_ws.fusion.ir.multiples import multiples
from xla_ws.fusion.ir.selects import choices

_SCALES = 1e-10, 1e4


@dataclass(frozen=True)
class _Mask:
    condition: int
    keeps: bool
    fill: float


def factored(expression: Expression) -> Expression:
    """Gives the `weight` a `scale`, and has it read the scores from before that."""
    if (number := expression.probability) is None:
        return expression
    weight = expression.of_type(Reduction)[number]
    score, top = weight.args
    unscaled, scale, masks = _taken_apart(expression, score)
    is_moderate = _is_moderate(expression, unscaled)
    if (scale == 1 and not is_moderate) or not _SCALES[0] < scale < _SCALES[1]:
        return expression

    distinct = set(fills(expression, score))
    if len({_unscaled(fill, scale) for fill in distinct}) < len(distinct):
        return expression

    steps, new = Builder(), list[int]()
    for i, step in enumerate(expression.instructions):
        if i == top:
            tile = _masked(steps, new[unscaled], masks, scale, new)
            peak = steps.add(dataclasses.replace(expression.of_type(Reduction)[top], args=(tile,)))
            new.append(_scaled_back(steps, peak, scale, distinct))
        elif i == number:
            new.append(
                steps.add(Probability((tile, peak), F32, scale=scale, is_moderate=is_moderate))
            )
        else:
            new.append(steps.add(renumbered(step, new.__getitem__)))
    return steps.expression(new[i] for i in expression.results).pruned()


def steep_slope(scale: float) -> float:
    """The least power of two that is over the scale of `exp2`'s argument."""
    return 2.0 ** math.ceil(math.log2(scale * math.log2(math.e)))


def largest_score(scale: float) -> float:
    """That stays finite under the steep slope."""
    return F32_MAX / max(steep_slope(scale), 1)


def fills(expression: Expression, score: int) -> list[float]:
    return [mask.fill for mask in _taken_apart(expression, score)[2]]


def _is_moderate(expression: Expression, number: int) -> bool:
    """Whether a step is a dot or a tanh, rounded or not."""
    step = expression.instructions[number]
    if isinstance(step, Operation) and step.op in ("as_written", "convert"):
        return _is_moderate(expression, step.args[0])
    return isinstance(step, Dot) or (isinstance(step, Operation) and step.op == "tanh")


def _taken_apart(expression: Expression, score: int) -> tuple[int, float, list[_Mask]]:
    """A step, its factor, and the masks that make a score of it, innermost first."""
    *_, (step, scale) = multiples(expression, score)
    if step not in expression.rounded:
        for condition, keeps, kept, fill in choices(expression, step):
            inner, factor, masks = _taken_apart(expression, kept)
            with np.errstate(over="ignore"):
                mask = _Mask(condition, keeps, float(np.float32(fill.value * scale)))
            outer = [dataclasses.replace(x, fill=x.fill * scale) for x in masks]
            return inner, factor * scale, [*outer, mask]
    return step, scale, []


def _masked(steps: Builder, tile: int, masks: list[_Mask], scale: float, new: list[int]) -> int:
    if steps[tile].dtype != F32:
        tile = steps.apply("convert", tile)
    for mask in masks:
        fill = steps.constant(_unscaled(mask.fill, scale))
        branches = (tile, fill) if mask.keeps else (fill, tile)
        tile = steps.apply("select", new[mask.condition], *branches)
    return tile


def _unscaled(fill: float, scale: float) -> float:
    """A finite fill stays finite, so that a fully masked row still averages its values."""
    if not math.isfinite(fill):
        return fill
    return float(np.float32(np.clip(fill / scale, -largest_score(scale), largest_score(scale))))


def _scaled_back(steps: Builder, peak: int, scale: float, fills: set[float]) -> int:
    """The program's own maximum, to the bit.

    The `minimum` keeps a compiler from making an FMA of the product and a later subtraction, which
    would leave the product's rounding error where the program has zero.
    """
    product = steps.apply("multiply", peak, steps.constant(scale))
    top = steps.apply("minimum", product, steps.constant(F32_MAX))
    for fill in sorted(filter(math.isfinite, fills)):
        is_filled = steps.compare(peak, "==", steps.constant(_unscaled(fill, scale)))
        top = steps.apply("select", is_filled, steps.constant(fill), top)
    return top
