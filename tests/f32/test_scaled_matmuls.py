"""The mechanics of a matmul in scaled f16: its conversions, its fallback and its parameters."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_ws
from tests.f32.launches import recorded_launches
from tests.support import meshes
from tests.support.hard_data import dot_data
from tests.support.harness import BF16, F16, F32, compiled, kernel_of, spec, with_gradients
from tests.support.lines import LineJudge
from xla_ws.configs.keys.key import Key
from xla_ws.emitters.matmul.tiling import Counts, tiling_of
from xla_ws.emitters.scaled.conversion import EARLIER, MAGNITUDES, STEP, Step
from xla_ws.launch.scaled import function, passes
from xla_ws.targets.cards import DEFAULT_CARD

M, K, N = 136, 72, 200


def random(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]


class Program:
    """Compiled once, for the simulator, which shows what each launch did."""

    def __init__(self, fn, *args, **options):
        self._executable, self.report = compiled(fn, *args, simulate=True, **options)
        self._judge = LineJudge(fn, *args)
        assert not self.report["skipped"]

    def run(self, *args):
        with recorded_launches() as launches:
            result = jax.block_until_ready(self._executable(*args))
        self._judge.check(result, args)
        return launches


def check_both_forms(fn, x, *others, **options):
    """Once as it is, and once with the upper half of the first argument out of f16's range."""
    program = Program(fn, x, *others, **options)
    assert all(fusion["scaled_f16"] for fusion in program.report["fusions"] if fusion["dots"])
    assert not any(program.run(x, *others).fell_back)
    hard = np.array(x)
    hard[: (len(x) + 1) // 2] *= np.asarray(2.0**-60, x.dtype)
    assert any(program.run(hard, *others).fell_back)
    return program.report


def product_and_gradients(x, w, dy):
    y, pullback = jax.vjp(jnp.matmul, x, w)
    return y, pullback(dy)


@functools.cache
def product():
    return Program(product_and_gradients, *dot_data("normal", M, K, N))


def with_element(x, value):
    x = x.copy()
    x[-3, -5] = value
    return x


def with_rows_cleared(x, rows):
    x = x.copy()
    x[rows] = 0
    return x


PADDING = slice(100, None)
ORDINARY = {
    "normal": lambda x, w, dy: (x, w, dy),
    "zero rows": lambda x, w, dy: (with_rows_cleared(x, [3, 70]), w, dy),
    "padding": lambda x, w, dy: (with_rows_cleared(x, PADDING), w, with_rows_cleared(dy, PADDING)),
    "one-hot rows": lambda x, w, dy: (np.eye(K, dtype=F32)[np.arange(M) % K], w, dy),
    "zero weights": lambda x, w, dy: (x, 0 * w, dy),
    "after a ReLU": lambda x, w, dy: (np.maximum(x, 0), w, dy),
    "lines of one sign": lambda x, w, dy: (abs(x), np.where(np.arange(N) % 2, w, abs(w)), dy),
    "an outlier of 1e4": lambda x, w, dy: (with_element(x, 1e4), w, dy),
    "an outlier of 1e4 in the gradient": lambda x, w, dy: (x, w, with_element(dy, 1e4)),
    "gradients of 1e-20": lambda x, w, dy: (x, w, dy * np.float32(1e-20)),
}


@pytest.mark.parametrize("case", ORDINARY)
def test_ordinary_data_stays_in_f16(case):
    launches = product().run(*ORDINARY[case](*dot_data("normal", M, K, N)))
    assert launches.fell_back == [False] * 3


@pytest.mark.parametrize(
    "case", ["rows", "columns", "opposed channels", "one tiny row", "an outlier", "blocks"]
)
def test_hard_data_falls_back(case):
    assert any(product().run(*dot_data(case, M, K, N)).fell_back)


@pytest.mark.parametrize("line", ["row", "column"])
def test_only_the_tiles_of_a_tiny_line_fall_back(line):
    x, w = random((2, 264, K), (2, K, 520))
    (x[1, 200] if line == "row" else w[1, :, 300])[:] *= 1e-12
    program = Program(lambda x, w: (y := x @ w, abs(y).sum(-1)), x, w)
    (flags,) = program.run(x, w).flags
    first_matrix, second_matrix = flags.reshape(2, -1)
    assert not first_matrix.any()
    assert 0 < second_matrix.mean() <= 0.5


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_falls_back_in_the_dots_that_read_it(value):
    x, w, dy = dot_data("normal", M, K, N)
    assert sorted(product().run(with_element(x, value), w, dy).fell_back) == [False, True, True]


def converted_again(launches):
    """For each operand, whether the last step chose another unit than the guess."""
    last = (x for x in launches.conversions if x[STEP].view(np.int32) == Step.SETTLE)
    return [bool(x[EARLIER].view(F32)[0] != x[MAGNITUDES].view(F32)[0]) for x in last]


def test_a_bad_guess_is_converted_again():
    """The operand has two tiles for each CTA, of which the sample takes one."""
    x, w = random((2 * DEFAULT_CARD.sms * 128, 64), (64, 8))
    assert x.size >= function._WORTH_SAMPLING
    w *= 2**13  # A small operand is not sampled, and its guess is a unit of one.
    program = Program(jnp.matmul, x, w)
    assert not any(converted_again(program.run(x, w)))
    x[130, 5] = 1e4
    launches = program.run(x, w)
    assert sum(converted_again(launches)) == 1 and launches.fell_back == [False]


SHAPES = {
    "odd": (jnp.matmul, (67, 45), (45, 131)),
    "unaligned rows": (jnp.matmul, (70, 36), (36, 100)),
    "tiny": (jnp.matmul, (2, 15), (15, 5)),
    "two terms": (jnp.matmul, (29, 2), (2, 29)),
    "two columns of a prime length": (jnp.matmul, (70, 131), (131, 2)),
    "two columns": (jnp.matmul, (70, 40), (40, 2)),
    "batched": (jnp.matmul, (3, 70, 40), (3, 40, 24)),
    "one weight for a batch": (jnp.matmul, (3, 70, 40), (40, 24)),
    "transposed": (lambda x, w: w.T @ x.T, (70, 40), (40, 24)),
    "heads": (functools.partial(jnp.einsum, "bshd,hdf->bsf"), (2, 20, 3, 16), (3, 16, 24)),
    "sliced": (lambda x, w: x[3:, 8:40] @ w[:32, 5:], (70, 48), (40, 40)),
    "strided": (lambda x, w: x[:, ::2] @ w, (70, 48), (24, 40)),
    "with itself": (lambda x: x @ x.T, (70, 48)),
}


@pytest.mark.parametrize("name", SHAPES)
def test_shapes(name):
    fn, *shapes = SHAPES[name]
    check_both_forms(fn, *random(*shapes))


@pytest.mark.parametrize("shape", [(1001, 1001), (50257, 770), (3, 333, 1004), (4100, 4100)])
def test_the_conversion_of_an_odd_array_fills_its_tiles(shape):
    kernel = kernel_of(jnp.matmul, spec(*shape, dtype=F32), spec(shape[-1], 64, dtype=F32)).spec
    conversion = passes.conversion(kernel, passes.prologue_of(kernel, 0))
    p = passes.parameters(conversion, DEFAULT_CARD)
    tiles = Counts.of(tiling_of(conversion), p).tiles
    assert tiles * p.tile_m * p.tile_n < 1.25 * conversion.size


EPILOGUES = {
    "a sum of each row": lambda x, w, r: jnp.square(x @ w).sum(1),
    "a sum of each column": lambda x, w, r: (x @ w * r).sum(0),
    "tiles and a sum": lambda x, w, r: (y := x @ w * r, y.sum(0), y.astype(BF16)),
    "a residual": lambda x, w, r: r + jnp.tanh(x @ w),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues(name):
    check_both_forms(EPILOGUES[name], *random((M, K), (K, N), (M, N)))


def key_of(fn, *args, **options):
    (fused,) = xla_ws.inspect(fn, *args, force=True, **options).fusions
    return Key.of(fused.choice.fusion, DEFAULT_CARD)


def with_entry(path, key, **fields):
    path.write_text(json.dumps({"version": 2, **key.to_dict(), **fields}) + "\n")
    return {"configs": path, "target": "h100"}


def swish(x, w):
    return jax.nn.silu(x @ w)


def row_sums(x, w):
    return jnp.square(x @ w).sum(1)


@pytest.mark.parametrize("fn", [swish, row_sums], ids=lambda fn: fn.__name__)
@pytest.mark.parametrize(
    ("parameters", "sizes"),
    [
        ({"split_k": 4}, (70, 1024, 40)),
        ({"tile_m": 64, "tile_n": 64, "piece": 32, "deferred": 32}, (64 * 45, 128, 64 * 3)),
        ({"tile_n": 256, "piece": 16}, (M, K, 300)),
        ({"warp_specialize": False}, (M, K, N)),
        ({"tile_k": 128, "stages": 2}, (M, 256, N)),
        ({"tile_k": 16, "stages": 8, "tile_m": 128, "tile_n": 256}, (M, K, 300)),
    ],
    ids=str,
)
def test_an_entry_steers_both_forms(tmp_path, fn, parameters, sizes):
    m, k, n = sizes
    args = random((m, k), (k, n))
    options = with_entry(tmp_path / "configs.jsonl", key_of(fn, *args), parameters=parameters)
    (fusion,) = check_both_forms(fn, *args, **options)["fusions"]
    assert parameters.items() <= fusion["parameters"].items()


@pytest.mark.parametrize("is_narrowed", [False, True])
@pytest.mark.parametrize("fn", [swish, jnp.matmul], ids=lambda fn: fn.__name__)
def test_an_entry_is_for_one_arithmetic(tmp_path, fn, is_narrowed):
    args = random((M, K), (K, N))
    key = key_of(fn, *args, narrow_float32=is_narrowed)
    options = with_entry(tmp_path / "configs.jsonl", key, parameters={"stages": 2})
    for narrows in (False, True):
        report = xla_ws.inspect(fn, *args, force=True, narrow_float32=narrows, **options)
        assert (report.fusions[0].choice.origin != "cost model") == (narrows == is_narrowed)


def layer_norm(h, gain):
    centred = h - h.mean(-1, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5) * gain


PROLOGUES = {
    "gelu": (lambda h, g: jax.nn.gelu(h), (M, K)),
    "layer norm": (layer_norm, (K,)),
    "a repeated row": (lambda h, g: jnp.tanh(jnp.broadcast_to(g, h.shape)) * h[:, :1], (K,)),
    "gate": (lambda h, g: jax.nn.silu(h) * g, (M, K)),
}


@pytest.mark.parametrize("name", PROLOGUES)
def test_prologues(name):
    prologue, shape = PROLOGUES[name]

    def fn(h, g, w):
        return prologue(h, g) @ w

    args = random((M, K), shape, (K, N))
    assert len(kernel_of(fn, *args, kinds="matmul").spec.prologues) == 1
    check_both_forms(fn, *args)


def mlp(x, up, down):
    return jax.nn.gelu(x @ up) @ down


def test_an_activation_is_not_written_beside_what_its_gradient_keeps():
    x, up, down = random((M, K), (K, N), (N, K))
    report = xla_ws.inspect(with_gradients(mlp), x, up, down, force=True).to_dict()
    assert report["fusions"][0]["expression"] == "y0 = x0 @ x1"
    assert len(report["fusions"]) == 6


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_weight_in_16_bits(dtype):
    x, w = random((M, K), (K, N))
    check_both_forms(swish, x, w.astype(dtype))


def test_an_activation_in_bf16():
    x, w = random((M, K), (K, N))
    check_both_forms(swish, x.astype(BF16), w)


def test_master_weights_that_are_cast_run_as_plain_bf16():
    def step(x, w):
        return swish(x.astype(BF16), w.astype(BF16))

    report = xla_ws.inspect(with_gradients(step, 2), *random((M, K), (K, N)), force=True)
    assert [fused.bound.spec.operand_type for fused in report.fusions] == [BF16] * 3
    assert not any(fused.bound.spec.converted_inputs for fused in report.fusions)


@pytest.mark.parametrize("narrows", [False, True])
def test_tf32_by_name_is_never_narrowed(narrows):
    """JAX lowers the algorithm only for a GPU, so that is held to the kernel of "high"."""
    high, named = (functools.partial(lax.dot, precision=x) for x in ("high", "TF32_TF32_F32"))
    args = random((M, K), (K, N))
    check_both_forms(high, *args, narrow_float32=narrows)
    assert kernel_of(named, *args, narrow_float32=narrows).spec == kernel_of(high, *args).spec


def scanned(x, w, wrap=lambda layer: layer):
    return lax.scan(wrap(lambda x, w: (jnp.tanh(x @ w), None)), x, w)[0]


REGIONS = {
    "scan": scanned,
    "checkpoint": lambda x, w: jax.checkpoint(mlp)(x, *w),
    "checkpoint in a scan": functools.partial(scanned, wrap=jax.checkpoint),
}


@pytest.mark.parametrize("name", REGIONS)
def test_regions(name):
    x, w = random((70, 40), (2, 40, 40))
    check_both_forms(with_gradients(REGIONS[name], 2), x, w * np.float32(0.15))


@pytest.mark.parametrize(("scale", "share"), [(1, 0), (1e-15, 0.5)])
def test_each_device_falls_back_for_itself(scale, share):
    x, w = random((M, K), (K, N))
    x[3] *= scale
    over = meshes.mesh(d=2, m=2)
    _, program, _ = meshes.compiled(over, "d -.m", swish, x, w)
    with recorded_launches() as launches:
        result = jax.block_until_ready(program(*meshes.placed(over, "d -.m", (x, w))))
    assert np.mean(launches.fell_back) == share
    LineJudge(swish, x, w).check(result, (x, w))


def test_an_mlps_gradient_over_a_mesh():
    x, up, down = random((M, K), (K, N), (N, K))
    args, over = (x, up * np.float32(0.1), down * np.float32(0.1)), meshes.mesh(d=2, m=2)
    report, ours, plain = meshes.compiled(over, "d -.m m", with_gradients(mlp), *args)
    assert len(report["fusions"]) == 6 and not meshes.moved(ours) - meshes.moved(plain)
    result = ours(*meshes.placed(over, "d -.m m", args))
    LineJudge(with_gradients(mlp), *args).check(result, args)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_the_report_names_the_arithmetic_and_no_record(dtype):
    args = (x.astype(dtype) for x in random((M, K), (K, N)))
    report = xla_ws.inspect(swish, *args, force=True)
    assert ("scaled f16, with a fallback" in report.details()) == (dtype == F32)
    assert "packed by XLA" not in report.details()
