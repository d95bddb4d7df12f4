"""Decides which of the program's 16-bit roundings a kernel keeps.

A kernel computes 16-bit values in f32, and is more accurate for it. That does harm where the value
meets a copy of itself that was rounded: `exp(s - logsumexp(s))` is off by 6% if one `s` of 17 was
rounded to bf16 and the other was not. The copy can be XLA's, another loop's or another program's.
So a value that could be met again is rounded as the program writes it.
"""

import dataclasses
from collections.abc import Collection, Iterable

import numpy as np

from xla_ws import dtypes
from xla_ws.fusion.analysis.region import following
from xla_ws.fusion.ir.expression import Builder, Expression, renumbered
from xla_ws.fusion.ir.instructions import (
    Constant,
    Dot,
    Max,
    Operation,
    Pointwise,
    Reduction,
)
from xla_ws.fusion.ir.simplify import simplified
from xla_ws.hlo.graph import Node
from xla_ws.options import Options
from xla_ws.pointwise import EXPONENTIALS

_NEARBY = 60


def in_a_matmul(expression: Expression, outputs: Iterable[Node], options: Options) -> Expression:
    """Rounds each dot, and all between a dot and an exponential, which may be XLA's.

    A dot that is only added to something stays in f32, as it does in cuBLAS. The result is
    simplified.
    """
    if not options.allows_excess_precision:
        return simplified(_as_written(expression, expression.results, options))
    expression = simplified(expression)
    products, applied = expression.of_type(Dot), expression.of_type(Operation)
    not_added = {arg for step in applied.values() if step.op != "add" for arg in step.args}
    uses = expression.uses()
    shared = {i for i in products if i in not_added or uses[i] > 1}
    results = zip(expression.results, outputs, strict=True)
    logits = [i for i, node in results if i in applied and _leads_to_an_exponential(node)]
    roots = *shared, *_exponents(expression), *logits
    return _rounded_at_forks(_as_written(expression, roots, options))


def in_attention(expression: Expression, options: Options) -> Expression:
    """Rounds the scores, unless their maximum is taken here and no one else sees it."""
    maxima = expression.of_type(Max).keys()
    is_private = bool(maxima) and maxima.isdisjoint(expression.results)
    if options.allows_excess_precision and (is_private or not _exponents(expression)):
        return expression
    first, *gradient = expression.of_type(Dot)
    late = expression.downstream([*expression.of_type(Reduction), *gradient])
    early = expression.downstream([first]) - late
    scores = early & expression.upstream(_exponents(expression) or early)
    return _as_written(expression, scores, options)


def _as_written(expression: Expression, roots: Iterable[int], options: Options) -> Expression:
    """Has all that leads to `roots` rounded, by marking the last 16-bit step on each way there."""
    steps, moving = expression.instructions, expression.downstream(expression.of_type(Dot))
    wanted = expression.upstream(roots) & moving
    halves = {i for i in wanted if steps[i].dtype in dtypes.HALVES}
    halves -= expression.downstream(expression.of_type(Reduction))
    halves -= {i for i, step in expression.of_type(Operation).items() if step.op == "stack"}
    earlier = (arg for i in halves if isinstance(x := steps[i], Operation) for arg in x.args)
    last = halves - expression.upstream(earlier)
    return with_xlas_reciprocals(_followed_by("as_written", expression, last), options)


def with_xlas_reciprocals(expression: Expression, options: Options) -> Expression:
    """On a GPU, XLA divides by a constant as a product with its reciprocal, rounded to 16 bits.

    On the CPU, where the simulator runs beside it, it does not round the reciprocal.
    """
    if options.simulate:
        return expression
    steps, number = Builder(), list[int]()
    for i, step in enumerate(expression.instructions):
        step = renumbered(step, number.__getitem__)
        is_rounded = i in expression.rounded and step.dtype in dtypes.HALVES
        if is_rounded and isinstance(step, Operation) and step.op in ("multiply", "divide"):
            step = _by_a_rounded_factor(step, steps)
        number.append(steps.add(step))
    return steps.expression(number[i] for i in expression.results).pruned()


def _by_a_rounded_factor(step: Operation, steps: Builder) -> Operation:
    value, constant = step.args[0], steps[step.args[1]]
    if not isinstance(constant, Constant):
        return step
    with np.errstate(all="ignore"):
        factor = np.float32(constant.value) ** (-1 if step.op == "divide" else 1)
        literal = repr(float(factor.astype(step.dtype)))
    args = value, steps.add(Constant(literal, step.dtype))
    return dataclasses.replace(step, op="multiply", args=args)


def _exponents(expression: Expression) -> list[int]:
    """The arguments of exponentials that follow from a dot."""
    moving = expression.downstream(expression.of_type(Dot))
    applied = expression.of_type(Operation).items()
    return [step.args[0] for i, step in applied if i in moving and step.op in EXPONENTIALS]


def _leads_to_an_exponential(value: Node) -> bool:
    return any(node.op in EXPONENTIALS for node in following(value, _NEARBY))


def _rounded_at_forks(expression: Expression) -> Expression:
    """Rounds a 16-bit value with several uses, if both a 16-bit and a wider result follow from it.

    The wider one would otherwise disagree with the other, and terms that the program cancels would
    leave a 16-bit error in f32.
    """
    steps, uses = expression.instructions, expression.uses()
    stored = [i for i in expression.results if not isinstance(steps[i], Reduction)]
    floats = {i for i in stored if dtypes.is_float(steps[i].dtype)}
    halves = {i for i, step in enumerate(steps) if step.dtype in dtypes.HALVES}
    shared = expression.upstream(floats & halves) & expression.upstream(floats - halves)
    applied = expression.of_type(Operation).items()
    computed = {i for i, step in applied if step.op not in ("convert", "as_written")}
    forks = {i for i in (shared & halves & computed) - expression.rounded if uses[i] > 1}
    return _followed_by("convert", expression, forks)


def _followed_by(op: str, expression: Expression, chosen: Collection[int]) -> Expression:
    """Puts `op` between each of the `chosen` steps and its uses."""
    steps, number = Builder(), list[int]()
    for i, step in enumerate(expression.instructions):
        added = steps.add(renumbered(step, number.__getitem__))
        number.append(steps.add(Pointwise(op, (added,), step.dtype)) if i in chosen else added)
    return steps.expression(number[i] for i in expression.results)
