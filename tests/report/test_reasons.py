"""Every reason has a row in the manual, says what is at fault, and advises only what works."""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import xla_ws
from tests.support.harness import BF16, F16, F32, spec
from xla_ws import inspection, options
from xla_ws.configs.keys.key import Key
from xla_ws.report import totals

ROOT = Path(__file__).parents[2]
ROWS = re.findall(r"^\| `([\w-]+)` \|.*\|(.*)\|$", (ROOT / "docs/reasons.md").read_text(), re.M)
REMEDIES = {name: remedy.strip() for name, remedy in ROWS}
I8, U8, I32 = jnp.int8, jnp.uint8, jnp.int32

X, W = spec(256, 128), spec(128, 512)
WIDE = spec(256, 128, dtype=F32), spec(128, 512, dtype=F32)
QKV = (spec(2, 256, 64),) * 3
FEW = spec(16, 4096)


def names_in_the_source():
    """The first argument of each call of a `Reason`, a `Refusal` or a subclass of that."""
    texts = (path.read_text() for path in (ROOT / "xla_ws").rglob("*.py"))
    trees = [ast.parse(text) for text in texts if "Refusal" in text or "Reason" in text]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    classes = (x for x in nodes if isinstance(x, ast.ClassDef))
    makers = {"Reason", "Refusal"}
    makers |= {x.name for x in classes if any("Refusal" in ast.unparse(b) for b in x.bases)}
    calls = (x for x in nodes if isinstance(x, ast.Call) and getattr(x.func, "id", "") in makers)
    return {call.args[0].value for call in calls if isinstance(call.args[0], ast.Constant)}


def test_the_manual_has_a_row_for_each_reason_and_no_other():
    assert sorted(name for name, _ in ROWS) == sorted(names_in_the_source())
    assert set(list(REMEDIES)[: len(totals.HARMLESS)]) == totals.HARMLESS


def report_of(fn, *args, **given):
    return xla_ws.inspect(fn, *args, **{"target": "h100", "strict": True, **given}).to_dict()


def forced(fn, *args, **given):
    return report_of(fn, *args, force=True, **given)


def reasons(report):
    """The text for each name, of the dots that are left and of the fusions that fall short."""
    entries = [*report["skipped"], *filter(None, (x["shortfall"] for x in report["fusions"]))]
    return {entry["reason_name"]: entry["reason"] for entry in entries}


def layer(x, w, **keywords):
    return jnp.tanh(lax.dot(x, w, **keywords))


def attend(q, k, v, between=lambda s: s):
    return jax.nn.softmax(between(q @ k.mT)).astype(v.dtype) @ v


def energy(*qkv):
    return jnp.square(attend(*qkv).astype(F32)).sum()


def logsumexp(logits):
    return jax.nn.logsumexp(logits.astype(F32), -1)


def gate(x, w, u):
    return jax.nn.silu(x @ w.astype(BF16)) * (x @ u.astype(BF16))


def on_mesh(array, *axes):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]).reshape(2, 2), ("d", "m"))
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, P(*axes)))


def constrained(x, *axes):
    return lax.with_sharding_constraint(x, on_mesh(x, *axes).sharding)


class Remedy(NamedTuple):
    name: str
    report: Callable[[bool], dict]
    """That of a program, given whether it follows the remedy."""


CASES = {}


def remedy(name):
    def register(report):
        CASES[report.__name__] = Remedy(name, report)
        return report

    return register


@remedy("no-gain")
def forcing(mended):
    return report_of(layer, spec(64, 65536), spec(65536, 64), force=mended)


@remedy("card-lacks-type")
def quantizing_to_int8(mended):
    dtype, result = (I8, I32) if mended else (jnp.float8_e4m3fn, F32)
    fn = lambda x, w: jnp.dot(x, w.T, preferred_element_type=result) * 0.5
    return forced(fn, *[spec(256, 128, dtype=dtype)] * 2, target="a100")


@remedy("input-copies")
def weights_in_16_bits(mended):
    weights = spec(4096, 14336, dtype=BF16 if mended else F32)
    return report_of(gate, spec(64, 4096), weights, weights, kinds="matmul")


@remedy("quantized-weights")
def linear_levels(mended):
    def fn(x, codes, table, scale):
        return x @ ((codes.astype(BF16) if mended else table[codes]) * scale)

    return report_of(fn, FEW, spec(4096, 4096, dtype=U8), spec(16), spec(4096))


@remedy("quantized-weights")
def rows_ordered_by_group(mended):
    def fn(x, levels, scales, g_idx):
        return x @ (levels.astype(BF16) * (jnp.repeat(scales, 128, 0) if mended else scales[g_idx]))

    return report_of(fn, FEW, spec(4096, 4096, dtype=I8), spec(32, 4096), spec(4096, dtype=I32))


@remedy("quantized-weights")
def larger_groups(mended):
    groups = 256 if mended else 1024
    fn = lambda x, levels, scales: x @ (levels.astype(BF16) * scales).reshape(4096, 4096)
    return report_of(fn, FEW, spec(groups, 4096 // groups, 4096, dtype=I8), spec(groups, 1, 4096))


@remedy("weight-layout")
def padded_weights(mended):
    return forced(layer, spec(1, 768), spec(768, 5008 if mended else 5001), kinds="skinny_matmul")


@remedy("element-type")
def a_cast_of_integers(mended):
    fn = lambda x, w: layer(x.astype(BF16), w.astype(BF16)) if mended else x @ w
    return forced(fn, spec(256, 128, dtype=I8), spec(128, 512, dtype=I8))


@remedy("mixed-halves")
def a_cast_of_one_half(mended):
    fn = lambda x, w: jnp.tanh(x @ (w.astype(BF16) if mended else w))
    return forced(fn, X, spec(128, 512, dtype=F16))


@remedy("highest-precision")
def the_default_precision(mended):
    return forced(functools.partial(layer, precision=None if mended else "highest"), *WIDE)


@remedy("scores-used-elsewhere")
def no_probabilities_returned(mended):
    def fn(q, k, v):
        p = jax.nn.softmax(q @ k.mT)
        return p @ v, None if mended else p

    return forced(fn, *QKV)


@remedy("scores-used-elsewhere")
def one_jit_around_both_passes(mended):
    """`vjp` gives what the first of the two programs of `grad(jit(f))` does."""
    return forced(jax.grad(energy) if mended else lambda *xs: jax.vjp(energy, *xs), *QKV)


@remedy("scores-used-elsewhere")
def a_checkpoint_in_the_loop(mended):
    def loss(q, ks, v):
        step = lambda q, k: (attend(q, k, v), None)
        y, _ = lax.scan(jax.checkpoint(step) if mended else step, q, ks, unroll=2)
        return jnp.square(y).sum()

    return forced(jax.grad(loss), QKV[0], spec(5, 2, 256, 64), QKV[0], kinds="attention")


@remedy("argmax-of-softmax")
def the_argmax_of_the_logits(mended):
    def sample(h, w):
        logits = (h @ w).astype(F32) / 0.7
        return jnp.argmax(logits if mended else jax.nn.softmax(logits), -1)

    return report_of(sample, spec(16, 1024), spec(1024, 32000))


@remedy("second-pass")
def a_maximum_under_stop_gradient(mended):
    def loss(x, w):
        z = (x @ w).astype(F32) * 0.3
        top = z.max(-1, keepdims=True)
        top = lax.stop_gradient(top) if mended else top
        return (jnp.log(jnp.exp(z - top).sum(-1, keepdims=True)) + top).sum()

    return forced(jax.value_and_grad(loss, (0, 1)), X, W)


@remedy("mixed-terms")
def a_term_in_16_bits(mended):
    def loss(x, u, b, w):
        term = (u @ b).astype(BF16 if mended else F32)
        return jax.nn.logsumexp((x @ w + term).astype(F32), -1).sum()

    adapter = spec(256, 16, dtype=F32), spec(16, 512, dtype=F32)
    return forced(
        jax.value_and_grad(loss, (0, 1, 2)), X, *adapter, W, kinds=["cross_entropy", "matmul"]
    )


@remedy("f16-range")
def attention_in_bf16(mended):
    def fn(q, k, v):
        e = jnp.exp((q @ k.mT).astype(F32))
        return (e / e.sum(-1, keepdims=True)).astype(v.dtype) @ v

    return forced(fn, *[spec(2, 256, 64, dtype=BF16 if mended else F16)] * 3)


@remedy("f64-scores")
def a_scalar_in_f32(mended):
    root = np.float32(8) if mended else np.sqrt(64)
    with jax.enable_x64(True):
        return forced(functools.partial(attend, between=lambda s: s / root), *QKV)


@remedy("unbounded-slope")
def a_temperature_on_the_operand(mended):
    fn = lambda x, w, t: logsumexp((x * t) @ w if mended else x @ w * t).mean()
    return forced(fn, *WIDE, spec(dtype=F32))


@remedy("shared-logsumexp")
def a_bias_in_f32(mended):
    fn = lambda x, w, b: logsumexp(x @ w + b)
    bias = spec(32000, dtype=F32 if mended else BF16)
    return report_of(fn, spec(4096, 512), spec(512, 32000), bias)


@remedy("recomputed-scores")
def scores_of_bf16(mended):
    def fn(x, w):
        return jnp.exp(lax.optimization_barrier(x) @ w - logsumexp(x @ w)[:, None])

    return forced(fn, *((X, W) if mended else WIDE))


@remedy("sharded-softmax")
def a_sharded_batch(mended):
    axes = ("m",) if mended else (None, "m")
    return forced(attend, QKV[0], *[on_mesh(QKV[0], *axes)] * 2)


@remedy("uneven-shards")
def a_padded_dimension(mended):
    fn = lambda x, w: jnp.tanh(constrained(x @ w, "d", "m"))
    return forced(fn, on_mesh(X, "d"), spec(128, 512 if mended else 511))


@remedy("xla-moves-shards")
def a_constrained_operand(mended):
    fn = lambda x, w: constrained(layer(x, constrained(w) if mended else w), "d")
    return forced(fn, on_mesh(X, "d"), on_mesh(W, "m"))


@remedy("sharded-ragged-dot")
def a_shard_map(mended):
    experts, specs = on_mesh(spec(4, 128, 512), None, None, "m"), (P(), P(None, None, "m"), P())
    mesh = experts.sharding.mesh
    mapped = jax.shard_map(lax.ragged_dot, mesh=mesh, in_specs=specs, out_specs=P(None, "m"))
    return forced(mapped if mended else lax.ragged_dot, X, experts, spec(4, dtype=I32))


@remedy("no-shardy")
def shardy(mended):
    if jax.__version_info__ >= (0, 12):
        pytest.skip("this JAX always uses Shardy")
    jax.config.update("jax_use_shardy_partitioner", mended)
    try:
        return forced(layer, on_mesh(X, "d"), W)
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


@remedy("xla-metadata")
def no_scheduling_group(mended):
    def fn(x, w):
        with contextlib.nullcontext() if mended else set_xla_metadata(_scheduling_group_id=0):
            return layer(x, w)

    return forced(fn, X, W)


@remedy("stored-config")
def no_entry(mended):
    args = spec(8192, 512), spec(512, 2048)
    (fused,) = xla_ws.inspect(layer, *args, target="h100").fusions
    entry = {"version": 2, **Key.of(fused.choice.fusion, fused.choice.card).to_dict(), "run": "xla"}
    (path := Path(f"configs_{mended}.jsonl")).write_text("" if mended else json.dumps(entry))
    return report_of(layer, *args, configs=path)


@remedy("kind-disabled")
def the_kind_added(mended):
    return forced(layer, X, W, kinds="matmul" if mended else "attention")


def test_each_remedy_in_the_manual_has_a_case():
    assert {case.name for case in CASES.values()} == {name for name, x in REMEDIES.items() if x}


@pytest.mark.parametrize("case", CASES)
def test_following_a_remedy_gives_the_fusion(case, tmp_path, monkeypatch):
    name, report = CASES[case]
    if "shard" in name and len(jax.devices("cpu")) < 4:
        pytest.skip("its mesh has four devices")
    monkeypatch.chdir(tmp_path)
    assert name in reasons(report(False))
    mended = report(True)
    assert mended["fusions"] and not reasons(mended)


@pytest.mark.parametrize(
    "case, words",
    [
        (
            linear_levels,
            r"ui8\[4096,4096\] .* the gather at .*test_reasons.py:\d+ from bf16\[16\]",
        ),
        (rows_ordered_by_group, r"i8\[4096,4096\] .* the gather .* from bf16\[32,4096\]"),
        (larger_groups, "a scale or a zero point serves under 16 weights"),
        (weights_in_16_bits, r"the operand bf16\[4096,14336\], made from f32\[4096,14336\]"),
        (no_probabilities_returned, "used elsewhere too, by the program's results$"),
        (one_jit_around_both_passes, r"write `jit\(grad\(f\)\)`\)$"),
        (a_checkpoint_in_the_loop, r"put it under `jax.checkpoint`\)$"),
        (a_maximum_under_stop_gradient, r"under `stop_gradient`\)$"),
        (forcing, r"\([\d.]+ µs for XLA and [\d.]+ µs for a kernel"),
    ],
)
def test_the_text_says_what_is_at_fault(case, words):
    assert re.search(words, reasons(case(False))[CASES[case.__name__].name])


@pytest.mark.parametrize(
    "fn, args, name",
    [
        (lambda x, w: lax.top_k(jax.nn.softmax((x @ w).astype(F32)), 2), (X, W), "plain-softmax"),
        (lambda x, w: jax.nn.softmax((x @ w).astype(F32) / 0.7).max(-1), (X, W), "plain-softmax"),
        (lambda x, w: jax.nn.softmax(x @ w / 0.7).max(), (X, W), "plain-softmax"),
        (
            lambda t, f: jnp.cos(jnp.einsum("bt,f->btf", t, f)),
            (WIDE[0], spec(64, dtype=F32)),
            "no-matrix",
        ),
        (lambda x, y: jnp.einsum("td,td->t", x, y), (X, X), "no-matrix"),
    ],
    ids=["router", "confidence", "confidence in 16 bits", "rotary angles", "row products"],
)
def test_what_has_no_loss_and_no_gradient_gets_no_advice(fn, args, name):
    ((found, text),) = reasons(report_of(fn, *args)).items()
    assert found == name
    assert not re.search("cross_entropy|grad|checkpoint|cast|cuBLAS", text)


@pytest.mark.parametrize("draw", [jax.random.normal, jax.random.uniform])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_weights_that_an_initializer_draws_are_not_called_quantized(draw, dtype):
    def init(key, x):
        w = draw(key, (4096, 4096), dtype)
        return w, x @ w

    report = report_of(init, jax.random.key(0, impl="rbg"), spec(16, 4096, dtype=dtype))
    assert "quantized" not in json.dumps(report)


def test_integers_that_save_no_memory_are_not_called_quantized():
    def init(bits, x):
        w = (bits >> 9 | 0x3F800000).view(F32) - 1
        return w, x @ w

    report = report_of(init, spec(4096, 4096, dtype=jnp.uint32), spec(16, 4096, dtype=F32))
    assert "quantized" not in json.dumps(report)


def against_its_base(loss):
    def fn(a, b, x, w):
        base = x @ w
        logits = (base + x @ a @ b * 2).astype(F32)
        return loss(jax.nn.log_softmax(logits), jax.nn.softmax(base.astype(F32))).mean()

    return jax.value_and_grad(fn, (0, 1)), (spec(128, 16), spec(16, 512), X, W)


def confidence(x, w):
    return jax.nn.softmax(x @ w / 0.7).max()


@pytest.mark.parametrize(
    "fn, args",
    [
        against_its_base(optax.losses.kl_divergence),
        against_its_base(lambda logs, p: -(p * logs).sum(-1)),
        (jax.grad(confidence), (X, W)),
        (lambda x, w: (logsumexp(x @ w / 0.7), confidence(x, w)), (X, W)),
    ],
    ids=["divergence", "cross-entropy", "confidence", "confidence beside a logsumexp"],
)
def test_a_second_pass_that_no_remedy_would_spare_gets_no_advice(fn, args):
    found = reasons(report_of(fn, *args))
    assert found.keys() - totals.HARMLESS == {"second-pass"}
    assert found["second-pass"].endswith("scaled, capped or biased")


def test_a_gain_within_the_margin_says_so_and_blames_no_scalar():
    fn = lambda x, w, t: jnp.tanh(x @ w * (t * t))
    shapes = ((spec(m, 512), spec(512, 1024), spec()) for m in (1024, 2048, 4096))
    texts = [reasons(report_of(fn, *args)).get("no-gain", "") for args in shapes]
    assert any("for a kernel, give or take" in text for text in texts)
    assert not any("copied" in text for text in texts)


@pytest.mark.parametrize(
    "dtype, name",
    [
        (jnp.float8_e4m3fnuz, "f8E4M3FNUZ"),
        (jnp.complex64, "complex<f32>"),
    ],
)
def test_a_type_that_no_kernel_handles_has_its_own_name(dtype, name):
    fn = lambda x, w: lax.dot(x, w, preferred_element_type=None if "complex" in name else F32)
    (dot,) = report_of(fn, spec(8, 16, dtype=dtype), spec(16, 8, dtype=dtype))["skipped"]
    assert dot["operands"] == [f"{name}[8,16]", f"{name}[16,8]"]
    assert dot["reason"].startswith(f"its left operand is in {name},")


def test_a_dynamic_shape_is_not_blamed_on_its_type():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 128"), BF16)
    module = inspection.lower(jax.jit(layer), (rows, W), {})
    (dot,) = inspection.preview(module, options.parse({}))[0].to_dict()["skipped"]
    assert (dot["reason_name"], dot["operands"][0]) == ("dynamic-shape", "bf16[?,128]")


def labelled(x, w, labels):
    picked = jnp.take_along_axis(jax.nn.log_softmax((x @ w).astype(F32)), labels[:, None], -1)
    return -picked.mean()


@pytest.mark.parametrize(
    "fn, kernels",
    [
        (labelled, ["cross_entropy_0"]),
        (jax.grad(labelled), ["cross_entropy_0", "cross_entropy_1"]),
        (lambda x, w, _: jnp.square(jax.nn.softmax((x @ w).astype(F32))).sum(-1), ["softmax_0"]),
        (lambda x, w, _: jax.nn.softmax(x @ w) @ w.T, ["softmax_0", "softmax_1"]),
    ],
    ids=["loss", "gradient", "purity", "attention to its keys"],
)
def test_only_a_loss_is_called_cross_entropy(fn, kernels):
    report = forced(fn, X, W, spec(256, dtype=I32), kinds="cross_entropy")
    assert [x["kernel"] for x in report["fusions"]] == kernels
    assert {x["kind"] for x in report["fusions"]} == {"cross_entropy"}
