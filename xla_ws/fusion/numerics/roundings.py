"""Decides which of the program's 16-bit roundings a kernel keeps.

A kernel computes 16-bit values in f32, and is more accurate for it. That does harm where the value
meets a copy of itself that was rounded: `exp(s - logsumexp(s))` is off by 6% if one `s` of 17 was
rounded to bf16 and the other was not. The copy can be XLA's, another loop's or another program's.
So a value that could be met again is rounded as the program writes it.

One mark does that for a whole chain. `as_written` is the identity, but is rounding-sensitive, so
`Expression.rounded` takes in all that leads to it. With `x @ w` and `b` in bf16,

    exp(f32((x @ w) * 2 + b))    becomes    exp(f32(as_written((x @ w) * 2 + b)))

and the kernel rounds the dot, the product and the sum.
"""

import dataclasses
from collections.abc import Container, Iterable

import numpy as np

from xla_ws import dtypes
from xla_ws.fusion.analysis.region import following, is_a_statistic
from xla_ws.fusion.ir.expression import Expression, Rewriter, remembered
from xla_ws.fusion.ir.folding import folded
from xla_ws.fusion.ir.instructions import (
    Constant,
    Dot,
    Id,
    Instruction,
    Max,
    Operation,
    Pointwise,
    Reduction,
    Stack,
    Sum,
)
from xla_ws.fusion.ir.simplify import simplified
from xla_ws.hlo.graph import Node
from xla_ws.options import Options
from xla_ws.pointwise import EXPONENTIALS

_NEARBY = 60
"""The nodes after an output among which an exponential is looked for."""
_ROOTS_AND_LOGARITHMS = "sqrt", "rsqrt", "power", "log", "log2", "log_plus_one"


def in_an_epilogue(expression: Expression, outputs: Iterable[Node], options: Options) -> Expression:
    """Rounds each dot, and all between a dot and an exponential, which may be XLA's.

    So it does for a norm's sums, which must be those of the very values that XLA then normalizes.

    A dot that is only added to something stays in f32, as it does in cuBLAS. The result is
    simplified.
    """
    if not options.allows_excess_precision:
        return simplified(_as_written(expression, expression.results, options))
    expression = simplified(expression)
    logits = tuple(
        i
        for i, output in zip(expression.results, outputs, strict=True)
        if isinstance(expression[i], Operation)
        and (_leads_to_an_exponential(output) or is_a_statistic(output))
    )
    return _with_excess_precision(expression, logits, options)


@remembered
def _with_excess_precision(
    expression: Expression, logits: tuple[Id, ...], options: Options
) -> Expression:
    roots = *_dots_not_only_added(expression), *_exponents(expression), *logits
    roots += tuple(_roots_and_logarithms(expression))
    return _rounded_at_fan_outs(_as_written(expression, roots, options))


@remembered
def in_the_scores(expression: Expression, options: Options) -> Expression:
    """Rounds the scores, unless their maximum is taken here and no one else sees it."""
    maxima, exponents = expression.of_type(Max).keys(), _exponents(expression)
    has_a_private_max = bool(maxima) and maxima.isdisjoint(expression.results)
    if options.allows_excess_precision and (has_a_private_max or not exponents):
        return expression
    first, *gradients = expression.of_type(Dot)
    late = expression.downstream([*expression.of_type(Reduction), *gradients])
    scores = expression.downstream([first]) - late
    if exponents:
        scores &= expression.upstream(exponents)
    return _as_written(expression, scores, options)


def in_rows(expression: Expression, options: Options) -> Expression:
    """Rounds every value, so that a backward pass can compute any of them again and get the same.

    A kernel that waits for memory has the time. The result is simplified.
    """
    expression = simplified(folded(expression))
    computed = expression.of_type(Pointwise)
    readers = *computed.values(), *expression.of_type(Sum).values()
    read = {arg for x in readers for arg in x.args} & computed.keys() & _halves(expression)
    unrounded = {i for i in read if computed[i].op != "convert"}
    return with_xlas_reciprocals(_followed_by("as_written", expression, unrounded), options)


def with_xlas_reciprocals(expression: Expression, options: Options) -> Expression:
    """On a GPU, XLA divides by a constant as a product with its reciprocal, rounded to 16 bits.

    So in bf16, `x / 3` is `x * 0.333984375`. On the CPU, where the simulator runs beside it, XLA
    does not round the reciprocal.
    """
    if options.simulate:
        return expression
    return expression.rewrite(_round_a_constant_factor).pruned()


def _round_a_constant_factor(new: Rewriter, i: Id, instruction: Instruction) -> Id | None:
    if not isinstance(instruction, Pointwise) or instruction.op not in ("multiply", "divide"):
        return None
    is_rounded = i in new.source.rounded and instruction.dtype in dtypes.HALVES
    value, constant = instruction.args[0], new[instruction.args[1]]
    if not is_rounded or not isinstance(constant, Constant):
        return None
    with np.errstate(all="ignore"):
        factor = np.float32(constant.value) ** (-1 if instruction.op == "divide" else 1)
        rounded = Constant(repr(float(factor.astype(instruction.dtype))), instruction.dtype)
    return new.add(dataclasses.replace(instruction, op="multiply", args=(value, new.add(rounded))))


def _as_written(expression: Expression, roots: Iterable[Id], options: Options) -> Expression:
    """Has all that leads to `roots` rounded, by marking the last 16-bit value on each way there."""
    after_a_dot = expression.downstream(expression.of_type(Dot))
    after_a_reduction = expression.downstream(expression.of_type(Reduction))
    on_the_way = (expression.upstream(roots) & after_a_dot) - after_a_reduction
    halves = (on_the_way & _halves(expression)).difference(expression.of_type(Stack))
    operations = expression.of_type(Operation)
    read = (arg for i, operation in operations.items() if i in halves for arg in operation.args)
    last = halves - expression.upstream(read)
    return with_xlas_reciprocals(_followed_by("as_written", expression, last), options)


def _dots_not_only_added(expression: Expression) -> list[Id]:
    """The dots that have several uses, or one that is neither an addition nor a store."""
    others = (x for x in expression.of_type(Operation).values() if not _adds(x))
    read_otherwise = {arg for operation in others for arg in operation.args}
    uses = expression.uses()
    return [i for i in expression.of_type(Dot) if i in read_otherwise or uses[i] > 1]


def _adds(operation: Operation) -> bool:
    return operation.op == "add" if isinstance(operation, Pointwise) else isinstance(operation, Sum)


def _exponents(expression: Expression) -> list[Id]:
    """The arguments of the exponentials that follow from a dot."""
    after_a_dot = expression.downstream(expression.of_type(Dot))
    pointwise = expression.of_type(Pointwise).items()
    return [x.args[0] for i, x in pointwise if i in after_a_dot and x.op in EXPONENTIALS]


def _roots_and_logarithms(expression: Expression) -> list[Id]:
    """Those that the kernel computes on with. Their arguments are rounded in any case.

    In bf16, `sqrt(1 + 2 * ulp)` lies just under `1 + ulp`. Left unrounded, it would tip all the
    ties of a later sum the same way, and that bias does not average out.
    """
    read = {arg for x in expression.of_type(Operation).values() for arg in x.args}
    pointwise = expression.of_type(Pointwise).items()
    return [i for i, x in pointwise if i in read and x.op in _ROOTS_AND_LOGARITHMS]


def _leads_to_an_exponential(value: Node) -> bool:
    return any(node.op in EXPONENTIALS for node in following(value, _NEARBY))


def _rounded_at_fan_outs(expression: Expression) -> Expression:
    """Rounds a 16-bit value with several uses, if both a 16-bit and a wider result follow from it.

    The wider one would otherwise disagree with the other, and terms that the program cancels would
    leave a 16-bit error in f32. An example is `y = gelu(x @ w)`, returned as `y` and as `f32(y)`.
    """
    halves, uses = _halves(expression), expression.uses()
    stored = set(expression.results).difference(expression.of_type(Reduction))
    floats = {i for i in stored if dtypes.is_float(expression[i].dtype)}
    shared = expression.upstream(floats & halves) & expression.upstream(floats - halves)
    pointwise = expression.of_type(Pointwise).items()
    conversions = {i for i, x in pointwise if x.op in ("convert", "as_written")}
    unrounded = expression.of_type(Operation).keys() - conversions - expression.rounded
    fan_outs = {i for i in shared & halves & unrounded if uses[i] > 1}
    return _followed_by("convert", expression, fan_outs)


def _halves(expression: Expression) -> set[Id]:
    return {i for i, instruction in expression.items() if instruction.dtype in dtypes.HALVES}


def _followed_by(op: str, expression: Expression, chosen: Container[Id]) -> Expression:
    """Puts `op` between each of the `chosen` instructions and its uses."""

    def rule(new: Rewriter, i: Id, instruction: Instruction) -> Id | None:
        if i not in chosen:
            return None
        return new.add(Pointwise(op, (new.add(instruction),), instruction.dtype))

    return expression.rewrite(rule)
