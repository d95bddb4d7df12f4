"""Dots in fp8 and int8 meet the contract, however they are spelled and scaled."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_ws
from tests.quantized import programs
from tests.quantized.programs import E4M3, E5M2, I8, I32, drawn
from tests.support import meshes
from tests.support.harness import BF16, F16, F32, check, check_each, fused, kernel_of, normal, spec
from xla_ws.launch.cuda import compiler

E8M0 = jnp.float8_e8m0fnu
M, N, K = 136, 272, 320


def in_8_bits(report):
    """The expressions of the kernels whose first two inputs are in 8 bits."""
    names = "f8E4M3FN", "f8E5M2", "i8"
    return [
        x["expression"]
        for x in report["fusions"]
        if sum(array.startswith(names) for array in x["inputs"]) >= 2
    ]


def check_in_8_bits(fn, *args, count=1, **options):
    report = check(fn, *args, cap=np.inf, **options)
    assert len(in_8_bits(report)) == count, report["skipped"]
    return in_8_bits(report)


@pytest.mark.parametrize("linear", [programs.scaled_after, programs.scaled_before])
@pytest.mark.parametrize("types", [(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2), (I8, I8)], ids=str)
@pytest.mark.parametrize("axes", [(None, None), (1, 0)], ids=["by tensor", "by row and column"])
def test_types_spellings_and_scales(linear, types, axes):
    check_in_8_bits(
        linear, *drawn(0, (M, K), types[0], axes[0]), *drawn(1, (K, N), types[1], axes[1])
    )


@pytest.mark.parametrize("formula", ["mk,nk->mn", "km,kn->mn", "bmk,bkn->bnm", "mhd,hdn->mn"])
def test_layouts(formula):
    sizes = {"m": 72, "n": 48, "k": 200, "b": 2, "h": 3, "d": 48}
    shapes = ([sizes[x] for x in term] for term in formula.partition("-")[0].split(","))
    x, w = (drawn(n, shape, E4M3)[0] for n, shape in enumerate(shapes))
    check_in_8_bits(lambda x, w: jnp.einsum(formula, x, w, preferred_element_type=BF16), x, w)


@pytest.mark.parametrize("dtype", [E4M3, I8])
@pytest.mark.parametrize("linear", [programs.scaled_after, programs.scaled_before])
def test_a_gate_is_one_kernel(dtype, linear):
    args = (
        *drawn(0, (M, K), dtype, 1),
        *(x for n in (1, 2) for x in drawn(n, (K, N), dtype, 0, scale=0.1)),
    )
    (kernel,) = check_in_8_bits(functools.partial(programs.gate, linear), *args)
    assert kernel.count("@") == 2


@pytest.mark.parametrize(
    "dtype, block, columns",
    [(E4M3, 128, 128), (E4M3, 128, 1), (E5M2, 256, 64), (E4M3, 64, 128), (I8, 128, 128)],
)
def test_scales_by_blocks_of_the_sum(dtype, block, columns):
    sizes = jnp.logspace(-3, 3, 3)[:, None]
    x = programs.quantized(normal(0, M, 3, block, dtype=F32) * sizes, dtype, -1)
    w = programs.quantized(
        normal(1, 384 // columns, columns, 3, block, dtype=F32) / sizes, dtype, (1, 3)
    )
    (kernel,) = check_in_8_bits(programs.by_blocks, *x, *w)
    assert "scaled_dot" in kernel


def test_shorter_blocks_are_multiplied_in_16_bits():
    args = *drawn(0, (M, 4, 32), E4M3, -1), *drawn(1, (N, 1, 4, 32), E4M3, -1)
    assert not in_8_bits(check(lambda *xs: jnp.tanh(programs.by_blocks(*xs)), *args))


@pytest.mark.parametrize(
    "block, scale_type, count", [(128, E8M0, 1), (128, F32, 1), (384, E8M0, 1), (32, E8M0, 0)]
)
def test_lax_scaled_dot(block, scale_type, count):
    if scale_type == E8M0 and "triton_gemm=false" in os.environ.get("XLA_FLAGS", ""):
        pytest.skip("XLA compiles scales in e8m0 only with its own GEMMs")

    def layer(x, w, x_scale, w_scale):
        y = lax.scaled_dot(x, w, lhs_scale=x_scale, rhs_scale=w_scale, preferred_element_type=BF16)
        return jnp.tanh(y / 2**18)

    x, w = drawn(0, (M, 384), E4M3)[0], drawn(1, (384, N), E4M3)[0]
    shapes = (M, 384 // block), (384 // block, N)
    scales = (jnp.exp2(normal(n, *x, dtype=F32)).astype(scale_type) for n, x in enumerate(shapes))
    report = check(layer, x, w, *scales, cap=np.inf)
    assert (len(report["fusions"]), len(in_8_bits(report))) == (1, count)


@pytest.mark.parametrize("dtype, result", [(E4M3, BF16), (E4M3, F32), (I8, I32)])
def test_a_dot_for_each_block_becomes_one(dtype, result):
    def linear(x, x_scale, w, w_scale):
        parts = jnp.einsum("mbk,bkn->bmn", x, w, preferred_element_type=result)
        wide = F32 if result == F32 else BF16
        parts = parts.astype(wide) * x_scale.swapaxes(0, 1).astype(wide) * w_scale.astype(wide)
        return jnp.tanh(parts.sum(0).astype(BF16))

    args = *drawn(0, (M, 3, 128), dtype, -1), *drawn(1, (3, 128, N), dtype, 1, scale=0.05)
    (kernel,) = check_in_8_bits(linear, *args)
    assert "scaled_dot" in kernel and "tanh" in kernel


def test_a_huge_scale_beside_a_tiny_one():
    x, w = drawn(0, (M, K), E4M3, 1, scale=1e35), drawn(1, (K, N), E4M3, 0, scale=1e-33)
    check_in_8_bits(programs.scaled_before, *x, *w)


@pytest.mark.parametrize("dtype, columns", [(E4M3, 128), (E5M2, 128), (E4M3, 1)])
def test_the_product_of_two_blocks_scales_may_leave_the_range_of_f32(dtype, columns):
    x, x_scale = drawn(0, (72, 3, 128), dtype, -1)
    w, w_scale = drawn(1, (256 // columns, columns, 3, 128), dtype, (1, 3))
    without_the_first = x.at[:, 0].set(0)
    blocks = np.float32([[1e30], [1], [1e-30]])
    inputs = [
        (x, x_scale * 1e-19, w, w_scale * 1e-18),
        (x, x_scale * 1e18, w, w_scale * 1e18),
        (x, x_scale * blocks, w, w_scale / blocks),
        # A block of zeros may have any scale.
        (without_the_first, (x_scale * 1e-19).at[:, 0].set(1), w, w_scale * 1e-18),
        (without_the_first, x_scale.at[:, 0].set(1e25), w, w_scale.at[:, :, 0].set(1e25)),
    ]
    (kernel,) = in_8_bits(check_each(programs.by_blocks, inputs))
    assert "scaled_dot" in kernel


@pytest.mark.parametrize(
    "x_axes, w_axes",
    [(-1, None), (-1, (1, 2)), (None, -1), ((1, 2), -1)],
    ids=["w by tensor", "w by column", "x by tensor", "x by row"],
)
def test_a_huge_operand_by_blocks_beside_a_tiny_one_with_whole_scales(x_axes, w_axes):
    def layer(x, x_scale, w, w_scale):
        return programs.by_blocks(x, x_scale, w[None], w_scale[None])

    x, x_scale = drawn(0, (72, 3, 128), E4M3, x_axes)
    w, w_scale = drawn(1, (256, 3, 128), E4M3, w_axes)
    inputs = [(x, x_scale * a, w, w_scale * b) for a, b in [(1, 1), (1e36, 1e-33), (1e-33, 1e36)]]
    (kernel,) = in_8_bits(check_each(layer, inputs))
    assert "scaled_dot" in kernel
    binary = compiler.compile_kernel(kernel_of(layer, *inputs[0]).kernel)
    assert (binary.spilled_bytes, binary.hazard) == (0, None)


def test_a_sum_of_two_dots_with_many_blocks_of_tiny_scales():
    def layer(first, second):
        return programs.by_blocks(*first) + programs.by_blocks(*second)

    def operands(seed, blocks):
        sizes = jnp.logspace(-19, -17, blocks)[:, None]
        x = programs.quantized(normal(seed, 24, blocks, 64, dtype=F32) * sizes, E4M3, -1)
        return *x, *drawn(seed + 1, (1, 128, blocks, 64), E4M3, (1, 3), scale=1e-19)

    (kernel,) = in_8_bits(check(layer, operands(0, 35), operands(2, 35), kinds="matmul"))
    assert kernel.count("scaled_dot") == 2


def test_an_integer_sum_over_devices():
    x, w = drawn(0, (M, 512), I8)[0], drawn(1, (512, N), I8)[0]
    placed = meshes.placed(meshes.mesh(d=2), "-.d d", (x, w))
    result, report = fused(programs.product, *placed, simulate=True)
    assert in_8_bits(report)
    np.testing.assert_array_equal(result, np.asarray(x, np.int32) @ np.asarray(w))


def test_no_kernel_in_16_bits_replaces_a_dot_that_xla_runs_in_fp8():
    def layer(x, w, scale):
        x, w = (jnp.clip(y / scale, -448, 448).astype(E4M3).astype(BF16) * scale for y in (x, w))
        return jax.nn.gelu(x @ w)

    report = xla_ws.inspect(layer, spec(8192, 4096), spec(4096, 4096), spec()).to_dict()
    assert len(in_8_bits(report)) == len(report["fusions"])


@pytest.mark.parametrize(
    "scale, has_own_gemms, count",
    [(spec(), True, 0), (spec(1, dtype=F32), True, 1), (spec(1, dtype=F32), False, 0)],
)
def test_a_bare_dot_is_taken_if_xla_would_widen_it(scale, has_own_gemms, count, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", f"--xla_gpu_enable_triton_gemm={has_own_gemms}")

    def linear(x, w, scale):
        x, w = (y.astype(BF16) * scale.astype(BF16) for y in (x, w))
        return x @ w.T

    x = spec(4096, 4096, dtype=E4M3)
    assert len(in_8_bits(xla_ws.inspect(linear, x, x, scale).to_dict())) == count


@pytest.mark.parametrize("linear", [programs.scaled_after, programs.scaled_before])
def test_a_long_sum_of_one_sign_keeps_its_bits(linear):
    x, w = (drawn(n, shape, E4M3, mean=4) for n, shape in enumerate([(64, 32768), (32768, 32)]))
    check_in_8_bits(linear, *x, *w)


def test_integer_sums_are_exact():
    x, w = (
        np.random.default_rng(0).integers(100, 128, s, np.int8) for s in [(70, 4096), (4096, 40)]
    )
    result, report = fused(lambda x, w: programs.product(x, w) + programs.product(x[::-1], w), x, w)
    assert len(in_8_bits(report)) == 1
    np.testing.assert_array_equal(result, (x.astype(np.int64) + x[::-1]) @ w)


def test_a_nan_stays_in_its_row():
    (x, x_scale), w = drawn(0, (M, K), E4M3, 1), drawn(1, (K, N), E4M3, 0)
    check_in_8_bits(programs.scaled_before, x.at[3, 7].set(jnp.nan), x_scale, *w)


@pytest.mark.parametrize("dtype", [E4M3, I8])
@pytest.mark.parametrize("is_dequantized", [False, True])
def test_ragged_rows(dtype, is_dequantized):
    def layer(x, x_scale, w, w_scale, order, sizes):
        x, x_scale = x[order], x_scale[order]
        if is_dequantized:
            x, w = (
                (q * s).astype(BF16)
                for q, s in ((x.astype(F32), x_scale), (w.astype(F32), w_scale))
            )
            return jax.nn.gelu(lax.ragged_dot(x, w, sizes))
        y = lax.ragged_dot(x, w, sizes, preferred_element_type=I32 if dtype == I8 else F32)
        return jax.nn.gelu(y * x_scale * w_scale).astype(BF16)

    order, sizes = np.random.default_rng(0).integers(0, 90, 200), np.array([70, 0, 3, 120])
    x, w = drawn(0, (90, 256), dtype, 1), drawn(1, (4, 256, 80), dtype, scale=0.1)
    check_in_8_bits(layer, *x, w[0], w[1][0], order, sizes)


@pytest.mark.parametrize("dtype", [E4M3, I8])
@pytest.mark.parametrize("by_blocks", [False, True])
def test_each_expert_has_scales_of_its_own_and_a_row_with_no_group_needs_none(dtype, by_blocks):
    def layer(x, x_scale, w, w_scale, order, sizes):
        x, x_scale = (jnp.take(y, order, 0) for y in (x, x_scale))  # Past the end, that is NaN.
        x, w = ((q.astype(F32) * s).astype(BF16) for q, s in ((x, x_scale), (w, w_scale)))
        return jnp.cos(lax.ragged_dot(x.reshape(-1, 256), w.reshape(4, 256, 256), sizes))

    sizes, order = np.array([70, 0, 3, 120]), np.random.default_rng(0).integers(0, 90, 200)
    order[sizes.sum() :] = 90
    x = drawn(0, (90, 2, 128), dtype, 2 if by_blocks else (1, 2))
    factors = jnp.arange(1, 5).reshape(4, 1, 1, 1, 1) / 50
    w = normal(1, 4, 2, 128, 2, 128, dtype=F32) * factors
    w = programs.quantized(w, dtype, (2, 4) if by_blocks else (1, 2))
    (kernel,) = check_in_8_bits(layer, *x, *w, order, sizes)
    assert ("in_group" in kernel) != by_blocks  # Scales by blocks are inside the dot.


def test_a_gate_of_experts_with_scales_by_blocks_compiles_without_spills():
    def layer(x, x_scale, w, w_scale, sizes):
        x, w = ((q.astype(F32) * s).astype(BF16) for q, s in ((x, x_scale), (w, w_scale)))
        y = lax.ragged_dot(x.reshape(-1, 2048), w.reshape(8, 2048, -1), sizes)
        return programs.in_blocks(jax.nn.silu(y[:, :1024]) * y[:, 1024:], E4M3)

    x = spec(16384, 16, 128, dtype=E4M3), spec(16384, 16, 1, dtype=F32)
    w = spec(8, 16, 128, 16, 128, dtype=E4M3), spec(8, 16, 1, 16, 1, dtype=F32)
    bound = kernel_of(layer, *x, *w, spec(8, dtype=I32))
    assert bound.spec.is_8_bit and bound.spec.block
    binary = compiler.compile_kernel(bound.kernel)
    assert (binary.spilled_bytes, binary.hazard) == (0, None)


def test_f32_and_f16_results_of_dequantized_rows_keep_their_bits():
    x, w = drawn(0, (M, K), E4M3, 1), drawn(1, (K, N), E4M3, 0)
    for dtype in (F16, F32):

        def linear(x, x_scale, w, w_scale, dtype=dtype):
            x, w = (q.astype(dtype) * s.astype(dtype) for q, s in ((x, x_scale), (w, w_scale)))
            return jnp.tanh(x @ w)

        assert not in_8_bits(check(linear, *x, *w))


@pytest.mark.parametrize("dtype", [E4M3, I8])
def test_they_compile_without_spills(dtype):
    x, w = (jax.ShapeDtypeStruct((4096, 4096), dtype) for _ in range(2))
    scale = jax.ShapeDtypeStruct((4096, 1), F32)
    bound = kernel_of(lambda x, s, w: programs.scaled_after(x, s, w.T, s.T), x, scale, w)
    binary = compiler.compile_kernel(bound.kernel)
    assert (binary.spilled_bytes, binary.hazard) == (0, None)
