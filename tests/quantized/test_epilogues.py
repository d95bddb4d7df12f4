"""An epilogue quantizes as XLA does, and gives the scales and the transposes that go with that."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import xla_ws
from tests.fuzz.references import as_written
from tests.quantized import programs
from tests.quantized.programs import E4M3, E5M2, I8, drawn
from tests.support.harness import (
    BF16,
    F32,
    ON_GPU,
    assert_close,
    check,
    fused,
    kernel_of,
    normal,
    spec,
    with_gradients,
)
from tests.support.reference import exact
from xla_ws.launch.cuda import compiler


def operands(rows=136, columns=384):
    return normal(0, rows, 64), normal(1, 64, columns, scale=0.2)


def dequantized(fn):
    """Its results are compared with their scales applied. One flipped bit of a scale moves all."""

    def call(*args):
        elements, scale = jax.lax.optimization_barrier(fn(*args))
        return elements.astype(F32) * scale

    return call


@pytest.mark.parametrize("dtype", [E4M3, E5M2, I8])
@pytest.mark.parametrize("clips", [False, True])
def test_every_bf16_is_rounded_as_xla_rounds_it(dtype, clips):
    values = np.arange(2**16, dtype=np.uint16).view(BF16).reshape(256, 256)
    if not ON_GPU:  # Under the tests' flags, XLA on the CPU makes a zero of these two.
        values[abs(values) == 496] = 480

    def quantize(x, w, values):
        y, most = (x @ w).astype(F32) + values, programs.largest(dtype)
        return (jnp.clip(y, -most, most) if clips else y).astype(dtype)

    args = jnp.zeros((256, 16), BF16), jnp.zeros((16, 256), BF16), values
    result, report = fused(quantize, *args)
    assert [x["outputs"][0].partition("[")[0][:2] for x in report["fusions"]] in (["f8"], ["i8"])
    np.testing.assert_array_equal(result.astype(F32), jax.jit(quantize)(*args).astype(F32))


@pytest.mark.parametrize("dtype", [E4M3, E5M2, I8])
def test_delayed_scaling_gets_its_maximum_from_the_kernel(dtype):
    def layer(x, w, scale):
        return programs.delayed(jax.nn.gelu(x @ w), scale, dtype)

    scale = jnp.float32(3 / programs.largest(dtype))
    (fusion,) = check(layer, *operands(columns=200), scale, cap=np.inf)["fusions"]
    assert "amax" in fusion["expression"] and len(fusion["outputs"]) == 2


def test_a_nan_reaches_the_maximum():
    x, w = operands()
    (_, most), _ = fused(
        lambda x, w: programs.delayed(x @ w, jnp.float32(1), E4M3), x.at[5, 5].set(jnp.nan), w
    )
    assert np.isnan(most)


def test_a_maximum_with_a_gradient_stays_with_xla():
    report = check(with_gradients(lambda x, w: abs(jnp.tanh(x @ w)).max(1), 2), *operands())
    assert not [x for x in report["fusions"] if "amax" in x["expression"]]


@pytest.mark.parametrize("dtype, block", [(E4M3, 128), (E5M2, 32), (I8, 64)])
def test_a_block_gets_its_scale_in_the_kernel(dtype, block):
    def layer(x, w):
        return programs.in_blocks(jax.nn.silu(x @ w), dtype, block)

    (fusion,) = check(dequantized(layer), *operands(), cap=np.inf)["fusions"]
    assert "block_max" in fusion["expression"] and len(fusion["outputs"]) == 2


def test_a_scale_that_is_a_power_of_two_is_the_one_that_was_used():
    def layer(x, w):
        y = (x @ w).reshape(len(x), -1, 128)
        scale = 2 ** jnp.ceil(jnp.log2(abs(y).max(-1, keepdims=True) / 448))
        return (y / scale).astype(E4M3), scale

    (fusion,) = check(dequantized(layer), *operands(), cap=np.inf)["fusions"]
    assert "block_max" in fusion["expression"]


@pytest.mark.parametrize("dtype", [E4M3, I8])
def test_a_gate_by_blocks_feeds_the_next_dot_in_8_bits(dtype):
    def mlp(x, w, u, v):
        hidden = jax.nn.silu(programs.by_blocks(*x, *w)) * programs.by_blocks(*x, *u)
        return programs.by_blocks(*programs.in_blocks(hidden, dtype), *v)

    w, u, v = (drawn(n, (2, 128, 2, 128), dtype, (1, 3), scale=0.06) for n in (1, 2, 3))
    report = check(mlp, drawn(0, (72, 2, 128), dtype, -1), w, u, v, cap=np.inf)
    first, second = (x["expression"] for x in report["fusions"])
    assert (first.count("scaled_dot"), second.count("scaled_dot")) == (2, 1)
    assert "block_max" in first


@pytest.mark.parametrize("dtype", [E4M3, E5M2, I8])
def test_a_norm_quantizes_its_result(dtype):
    def layer(x, w, scale):
        y = (x @ w).astype(F32)
        normalized = y * jax.lax.rsqrt((y * y).mean(-1, keepdims=True))
        return programs.delayed(normalized, scale, dtype)[0], scale

    scale = jnp.float32(3 / programs.largest(dtype))
    report = check(dequantized(layer), *operands(), scale, cap=np.inf, kinds="rowwise")
    (fusion,) = report["fusions"]
    assert fusion["outputs"][0].startswith(("f8", "i8"))


def flax_mlp(dot):
    class Mlp(linen.Module):
        @linen.compact
        def __call__(self, x):
            for width in (256, 128):
                x = linen.gelu(linen.Dense(width, dtype=BF16, dot_general_cls=dot)(x))
            return x

    x = normal(0, 2, 72, 128)
    variables = Mlp().init(jax.random.key(0), x)
    return with_gradients(Mlp().apply, 2), variables, x


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dot", [linen.Fp8DirectDotGeneralOp, linen.Fp8DotGeneralOp])
def test_flax_trains_in_fp8(dot):
    fn, *args = flax_mlp(dot)
    result, report = fused(fn, *args, kinds="matmul")
    results = result, as_written(fn)(*args), exact(fn, *args)
    assert_close(*map(programs.with_maxima_joined, results), cap=np.inf)
    assert len(report["fusions"]) == 6
    assert all(sum(x.startswith("f8") for x in y["inputs"]) == 2 for y in report["fusions"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dot", [linen.Fp8DirectDotGeneralOp, linen.Fp8DotGeneralOp])
def test_the_kernel_that_quantizes_also_transposes(dot):
    fn, *args = flax_mlp(dot)
    first, *_ = xla_ws.inspect(fn, *args, force=True, kinds="matmul").to_dict()["fusions"]
    assert {"f8E4M3FN[2,72,256]", "f8E4M3FN[256,2,72]"} <= set(first["outputs"])


@pytest.mark.parametrize("axis, copies", [(None, 1), (0, 1), (1, 0)])
def test_a_dequantized_operand_is_transposed_if_its_scale_leaves_the_sum(axis, copies):
    def layer(x, w, scale, g, g_scale):
        y, _ = programs.delayed(jnp.tanh(x @ w), scale, I8)
        return (y.astype(F32) * scale).astype(BF16).T @ (g.astype(F32) * g_scale).astype(BF16)

    x, w = operands()
    _, scale = programs.quantized(jnp.tanh(x @ w), I8, axis)
    report = check(layer, x, w, scale, *drawn(2, (136, 80), I8), cap=np.inf)
    assert report["fusions"][0]["outputs"].count("i8[384,136]") == copies


@pytest.mark.parametrize("dtype", [E4M3, I8])
def test_a_quantizing_epilogue_compiles_without_spills(dtype):
    def layer(x, w):
        return programs.in_blocks(jax.nn.silu(x @ w), dtype)

    binary = compiler.compile_kernel(kernel_of(layer, spec(4096, 1024), spec(1024, 4096)).kernel)
    assert (binary.spilled_bytes, binary.hazard) == (0, None)
