"""Matmuls of a few rows: their weights' formats, and all that goes into their one launch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_ws
from tests.generation.formats import FORMATS
from tests.support.harness import BF16, F16, F32, check, check_lines, fused, normal, spec
from xla_ws.launch.cuda import compiler

KIND = "skinny_matmul"


def weights(seed, k, n, dtype=BF16):
    return normal(seed, k, n, scale=k**-0.5, dtype=dtype)


def rms_norm(x, gain):
    y = x.astype(F32)
    return (y * lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * gain


def layer_norm(x, gain):
    y = x.astype(F32)
    centred = y - y.mean(-1, keepdims=True)
    return (centred * lax.rsqrt(y.var(-1, keepdims=True) + 1e-5) * gain + 0.5).astype(x.dtype)


def only_fusion(fn, *args, checked=check, **options):
    report = checked(fn, *args, **options)
    (fusion,) = report["fusions"]
    assert (fusion["kind"], report["skipped"]) == (KIND, [])
    return fusion


def quantized(name, seed, k, n):
    restore, arrays = FORMATS[name](np.asarray(weights(seed, k, n, F32)))
    return restore, list(map(jnp.asarray, arrays))


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 520, 200), (5, 256, 328), (40, 392, 256)])
def test_a_split_sum_keeps_its_epilogue(m, k, n, dtype):
    fn = lambda x, w, b, r: r + jax.nn.gelu(x @ w + b)
    args = normal(0, m, k), weights(1, k, n), normal(2, n), normal(3, m, n)
    fusion = only_fusion(fn, *(x.astype(dtype) for x in args))
    assert fusion["packed"] == []


def test_a_long_sum_is_split_with_the_same_bits_every_time():
    fn, args = lambda x, w: jnp.tanh(x @ w.T), (normal(0, 3, 4096), weights(1, 4096, 136).T)
    assert only_fusion(fn, *args)["parameters"]["split_k"] > 1
    np.testing.assert_array_equal(fused(fn, *args)[0], fused(fn, *args)[0])


@pytest.mark.parametrize("name", FORMATS)
def test_weights_are_read_as_they_are_stored(name):
    restore, arrays = quantized(name, 1, 384, 320)
    fn = lambda x, *arrays: jax.nn.relu(x @ restore(*arrays))
    fusion = only_fusion(fn, normal(0, 5, 384), *arrays)
    assert "bf16[384,320]" not in fusion["inputs"] and "bf16[320,384]" not in fusion["inputs"]
    largest = max(arrays, key=lambda x: x.size)
    assert (
        max(np.prod(x.shape) for x in fusion_inputs(fn, normal(0, 5, 384), *arrays)) == largest.size
    )


def fusion_inputs(fn, *args):
    return xla_ws.inspect(fn, *args, force=True, strict=True).fusions[0].bound.spec.inputs


@pytest.mark.parametrize(
    "name, rows",
    [
        ("int8 by channel", 1),
        ("int8 by channel", 128),
        ("int4 by group", 16),
        ("int4 transposed by small groups", 1),
        ("gptq", 16),
        ("gptq", 128),
    ],
)
def test_a_quantized_gate_fuses_by_default_and_compiles_without_spills(name, rows):
    restore, arrays = quantized(name, 1, 2048, 2048)
    fn = lambda x, g, w, u: (
        jax.nn.silu(rms_norm(x, g) @ restore(*w)) * (rms_norm(x, g) @ restore(*u))
    )
    args = spec(rows, 2048), spec(2048), arrays, arrays
    report = xla_ws.inspect(fn, *args, strict=True, force=rows > 16, kinds=KIND)
    for fusion in report.fusions:
        binary = compiler.compile_kernel(fusion.bound.kernel)
        assert (fusion.bound.spec.kind, binary.spilled_bytes, binary.warnings) == (KIND, 0, [])
        assert binary.hazard is None and binary.shared_memory <= fusion.bound.kernel.shared_memory
    assert report.fusions and not report.skipped


def test_a_scale_after_the_dot_and_heads_outside_the_sum():
    """As qwix writes a projection, with the weights on the left."""
    q = jnp.asarray(np.random.default_rng(0).integers(-127, 128, (3, 256, 96)), jnp.int8)

    def fn(x, q, s):
        y = lax.dot_general(q.astype(BF16), x, (([1], [2]), ([], []))) * s[:, :, None, None]
        return y.transpose(2, 3, 0, 1)

    fusion = only_fusion(fn, normal(1, 4, 1, 256), q, normal(2, 3, 96, scale=1e-3))
    assert "i8[3,256,96]" in fusion["inputs"]


def test_a_sum_over_heads_in_any_order():
    fn = lambda o, w, x: x + lax.dot_general(o, w, (([2, 1], [1, 0]), ([], [])))
    only_fusion(fn, normal(0, 2, 4, 96), normal(1, 4, 96, 256, scale=0.05), normal(2, 2, 256))


@pytest.mark.parametrize("norm", [rms_norm, layer_norm])
@pytest.mark.parametrize("rows", [1, 12])
def test_a_norm_and_a_gate_are_one_launch(norm, rows):
    def fn(x, gain, w, u):
        y = norm(x, gain)
        return jax.nn.silu(y @ w) * (y @ u)

    x = normal(0, rows, 1, 328, mean=3).at[:, :, 7].mul(300)
    fusion = only_fusion(fn, x, normal(1, 328, mean=1), weights(2, 328, 200), weights(3, 328, 200))
    assert "rsqrt" in fusion["expression"]


def test_a_norm_that_xla_needs_too_is_loaded():
    fn = lambda x, gain, w: (y := rms_norm(x, gain), jnp.tanh(y @ w))
    fusion = only_fusion(fn, normal(0, 2, 256), normal(1, 256), weights(2, 256, 256), kinds=KIND)
    assert "rsqrt" not in fusion["expression"]


@pytest.mark.parametrize("part", [np.s_[:256], np.s_[256:], np.s_[::2]], ids=str)
def test_a_norm_is_of_the_whole_row_although_the_dot_reads_a_part(part):
    fn = lambda x, gain, w: jnp.tanh(rms_norm(x, gain)[:, part] @ w)
    x = (
        normal(0, 3, 512)
        * jnp.tile(jnp.array([1, 4], BF16), 256)
        * jnp.linspace(1, 9, 512, dtype=BF16)
    )
    only_fusion(fn, x, normal(1, 512, mean=1), weights(2, 256, 256))


def test_activations_that_the_program_rounds_to_levels_are_xlas():
    fn = lambda x, s, w: jnp.tanh((jnp.round(x / s) * s) @ w)
    args = normal(0, 2, 256), jnp.asarray(0.03, BF16), weights(2, 256, 256)
    assert "round" not in only_fusion(fn, *args)["expression"]


GATES = {
    "halves": lambda y: jnp.split(y, 2, -1),
    "interleaved": lambda y: (y[:, ::2], y[:, 1::2]),
    "by heads": lambda y: jnp.split(y.reshape(len(y), -1, 80), 2, -1),
}


@pytest.mark.parametrize("stored", ["f32 cast", "int4 by group", "e5m2 transposed"])
@pytest.mark.parametrize("gate", GATES)
def test_a_gate_of_one_matrix(gate, stored):
    restore, arrays = quantized(stored, 1, 256, 640)

    def fn(x, *arrays):
        a, b = GATES[gate](x @ restore(*arrays))
        return jax.nn.silu(a) * b

    only_fusion(fn, normal(0, 3, 256), *arrays)


def by_halves(x, cos, sin):
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def by_rotation(x, cos, sin):
    a, b = jnp.split(x, 2, -1)
    cos, sin = (jnp.concatenate([y, y], -1).astype(x.dtype) for y in (cos, sin))
    return x * cos + jnp.concatenate([-b, a], -1) * sin


def by_pairs(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape).astype(x.dtype)


def at_one_position(cache, new, at):
    return lax.dynamic_update_slice_in_dim(cache, new, at[0], 1)


def at_each_rows_position(cache, new, at):
    return cache.at[jnp.arange(len(at)), at].set(new[:, 0])


def under_vmap(cache, new, at):
    return jax.vmap(lambda c, x, n: lax.dynamic_update_slice_in_dim(c, x, n, 0))(cache, new, at)


def projections(rope, write, head):
    def fn(x, gain, ws, caches, at):
        y = rms_norm(x, gain)
        parts = (
            [y @ w for w in ws] if len(ws) > 1 else jnp.split(y @ ws[0], [6 * head, 8 * head], -1)
        )
        q, k, v = (part.reshape(len(x), 1, -1, head) for part in parts)
        angle = at[:, None, None, None] * 100.0 ** -jnp.linspace(0, 1, head // 2)
        cos, sin = lax.optimization_barrier((jnp.cos(angle), jnp.sin(angle)))
        new = rope(k, cos, sin), v
        return rope(q, cos, sin), [write(*pair, at) for pair in zip(caches, new, strict=True)]

    return fn


@pytest.mark.parametrize(
    ("rope", "write", "head", "is_packed"),
    [
        (by_halves, at_one_position, 64, False),
        (by_halves, under_vmap, 80, True),
        (by_rotation, at_each_rows_position, 128, False),
        (by_pairs, at_each_rows_position, 64, True),
    ],
)
@pytest.mark.parametrize("at", [(5, 0, 8), (9, -1, -20)], ids=["inside", "outside"])
def test_projections_rotary_embeddings_and_cache_writes_are_one_launch(
    rope, write, head, is_packed, at
):
    widths = [10 * head] if is_packed else [6 * head, 2 * head, 2 * head]
    ws = [weights(n, 512, width) for n, width in enumerate(widths)]
    caches = [normal(n, 3, 9, 2, head) for n in (5, 6)]
    args = normal(7, 3, 1, 512), normal(8, 512, mean=1), ws, caches, jnp.array(at)
    fusion = only_fusion(projections(rope, write, head), *args)
    assert fusion["outputs"].count(f"bf16[3,9,2,{head}]") == 2


@pytest.mark.parametrize("join", [jnp.stack, jnp.concatenate])
def test_keys_and_values_go_to_their_own_slots_of_one_pool(join):
    fn = lambda x, k, v, pool, slots: pool.at[slots].set(join([x @ k, x @ v]))
    slots = join([jnp.array([5, 40, 0]), jnp.array([-2, 9, 3])])
    args = normal(0, 3, 256), weights(1, 256, 256), weights(2, 256, 256), normal(3, 16, 256), slots
    assert only_fusion(fn, *args)["outputs"] == ["bf16[16,256]"]


def test_a_greedy_token_is_written_into_the_text():
    fn = lambda x, w, text, at: text.at[:, at].set((x @ w).argmax(-1))
    x, w = (jnp.round(normal(n, *shape)) for n, shape in enumerate([(4, 128), (128, 1024)]))
    args = x, w, jnp.full((4, 8), 7), jnp.int32(3)
    text, report = fused(fn, *args)
    assert [fusion["kind"] for fusion in report["fusions"]] == [KIND]
    np.testing.assert_array_equal(text, fn(*args))


def test_a_cache_that_is_still_read_is_left_for_xla_to_update():
    def fn(x, w, cache, at):
        new = jnp.tanh(x @ w)
        return lax.dynamic_update_slice(cache, new, (at, 0)), cache.sum()

    fusion = only_fusion(
        fn, normal(0, 1, 256), weights(1, 256, 256), normal(2, 9, 256), jnp.int32(3)
    )
    assert fusion["outputs"] == ["bf16[1,256]"]


@pytest.mark.parametrize("rows", [1, 9])
def test_greedy_sampling_stores_no_logits(rows):
    fn = lambda x, gain, table: (rms_norm(x, gain) @ table.T).argmax(-1)
    rng = np.random.default_rng(0)
    x, table = rng.choice([-1, 1], (rows, 128)), rng.integers(-1, 2, (1001, 128))
    table[[3, 700, 1000]] = x[0]  # The first of those that tie wins.
    args = jnp.asarray(x, BF16), jnp.ones(128, BF16), jnp.asarray(table, BF16)
    tokens, report = fused(fn, *args)
    assert report["fusions"][0]["outputs"] == [f"i32[{rows}]"]
    np.testing.assert_array_equal(tokens, (x @ table.T).argmax(-1))


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, 0.0])
def test_an_argmax_of_special_values_is_numpys(special):
    fn = lambda x, w, bias: (logits := x @ w + bias, logits.argmax(-1))
    bias = np.full((3, 600), -np.inf)
    bias[0, [77, 590]], bias[1, [5, 599]] = special, (-1.0, special)
    (logits, tokens), _ = fused(
        fn, jnp.zeros((3, 128), BF16), weights(0, 128, 600), jnp.asarray(bias, BF16)
    )
    np.testing.assert_array_equal(tokens, np.asarray(logits, np.float32).argmax(-1))


@pytest.mark.parametrize("name", ["int4 by group", "f32 cast"])
def test_a_scan_reads_each_layers_weights_in_the_stack(name):
    layers = [quantized(name, seed, 256, 256) for seed in range(3)]
    restore, stacks = layers[0][0], list(map(jnp.stack, zip(*(x for _, x in layers), strict=True)))
    fn = lambda x, stacks: lax.scan(lambda x, w: (x + x @ restore(*w), None), x, stacks)[0]
    fusion = only_fusion(fn, normal(0, 2, 256), stacks)
    assert any(x.startswith(("i4[3,", "f32[3,")) for x in fusion["inputs"])


@pytest.mark.parametrize("stored", [F32, BF16, jnp.int8])
def test_f32_has_its_range_in_every_row_and_column(stored):
    sizes = 10.0 ** np.linspace(-15, 15, 5)[:, None]
    x = jnp.asarray(abs(np.asarray(normal(0, 5, 2048, dtype=F32))) * sizes, F32)
    w = abs(normal(1, 2048, 128, scale=20, dtype=F32)).astype(stored)
    scale = jnp.asarray(10.0 ** np.linspace(-10, 10, 128), F32)
    only_fusion(
        lambda x, w, s: jax.nn.relu(x @ (w.astype(F32) * s)), x, w, scale, checked=check_lines
    )


def test_a_prologue_that_is_not_finite_past_the_edge_does_no_harm():
    fn = lambda x, g, q, s: jnp.tanh((x / g) @ (q.astype(BF16) / s))
    q = normal(2, 328, 208, scale=30).astype(jnp.int8)
    only_fusion(fn, normal(0, 3, 328), normal(1, 328, mean=9), q, normal(3, 328, 1, mean=99))


def test_one_rows_nan_stays_in_that_row():
    x = normal(0, 4, 512).at[2, 100].set(np.nan)
    fn = lambda x, g, w: jnp.tanh(rms_norm(x, g) @ w)
    only_fusion(fn, x, normal(1, 512), weights(2, 512, 256))


def test_more_rows_than_a_tile_and_more_blocks_than_sms():
    restore, arrays = quantized("int4 by group", 1, 1088, 1088)
    only_fusion(lambda x, *w: jax.nn.relu(x @ restore(*w)), normal(0, 270, 1088), *arrays)
    only_fusion(lambda x, w: jnp.tanh(x @ w), normal(0, 2, 128), weights(1, 128, 9000))


def test_without_warp_specialization():
    restore, arrays = quantized("int8 by channel", 1, 1024, 256)
    fn = lambda x, g, *w: jnp.tanh(rms_norm(x, g) @ restore(*w))
    only_fusion(fn, normal(0, 2, 1024), normal(1, 1024), *arrays, warp_specialize=False)


def test_weights_that_tma_cannot_address_are_not_copied_for_it():
    report = xla_ws.inspect(
        lambda x, w: jnp.tanh(x @ w), spec(1, 768), spec(768, 50257), strict=True
    )
    assert not report.fusions
