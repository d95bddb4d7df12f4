"""Finds the mask in an attention's scores, by what it does to them.

Take the scores with the product set to zero. Where that is far below its row's maximum, the weight
is zero whatever the product is: the element is *dead*. This holds for a select and for an added
penalty alike. In a fully masked row nothing is far below the maximum, so nothing is skipped, and
the row gets what the program says.
"""

import dataclasses
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.fusion.expression import Apply, Constant, Expression, Fold, Iota, Load, Product, Step
from xla_ws.fusion.indexing import Axis

FAR = 1e8
"""No product is taken to move a score by this much."""

LAX_NAMES = {
    **{name: name for name in ("add", "abs", "sign", "floor", "tanh", "select")},
    **{name: name for name in ("log", "sqrt", "rsqrt", "square", "logistic", "is_finite")},
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "remainder": "rem",
    "negate": "neg",
    "maximum": "max",
    "minimum": "min",
    "power": "pow",
    "exponential": "exp",
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor", "not")},
}
"""The operations that can be handed back to XLA, for a block map or a vector."""

_TAME = {"add", "subtract", "multiply", "convert", "tanh", "select", "maximum", "minimum"}


@dataclass(frozen=True)
class Mask:
    score: int
    conditions: tuple[tuple[int, bool], ...]
    """Each step that chooses between a score and a fill, with its value for the score."""
    axes: frozenset[Axis]
    """Those that it varies along."""


def find(expression: Expression) -> Mask | None:
    """None if no block can be shown to be dead."""
    folds = expression.of_type(Fold)
    weight = next((i for i, fold in folds.items() if fold.op == "weight"), None)
    if weight is None:
        return None
    score, top, *_ = folds[weight].args
    sums = {i: fold for i, fold in folds.items() if i != weight}
    leaving = {fold.args[0] for i, fold in sums.items() if i != top and fold.op != "any"}
    tile = expression.downstream(expression.of_type(Product), stop=sums)
    if (tile & leaving.union(expression.results)) - _vanishing(expression, weight):
        return None

    steps, moving = expression.steps, set(expression.of_type(Product))
    conditions = []
    for i in sorted(expression.upstream([score])):
        if not isinstance(step := steps[i], Apply):
            continue
        if moving.intersection(step.args):
            moving.add(i)
            if step.op not in _TAME or (step.op == "select" and step.args[0] in moving):
                return None
        if not is_evaluable(step):
            return None
        if step.op == "select":
            fills = [_is_fill(steps[arg]) for arg in step.args[1:]]
            conditions += [(step.args[0], fills[1])] * (fills[0] != fills[1])
    leaves = (steps[i] for i in expression.upstream([score]))
    axes = frozenset(a for x in leaves if isinstance(x, Load | Iota) for a in x.index.axes)
    return Mask(score, tuple(conditions), axes) if conditions else None


def is_evaluable(step: Step) -> bool:
    return not isinstance(step, Apply) or step.op in (*LAX_NAMES, "convert", "compare")


def _vanishing(expression: Expression, weight: int) -> set[int]:
    """The steps that are zero wherever the weight is."""
    zero = {weight, *(i for i, x in expression.of_type(Constant).items() if x.value == 0)}
    for i, step in expression.of_type(Apply).items():
        known = [arg in zero for arg in step.args]
        rules = {
            "multiply": any(known),
            "select": all(known[1:]),
            **dict.fromkeys(("add", "subtract"), all(known)),
            **dict.fromkeys(("divide", "negate", "convert", "square"), known[0]),
        }
        if rules.get(step.op):
            zero.add(i)
    return zero


def _is_fill(step: Step) -> bool:
    return isinstance(step, Constant) and dtypes.is_float(step.dtype) and step.value < -FAR


def unmasked(expression: Expression, mask: Mask) -> Expression:
    """For a block where every condition keeps the score. Steps keep their numbers."""
    known = dict(mask.conditions)
    same_as: dict[int, int] = {}
    steps = list(expression.steps)
    for i, step in expression.of_type(Apply).items():
        args = tuple(same_as.get(arg, arg) for arg in step.args)
        steps[i] = dataclasses.replace(step, args=args)
        if step.op == "select" and args[0] in known:
            same_as[i] = args[1 if known[args[0]] else 2]
    return Expression(tuple(steps), tuple(same_as.get(i, i) for i in expression.results))
