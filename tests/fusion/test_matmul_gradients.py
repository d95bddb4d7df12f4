"""What a training step adds to a matmul: recomputed factors, sums, sums of dots, and joins."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.nn import gelu, silu

import xla_ws
from tests.support.harness import F32, check, normal, rewritten, spec
from xla_ws.bench.models.common import rope

MLPS = {
    "gelu": (lambda x, w, b: gelu(x @ w[0] + b), 1),
    "swiglu": (lambda x, w, b: silu(x @ w[0]) * (x @ w[1]), 2),
    "split": (lambda x, w, b: gated(*jnp.split(x @ jnp.hstack(w), 2, -1)), 2),
    "indexed": (lambda x, w, b: gated(*jnp.unstack(jnp.einsum("btm,gmf->btgf", x, w), axis=2)), 2),
    "sliced": (lambda x, w, b: gated((y := x @ jnp.hstack(w))[..., : len(b)], y[..., len(b) :]), 2),
}


def gated(a, b):
    return gelu(a) * b


def step(hidden):
    """The cotangent depends on the output, so the backward pass cannot run beside the forward."""

    def loss(x, w, b, down):
        return jnp.square((x + hidden(x, w, b) @ down).astype(F32)).mean()

    return jax.grad(loss, (0, 1, 2, 3))


def expressions(report):
    return [fusion["expression"] for fusion in report["fusions"]]


@pytest.mark.parametrize("name", MLPS)
def test_an_mlps_gradient_meets_the_contract(name):
    w, down = normal(1, 2, 72, 136, scale=0.1), normal(3, 136, 72, scale=0.1)
    assert not check(step(MLPS[name][0]), normal(0, 2, 70, 72), w, normal(2, 136), down)["skipped"]


@pytest.mark.parametrize("name", MLPS)
def test_only_the_pre_activations_pass_to_the_backward_kernel(name):
    hidden, count = MLPS[name]
    args = spec(4, 2048, 1024), spec(2, 1024, 4096), spec(4096), spec(4096, 1024)
    fusions = xla_ws.inspect(step(hidden), *args).to_dict()["fusions"]
    forward, backward = (x for x in fusions if re.search("tanh|sigmoid", x["expression"]))

    def width(arrays):
        shapes = (re.fullmatch(r"bf16\[4,2048,([\d,]+)\]", x) for x in arrays)
        sizes = (jnp.prod(jnp.array([int(n) for n in x[1].split(",")])) for x in shapes if x)
        return sum(size // 4096 for size in sizes)

    assert (width(forward["outputs"]), width(backward["inputs"])) == (count + 1, count)
    assert width(backward["outputs"]) == count
    assert ("sum(" in backward["expression"]) == (name == "gelu")


@pytest.mark.parametrize("axes", [(0, 1), (1,), (2,), (1, 2), (0, 1, 2)])
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_sum_is_taken_in_the_epilogue(axes, is_stored):
    def fn(x, w):
        y = jnp.exp((x @ w).astype(F32))
        return y.sum(axes), y if is_stored else None

    (expression,) = expressions(check(fn, normal(0, 3, 70, 40), normal(1, 40, 300, scale=0.1)))
    assert "sum(" in expression


def test_a_sum_runs_on_under_the_next_tile():
    fn = lambda x, w: (y := jnp.tanh(x @ w), y.astype(F32).sum(0))
    (fusion,) = check(fn, normal(0, 2300, 256), normal(1, 256, 2100, scale=0.1))["fusions"]
    assert fusion["parameters"]["deferred"] and fusion["launch"]["grid"] == 102  # For 306 tiles.


def test_a_sum_that_comes_back_is_no_part_of_the_epilogue():
    fn = lambda x, w: (y := jnp.tanh(x @ w)) - y.mean(-1, keepdims=True)
    (expression,) = expressions(check(fn, normal(0, 70, 40), normal(1, 40, 72), kinds="matmul"))
    assert "sum(" not in expression


@pytest.mark.parametrize("warp_specialize", [True, False])
def test_dots_that_are_added_share_an_accumulator(warp_specialize):
    depths = 200, 64, 40
    xs = [normal(k, 2, 70, k) for k in depths]
    ws = [normal(k + 1, k, 300, scale=0.1) for k in depths]
    fn = lambda xs, ws, r: gelu(xs[0] @ ws[0] + r + xs[1] @ ws[1] + xs[2] @ ws[2])
    args = xs, ws, normal(0, 2, 70, 300)
    (fusion,) = check(fn, *args, warp_specialize=warp_specialize)["fusions"]
    assert fusion["sizes"]["k"] == sum(depths)
    (fused,) = xla_ws.inspect(fn, *args, force=True).fusions
    assert "acc1" not in fused.bound.kernel.source


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w, y, u: (a := x @ w, a + y @ u),
        lambda x, w, y, u: x @ w + (x @ w)[:, :40] @ u,
        lambda x, w, y, u: x @ w + y @ u.reshape(72, 40).T,
        lambda x, w, y, u: jnp.floor(x @ w + y @ u),
    ],
)
def test_a_sum_whose_terms_cannot_share_one_is_right(fn):
    args = normal(0, 70, 200), normal(1, 200, 72, scale=0.1), normal(2, 70, 40), normal(3, 40, 72)
    assert len(check(fn, *args)["fusions"]) == 2


def rotate_half(x, positions):
    angle = positions[:, None, None] * jnp.tile(1e4 ** -jnp.linspace(0, 1, x.shape[-1] // 2), 2)
    a, b = jnp.split(x, 2, -1)
    return (x * jnp.cos(angle) + jnp.concatenate([-b, a], -1) * jnp.sin(angle)).astype(x.dtype)


@pytest.mark.parametrize("rotary", [rope, rotate_half])
def test_a_rotary_embedding_is_stored_in_place(rotary):
    fn = lambda x, w: rotary((x @ w).reshape(2, 128, 3, 128), jnp.arange(128)).swapaxes(1, 2)
    (fusion,) = check(fn, normal(0, 2, 128, 40), normal(1, 40, 384))["fusions"]
    assert (fusion["outputs"], fusion["packed"]) == (["bf16[2,3,128,128]"], [])


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("width", [72, 50])
def test_parts_of_any_size_are_joined_along_any_axis(axis, width):
    def fn(x, w):
        y = x @ w
        return jnp.concatenate([jnp.sin(y), y * y, gelu(y)], axis) @ jnp.ones(
            (width * 3**axis, 8), x.dtype
        )

    assert "stack" in expressions(check(fn, normal(0, 70, 40), normal(1, 40, width)))[0]


def test_four_parts_that_a_transpose_spreads_unevenly_are_right():
    def fn(x, w):
        a, b, c, d = jnp.split(x @ w, 4, -1)
        return jnp.concatenate([a * b, a + b, c * d, c + d], -1).reshape(48, 2, -1).swapaxes(0, 1)

    assert check(fn, normal(0, 48, 40), normal(1, 40, 256))["fusions"]


def test_xlas_dots_read_the_copy_that_a_kernel_gets():
    def fn(x, scale, w, u):
        h = x * scale
        return gelu(h @ w), h.T @ u

    text = rewritten(fn, spec(8192, 1024), spec(1024), spec(1024, 4096), spec(8192, 512))
    (shared,) = re.findall(r"(%\w+) = stablehlo.optimization_barrier", text)
    assert re.search(rf"call @xla_ws_matmul\({shared},", text)
    assert f"stablehlo.transpose {shared}," in text
