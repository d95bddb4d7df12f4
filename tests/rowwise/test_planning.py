"""What row-wise kernels take at full size with the default options, and what they leave."""

import re

import jax
import pytest
from jax import lax

import xla_ws
from tests.rowwise import norms
from tests.support import meshes, xla_gpu
from tests.support.harness import F32, check, normal, spec, with_gradients
from xla_ws.launch.cuda import compiler

WIDTH = 1024
X, GAIN, W = spec(16, 1024, WIDTH), spec(WIDTH), spec(WIDTH, WIDTH)


def fusions(fn, *args, **options):
    report = xla_ws.inspect(fn, *args, target="h100", strict=True, **options)
    return [x for x in report.fusions if x.bound.spec.kind == "rowwise"]


def large(arrays):
    """Their types, for those with more than a number for each row."""
    return [x.dtype.name for x in arrays if x.size > 16 * 1024 * 16]


def layer(norm):
    def forward(x, gain, w):
        x += x @ w
        return x + norm(x, gain) @ w

    return with_gradients(forward)


@pytest.mark.parametrize("norm", norms.NORMS, ids=lambda f: f.__name__)
def test_only_the_residual_and_the_sums_pass_between_the_kernels(norm):
    forward, backward = (x.choice.fusion for x in fusions(layer(norm), X, GAIN, W))
    assert large(forward.outputs) == ["bfloat16"] * 2
    assert large(backward.inputs) == ["bfloat16"] * 3
    assert large(backward.outputs) == ["bfloat16"]


def test_a_result_takes_the_place_of_a_dots_that_nothing_else_reads():
    assert all(x.bound.spec.in_place for x in fusions(layer(norms.rms_norm), X, GAIN, W))

    def also_returned(x, gain, w):
        y = x @ w
        x += y
        return y, x, norms.rms_norm(x, gain) @ w

    (kernel,) = fusions(also_returned, X, GAIN, W, force=True)
    assert not kernel.bound.spec.in_place


@pytest.mark.parametrize("width", [768, 5120])
def test_they_keep_their_rows_in_registers(width):
    args = spec(8, 1024, width), spec(width), spec(width, width)
    for fusion in fusions(layer(norms.rms_norm), *args):
        assert compiler.compile_kernel(fusion.bound.kernel).spilled_bytes == 0


@pytest.mark.parametrize(
    "fn, shape",
    [
        (lambda x, gain, w: norms.rms_norm(x, gain) @ w, (16, 1024, WIDTH)),
        (layer(norms.rms_norm), (2, 64, WIDTH)),
        (lambda x, gain, w: jax.nn.softmax(x * gain) @ w + x.mean(), (16, 1024, WIDTH)),
        (layer(lambda x, gain: jax.nn.standardize(x, 0) * gain), (16, 1024, WIDTH)),
    ],
    ids=["one chain", "small", "a softmax", "along the batch"],
)
def test_what_xla_does_as_well_stays_with_it(fn, shape):
    assert not fusions(fn, spec(*shape), GAIN, W)


def test_a_row_that_overflows_the_registers_stays_with_xla_in_the_backward_pass():
    args = spec(4, 1024, 16384), spec(16384), spec(16384, 16384)
    assert not [x for x in fusions(layer(norms.layer_norm), *args) if x.bound.spec.column_sums]


def heads(x, gain, wq, wk):
    q, k = (norms.rms_norm((x @ w).reshape(16, 1024, -1, 128), gain) for w in (wq, wk))
    return jax.nn.dot_product_attention(norms.split_rope(q), norms.split_rope(k), k)


def test_the_gradient_of_a_head_reads_dq_in_f32():
    *_, first, second = fusions(with_gradients(heads, 4), X, spec(128), W, W)
    loads = [load.dtype for x in (first, second) for load in x.bound.spec.tile_loads]
    assert F32 in loads


@xla_gpu.needs_the_compiler
def test_xla_copies_no_projection_and_converts_no_dq():
    def total(*args):
        return heads(*args).astype(F32).sum()

    program, _ = xla_gpu.compiled(jax.grad(total, (1, 2, 3)), X, spec(128), W, W)
    entry = program.as_text().partition("\nENTRY")[2]
    assert "bf16[16384,2048]" not in entry
    assert not re.search(r"%\w*convert[\w.]* = bf16\[16,1024,", entry)


def test_a_value_that_an_input_depends_on_is_not_taken_over():
    """Were the residual an output, the kernel would wait for a dot that waits for the kernel."""

    def fn(x, y, w):
        x += y
        return norms.rms_norm(x, 1) * (x @ w) @ w

    x, w = normal(0, 3, 8, 64), normal(2, 64, 64, scale=1 / 8)
    report = check(fn, x, normal(1, 3, 8, 64), w, kinds="rowwise")
    assert [len(fusion["outputs"]) for fusion in report["fusions"]] == [1]


def test_no_kernel_reaches_across_an_effect():
    seen = []

    def fn(x, gain, w):
        y = norms.rms_norm(x, gain)
        jax.debug.callback(seen.append, y)
        return norms.rms_norm(y, gain) @ w

    report = check(fn, normal(0, 8, 64), normal(1, 64), normal(2, 64, 64), kinds="rowwise")
    assert len(report["fusions"]) == 2 and seen


def test_a_scan_of_checkpointed_norms():
    def stack(x, gains, w):
        one = jax.checkpoint(lambda x, gain: (x + norms.layer_norm(x, gain) @ w, None))
        return lax.scan(one, x, gains)[0]

    args = normal(0, 2, 8, 64), normal(1, 3, 64, mean=1, scale=0.2), normal(2, 64, 64, scale=1 / 8)
    assert len(check(with_gradients(stack), *args, kinds="rowwise")["fusions"]) >= 2


@pytest.mark.parametrize("sharded, count", [("d.-.-", 2), ("-.-.d", 0)])
def test_a_mesh(sharded, count):
    """The gain's gradient is summed over the devices. A row that is split stays with XLA."""
    args = normal(0, 4, 8, 64), normal(1, 64, mean=1, scale=0.2), normal(2, 64, 64, scale=1 / 8)
    report = meshes.check(meshes.mesh(d=2), f"{sharded} - -.-", layer(norms.rms_norm), *args)
    assert sum(fusion["kind"] == "rowwise" for fusion in report["fusions"]) == count
