"""Whole layers of experts: their epilogues, and the glue between tokens and groups."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_ws
from tests.ragged_dot import layers
from tests.ragged_dot.layers import COMBINES, DISPATCHES, EXPERTS, HIDDEN, WIDTH
from tests.support.harness import (
    BF16,
    F16,
    F32,
    check,
    fused,
    fused_each,
    normal,
    rewritten,
    with_gradients,
)

ROWS = 300
SIZES = jnp.array([130, 0, 1, 64, 35, 50])


def expressions(report):
    assert not [x for x in report["skipped"] if x["operation"] == "ragged dot"]
    return [x["expression"] for x in report["fusions"] if x["kind"] == "ragged_dot"]


def of_each_row(table):
    return jnp.repeat(table, SIZES, axis=0, total_repeat_length=ROWS)


def interleaved(y, _):
    gate, linear = jnp.minimum(y[:, ::2], 1.5), jnp.clip(y[:, 1::2], -1.5, 1.5)
    return gate * jax.nn.sigmoid(1.702 * gate) * (linear + 1)


EPILOGUES = {
    "gelu": lambda y, _: jax.nn.gelu(y),
    "split gate": lambda y, _: jax.nn.silu(y[:, :HIDDEN]) * y[:, HIDDEN:],
    "interleaved gate": interleaved,
    "bias": lambda y, table: jnp.cos(y + of_each_row(table)),
    "scale": lambda y, table: y * of_each_row(table[:, 0])[:, None] + 1,
    "row sums": lambda y, _: ((y.astype(F32) + 1) ** 2).sum(1),
    "total": lambda y, _: ((y.astype(F32) + 1) ** 2).sum(),
    "transposed": lambda y, _: jnp.exp(y).T,
    "reshaped": lambda y, table: y.reshape(-1, 3, 2 * HIDDEN) * table[:3],
    "mask": lambda y, _: y > 8,
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_an_epilogue_is_in_the_kernel_and_reaches_the_rows_with_no_group(name):
    def fn(x, w, table, sizes):
        return EPILOGUES[name](lax.ragged_dot(x, w, sizes), table)

    w, table = normal(1, EXPERTS, WIDTH, 2 * HIDDEN, scale=0.1), normal(2, EXPERTS, 2 * HIDDEN)
    (expression,) = expressions(check(fn, normal(0, ROWS, WIDTH), w, table, SIZES))
    assert expression != "y0 = ragged_dot(x0, x1, x2)"


def test_the_epilogue_gathers_each_experts_bias():
    def fn(x, w, bias, expert, sizes):
        return lax.ragged_dot(x, w, sizes) + bias[expert]

    expert = jnp.arange(ROWS) % 20 - 10  # Some are out of range.
    args = normal(0, ROWS, WIDTH), normal(1, EXPERTS, WIDTH, 72), normal(2, EXPERTS, 72, scale=9)
    assert expressions(check(fn, *args, expert, SIZES)) == ["y0 = ragged_dot(x0, x1, x4) + x2[x3]"]


@pytest.mark.parametrize("specialize", [True, False])
@pytest.mark.parametrize("dtype", [BF16, F32, jnp.uint8])
def test_the_loader_gathers_any_rows(dtype, specialize):
    """In the last case it is the indices that have that type."""
    kind, index = (BF16, dtype) if dtype == jnp.uint8 else (dtype, jnp.int32)

    def fn(x, w, dy, at, sizes):
        y, pullback = jax.vjp(lambda w: lax.ragged_dot(x[at], w, sizes), w)
        return y, pullback(dy)

    at = jnp.asarray(np.random.default_rng(0).integers(-70, 70, ROWS).astype(index))
    shapes = (50, 136), (EXPERTS, 136, 72), (ROWS, 72)
    args = (normal(n, *shape, dtype=kind) for n, shape in enumerate(shapes))
    report = check(fn, *args, at, SIZES, warp_specialize=specialize)
    assert all("x0[x1]" in x for x in expressions(report))


SPELLINGS = [(x, "argsort") for x in DISPATCHES] + [("index", x) for x in list(COMBINES)[1:]]


@pytest.mark.parametrize(("dispatch", "combine"), SPELLINGS)
def test_each_spelling_gathers_in_the_loader_and_scatters_no_rows(dispatch, combine):
    fn, args = with_gradients(layers.layer(dispatch, combine), 5), layers.arguments()
    report = check(fn, *args)
    assert sum(x.count("ragged_dot(") for x in expressions(report)) == 9
    assert expressions(report)[0].count("ragged_dot(x0[x1]") == 2
    text = rewritten(fn, *args, force=True)
    scattered = [x.rpartition("->")[2] for x in text.splitlines() if x.lstrip().startswith("}) :")]
    assert not [x for x in scattered if f"x{WIDTH}x" in x]
    assert text.count("stablehlo.sort") == 1


@pytest.mark.parametrize("dtype", [F16, F32])
def test_other_types(dtype):
    assert expressions(check(with_gradients(layers.layer(), 5), *layers.arguments(dtype)))


def test_a_few_tokens():
    assert len(expressions(check(layers.layer(), *layers.arguments(tokens=2)))) == 2


@pytest.mark.parametrize("dot", [lax.ragged_dot, layers.summed_in_f32])
def test_the_backward_pass_reads_only_the_gates_inputs_of_all_that_the_experts_made(dot):
    fn, args = with_gradients(layers.layer(dot=dot), 5), layers.arguments()
    check(fn, *args)
    gate, down, *backward = (x.choice.fusion for x in xla_ws.inspect(fn, *args, force=True).fusions)
    read = {x for fusion in backward for x in fusion.inputs}
    assert [(x.shape[1], x.dtype) for x in gate.outputs if x in read] == [(HIDDEN, BF16)] * 2
    (y,) = down.outputs
    assert len(y.users) == 1


@pytest.mark.parametrize("combine", COMBINES)
def test_a_checkpoint_does_not_repeat_the_last_projection(combine):
    fn = with_gradients(jax.checkpoint(layers.layer(combine=combine)), 5)
    assert sum(x.count("ragged_dot(") for x in expressions(check(fn, *layers.arguments()))) == 11


def routed_by(sizes):
    return layers.layer(dot=lambda rows, weights, _: lax.ragged_dot(rows, weights, sizes))


def test_a_negative_size_counts_as_zero_in_the_gradient_too():
    def gradients(sizes, *args):
        return with_gradients(routed_by(sizes), 5)(*args)

    inputs = [(SIZES.at[1].set(size) // 2, *layers.arguments()) for size in (0, -40)]
    jax.tree.map(np.testing.assert_array_equal, *fused_each(gradients, inputs)[0])


def test_row_products_that_are_truncated_are_no_gradient():
    def fn(h, w, d, at, weights, sizes):
        y, rows = lax.ragged_dot(h, w, sizes), d[at]
        back = jax.vjp(lambda h: lax.ragged_dot(h, w, sizes), h)[1](rows * weights[:, None])
        return back, (y * rows).astype(jnp.int32).astype(F32).sum(1)

    arrays = (
        normal(0, ROWS, HIDDEN),
        normal(1, EXPERTS, HIDDEN, WIDTH, scale=0.1),
        normal(2, 50, WIDTH),
    )
    check(fn, *arrays, jnp.arange(ROWS) % 50, normal(3, ROWS), SIZES, cap=np.inf)


@pytest.mark.parametrize("dot", [lambda x, w: lax.ragged_dot(x, w, SIZES), lambda x, w: x @ w[0]])
def test_interleaved_weights_are_read_where_they_lie(dot):
    args = normal(0, ROWS, WIDTH), normal(1, EXPERTS, WIDTH, 400, scale=0.1)
    (fusion,) = check(lambda x, w: interleaved(dot(x, w), None), *args)["fusions"]
    assert not fusion["packed"]


def test_a_scatter_that_is_no_permutations_stays():
    def fn(x, w, at, sizes):
        return jnp.zeros((ROWS // 3, 72), F32).at[at].add(lax.ragged_dot(x, w, sizes).astype(F32))

    at = jnp.asarray(np.random.default_rng(0).integers(0, ROWS // 3, ROWS))
    check(fn, normal(0, ROWS, WIDTH), normal(1, EXPERTS, WIDTH, 72), at, SIZES)


def test_gradients_have_the_same_bits_every_time():
    fn, args = with_gradients(layers.layer(combine="scatter add"), 5), layers.arguments()
    first, second = (fused(fn, *args, deterministic=True)[0] for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_under_a_scan(wrap):
    def model(x, weights, w, u, v, chosen):
        def step(x, own):
            return x + wrap(layers.layer())(x, *own), None

        return lax.scan(step, x, (weights, w, u, v, chosen))[0]

    (x, *first), (_, *second) = layers.arguments(), layers.arguments(seed=10)
    args = x, *map(jnp.stack, zip(first, second, strict=True))
    fn = with_gradients(model, 5)
    assert len(expressions(check(fn, *args, cap=0.03))) >= 7
    assert f"}}) : (tensor<{len(x)}x{WIDTH}x" not in rewritten(fn, *args, force=True)


def test_rows_that_are_all_alike_are_tiled_as_rows():
    def layer(x, w, bias):
        y = jnp.tanh(lax.ragged_dot(jnp.broadcast_to(x, (ROWS, WIDTH)), w, SIZES) + bias)
        return y, y.astype(F32).sum(1)

    args = normal(0, WIDTH), normal(1, len(SIZES), WIDTH, HIDDEN), normal(2, ROWS, HIDDEN)
    (fusion,) = check(layer, *args)["fusions"]
    assert (fusion["sizes"]["batch"], fusion["sizes"]["m"]) == (1, ROWS)
