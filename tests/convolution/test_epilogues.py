"""What joins a convolution in its kernel, before it and after it, and what stays with XLA."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import xla_ws
from tests.convolution.programs import CHANNELS_FIRST, GEOMETRIES, Geometry, batch_norm
from tests.support.harness import F32, check, check_lines, normal, rewritten, spec


@pytest.mark.parametrize("image", [(16, 16), (5, 9)])
def test_a_bias_a_time_embedding_an_activation_and_a_residual(image):
    convolve = Geometry(image=image, channels=24)

    def block(x, w, bias, time):
        return x + jax.nn.silu(convolve(x, w) + bias + time[:, None, None])

    (fusion,) = check(block, *convolve.arguments(), normal(2, 24), normal(3, 2, 24))["fusions"]
    assert (len(fusion["inputs"]), fusion["packed"]) == (4, [])


def test_a_residual_with_its_channels_first():
    convolve = Geometry(channels=24, orders=CHANNELS_FIRST)
    (fusion,) = check(lambda x, w: x * jnp.tanh(convolve(x, w)), *convolve.arguments())["fusions"]
    assert "tanh" in fusion["expression"]


def test_two_1x1_convolutions_are_one_gated_matmul():
    convolve = Geometry(taps=(1, 1), batch=4)
    x, w = convolve.arguments()
    report = check(lambda x, w, v: jax.nn.silu(convolve(x, w)) * convolve(x, v), x, w, w[..., ::-1])
    assert [(x["kind"], x["dots"]) for x in report["fusions"]] == [("matmul", 2)]


def test_a_gate_between_two_halves_of_a_convolution_stays_with_xla():
    convolve = Geometry()

    def gated(x, w):
        values, gates = jnp.split(convolve(x, w), 2)
        return values * jnp.tanh(gates)

    assert [x["kind"] for x in check(gated, *convolve.arguments())["fusions"]] == ["convolution"]


def test_padding_with_zeros_makes_no_copy():
    convolve = Geometry(padding="VALID", stride=(2, 2))

    def function(x, w):
        return convolve(jnp.pad(x, ((0, 0), (0, 1), (2, 1), (0, 0))), w)

    (fusion,) = check(function, *convolve.arguments())["fusions"]
    assert "bf16[2,8,16,16]" in fusion["inputs"]


def test_an_upsampled_input_is_read_where_it_is_small():
    convolve = Geometry(image=(3, 128), batch=1)

    def function(x, w):
        return batch_norm(convolve(jnp.repeat(jnp.repeat(x, 2, 1), 2, 2), w))

    (fusion,) = check(function, *convolve.arguments())["fusions"]
    assert "bf16[1,3,128,16]" in fusion["inputs"]


def test_a_tiled_input_is_not_taken_for_an_upsampled_one():
    convolve = Geometry(image=(3, 128), batch=1)
    check(lambda x, w: convolve(jnp.tile(x, (1, 2, 2, 1)), w), *convolve.arguments())


@pytest.mark.parametrize("name", ["a map of whole boxes", "odd sizes", "transposed by three"])
def test_an_infinity_spoils_only_the_windows_that_hold_it(name):
    convolve = GEOMETRIES[name]
    x, w = convolve.arguments()
    check(convolve, x.at[(0, *[-1] * (x.ndim - 1))].set(jnp.inf), w)


def test_images_of_very_different_sizes_keep_their_digits_in_f32():
    convolve = Geometry(batch=3)
    x, w = convolve.arguments(F32)
    check_lines(convolve, x * jnp.array([1e15, 1, 1e-15])[:, None, None, None], w)


@pytest.mark.parametrize("groups", [2, 16])
def test_grouped_and_depthwise_ones_stay_with_xla(groups):
    def function(x, w):
        numbers = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers, groups)

    args = spec(2, 8, 8, 16), spec(3, 3, 16 // groups, 32)
    (left,) = xla_ws.inspect(function, *args, force=True).to_dict()["skipped"]
    assert left["reason_name"] == "grouped-convolution"
    assert left["flops"] == 2 * 2 * 64 * 32 * 9 * 16 // groups


def test_by_default_only_one_that_saves_a_pass_is_taken():
    convolve, args = Geometry(), (spec(32, 64, 64, 256), spec(3, 3, 256, 256))
    (left,) = xla_ws.inspect(lambda x, w: jax.nn.relu(convolve(x, w)), *args).to_dict()["skipped"]
    assert "cuDNN does as well" in left["reason"]
    assert not xla_ws.inspect(lambda x, w: batch_norm(convolve(x, w)), *args).skipped


@pytest.mark.parametrize("is_a_gradient", [False, True])
def test_a_lone_transposed_one_is_taken_if_xla_would_multiply_its_zeros(is_a_gradient):
    def function(x, w):
        return lax.conv_transpose(x, w, (2, 2), "SAME", transpose_kernel=is_a_gradient)

    report = xla_ws.inspect(function, spec(64, 32, 32, 256), spec(4, 4, 256, 256))
    assert bool(report.fusions) != is_a_gradient


def test_a_patch_embedding_reaches_xla_as_a_dot():
    embed = Geometry(stride=(16, 16))
    text = rewritten(embed, spec(64, 224, 224, 3), spec(16, 16, 3, 768))
    assert "dot_general" in text and "stablehlo.convolution" not in text


@pytest.mark.parametrize(
    ("channels", "features", "kinds"), [(3, 3, None), (96, 192, None), (3, 768, ["attention"])]
)
def test_other_patches_reach_xla_as_they_are(channels, features, kinds):
    args = spec(64, 56, 56, channels), spec(2, 2, channels, features)
    assert "dot_general" not in rewritten(Geometry(stride=(2, 2)), *args, kinds=kinds)


def test_an_empty_result_is_called_so():
    report = xla_ws.inspect(Geometry(padding="VALID"), spec(2, 2, 2, 16), spec(3, 3, 16, 16))
    assert [x.reason_name for x in report.skipped] == ["empty"]
