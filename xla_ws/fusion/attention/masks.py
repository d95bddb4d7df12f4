"""Finds the mask in an attention's scores, by what it does to them.

Take the scores with the product set to zero. Where that is further below its row's maximum than the
product can `reach`, the weight is zero: the element is *dead*. This holds for a select and for an
added penalty alike. In a fully masked row nothing is far below the maximum, so nothing is skipped,
and the row gets what the program says.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeGuard

from xla_ws import dtypes
from xla_ws.dtypes import F32_MAX
from xla_ws.fusion.attention import reach
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axis, extent
from xla_ws.fusion.ir.instructions import (
    Constant,
    Dot,
    Instruction,
    Iota,
    Load,
    Operation,
    Reduction,
    is_evaluable,
)
from xla_ws.fusion.ir.multiples import multiples

FAR = 1e8
"""A penalty beyond this is taken for a mask. Scores in practice come nowhere near it."""
_SHARED_BY = 8
"""An added operand may be a mask. Looking costs little if so many scores share each element."""

_TAME = {
    "add",
    "subtract",
    "multiply",
    "convert",
    "as_written",
    "tanh",
    "select",
    "maximum",
    "minimum",
}


@dataclass(frozen=True)
class Mask:
    score: int | None
    """With no softmax there is none, and an element is dead where the condition clears it."""
    conditions: tuple[tuple[int, bool], ...]
    """Each step that chooses between a score and a fill, with its value for the score."""
    axes: frozenset[Axis]
    """Those that it varies along."""
    margin: float = FAR
    """An element is dead this far below its row's maximum, if the queries and keys are moderate."""
    safe_margin: float = FAR
    """The same for any queries and keys. If it is the `margin`, they need no check."""
    only_replaces: bool = False
    """The score is the product or a fill, so that a dead element's does not depend on its key."""

    @property
    def roots(self) -> list[int]:
        return [step for step, _ in self.conditions] if self.score is None else [self.score]

    def loads(self, expression: Expression) -> list[Load]:
        """Those that it is computed from."""
        needed = expression.upstream(self.roots)
        return [load for i, load in expression.of_type(Load).items() if i in needed]


def find(expression: Expression) -> Mask | None:
    """None if no block can be shown to be dead."""
    folds = expression.of_type(Reduction)
    weight = expression.probability
    sums = {i: fold for i, fold in folds.items() if i != weight}
    top = None if weight is None else folds[weight].args[1]
    leaving = {fold.args[0] for i, fold in sums.items() if i != top and fold.op != "any"}
    moving = expression.downstream(expression.of_type(Dot), stop=sums)
    leaving = moving & leaving.union(expression.results)
    if weight is None:
        is_summed = all(fold.op != "maximum" for fold in sums.values())
        return _clearing(expression, leaving) if is_summed else None
    if leaving - _vanishing(expression, [weight]):
        return None

    score, steps, conditions = folds[weight].args[0], expression.instructions, []
    far = FAR / folds[weight].scale
    constants = {i: x for i in expression.upstream([score]) if _is_far(x := steps[i], far)}
    fills = expression.downstream(constants)
    added = _added(expression, score)
    penalties = [i for i in added if i in fills or _is_shared(expression, i, score)]
    is_loaded = not fills.issuperset(penalties)
    fills |= expression.downstream(penalties)
    for i in sorted(expression.upstream([score])):
        if not isinstance(step := steps[i], Operation):
            continue
        if not is_evaluable(step) or (i in moving and step.op not in _TAME):
            return None
        pairs = itertools.permutations(step.args) if step.op == "multiply" else ()
        if any(a in fills and b in moving for a, b in pairs):
            return None  # The product then moves the score as far as the fill does.
        if step.op == "select":
            if step.args[0] in moving:
                return None
            is_fill = [arg in constants and constants[arg].value < 0 for arg in step.args[1:]]
            conditions += [(step.args[0], is_fill[1])] * (is_fill[0] != is_fill[1])
    if not conditions and not penalties:
        return None

    safe = min(max(far, 4 * reach.of_any_product(expression, score)), F32_MAX)
    least = min((abs(x.value) for x in constants.values()), default=math.inf)
    margin = far if is_loaded or least <= safe else safe
    axes = _axes(expression, score)
    return Mask(score, tuple(conditions), axes, margin, safe, _only_replaces(expression, score))


def _only_replaces(expression: Expression, score: int) -> bool:
    *_, (number, _) = multiples(expression, score)
    for _, _, kept, _ in choices(expression, number):
        return _only_replaces(expression, kept)
    return isinstance(expression.instructions[number], Dot)


def _added(expression: Expression, score: int) -> Iterator[int]:
    """The terms that join the product on its way to the score."""
    moving = expression.downstream(expression.of_type(Dot))
    for i in moving & expression.upstream([score]):
        if isinstance(step := expression.instructions[i], Operation) and step.op in (
            "add",
            "subtract",
        ):
            yield from (arg for arg in step.args if arg not in moving)


def _is_shared(expression: Expression, term: int, score: int) -> bool:
    """Whether a term is a plain operand, and the scores far outnumber all that they read."""
    while isinstance(step := expression.instructions[term], Operation) and step.op == "convert":
        (term,) = step.args
    read, scores = extent(_axes(expression, score)), extent(expression.axes[score])
    return isinstance(step, Load) and read * _SHARED_BY <= scores


def _clearing(expression: Expression, leaving: set[int]) -> Mask | None:
    """The first condition under which all that leaves the tile is zero."""
    moving = expression.downstream(expression.of_type(Dot))
    selects = collections.defaultdict(list)
    for i in expression.of_type(Operation):
        for condition, keeps, _, other in choices(expression, i):
            if condition not in moving and other.value == 0:
                selects[condition, keeps].append(i)
    for (condition, keeps), zeros in selects.items():
        needed = (expression.instructions[i] for i in expression.upstream([condition]))
        if all(map(is_evaluable, needed)) and leaving <= _vanishing(expression, zeros):
            return Mask(None, ((condition, keeps),), _axes(expression, condition))
    return None


def choices(expression: Expression, number: int) -> Iterator[tuple[int, bool, int, Constant]]:
    """Each way to read a step as `kept` where `condition == keeps`, and a constant elsewhere."""
    if isinstance(step := expression.instructions[number], Operation) and step.op == "select":
        condition, first, second = step.args
        for keeps, kept, other in ((True, first, second), (False, second, first)):
            if isinstance(constant := expression.instructions[other], Constant):
                yield condition, keeps, kept, constant


def _axes(expression: Expression, root: int) -> frozenset[Axis]:
    leaves = (expression.instructions[i] for i in expression.upstream([root]))
    return frozenset(a for x in leaves if isinstance(x, Load | Iota) for a in x.index.axes)


def _vanishing(expression: Expression, zeros: Iterable[int]) -> set[int]:
    """The steps that are zero wherever some are."""
    zero = {*zeros, *(i for i, x in expression.of_type(Constant).items() if x.value == 0)}
    for i, step in expression.of_type(Operation).items():
        known = [arg in zero for arg in step.args]
        rules = {
            "multiply": any(known),
            "select": all(known[1:]),
            **dict.fromkeys(("add", "subtract"), all(known)),
            **dict.fromkeys(
                ("divide", "negate", "finite_abs", "convert", "as_written", "square"), known[0]
            ),
        }
        if rules.get(step.op):
            zero.add(i)
    return zero


def _is_far(step: Instruction, far: float) -> TypeGuard[Constant]:
    return isinstance(step, Constant) and dtypes.is_float(step.dtype) and abs(step.value) > far


def unmasked(expression: Expression, mask: Mask) -> Expression:
    """For a block where every condition keeps the score. Steps keep their numbers."""
    known = dict(mask.conditions)
    same_as: dict[int, int] = {}
    steps = list(expression.instructions)
    for i, step in expression.of_type(Operation).items():
        args = tuple(same_as.get(arg, arg) for arg in step.args)
        steps[i] = dataclasses.replace(step, args=args)
        if step.op == "select" and args[0] in known:
            same_as[i] = args[1 if known[args[0]] else 2]
    return Expression(tuple(steps), tuple(same_as.get(i, i) for i in expression.results))
