"""Whether the tile that multiplies V can be rounded to 16 bits before it is normalized.

In f16, `P = exp(S - m)` can: its greatest element is one, so what underflows does not count. A mask
or a factor that comes after the maximum may take that element away, and leave only ones that
underflow. Then nothing may scale the row up again, as a second normalization does.

With `S = [0, -20]`, P is `[1, 2e-9]`, which is `[1, 0]` in f16. Dropout may leave `[0, 0]`, which
is near enough. But if the row is then divided by its own sum, the program has `[0, 1]`.
"""

from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import Id, Iota, Load, Pointwise, Probability, Reduction, Sum
from xla_ws.fusion.ir.selects import Predicate, as_masked
from xla_ws.fusion.ir.widening import unwidened


@dataclass(frozen=True)
class Factors:
    """What a tile has besides P. For `where(keep, P * gate, 0)` that is `gate` and `keep`."""

    values: frozenset[Id] = frozenset()
    conditions: frozenset[Predicate] = frozenset()
    """The tile is zero unless all of them hold."""


def factors(expression: Expression, tile: Id, probability: Id) -> Factors:
    """A tile that is no product with P counts as a factor itself."""
    if tile == probability:
        return Factors()
    if probability in expression.upstream([tile]):
        for choice in as_masked(expression, tile):
            if choice.fill.value == 0:
                inner = factors(expression, choice.kept, probability)
                return Factors(inner.values, inner.conditions | {choice.predicate})
        x = expression[tile]
        if isinstance(x, Pointwise) and x.op == "multiply":
            a, b = (factors(expression, arg, probability) for arg in x.args)
            return Factors(a.values | b.values, a.conditions | b.conditions)
    return Factors(values=frozenset({tile}))


def cannot_cancel(expression: Expression, tile: Id) -> bool:
    """Whether a tile is P, at most masked. Any other factor may have either sign."""
    return any(not factors(expression, tile, p).values for p in expression.of_type(Probability))


def fit_f16(expression: Expression, probability: Id, chained_dot: Id) -> bool:
    reductions = expression.of_type(Reduction)
    tile = reductions[chained_dot].args[0]
    if _keeps_greatest_element(expression, tile, probability):
        return True
    # Otherwise its factors must be in range, and what underflows must stay small.
    others = factors(expression, tile, probability).values
    types = {expression[unwidened(expression, i)].dtype for i in others}
    summed = (x.args[0] for x in expression.of_type(Sum).values())
    return (
        types <= {dtypes.F16, dtypes.BOOL}
        and all(_keeps_greatest_element(expression, x, probability) for x in summed)
        and not _is_scaled_afterwards(expression, chained_dot)
    )


def _keeps_greatest_element(expression: Expression, tile: Id, probability: Id) -> bool:
    """Whether a tile is P, under no mask but one that the row max has seen."""
    score = unwidened(expression, expression.of_type(Probability)[probability].args[0])
    score_masks = {x.predicate for x in as_masked(expression, score)}
    besides = factors(expression, tile, probability)
    return not besides.values and besides.conditions <= score_masks


def _is_scaled_afterwards(expression: Expression, chained_dot: Id) -> bool:
    """Whether numbers of unknown size go into the output once the KV loop is over."""
    outputs = expression.downstream([chained_dot]).intersection(expression.results)
    epilogue = expression.upstream(outputs, stop=expression.of_type(Reduction))
    return any(
        isinstance(expression[i], Load | Iota) and expression[i].dtype != dtypes.BOOL
        for i in epilogue
    )
