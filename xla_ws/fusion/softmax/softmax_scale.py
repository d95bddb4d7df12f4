"""Moves a softmax's constant scale from its scores into its exponent.

    exp(x * s - max(x * s)) = exp((x - max(x)) * s)

The multiplication then merges with the one that `exp2` needs. And every kernel subtracts the same
maximum from the same unrounded scores, so that their probabilities agree however large those are.

The scale passes through masks, whose fills are divided by it. With `x = q @ k`:

    s = where(mask, x / 8, -1e9)                s = where(mask, x, -8e9)
    m = max(s)                      becomes     m = max(s)
    p = Probability(s, m)                       p = Probability(s, m, scale=1 / 8)

Whatever else reads the maximum gets `where(m == -8e9, -1e9, m / 8)`.
"""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from xla_ws.dtypes import F32, F32_MAX
from xla_ws.fusion.ir.expression import Builder, Expression, Rewriter, remembered
from xla_ws.fusion.ir.instructions import Dot, Id, Instruction, Pointwise, Probability, Reduction
from xla_ws.fusion.ir.multiples import multiples
from xla_ws.fusion.ir.selects import as_masked

LOG2_E = math.log2(math.e)
_MIN_SCALE, _MAX_SCALE = 1e-10, 1e4


@dataclass(frozen=True)
class _Mask:
    """A score is kept where `condition == keeps`. Elsewhere it is `fill`, after all scaling."""

    condition: Id
    keeps: bool
    fill: float


@dataclass(frozen=True)
class _Score:
    """`unscaled * scale`, under each of the `masks`, innermost first."""

    unscaled: Id
    scale: float
    masks: tuple[_Mask, ...] = ()

    @classmethod
    def of(cls, expression: Expression, score: Id) -> "_Score":
        *_, (value, scale) = multiples(expression, score)
        choice = next(as_masked(expression, value), None)
        if choice is None or value in expression.rounded:
            return cls(value, scale)
        inner = cls.of(expression, choice.kept)
        inner_masks = (dataclasses.replace(x, fill=x.fill * scale) for x in inner.masks)
        with np.errstate(over="ignore"):
            fill = float(np.float32(choice.fill.value * scale))
        masks = *inner_masks, _Mask(choice.condition, choice.keeps, fill)
        return cls(inner.unscaled, inner.scale * scale, masks)

    @property
    def fills(self) -> set[float]:
        return {mask.fill for mask in self.masks}

    @property
    def keeps_fills_apart(self) -> bool:
        """Whether different fills still differ without the scale."""
        return len(set(map(self._unscaled_fill, self.fills))) == len(self.fills)

    def without_scale(self, new: Rewriter) -> Id:
        """Adds the masked score, divided by its scale, in f32."""
        tile = new.new_ids[self.unscaled]
        if new[tile].dtype != F32:
            tile = new.apply("convert", tile)
        for mask in self.masks:
            fill = new.constant(self._unscaled_fill(mask.fill))
            tile = new.masked(tile, new.new_ids[mask.condition], mask.keeps, fill)
        return tile

    def scaled_back(self, new: Builder, unscaled_max: Id) -> Id:
        """The program's own maximum, to the bit.

        The `minimum` keeps a compiler from making an FMA of the product and a later subtraction,
        which would leave the product's rounding error where the program has zero.
        """
        product = new.apply("multiply", unscaled_max, new.constant(self.scale))
        row_max = new.apply("minimum", product, new.constant(F32_MAX))
        for fill in sorted(filter(math.isfinite, self.fills)):
            is_filled = new.compare(unscaled_max, "==", new.constant(self._unscaled_fill(fill)))
            row_max = new.apply("select", is_filled, new.constant(fill), row_max)
        return row_max

    def _unscaled_fill(self, fill: float) -> float:
        """A finite fill stays finite, so that a fully masked row still averages its values."""
        if not math.isfinite(fill):
            return fill
        limit = largest_score(self.scale)
        return float(np.float32(np.clip(fill / self.scale, -limit, limit)))


@remembered
def factored(expression: Expression) -> Expression:
    """Gives the `Probability` a `scale`, and has it read the scores from before that."""
    probability = expression.probability
    if probability is None:
        return expression
    reductions = expression.of_type(Reduction)
    scaled, row_max = reductions[probability].args
    score = _Score.of(expression, scaled)
    is_moderate = _is_moderate(expression, score.unscaled)
    if score.scale == 1 and not is_moderate:
        return expression
    if not (_MIN_SCALE < score.scale < _MAX_SCALE and score.keeps_fills_apart):
        return expression

    def rule(new: Rewriter, i: Id, _: Instruction) -> Id | None:
        if i not in (row_max, probability):
            return None
        tile = score.without_scale(new)
        unscaled_max = new.add(reductions[row_max].with_args([tile]))
        if i == row_max:
            return score.scaled_back(new, unscaled_max)
        args = tile, unscaled_max
        return new.add(Probability(args, F32, scale=score.scale, is_moderate=is_moderate))

    return expression.rewrite(rule).pruned()


def fills(expression: Expression, score: Id) -> list[float]:
    """The values that a score has where it is masked, innermost mask first."""
    return [mask.fill for mask in _Score.of(expression, score).masks]


def steep_slope(scale: float) -> float:
    """The least power of two that is over the scale of `exp2`'s argument."""
    return 2.0 ** math.ceil(math.log2(scale * LOG2_E))


def largest_score(scale: float) -> float:
    """The largest unscaled score that stays finite when it is multiplied by the steep slope."""
    return F32_MAX / max(steep_slope(scale), 1)


def _is_moderate(expression: Expression, i: Id) -> bool:
    """Whether a value is a dot or a tanh, rounded or not, and so holds no huge penalty."""
    match expression[i]:
        case Pointwise(op="as_written" | "convert", args=(value,)):
            return _is_moderate(expression, value)
        case Dot() | Pointwise(op="tanh"):
            return True
    return False
