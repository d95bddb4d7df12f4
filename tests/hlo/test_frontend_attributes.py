"""XLA's frontend attributes: hints pass to what replaces their operations, and pins refuse."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.compute_on import compute_on
from jax.experimental.xla_metadata import set_xla_metadata, xla_metadata_call

import xla_ws
from tests.hlo.test_regions import SCORES, STACKS, example, gradient, kinds, layer, lowered
from tests.support import losses, meshes
from tests.support.harness import F32, check, normal, rewritten, spec, with_gradients

UNROLL = {"_xla_loop_unroll_strategy": "double-buffer"}
KEEP_LOOPS = {"skip-simplify-while-loops_trip-count-one": True}
LARGE = spec(4096, 1024), spec(1024, 4096), spec(1024, 4096)


def under(attributes, fn):
    def annotated(*args):
        with set_xla_metadata(**attributes):
            return fn(*args)

    return annotated


def gate(x, a, b):
    return jax.nn.silu(x @ a) * (x @ b)


def plan(fn, *args, **options):
    report = xla_ws.inspect(fn, *args, strict=True, **options).to_dict()
    return [x["expression"] for x in report["fusions"]], [x["reason"] for x in report["skipped"]]


def lines(text, word):
    return [line for line in text.splitlines() if word in line]


@pytest.mark.parametrize("hint", [UNROLL, KEEP_LOOPS], ids=["unroll", "keep loops"])
@pytest.mark.parametrize("name", ["scan", "remat", "dots saved", "dots of a loop saved"])
def test_a_hint_around_a_step_changes_no_fusion_and_stays_on_its_loops(name, hint):
    attend, stack = STACKS[name]
    fn = gradient(stack(layer(attend)))
    assert plan(under(hint, fn), *example(), force=True) == plan(fn, *example(), force=True)

    text, (key,) = lowered(under(hint, fn), *example()), hint
    loops = lines(text.partition("func.func private")[0], "stablehlo.while")
    assert len(loops) >= 2 and not SCORES.search(text)
    assert all(key in line for line in loops + lines(text, "call @xla_ws_"))


def test_a_step_under_a_hint_meets_the_contract():
    attend, stack = STACKS["remat"]
    fn = under(UNROLL, gradient(stack(layer(attend))))
    assert "_backward" in kinds(check(fn, *example(), kinds="attention"))


@pytest.mark.parametrize("loss", [losses.integer_labels, losses.smoothed, losses.shifted])
def test_a_hint_changes_no_fusion_of_a_loss(loss):
    fn = jax.grad(lambda x, w, labels: loss(x @ w, labels).mean(), (0, 1))
    args = spec(4, 1024, 512), spec(512, 32768), spec(4, 1024, dtype=jnp.int32)
    fusions, reasons = plan(under(UNROLL, fn), *args)
    assert fusions and (fusions, reasons) == plan(fn, *args)


def test_a_kernel_under_a_mesh_inherits_a_hint():
    fn = under(UNROLL, with_gradients(gate))
    args = normal(0, 64, 64), normal(1, 64, 128, scale=0.1), normal(2, 64, 128, scale=0.1)
    assert meshes.check(meshes.mesh(d=2, m=2), "d -.m -.m", fn, *args)["fusions"]


def test_a_kernel_inherits_from_each_operation_that_it_replaces_and_from_no_other():
    def fn(x, a, b):
        x = set_xla_metadata(jnp.cumsum(x, 0), before="1")
        up = under({"dot": "2"}, jnp.matmul)(x, b)
        return set_xla_metadata(jax.nn.silu(x @ a) * up, epilogue="3")

    (call,) = lines(rewritten(fn, *LARGE), "call @xla_ws_")
    assert re.findall(r'(\w+) = "\d"', call) == ["dot", "epilogue"]


def test_what_is_inlined_inherits_from_its_own_call_alone():
    @jax.jit
    def block(x, a, b):
        return lax.sort(gate(x, a, b))

    def fn(x, a, b):
        return xla_metadata_call(block, layer="first")(x, a, b), block(2 * x, a, b)

    text = rewritten(fn, *LARGE)
    assert ['layer = "first"' in line for line in lines(text, "call @xla_ws_")] == [True, False]
    assert len(lines(text, 'layer = "first"')) == 2  # The other is the first sort's.


@pytest.mark.parametrize("value", ["true", "xla_early", "xla_late"])
def test_a_call_that_xla_inlines_sooner_or_later_is_fused(value):
    text = rewritten(xla_metadata_call(gate, inlineable=value), *LARGE)
    assert "call @xla_ws_" in text and "inlineable" not in text


ON_DOTS = "_scheduling_group_id", "MUST_FUSE", "MAXIMAL_FUSE", "_xla_collective_matmul"
PINNED = {
    **{name: functools.partial(under, {name: 1, **UNROLL}) for name in ON_DOTS},
    "scheduling_group": xla_metadata_call(scheduling_group="a"),
    "inlineable": xla_metadata_call(inlineable=False),
    "_xla_compute_type": compute_on(
        compute_type="device_host", out_memory_spaces=jax.memory.Space.Device
    ),
    "_xla_stream_annotation": compute_on(
        compute_type="gpu_stream:1", out_memory_spaces=jax.memory.Space.Device
    ),
}


@pytest.mark.parametrize("name", PINNED)
def test_an_attribute_that_a_fusion_would_break_is_named_and_costs_only_its_own_dots(name):
    def fn(x, a, b):
        return PINNED[name](gate)(x, a, b), gate(2 * x, a, b)

    fusions, reasons = plan(fn, *LARGE)
    assert (len(fusions), len(reasons)) == (1, 2)
    assert all(f"`{name}`" in reason for reason in reasons)
    assert re.search(rf"\b{name} = ", rewritten(fn, *LARGE))


def test_a_pinned_operation_stays_out_of_an_epilogue():
    def fn(x, a, b):
        return under({"_scheduling_group_id": 1}, jnp.sin)(gate(x, a, b).astype(F32))

    (expression,), _ = plan(fn, *LARGE)
    assert "sin" not in expression


def test_nothing_is_fused_in_a_loop_that_runs_on_the_host():
    def fn(x, a, b):
        step = lambda _, x: gate(x, a, b)[:, :1024]
        return set_xla_metadata(lax.fori_loop(0, x[0, 0].astype(int), step, x), **pin)

    pin = {"_xla_compute_type": "host"}
    fusions, reasons = plan(fn, *LARGE)
    assert not fusions and all("`_xla_compute_type`" in reason for reason in reasons)
