"""The bounds on a backward tile hold, and the scales keep its gradients within f16."""

import numpy as np
import pytest

from tests.fusion.attention.tiles import AXES, FEATURE, HEAD, KEY, QUERY, SPACE, Attention
from xla_ws.dtypes import BF16, F16
from xla_ws.fusion.attention.numerics.arithmetic import Arithmetic
from xla_ws.fusion.attention.numerics.bounds import bounded
from xla_ws.fusion.attention.numerics.ranges import Scaling
from xla_ws.fusion.attention.spec import AttentionBackwardSpec
from xla_ws.fusion.ir.instructions import Sum
from xla_ws.fusion.spec import ArrayType


def normalized(a):
    p = a.probability(a.s)
    return a.apply("divide", p, a.row_sum(p))


def ds(a):
    """D is a load, so that the tile follows from no reduction of dP."""
    row_term = a.saved(a.row_sum(a.apply("multiply", normalized(a), a.dp())))
    return a.apply("multiply", normalized(a), a.apply("subtract", a.dp(), row_term))


def in_first_rows(a):
    return a.compare(a.position(QUERY), "<", a.constant(3))


def is_before(a):
    """The first query has no such key."""
    return a.compare(a.position(KEY), "<", a.position(QUERY))


def with_empty_rows(a):
    p = a.where(is_before(a), a.probability(a.s), 0.0)
    return a.apply("divide", p, a.apply("add", a.row_sum(p), a.constant(1e-15)))


def tile_and_bound(a, tile):
    dq = a.chained(tile, a.k)
    expression = bounded(a.expression([dq]), (KEY,), [dq])
    return expression.giving(expression[expression.results[0]].args)


def is_measured(expression):
    """Whether the bound is a sum over the tile itself, which takes a kernel."""
    tile, bound = expression.results
    return isinstance(expression[bound], Sum) and tile in expression.upstream([bound])


REASONED = {
    "P / l": normalized,
    "dS": ds,
    "dS times a negative scale": lambda a: a.times(ds(a), -0.125),
    "dS under a cap": lambda a: a.apply("multiply", ds(a), a.apply("tanh", a.s)),
    "dS under a mask": lambda a: a.where(a.causal(), ds(a), 0.0),
    "empty rows": with_empty_rows,
}
MEASURED = {
    "no softmax": lambda a: a.apply("tanh", a.dp()),
    "a factor of each key": lambda a: a.apply("multiply", ds(a), a.position(KEY)),
    "a factor that XLA is not handed": lambda a: a.apply(
        "multiply", ds(a), a.apply("sine", a.position(QUERY))
    ),
    "a sum that leaves elements out": lambda a: a.apply(
        "divide", a.probability(a.s), a.row_sum(a.where(a.causal(), a.probability(a.s), 0.0))
    ),
}


@pytest.mark.parametrize("name", REASONED | MEASURED)
def test_a_bound_holds_and_wastes_little_range(name):
    a = Attention(F16)
    expression = tile_and_bound(a, (REASONED | MEASURED)[name](a))
    tile, bound = SPACE.evaluate(expression, a.inputs)
    assert is_measured(expression) == (name in MEASURED)
    assert (abs(tile) <= bound).all()
    assert bound.max() < 32 * abs(tile).max()


@pytest.mark.parametrize("kept, cleared_rows", [(in_first_rows, [3, 4, 5]), (is_before, [0])])
def test_a_row_that_is_cleared_after_the_softmax_has_a_bound_of_zero(kept, cleared_rows):
    a = Attention(F16)
    tile = a.apply("multiply", normalized(a), a.where(kept(a), a.dp(), 0.0))
    _, bound = SPACE.evaluate(tile_and_bound(a, tile), a.inputs)
    assert np.flatnonzero(bound[0] == 0).tolist() == cleared_rows


def test_a_bound_passes_over_elements_that_are_not_finite():
    a = Attention(F16)
    a.inputs[a.do.input][:, 0, :, 0] = np.inf
    _, bound = SPACE.evaluate(
        tile_and_bound(a, a.apply("multiply", normalized(a), a.dp())), a.inputs
    )
    assert np.isfinite(bound).all()


def backward_spec(a, operand_type=F16):
    """A kernel for dQ, dK and dV."""
    tile = ds(a)
    gradients = [a.chained(tile, a.k), a.chained(tile, a.q), a.chained(normalized(a), a.do)]
    expression = a.expression(gradients)
    return AttentionBackwardSpec(
        bounded(expression, (KEY,), gradients) if operand_type == F16 else expression,
        inputs=tuple(ArrayType(x.shape, operand_type) for x in a.inputs.values()),
        outputs=(),
        output_indices=(),
        batch=(HEAD,),
        rows=(QUERY,),
        columns=(KEY,),
        contracted=(FEATURE,),
        operand_type=operand_type,
        arithmetic=Arithmetic.MIXED,
        keys_are_stationary=False,
        deterministic=True,
    )


def scale_inputs(spec, scaling, inputs):
    """What the host adds: powers of two that bring each greatest element near 2**14."""

    def scale(x, load):
        within = tuple(d for d, axis in enumerate(AXES) if axis not in load.index.axes)
        return 2.0 ** (14 - np.ceil(np.log2(abs(x).max(within, keepdims=True))))

    added = {}
    for operand, scaled in scaling.operands.items():
        added[scaled.scales.input] = scale(inputs[operand.input], scaled.scales)
        added[scaled.copy.input] = inputs[operand.input] * added[scaled.scales.input]
    for i, load in scaling.tiles.items():
        dot = spec.expression[i]
        (bound,) = SPACE.evaluate(spec.expression.giving([dot.args[1]]), inputs)
        if dot.values in scaling.operands:
            bound = bound / added[scaling.operands[dot.values].scales.input]
        added[load.input] = scale(bound, load)
    return added


def in_f16(x):
    return x.astype(np.float16).astype(np.float64)


@pytest.mark.parametrize("size", [2.0**-40, 2.0**-20, 2.0**30])
def test_scaled_gradients_of_any_size_survive_f16(size):
    a = Attention(F16)
    a.inputs[a.do.input] *= size * 8.0 ** np.arange(-4, 4).reshape(-1, 1, 1, 1)
    spec = backward_spec(a)
    scaling = Scaling.of(spec)
    scaled = scaling.applied(spec.expression)
    inputs = a.inputs | scale_inputs(spec, scaling, a.inputs)
    assert len(inputs) == scaling.inputs

    plain = backward_spec(a, BF16).expression
    truths = SPACE.evaluate(plain, a.inputs)

    def worst_error_of_a_head(results):
        norm = lambda x: np.linalg.norm(x.reshape(HEAD.size, -1), axis=1)
        return np.max([norm(x - y) / norm(y) for x, y in zip(results, truths, strict=True)])

    assert worst_error_of_a_head(SPACE.evaluate(scaled, inputs)) < 1e-12
    assert worst_error_of_a_head(SPACE.evaluate(scaled, inputs, in_f16)) < 5e-3
    assert not worst_error_of_a_head(SPACE.evaluate(plain, a.inputs, in_f16)) < 0.5


def test_only_do_is_scaled_and_no_scale_spans_heads():
    a = Attention(F16)
    spec = backward_spec(a)
    scaling = Scaling.of(spec)
    assert list(scaling.operands) == [a.do]
    assert set(scaling.operands[a.do].scales.index.axes) == {HEAD, QUERY}
    dq, dk, dv = (scaling.tiles[i] for i in spec.expression.results)
    assert dq == dk != dv
    assert dq.index.axes == dv.index.axes == (HEAD,)


def test_bf16_has_the_range_and_is_not_scaled():
    spec = backward_spec(Attention(BF16), BF16)
    scaling = Scaling.of(spec)
    assert (scaling.operands, scaling.tiles, scaling.inputs) == ({}, {}, len(spec.inputs))
    assert scaling.applied(spec.expression) == spec.expression.pruned()
