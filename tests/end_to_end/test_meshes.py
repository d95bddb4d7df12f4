"""Programs over four CPU devices, and over a mesh of one GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import xla_ws
from tests.support import losses, meshes
from tests.support.harness import UNCAPPED, lowered_for_h100, normal, with_gradients
from tests.support.meshes import check, mesh
from xla_ws.hlo.sharding.mesh import Mesh, Sharding, factors

HEADS = "d.-.m d.-.m d.-.m"
LAYER = normal(0, 4, 16, 64), normal(1, 64, 128, scale=0.1), normal(2, 128)
EVERYWHERE = P("d", None, "m")


def layer(x, w, b):
    return jnp.tanh(x @ w + b)


def attention(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def qkv(heads=2, shared=2):
    return [normal(i, 2, 64, n, 32, mean=0.2) for i, n in enumerate((heads, shared, shared))]


def head(vocabulary=272):
    labels = np.random.default_rng(0).integers(0, vocabulary, (2, 20))
    return normal(0, 2, 20, 64), normal(1, vocabulary, 64, scale=0.5), jnp.asarray(labels)


def loss(each):
    return lambda x, w, labels: each(x @ w.T, labels)


def inspected(over, specs, fn, *args, **options):
    with jax.set_mesh(over):
        return xla_ws.inspect(fn, *meshes.placed(over, specs, args), **{"force": True, **options})


def kinds(report):
    assert not report["skipped"]
    return [fusion["kind"] for fusion in report["fusions"]]


def reduced_over(report):
    return [axes for fusion in report["fusions"] for axes in fusion["sharding"]["reduced_over"]]


@pytest.mark.parametrize("explicit", [False, True])
def test_data_tensor_and_fully_sharded_parallelism_together(explicit):
    report = check(mesh(explicit, d=2, m=2), "d d.m m", with_gradients(layer), *LAYER)
    forward = report["fusions"][0]
    assert kinds(report) == ["matmul"] * 3
    assert forward["inputs"] == ["bf16[2,16,64]", "bf16[64,64]", "bf16[64]"]
    assert forward["sharding"]["inputs"] == ["bf16[4@d,16,64]", "bf16[64,128@m]", "bf16[128@m]"]
    assert set(reduced_over(report)) == {None, "d", "m"}


@pytest.mark.parametrize(
    ("over", "specs", "args", "inputs", "summed"),
    [
        (mesh(True, d=2, m=2), HEADS, qkv(), "bf16[2@d,64,2@m,32]", None),
        (mesh(d=2, m=2), "d.m d d", qkv(), "bf16[2@d,64@m,2,32]", "m"),
        (mesh(m=4), "-.-.m - -", qkv(4), "bf16[2,64,2@m:(1)2,32]", "m:(2)2"),
    ],
    ids=["heads", "queries", "more devices than heads of keys"],
)
def test_attention(over, specs, args, inputs, summed):
    report = check(over, specs, with_gradients(attention), *args)
    assert kinds(report) == ["attention", "attention_backward"]
    assert inputs in report["fusions"][0]["sharding"]["inputs"]
    assert set(reduced_over(report)) == {None, summed}


@pytest.mark.parametrize("each", [losses.integer_labels, losses.smoothed_by_a_mean])
def test_a_sharded_vocabulary_merges_its_rows(each):
    report = check(mesh(d=2, m=2), "d m d", with_gradients(loss(each), 2), *head(), cap=UNCAPPED)
    forward = report["fusions"][0]
    assert kinds(report) == ["cross_entropy"] * 2
    assert (forward["sizes"]["n"], forward["sharding"]["merged_over"]) == (136, "m")
    assert set(reduced_over(report)) == {None, "d", "m"}


def test_a_shard_of_the_vocabulary_may_be_all_masked():
    def each(s, labels):
        return losses.picked_log_softmax(jnp.where(jnp.arange(272) < 90, s, -jnp.inf), labels % 90)

    shuffled = jax.sharding.Mesh(np.array(jax.devices("cpu"))[[[2, 0], [3, 1]]], ("d", "m"))
    report, _, _ = meshes.run(shuffled, "d m d", loss(each), *head())
    assert kinds(report) == ["cross_entropy"]


@pytest.mark.parametrize("manual", ["dm", "d"])
def test_a_gradient_inside_a_shard_map(manual):
    specs = EVERYWHERE if manual == "dm" else P("d")
    both = with_gradients(attention)
    mapped = jax.shard_map(both, in_specs=specs, out_specs=specs, axis_names=set(manual))
    report = check(mesh(d=2, m=2), HEADS, mapped, *qkv(), like=both)
    assert kinds(report) == ["attention", "attention_backward"]
    assert report["fusions"][0]["sizes"]["batch"] == 1
    assert report["fusions"][0]["sharding"]["manual"] == list(manual)


def test_the_gradient_of_a_shard_map():
    mapped = jax.shard_map(attention, in_specs=EVERYWHERE, out_specs=EVERYWHERE)
    like = with_gradients(attention)
    report = check(mesh(d=2, m=2), HEADS, with_gradients(mapped), *qkv(), like=like)
    assert kinds(report) == ["attention", "attention_backward"]


@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.dots_saveable])
def test_the_gradient_of_a_checkpoint_in_a_shard_map(policy):
    saving = jax.checkpoint(attention, policy=policy)
    mapped = jax.shard_map(saving, in_specs=EVERYWHERE, out_specs=EVERYWHERE)
    like = with_gradients(attention)
    report = check(mesh(d=2, m=2), HEADS, with_gradients(mapped), *qkv(), like=like)
    assert "attention_backward" in kinds(report)


@pytest.mark.parametrize("policy", ["nothing_saveable", "dots_saveable", "everything_saveable"])
@pytest.mark.parametrize("manual", ["dm", "d"])
def test_the_gradient_of_a_shard_map_in_a_checkpoint(manual, policy):
    specs = EVERYWHERE if manual == "dm" else P("d")
    mapped = jax.shard_map(attention, in_specs=specs, out_specs=specs, axis_names=set(manual))
    saving = jax.checkpoint(mapped, policy=getattr(jax.checkpoint_policies, policy))
    like = with_gradients(attention)
    report = check(mesh(d=2, m=2), HEADS, with_gradients(saving), *qkv(), like=like)
    forward_runs = 1 if policy == "everything_saveable" else 2
    assert kinds(report) == ["attention"] * forward_runs + ["attention_backward"]


def test_a_scan_over_layers_with_their_heads_sharded():
    def stack(x, inward, outward):
        def step(x, weights):
            q = jnp.einsum("bsd,dhf->bshf", x, weights[0])
            return x + jnp.einsum("bshf,hfd->bsd", attention(q, q, q), weights[1]), None

        return lax.scan(step, x, (inward, outward))[0]

    args = normal(0, 2, 64, 32), *(normal(1, 2, *x, 32, scale=0.1) for x in ((32, 2), (2, 32)))
    report = check(mesh(d=2, m=2), "d -.-.m -.m", with_gradients(stack), *args, kinds="attention")
    assert [x["kind"] for x in report["fusions"]] == ["attention", "attention_backward"]


def test_a_scan_with_remat_dropout_and_fully_sharded_weights():
    def stack(x, ws, hold=lambda x: lax.with_sharding_constraint(x, P("d"))):
        def step(x, pair):
            w, key = pair
            y = jnp.where(jax.random.bernoulli(key, 0.9, x.shape), jnp.tanh(x @ w), 0)
            return hold(x + y), None

        return lax.scan(jax.checkpoint(step), x, (ws, jax.random.split(jax.random.key(0))))[0]

    args = LAYER[0], normal(1, 2, 64, 64, scale=0.1)
    like = with_gradients(lambda x, ws: stack(x, ws, lambda x: x), 2)
    report = check(mesh(d=4), "d -.d", with_gradients(stack, 2), *args, like=like)
    assert kinds(report) == ["matmul"] * 4
    assert {"bf16[1,16,64]", "bf16[64,64]"} < set(report["fusions"][0]["inputs"])


def test_a_slice_across_shards_is_not_made_again_in_the_backward_loop():
    def stack(x, inward, outward):
        step = lambda x, w: (x + (jnp.tanh(x @ w[0][:, :64]) * (x @ w[0][:, 64:])) @ w[1], None)
        return lax.scan(step, x, (inward, outward))[0]

    args = normal(0, 32, 32), normal(1, 2, 32, 128, scale=0.1), normal(2, 2, 64, 32, scale=0.1)
    assert check(mesh(d=2, m=2), "d -.-.m -.m", with_gradients(stack), *args)["fusions"]


def test_a_constant_and_an_iota_along_a_sharded_dimension():
    def fn(x, w, b):
        return layer(x, w, b) * np.linspace(1, 2, 128, dtype=np.float32) + jnp.arange(128) % 7

    assert kinds(check(mesh(m=4), "- -.m m", fn, *LAYER)) == ["matmul"]


def test_a_constraint_that_moves_data_is_kept():
    def fn(*args):
        y = lax.with_sharding_constraint(layer(*args), P("d"))
        return jnp.sin(lax.with_sharding_constraint(y, P(None, "d")))

    like = lambda *args: jnp.sin(layer(*args))
    report, ours, theirs = meshes.run(mesh(d=4), "d - -", fn, *LAYER, like=like)
    assert "sin" not in report["fusions"][0]["expression"]
    assert ours == theirs == {"all-to-all": 4 * 4 * 128}


def test_a_weight_is_gathered_once_for_a_kernel_and_for_a_dot_of_xlas():
    def fn(x, w):
        y = lax.with_sharding_constraint(jnp.tanh(x @ w), EVERYWHERE)
        with set_xla_metadata(_scheduling_group_id=0):
            back = jnp.einsum("bsn,dn->bsd", y, w)
        return lax.with_sharding_constraint(back, EVERYWHERE)

    like = lambda x, w: jnp.tanh(x @ w) @ w.T
    report = check(mesh(d=2, m=2), "d.-.m d.m", fn, *LAYER[:2], like=like)
    assert (len(report["fusions"]), len(report["skipped"])) == (1, 1)


def mlp(x, a, b):
    return x + jax.nn.gelu(x @ a) @ b


def repeated_mlp(x, a, b):
    return lax.scan(lambda x, _: (mlp(x, a, b), None), x, length=2)[0]


MLP = *LAYER[:2], normal(2, 128, 64, scale=0.1)


@pytest.mark.parametrize(
    ("fn", "specs"), [(mlp, "-.-.dm - d"), (repeated_mlp, "d m m.d")], ids=["order", "invariants"]
)
def test_shardings_that_conflict_are_settled_as_xla_settles_them(fn, specs):
    report, *programs = meshes.compiled(mesh(d=2, m=2), specs, with_gradients(fn), *MLP)
    ours, theirs = map(meshes.moved, programs)
    assert report["fusions"] and not ours - theirs


@pytest.mark.parametrize(("over", "specs"), [(mesh(d=4), "d d d"), (mesh(d=2, m=2), "d d -.d")])
def test_fully_sharded_weights_fuse_with_no_constraint_and_beside_a_spare_axis(over, specs):
    assert kinds(check(over, specs, with_gradients(mlp), *MLP)) == ["matmul"] * 6


def test_no_kernel_reshards_what_xla_moves_by_a_route_of_its_own():
    """XLA's partitioner would come upon the kernel's copy, and abort the process."""
    report = check(mesh(d=2, m=2), "m.-.d dm -.dm", with_gradients(mlp), *MLP)
    assert report["fusions"]
    assert any("XLA also moves" in x["reason"] for x in report["skipped"])


@pytest.mark.parametrize("each", [losses.one_hot, losses.by_hand, losses.shifted])
def test_a_sharded_vocabulary_takes_no_more_all_reduces_than_in_xla(each):
    """One of them may carry a further number for each token."""
    _, *programs = meshes.compiled(mesh(m=4), "- m -", loss(each), *head())
    ours, theirs = map(meshes.collectives, programs)
    assert [kind for kind, _ in ours] == ["all-reduce"] * 2 and len(theirs) >= 2
    assert sum(n for _, n in ours) <= sum(n for _, n in theirs) + head()[2].size


BEFORE_JAX_0_12 = pytest.mark.skipif(
    jax.__version_info__ >= (0, 12), reason="this JAX no longer lowers a program to that form"
)


def uneven(x, w, b):
    return jnp.tanh(lax.with_sharding_constraint(x @ w[:, :127], EVERYWHERE))


def unreduced(x, w, b):
    return jax.reshard(jnp.dot(x, w, out_sharding=P("d", None, None, unreduced={"m"})), P("d"))


def gathered(*args):
    return lax.with_sharding_constraint(layer(*args), P("d"))


def everywhere(*args):
    return lax.with_sharding_constraint(layer(*args), EVERYWHERE)


@pytest.mark.parametrize(
    ("explicit", "specs", "fn", "args", "reason"),
    [
        (False, "d d.m d.m", attention, qkv(), "its keys are sharded over m"),
        (False, "d - -", uneven, LAYER, "uneven: m cuts a dimension of 127 in 2"),
        pytest.param(True, "d.-.m m -", unreduced, LAYER, "unreduced", marks=BEFORE_JAX_0_12),
        (False, "d m -", gathered, LAYER, "XLA chooses which of them to gather"),
        (False, "-.-.m d -", everywhere, LAYER, "XLA chooses how to move it"),
        (False, "d d -", gathered, LAYER, "an axis of the mesh is spare"),
    ],
)
def test_a_sharding_that_no_kernel_can_keep(explicit, specs, fn, args, reason):
    report = inspected(mesh(explicit, d=2, m=2), specs, fn, *args).to_dict()
    assert not report["fusions"]
    assert reason in report["skipped"][0]["reason"]


def test_no_epilogue_crosses_an_all_reduce():
    report = inspected(mesh(m=4), "-.-.m m -", layer, *LAYER)
    assert report.to_dict()["fusions"][0]["expression"] == "y0 = x0 @ x1"
    assert "y0: bf16[4,16,128] (reduced over m)" in report.details()
    report = inspected(mesh(m=4), "-.-.m m -", layer, *LAYER, force=False)
    assert "its sum is split over m" in report.to_dict()["skipped"][0]["reason"]


def test_a_result_that_the_program_keeps_unreduced_is_right():
    like = lambda x, w, b: x @ w
    check(mesh(True, d=2, m=2), "d.-.m m -", unreduced, *LAYER, like=like)


@BEFORE_JAX_0_12
def test_without_shardy():
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        report = inspected(mesh(d=4), "d - -", layer, *LAYER).to_dict()
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert "without Shardy" in report["skipped"][0]["reason"]


def test_lowering_for_four_gpus_that_are_not_here():
    over = AbstractMesh((2, 2), ("d", "m"), (AxisType.Auto,) * 2)
    args = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(over, spec))
        for x, spec in zip(head(), (P("d"), P("m"), P("d")), strict=True)
    ]
    text = lowered_for_h100(loss(losses.integer_labels), *args, force=True).as_text()
    (callee,) = re.findall(r'manual_axes=\{"d", "m"\}.*\n.*call @(\w+)', text)
    body = text[text.index(f"func.func private @{callee}") :]
    assert "triton_kernel_call" in body
    assert body.count("replica_groups = dense<[[0, 1], [2, 3]]>") == 2
    assert "xla_ws." not in text


def test_a_reshape_cuts_an_axis_where_it_must():
    (outer, inner), (d,) = factors("m", 6), factors("d", 2)
    flat = Sharding(((d,), (outer, inner)))
    assert flat.reshaped((4, 12), (4, 2, 6)) == Sharding(((d,), (outer,), (inner,)))
    assert flat.reshaped((4, 12), (48,)) == Sharding(((d,),))
    groups = Mesh("mesh", (("d", 2), ("m", 6)), ()).groups((outer,))
    assert groups.tolist() == [[0, 3], [1, 4], [2, 5], [6, 9], [7, 10], [8, 11]]


@pytest.mark.gpu
@pytest.mark.parametrize("axes", ["auto", "explicit", "manual"])
def test_a_mesh_of_one(axes):
    over = mesh(axes == "explicit", "gpu", d=1, m=1)
    for specs, fn, args, expected in (
        ("d d.m m", with_gradients(layer), LAYER, ["matmul"] * 3),
        (HEADS, with_gradients(attention), qkv(), ["attention", "attention_backward"]),
        ("d - d", with_gradients(loss(losses.integer_labels), 2), head(), ["cross_entropy"] * 2),
    ):
        mapped = jax.shard_map(fn, mesh=over, in_specs=P(), out_specs=P())
        assert (
            kinds(check(over, specs, mapped if axes == "manual" else fn, *args, like=fn))
            == expected
        )


def test_explicit_axes_on_one_device_hide_no_label():
    fn = with_gradients(loss(losses.integer_labels), 2)
    report = inspected(mesh(True, d=1), "d - d", fn, *head()).to_dict()
    assert kinds(report) == ["cross_entropy"] * 2
    assert report["fusions"][0]["sharding"] is None
