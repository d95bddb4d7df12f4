"""What is fused with what, what is stored, and why a dot stays with XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import gelu, relu, silu

import xla_ws
from tests.support.harness import BF16, F16, F32, check, fused, lowered_for_h100, normal, spec

X, W, U = normal(0, 96, 64), normal(1, 64, 128, scale=0.125), normal(2, 64, 128, scale=0.125)
BIG = spec(16384, 1024), spec(1024, 4096)


def report(fn, *args, **options):
    return xla_ws.inspect(fn, *args, strict=True, **options).to_dict()


def only(result):
    assert not result["skipped"]
    (fusion,) = result["fusions"]
    return fusion


def halves(y):
    return jnp.split(y, 2, axis=-1)


GATED = {
    "two weights": lambda x, w: silu(x @ w) * (x @ w[::-1]),
    "split": lambda x, w: (lambda a, b: silu(a) * b)(*halves(x @ w)),
    "split after a bias": lambda x, w: (lambda a, b: silu(a) * b)(*halves(x @ w + w[0])),
    "dynamic slices": lambda x, w: (
        silu(lax.dynamic_slice_in_dim(y := x @ w, 0, 64, 1))
        * lax.dynamic_slice_in_dim(y, 99, 64, 1)
    ),
    "sliced weight": lambda x, w: silu(x @ w[:, :64]) * (x @ w[:, 64:]),
    "reshaped": lambda x, w: silu((y := (x @ w).reshape(-1, 2, 64))[:, 0]) * y[:, 1],
    "interleaved": lambda x, w: silu((y := x @ w)[:, ::2]) * y[:, 1::2],
    "weights first": lambda x, w: silu(w.T @ x.T) * (w[::-1].T @ x.T),
    "mixed order": lambda x, w: silu(x @ w) * (w[::-1].T @ x.T).T,
    "vmapped": lambda x, w: jax.vmap(lambda v: jax.nn.glu(w.T @ v))(x),
    "three": lambda x, w: silu(x @ w) * (x @ w[::-1]) + x @ w[:, ::-1],
    "four": lambda x, w: (lambda a, b, c, d: a * silu(b) + c * d)(*jnp.split(x @ w, 4, -1)),
}


@pytest.mark.parametrize("name", GATED)
def test_dots_that_share_an_operand_and_meet_are_one_kernel(name):
    assert only(check(GATED[name], X, W))["expression"].count("@") >= 2


def test_dots_that_share_an_operand_but_never_meet_stay_apart():
    assert len(check(lambda x, w, u: (gelu(x @ w), gelu(x @ u)), X, W, U)["fusions"]) == 2


def test_halves_that_never_meet_are_stored_whole():
    fusion = only(check(lambda x, w: [2 * y for y in halves(gelu(x @ w))], X, W))
    assert fusion["outputs"] == ["bf16[96,128]"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: gelu(x.T.T @ w),
        lambda x, w: gelu(w.T @ x.T),
        lambda x, w: gelu(x @ w).T,
        lambda x, w: gelu(x[8:, 16:] @ w[16:, 64:]),
        lambda x, w: gelu(jnp.einsum("shd,thd->hst", *[x.reshape(48, 2, 64)] * 2) / 8),
        lambda x, w: gelu(x.astype(F32) @ w.astype(F32)),
    ],
)
def test_views_are_read_and_written_in_place(fn):
    assert only(check(fn, X, W))["packed"] == []


def test_rows_that_tma_cannot_address_are_packed():
    fusion = only(check(lambda x, w: gelu(x @ w), X, normal(1, 64, 101)))
    assert fusion["packed"] == ["x1", "y0"]


def test_a_value_is_computed_in_the_kernel_where_that_reads_less():
    fn = lambda x, w, b: jnp.where(jnp.tri(96, 128, dtype=bool), x @ w + b.astype(BF16), 0)
    assert only(check(fn, X, W, normal(3, 128, dtype=F32)))["inputs"] == [
        *("bf16[96,64]", "bf16[64,128]", "f32[128]")
    ]


@pytest.mark.parametrize("flag", [False, True])
def test_a_scalar_predicate_or_bound(flag):
    fn = lambda x, w, p: lax.clamp(x[0, 0], jnp.where(p, jnp.tanh(x @ w), -(x @ w)), x[0, 0] + 3)
    assert "where" in only(check(fn, X, W, jnp.array(flag)))["expression"]
    check(lambda x, w: jnp.where(x[0] @ w[:, 0] > 0, x, -x), X, W)


@pytest.mark.parametrize("score", [jnp.tanh, jnp.exp, lambda z: z / 3])
def test_a_value_still_equals_the_maximum_that_xla_found(score):
    def fn(x, w, z):
        s = score(z)
        return (x @ w + 100) * (s == s.max(-1, keepdims=True))

    result, _ = fused(fn, X, W, normal(3, 96, 128, scale=0.5, dtype=F32))
    assert (result != 0).any(-1).all()


def first_of_three(y, z):
    a, b, c = (jnp.exp(part * 0.45) for part in (z, z[::-1], z[:, ::-1]))
    return y * a / (a + b + c)


@pytest.mark.parametrize(
    "weigh",
    [
        lambda y, z: y * jax.nn.softmax(z * 0.9),
        lambda y, z: y * jnp.exp(z * 0.9 - lax.cummax(lax.optimization_barrier(z) * 0.9, 1)),
        first_of_three,
        lambda y, z: y * jax.nn.softmax(z - jnp.sin(z[0])),
        lambda y, z: y * jnp.exp2((s := z * 0.9) - s.max(-1, keepdims=True)),
    ],
    ids=["softmax", "a maximum past a barrier", "a sum made pointwise", "a difference", "exp2"],
)
def test_an_exponential_agrees_with_what_xla_normalizes_it_by(weigh):
    only(check(lambda x, w, z: weigh(x @ w, z), X, W, normal(3, 96, 128, scale=20)))


def test_a_decay_that_xla_sums_is_still_made_in_the_kernel():
    def fn(x, w, rate):
        decay = jnp.exp(w[0] - rate * abs(jnp.arange(96)[:, None] - jnp.arange(128)).astype(BF16))
        return (x @ w) * decay / decay.sum(-1, keepdims=True)

    assert "bf16[96,128]" not in only(check(fn, X, W, jnp.array(0.125, BF16)))["inputs"]


@pytest.mark.parametrize("before", [lambda y: y, lambda y: y * 3 + 1], ids=["dot", "epilogue"])
@pytest.mark.parametrize("narrow", [lambda h: h, lambda h: h * 2], ids=["itself", "doubled"])
def test_results_in_16_and_32_bits_see_one_rounding_of_what_they_share(before, narrow):
    def fn(x, w):
        h = before(x @ w)
        return narrow(h), narrow(h.astype(F32)) / 4

    (stored, widened), report = fused(fn, X, W)
    assert len(report["fusions"]) == 1
    np.testing.assert_array_equal(stored.astype(F32) / 4, widened)


@pytest.mark.parametrize("edge", [lambda y: jnp.sqrt(2 - 2 * y), jnp.arccos])
def test_a_result_that_rounds_to_the_edge_of_a_domain_gives_no_nan(edge):
    e = normal(0, 64, 256, dtype=F32)
    e = (e / jnp.linalg.norm(e, axis=1, keepdims=True)).astype(BF16)
    assert not jnp.isnan(fused(lambda e: edge(e @ e.T), e)[0]).any()


def test_more_matrices_than_shared_memory_could_hold():
    residuals = [normal(seed, 96, 128, dtype=F32) for seed in range(40)]
    assert len(only(check(lambda x, w, rs: sum(rs, x @ w), X, W, residuals))["inputs"]) == 42


def test_dropout_keeps_jaxs_bits():
    def fn(x, w, key):
        return jnp.where(jax.random.bernoulli(key, 0.5, (96, 128)), gelu(x @ w) * 2, 0)

    assert "where" in only(check(fn, X, W, jax.random.PRNGKey(0)))["expression"]


def test_under_grad_it_stores_the_pre_activations_not_the_derivative_factors():
    loss = lambda w, u, x, v: ((silu(x @ w) * (x @ u)) @ v).astype(F32).var()
    forward, *_ = check(jax.grad(loss, (0, 1)), W, U, X, W.T)["fusions"]
    assert forward["outputs"] == ["bf16[96,128]"] * 3


class TestLegality:
    def test_an_operand_that_depends_on_the_dot_ends_the_epilogue(self):
        def fn(x, w):
            y = gelu(x @ w)
            return y - y.mean(-1, keepdims=True)

        assert only(check(fn, X, W, kinds="matmul"))["inputs"] == ["bf16[96,64]", "bf16[64,128]"]

    def test_a_residual_around_a_second_dot(self):
        def fn(x, w):
            h = gelu(x @ w)
            return h + gelu(h @ w.T) @ w

        assert len(check(fn, X, W)["fusions"]) == 3

    def test_two_fusions_cannot_each_wait_for_the_other(self):
        def fn(x, w, y, u):
            a, b = x @ w, y @ u
            return a * b.max(0), b * a.max(0)

        assert len(check(fn, X, W, X[::-1], U)["fusions"]) == 2

    def test_an_input_that_comes_after_an_outputs_first_use(self):
        def fn(x, w, u):
            y = x @ w
            total = jnp.cumsum(y.astype(F32), 0)
            return total, y * lax.cond(u[0, 0] > 0, lambda: u[0], lambda: u[1] * 2)

        assert len(only(check(fn, X, W, U))["outputs"]) == 2

    def test_a_branch_that_captures_another_fusions_output(self):
        def fn(x, w, u):
            early, other = x @ w, x[::-1] @ u
            h = jnp.tanh(early)
            return other, other + lax.cond(x[0, 0] > 0, lambda: jnp.tanh(h @ w.T @ u), lambda: h)

        assert len(check(fn, X, W, U)["fusions"]) == 4
        assert "dot_general" not in lowered_for_h100(fn, X, W, U, force=True).as_text()

    def test_a_result_with_its_own_transpose(self):
        assert check(lambda x: (y := x @ x[::-1].T) + y.T, X)["fusions"]

    def test_a_reshape_that_no_affine_index_describes(self):
        fn = lambda x, w: gelu(x @ w).reshape(128, 96).T.reshape(96, 128) + 1
        assert only(check(fn, X, W))

    def test_nothing_fuses_across_an_optimization_barrier(self):
        fusion = only(check(lambda x, w: gelu(lax.optimization_barrier(x @ w)), X, W))
        assert fusion["expression"] == "y0 = x0 @ x1"


def layer(h, w):
    return jnp.tanh(h @ w)


CONTROL_FLOW = {
    "scan": lambda x, w: lax.scan(lambda h, v: (layer(h, v), h), x, jnp.stack([w, w.T]))[0],
    "while": lambda x, w: lax.while_loop(
        lambda c: c[0] < 3, lambda c: (c[0] + 1, layer(c[1], w)), (0, x)
    )[1],
    "cond": lambda x, w: lax.cond(x[0, 0] > 0, layer, lambda x, w: -layer(x, w.T), x, w),
    "cond in scan": lambda x, w: lax.fori_loop(
        0, 3, lambda i, h: lax.cond(i > 0, lambda: layer(h, w), lambda: h), x
    ),
    "remat": lambda x, w: jax.vjp(jax.checkpoint(layer), x, w)[1](x),
    "nested jit": lambda x, w: jax.jit(layer)(jax.jit(layer)(x, w), w),
    "across jits": lambda x, w: jax.jit(jnp.tanh)(jax.jit(jnp.matmul)(x, w)),
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_it_fuses_inside(name):
    result = check(CONTROL_FLOW[name], X, W[:, :64])
    assert not result["skipped"]
    assert "tanh" in result["fusions"][0]["expression"]


@pytest.mark.parametrize(
    "fn, dtypes, reason",
    [
        (jnp.matmul, (BF16, F16), "mixes bf16 and f16"),
        (jnp.matmul, (jnp.int8, jnp.int8), "in i8"),
        (jnp.matmul, (jnp.complex64, jnp.complex64), "in complex<f32>"),
        (jnp.matmul, (jnp.float8_e4m3fn, jnp.float8_e4m3fn), "in f8E4M3FN"),
        (lambda x, w: lax.dot(x, w, precision="highest"), (F32, F32), "more precision"),
        (lambda x, w: lax.dot(x, w, precision="BF16_BF16_F32_X3"), (F32, F32), "more precision"),
        (lambda x, w: jnp.dot(x, w, precision="highest"), (BF16, F32), "more precision"),
        (lambda x, w: lax.dot(x[:, :0], w[:0]), (BF16, BF16), "empty"),
    ],
)
def test_a_dot_that_kernels_cannot_do_is_left_with_a_reason(fn, dtypes, reason):
    result = report(fn, spec(64, 64, dtype=dtypes[0]), spec(64, 64, dtype=dtypes[1]), force=True)
    assert not result["fusions"]
    assert reason in result["skipped"][0]["reason"]


def test_narrow_float32_rounds_the_operands_and_nothing_else():
    x, w = normal(0, 96, 64, dtype=F32), normal(1, 64, 128, dtype=F32)
    result, _ = fused(lambda x, w: relu(x @ w), x, w, narrow_float32=True)
    x, w = (np.asarray(a.astype(BF16), np.float64) for a in (x, w))
    np.testing.assert_allclose(result, np.maximum(x @ w, 0), atol=1e-4)


def test_narrow_float32_respects_a_request_for_precision():
    fn = lambda x, w: lax.dot(x, w, precision="highest")
    args = [spec(64, 64, dtype=F32)] * 2
    assert not report(fn, *args, force=True, narrow_float32=True)["fusions"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: x @ w,
        lambda x, w: (x @ w).T,
        lambda x, w: x @ w + w[0],
        lambda x, w: relu(x @ w + w[0]),
        lambda x, w: (x @ w).astype(F32).max(-1),
        lambda x, w: jax.nn.standardize(x @ w),
    ],
)
def test_a_dot_that_cublas_does_as_well_stays_with_xla(fn):
    result = report(fn, *BIG)
    assert not result["fusions"]
    assert "as well" in result["skipped"][0]["reason"]


def test_a_bias_for_each_head_is_more_than_cublas_takes():
    fn = lambda x, w, bias: jnp.einsum("sd,dhk->shk", x, w) + bias
    assert report(fn, spec(16384, 1024), spec(1024, 16, 64), spec(16, 64))["fusions"]


def test_a_long_sum_for_a_few_outputs_stays_with_xla():
    assert not report(lambda x, w: gelu(x @ w), spec(64, 65536), spec(65536, 64))["fusions"]


def test_a_tiny_dot_stays_with_xla():
    assert not report(lambda x, w, u: silu(x @ w) * (x @ u), X, W, U)["fusions"]


def test_the_report_counts_the_pass_that_a_fusion_saves():
    fusion = only(report(lambda x, w: gelu(x @ w), *BIG))
    assert fusion["bytes_saved"] == 2 * 16384 * 4096 * 2
    assert fusion["estimated_seconds"] < fusion["estimated_xla_seconds"]


def test_kinds_can_turn_matmul_off():
    result = report(lambda x, w: gelu(x @ w), *BIG, kinds=["attention"])
    assert not result["fusions"]
    assert result["skipped"][0]["reason"] == '"matmul" is not among the kinds asked for'
