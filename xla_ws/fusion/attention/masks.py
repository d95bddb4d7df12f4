"""Finds the mask in an attention's scores by what it does to them, so that blocks can be skipped.

Take the scores with the dot set to zero. Where that is further below its row's maximum than the dot
can `reach`, the probability is zero, and the element is *dead*. With the dot set to zero, a select
and an added penalty look alike:

    where(key <= query, q @ k.T, -1e9)              [0, -1e9, -1e9]
                                              ->    [0,    0, -1e9]
    q @ k.T + where(key <= query, 0, -1e9)          [0,    0,    0]

In a fully masked row nothing is far below the maximum. So nothing is skipped, and the row gets what
the program says.
"""

import collections
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.dtypes import F32_MAX
from xla_ws.fusion.attention import reach
from xla_ws.fusion.ir.expression import Expression, renumbered
from xla_ws.fusion.ir.indexing import Axis, extent
from xla_ws.fusion.ir.instructions import (
    AnyTrue,
    Constant,
    Dot,
    Id,
    Iota,
    Load,
    Max,
    Pointwise,
    Probability,
    Reduction,
    is_evaluable,
)
from xla_ws.fusion.ir.multiples import multiples
from xla_ws.fusion.ir.selects import Predicate, as_masked

FAR = 1e8
"""A loaded penalty beyond this is taken for a mask. Scores in practice come nowhere near it."""
_LEAST_FILL = 4e3
"""So is a constant beyond this, such as BERT's -1e4. Half of it still makes a probability zero."""
_FILL_MARGIN = 0.75
"""The share of such a constant by which it must put a score below its row's maximum."""
_SHARED_BY = 8
"""An added operand may be a mask. Looking costs little if so many scores share each element."""

_ROUNDINGS = "convert", "as_written", "to_fp8", "saturate_to_fp8", "round_nearest_even"
_ZERO_AT_ZERO = "divide", "negate", "finite_abs", "square", *_ROUNDINGS
"""The operations that give zero if their first argument is zero."""


@dataclass(frozen=True)
class Mask:
    score: Id | None
    """With no softmax there is none, and an element is dead where the condition clears it."""
    conditions: tuple[Predicate, ...]
    """Those that choose between a score and a fill. A mask that is only added has none."""
    axes: frozenset[Axis]
    """The axes that it varies along."""
    margin: float = FAR
    """An element is dead this far below its row's maximum, if the queries and keys are moderate."""
    safe_margin: float = FAR
    """The same for any queries and keys. If it equals `margin`, they need no check at run time."""
    only_replaces: bool = False
    """Whether a score is the dot or a fill, so that a dead one does not depend on its key."""

    @property
    def roots(self) -> list[Id]:
        """The instructions to evaluate, with the dot set to zero, to see which blocks are dead."""
        if self.score is None:
            return [condition for condition, _ in self.conditions]
        return [self.score]

    def loads(self, expression: Expression) -> list[Load]:
        """The loads that it is computed from."""
        needed = expression.upstream(self.roots)
        return [load for i, load in expression.of_type(Load).items() if i in needed]


def find(expression: Expression) -> Mask | None:
    """The mask of a kernel's expression, or None if no block can be shown to be dead."""
    probability = expression.probability
    if probability is None:
        return _mask_without_softmax(expression)
    # A block may be skipped only if it adds nothing to any result where its P is zero.
    if not _leaving_the_tile(expression) <= _zero_along_with(expression, [probability]):
        return None
    softmax = expression.of_type(Probability)[probability]
    found = (_mask_of_scores(expression, softmax, least) for least in (_LEAST_FILL, FAR))
    return next(filter(None, found), None)


def unmasked(expression: Expression, mask: Mask) -> Expression:
    """The expression for a block in which every condition keeps its score.

    Each use of `where(condition, score, fill)` reads `score`. All instructions keep their ids, so
    that those of a kernel's masked and unmasked loops name the same things.
    """
    keeps = dict(mask.conditions)
    bypassed: dict[Id, Id] = {}

    def bypass(i: Id) -> Id:
        return bypassed.get(i, i)

    for i, x in expression.of_type(Pointwise).items():
        if x.op == "select":
            condition, if_true, if_false = map(bypass, x.args)
            if condition in keeps:
                bypassed[i] = if_true if keeps[condition] else if_false
    instructions = tuple(renumbered(x, bypass) for x in expression.instructions)
    return Expression(instructions, tuple(map(bypass, expression.results)))


def _mask_of_scores(expression: Expression, probability: Probability, least: float) -> Mask | None:
    """Constants beyond `least` count as fills."""
    score = probability.args[0]
    far = FAR / probability.scale  # The score is not yet scaled.
    fills = _far_constants(expression, score, least / probability.scale)
    from_fills = expression.downstream(fills)

    conditions = _conditions(expression, score, fills)
    penalties = [
        term
        for term in _added_terms(expression, score)
        if term in from_fills or _is_shared_operand(expression, term, score)
    ]
    if not conditions and not penalties:
        return None
    if not _dot_has_bounded_effect(expression, score, [*fills, *penalties]):
        return None

    # A fill such as -inf is beyond any dot. One such as -1e9, or a loaded one, is only `far`.
    safe_margin = min(max(far, 4 * reach.of_any_dot(expression, score)), F32_MAX)
    smallest_fill = min(map(abs, fills.values()), default=math.inf)
    is_always_safe = from_fills.issuperset(penalties) and smallest_fill > safe_margin
    checked_margin = far if smallest_fill > far else _FILL_MARGIN * smallest_fill
    return Mask(
        score,
        tuple(conditions),
        _axes_apart_from_dots(expression, score),
        margin=safe_margin if is_always_safe else checked_margin,
        safe_margin=safe_margin,
        only_replaces=_only_replaces(expression, score),
    )


def _far_constants(expression: Expression, score: Id, far: float) -> dict[Id, float]:
    in_score = expression.upstream([score])
    return {
        i: x.value
        for i, x in expression.of_type(Constant).items()
        if i in in_score and dtypes.is_float(x.dtype) and abs(x.value) > far
    }


def _conditions(expression: Expression, score: Id, fills: Mapping[Id, float]) -> list[Predicate]:
    """The condition of each select in the score that has a negative fill on just one side."""
    negative = {i for i, value in fills.items() if value < 0}
    conditions = []
    for x in _pointwise_in(expression, score).values():
        if x.op == "select":
            condition, if_true, if_false = x.args
            if (if_true in negative) != (if_false in negative):
                conditions.append(Predicate(condition, keeps=if_false in negative))
    return conditions


def _added_terms(expression: Expression, score: Id) -> list[Id]:
    """What is added to the dot, or subtracted, on its way to the score."""
    from_dot = expression.downstream(expression.of_type(Dot))
    return [
        arg
        for i, x in _pointwise_in(expression, score).items()
        if i in from_dot and x.op in ("add", "subtract")
        for arg in x.args
        if arg not in from_dot
    ]


def _is_shared_operand(expression: Expression, term: Id, score: Id) -> bool:
    """Whether a term is a plain operand, and the scores far outnumber all that they read."""
    x = expression[term]
    while isinstance(x, Pointwise) and x.op == "convert":
        x = expression[x.args[0]]
    elements_read = extent(_axes_apart_from_dots(expression, score))
    return isinstance(x, Load) and elements_read * _SHARED_BY <= extent(expression.axes[score])


def _dot_has_bounded_effect(expression: Expression, score: Id, huge: Iterable[Id]) -> bool:
    """Whether XLA can evaluate the score with the dot set to zero, and `reach` can bound the rest.

    `huge` are the fills and the penalties.
    """
    if not _can_evaluate(expression, score):
        return False
    from_dot, from_huge = _tiles_from_dots(expression), expression.downstream(huge)
    for i, x in _pointwise_in(expression, score).items():
        if i not in from_dot:
            continue
        if x.op not in reach.OPS:
            return False
        if x.op == "select" and x.args[0] in from_dot:
            return False
        if x.op == "multiply":
            a, b = x.args
            if (a in from_huge and b in from_dot) or (b in from_huge and a in from_dot):
                return False  # The dot then moves the score as far as the fill does.
    return True


def _only_replaces(expression: Expression, score: Id) -> bool:
    """Whether nothing but constant factors and selects of constants lead from a dot to `score`."""
    *_, (unscaled, _) = multiples(expression, score)
    choice = next(as_masked(expression, unscaled), None)
    if choice is None:
        return isinstance(expression[unscaled], Dot)
    return _only_replaces(expression, choice.kept)


def _mask_without_softmax(expression: Expression) -> Mask | None:
    """The first condition under which all that leaves the tile is zero.

    In `where(causal, sigmoid(q @ k.T), 0) @ v` that is `causal`.
    """
    if expression.of_type(Max):
        return None  # A block of zeros could raise it.
    from_dot = expression.downstream(expression.of_type(Dot))
    cleared_by: dict[Predicate, list[Id]] = collections.defaultdict(list)
    for i in expression.of_type(Pointwise):
        for choice in as_masked(expression, i):
            if choice.fill.value == 0 and choice.condition not in from_dot:
                cleared_by[choice.predicate].append(i)

    leaving = _leaving_the_tile(expression)
    for predicate, selects in cleared_by.items():
        clears_everything = leaving <= _zero_along_with(expression, selects)
        if clears_everything and _can_evaluate(expression, predicate.condition):
            return Mask(None, (predicate,), _axes_apart_from_dots(expression, predicate.condition))
    return None


def _leaving_the_tile(expression: Expression) -> set[Id]:
    """The tiles that follow from a dot, and are stored or reduced.

    The row max does not count, since a dead score is far below it.
    """
    row_maxes = {x.args[1] for x in expression.of_type(Probability).values()}
    reduced = {
        x.args[0]
        for i, x in expression.of_type(Reduction).items()
        if i not in row_maxes and not isinstance(x, Probability | AnyTrue)
    }
    return _tiles_from_dots(expression) & reduced.union(expression.results)


def _tiles_from_dots(expression: Expression) -> set[Id]:
    """All that follows from a dot element for element, P among it."""
    reductions = expression.of_type(Reduction).keys() - expression.of_type(Probability).keys()
    return expression.downstream(expression.of_type(Dot), stop=reductions)


def _zero_along_with(expression: Expression, zeros: Collection[Id]) -> set[Id]:
    """The instructions that are zero wherever `zeros` are, as `P * (dP - D)` is wherever P is."""
    zero = {*zeros, *(i for i, x in expression.of_type(Constant).items() if x.value == 0)}
    for i, x in expression.of_type(Pointwise).items():
        if _gives_zero(x.op, [arg in zero for arg in x.args]) or _clips_zero(expression, x, zero):
            zero.add(i)
    return zero


def _clips_zero(expression: Expression, x: Pointwise, zero: Collection[Id]) -> bool:
    """Whether it is one side of a clip, of a zero to a range that holds zero."""
    if x.op not in ("minimum", "maximum"):
        return False
    sign = 1 if x.op == "minimum" else -1
    limits = (expression[arg] for arg in x.args if arg not in zero)
    is_clip = any(arg in zero for arg in x.args)
    return is_clip and all(isinstance(y, Constant) and sign * y.value >= 0 for y in limits)


def _gives_zero(op: str, arg_is_zero: list[bool]) -> bool:
    match op:
        case "multiply":
            return any(arg_is_zero)
        case "add" | "subtract":
            return all(arg_is_zero)
        case "select":
            return all(arg_is_zero[1:])
    return op in _ZERO_AT_ZERO and arg_is_zero[0]


def _pointwise_in(expression: Expression, root: Id) -> dict[Id, Pointwise]:
    needed = expression.upstream([root])
    return {i: x for i, x in expression.of_type(Pointwise).items() if i in needed}


def _can_evaluate(expression: Expression, root: Id) -> bool:
    return all(is_evaluable(expression[i]) for i in expression.upstream([root]))


def _axes_apart_from_dots(expression: Expression, root: Id) -> frozenset[Axis]:
    needed = (expression[i] for i in expression.upstream([root]))
    return frozenset(axis for x in needed if isinstance(x, Load | Iota) for axis in x.index.axes)
