"""The summary adds up every product of a program, and leads with what is worth acting on."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import xla_ws
from tests.support.harness import spec
from xla_ws import backend
from xla_ws.cli.main import main
from xla_ws.report import words

X, W = spec(8192, 512), spec(512, 512)
FLOPS = 2 * 8192 * 512 * 512
QKV = spec(32, 1024, 64)


def inspect(fn, *args, **options):
    return xla_ws.inspect(fn, *args, target="h100", strict=True, **options)


def model(x, weights, q, levels):
    for w in weights:
        x = x @ w
    p = jax.nn.softmax(q @ q.mT)
    return jnp.tanh(x @ weights[0]), p @ (q + 1), p, levels @ levels


@pytest.fixture(scope="module")
def report():
    return inspect(model, X, [W] * 40, QKV, spec(64, 64, dtype=jnp.int8))


def test_the_costliest_reason_is_first_and_harmless_dots_take_one_line(report):
    left = report.to_dict()["totals"]["left"]
    assert [(x["reason_name"], x["dots"], x["harmless"]) for x in left] == [
        ("scores-used-elsewhere", 2, False),
        ("element-type", 1, False),
        ("nothing-to-fuse", 40, True),
    ]
    lines = str(report).splitlines()
    assert len(lines) < 20 and sum("nothing-to-fuse" in line for line in lines) == 1
    assert "2 dots (with 1 softmax)" in lines[lines.index("left to XLA, by estimated time") + 1]


def test_the_details_come_after_the_summary_and_only_on_request(report):
    assert report.details().startswith(str(report))
    assert "tile_m=" in report.details() and "tile_m=" not in str(report)
    assert "(40 times)" in report.details()


def test_the_totals_are_the_sums_of_the_entries(report):
    data = report.to_dict()
    (fusion,), totals = data["fusions"], data["totals"]
    assert totals["fused_flops"] == FLOPS
    assert totals["flops"] == 41 * FLOPS + 2 * 2 * 32 * 1024 * 1024 * 64 + 2 * 64**3
    for field in ("estimated_seconds", "estimated_xla_seconds", "bytes_saved"):
        assert totals[field] == fusion[field] > 0
    assert re.search(r"fused +2% of 184.7 GFLOP", str(report))


def test_attentions_gradient_counts_each_of_its_six_dots_once():
    loss = lambda q, k, v: jnp.square(jax.nn.softmax(q @ k.mT) @ v).sum()
    totals = inspect(jax.grad(loss, (0, 1, 2)), QKV, QKV, QKV).to_dict()["totals"]
    assert (totals["fused_dots"], totals["left"]) == (6, [])
    assert totals["flops"] == totals["fused_flops"] == 6 * 2 * 32 * 1024 * 1024 * 64
    assert totals["largest_unstored_bytes"] == 32 * 1024 * 1024 * 2


def test_attention_that_only_matmuls_take_is_still_a_miss():
    def fn(q, k, v):
        p = jax.nn.softmax(q @ k.mT)
        return p @ v, p

    report = inspect(fn, QKV, QKV, QKV, force=True)
    (group,) = report.to_dict()["totals"]["left"]
    assert (group["reason_name"], group["fusions"]) == ("scores-used-elsewhere", 2)
    assert "2 lesser fusions (with 1 softmax)" in str(report)


def test_a_loop_counts_for_each_step_if_its_length_is_known():
    def steps(x, w, n):
        return lax.fori_loop(0, n, lambda _, x: jnp.tanh(x @ w), x)

    nested = lambda x, w: lax.scan(lambda x, _: (steps(x, w, 3), None), x, length=4)[0]
    known, unknown = inspect(nested, X, W), inspect(steps, X, W, spec(dtype=jnp.int32))
    assert known.to_dict()["totals"]["flops"] == 12 * FLOPS
    assert unknown.to_dict()["totals"]["flops"] == FLOPS
    assert ["unknown length" in str(x) for x in (known, unknown)] == [False, True]


def convolve(x, kernel):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=numbers)


def test_convolutions_and_ragged_dots_are_accounted_for():
    def fn(image, kernel, x, experts, sizes):
        y, backward = jax.vjp(convolve, image, kernel)
        return backward(y), lax.ragged_dot(x, experts, sizes)

    args = spec(8, 32, 32, 16), spec(3, 3, 16, 64), X, spec(4, 512, 512), spec(4, dtype=jnp.int32)
    report = inspect(fn, *args, kinds="matmul")
    data = report.to_dict()
    *convolutions, ragged = ((x["operation"], x["flops"]) for x in data["skipped"])
    assert convolutions == [("convolution", 2 * 8 * 16 * 16 * 64 * 9 * 16)] * 3
    assert ragged == ("ragged dot", FLOPS)
    assert "1 dot and 3 convolutions left to XLA" in str(report)


def test_a_run_reports_a_program_that_has_only_convolutions():
    with xla_ws.enabled(simulate=True), backend.recording() as reports:
        jax.jit(convolve).lower(spec(1, 8, 8, 4), spec(3, 3, 4, 4))
    assert [len(x.skipped) for x in reports] == [1]


LIBRARY = """\
import jax

def matmul(x, w):
    return x @ w

class Dense:
    def call(self, x, w):
        return matmul(x, w)

def fit(x, weights):
    for n, w in enumerate(weights):
        with jax.named_scope(f"encoder/layer_{n}"), jax.named_scope("<b>[red]"):
            x = Dense().call(x, w)
    return x.real.sum()
"""
SCRIPT = """\
import jax, layers
x = jax.ShapeDtypeStruct((64, 64), "complex64")
example = jax.grad(lambda x, w: layers.fit(x, w), 1), (x, [x, x])
"""


def test_an_installed_models_dots_have_their_scope_and_the_librarys_frame(
    tmp_path, monkeypatch, capsys
):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "layers.py").write_text(LIBRARY)
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.syspath_prepend(installed)
    monkeypatch.chdir(tmp_path)
    assert main(["inspect", "script.py:example", "--html=page.html"]) == 0
    places = [line.strip() for line in capsys.readouterr().out.splitlines()[-3:]]
    assert places == [
        "at script.py:3",
        "in encoder/layer_*/<b>[red]",
        "by layers.py:8 in Dense.call",
    ]
    page = (tmp_path / "page.html").read_text()
    assert "encoder/layer_*/&lt;b&gt;[red]" in page and "<b>" not in page


@pytest.mark.parametrize(
    "part, text", [(0, "0%"), (1, "under 1%"), (500, "50%"), (999, "over 99%"), (1000, "100%")]
)
def test_a_share_is_none_or_all_only_if_it_is_exactly_that(part, text):
    assert words.share(part, 1000) == text
