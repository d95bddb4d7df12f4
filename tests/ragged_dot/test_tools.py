"""A layer of experts under a mesh, in the report and its page, and in config files."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import xla_ws
from tests.fuzz.references import as_written
from tests.ragged_dot import layers
from tests.report.test_html import page_of
from tests.support import meshes
from tests.support.harness import (
    assert_close,
    fused,
    lowered_for_h100,
    normal,
    spec,
    with_gradients,
)
from tests.support.reference import exact
from xla_ws.report.page import schedule
from xla_ws.report.page.anatomy import Anatomy

TRAINING = with_gradients(layers.layer(), 5)


def full_size(tokens=8192, width=2048, hidden=768, experts=64):
    up, down = spec(experts, width, hidden), spec(experts, hidden, width)
    routing = tokens, layers.TOP
    weights, chosen = spec(*routing, dtype=jnp.float32), spec(*routing, dtype=jnp.int32)
    return spec(tokens, width), weights, up, up, down, chosen


def test_experts_split_over_devices():
    """Each device sorts its own experts' rows first, so its groups stop short of the rows."""
    over = meshes.mesh(e=2)

    def on_one_device(x, weights, w, u, v, chosen):
        own = (chosen - lax.axis_index("e") * len(w)) % layers.EXPERTS
        x = lax.pcast(x, "e", to="varying")  # Without it, JAX 0.11 gives a wrong gradient.
        return lax.psum(layers.layer()(x, weights, w, u, v, own), "e")

    specs = P(), P(), P("e"), P("e"), P("e"), P()
    split = jax.shard_map(on_one_device, mesh=over, in_specs=specs, out_specs=P())
    args = layers.arguments()
    placed = meshes.placed(over, "- - e e e -", args)
    result, report = fused(with_gradients(split, 5), *placed, simulate=True)
    assert not report["skipped"]
    assert {x["sizes"]["groups"] for x in report["fusions"]} == {layers.EXPERTS // 2}
    assert_close(result, as_written(TRAINING)(*args), exact(TRAINING, *args))


@pytest.mark.parametrize(("specs", "is_fused"), [("- - -", True), ("- -.-.e -", False)])
def test_outside_a_shard_map_only_whole_arrays_are_fused(specs, is_fused):
    args = normal(0, 200, 64), normal(1, 2, 64, 64), jnp.array([150, 40])
    placed = meshes.placed(meshes.mesh(e=2), specs, args)
    result, report = fused(lax.ragged_dot, *placed, simulate=True)
    assert bool(report["fusions"]) == is_fused
    assert all("shard_map" in x["reason"] for x in report["skipped"])
    assert_close(result, as_written(lax.ragged_dot)(*args), exact(lax.ragged_dot, *args))


@pytest.mark.parametrize("tokens", [2, 64, 8192])
def test_a_real_layer_is_fused_by_default(tokens):
    assert not xla_ws.inspect(layers.layer(), *full_size(tokens), strict=True).skipped


def test_a_lone_group_is_left_to_xla():
    args = spec(4096, 1024), spec(1, 1024, 1024), spec(1, dtype=jnp.int32)
    assert not xla_ws.inspect(lax.ragged_dot, *args, strict=True).fusions


def test_the_page_follows_each_kernel_to_its_end():
    assert "ragged_dot_0" in "".join(page_of(TRAINING, *full_size()).itertext())
    for fusion in xla_ws.inspect(TRAINING, *full_size()).fusions:
        assert schedule.trace(Anatomy("kernel", fusion.bound)).is_complete


@pytest.mark.parametrize("specialize", [True, False])
def test_the_kernels_compile(specialize):
    def fn(x, w, dy, at, sizes):
        y, pullback = jax.vjp(lambda w: lax.ragged_dot(x[at], w, sizes), w)
        return y, pullback(dy)

    integers = (spec(n, dtype=jnp.int32) for n in (300, 4))
    args = spec(50, 136), spec(4, 136, 72), spec(300, 72), *integers
    text = lowered_for_h100(fn, *args, force=True, warp_specialize=specialize).as_text()
    assert text.count("@triton_kernel_call_ffi") == 2
