"""The sums of BatchNorm and GroupNorm, from the epilogue that makes their input."""

import jax
import numpy as np
import pytest

import xla_ws
from tests.convolution import programs
from tests.convolution.programs import Geometry, batch_norm, block, group_norm
from tests.support.harness import BF16, F32, check, fused, normal, spec, with_gradients


def expressions(report):
    return [fusion["expression"] for fusion in report["fusions"]]


def arguments(convolve, dtype=BF16, mean=0.0):
    x, w = convolve.arguments(dtype)
    bias, gain = (normal(n, convolve.features, dtype=dtype) for n in (2, 3))
    return x, w, -w, bias + mean, gain


@pytest.mark.parametrize(
    ("norm", "activation", "convolve"),
    [
        (batch_norm, jax.nn.relu, Geometry(image=(7, 7), batch=11, channels=24)),
        (batch_norm, jax.nn.relu, Geometry(image=(7, 7), taps=(1, 1), batch=11, channels=24)),
        (group_norm, jax.nn.silu, Geometry(image=(16, 32), channels=24)),
        (group_norm, jax.nn.silu, Geometry(image=(9, 11), channels=24)),
    ],
)
def test_both_passes_have_their_sums_in_an_epilogue(norm, activation, convolve):
    function = with_gradients(block(convolve, norm, activation), 5)
    forward, *others = expressions(check(function, *arguments(convolve)))
    assert "squared_deviations" in forward
    assert max(x.count("sum(") for x in others) == 3


def test_group_norm_has_the_pixels_for_columns_however_large_the_batch_is():
    x, w = spec(64, 16, 16, 320), spec(3, 3, 320, 320)
    report = xla_ws.inspect(lambda x, w: group_norm(Geometry()(x, w), groups=32), x, w, force=True)
    assert report.to_dict()["fusions"][0]["sizes"] == {"batch": 64, "m": 320, "n": 256, "k": 2880}


def test_a_variance_from_the_mean_of_squares_needs_only_sums():
    convolve = Geometry(channels=24)
    function = block(convolve, programs.flax_batch_norm, jax.nn.relu)
    assert expressions(check(function, *arguments(convolve)))[0].count("sum(") == 2


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_the_variance_is_right_if_the_mean_is_large(dtype):
    convolve = Geometry(image=(13, 25), channels=24)
    x, w, _, bias, _ = arguments(convolve, dtype, mean=300 if dtype == BF16 else 1e4)

    def statistics(x, w, bias):
        y = convolve(x, w) + bias
        return y, batch_norm(y), y.astype(F32).var((0, 1, 2))

    (y, _, variance), report = fused(statistics, x, w, bias)
    assert "squared_deviations" in expressions(report)[0]
    np.testing.assert_allclose(variance, np.asarray(y).astype(float).var((0, 1, 2)), rtol=1e-3)


@pytest.mark.parametrize("mean", [1e4, 1e5])
def test_a_large_mean_beside_images_whose_means_differ(mean):
    x = normal(0, 8, 16, 16, 8, mean=mean, dtype=F32) + normal(1, 8, 1, 1, 8, dtype=F32)
    report = check(lambda x, w: (x.var((0, 1, 2)), w @ w), x, normal(2, 16, 16))
    assert "variance" in [x["kind"] for x in report["fusions"]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - 0.5).sum(0),
        lambda x: (2 * (x - 0.5)).sum(0),
        jax.grad(lambda x: x.var(0).sum()),
    ],
    ids=["less a constant", "scaled", "the gradient of a variance"],
)
def test_other_sums_of_differences_are_left_as_they_are(function):
    x = normal(0, 512, 8, mean=1e4, dtype=F32)
    check(lambda x, w: (function(x), w @ w), x, normal(2, 16, 16), kinds=["matmul"])


def test_a_constant_channel_is_normalized_to_zero():
    convolve = Geometry(channels=24)
    x, w, _, bias, _ = arguments(convolve)
    result, _ = fused(lambda x, w: batch_norm(convolve(x, w) * 1e-4 + bias + 7), x, w)
    assert abs(result).max() < 1e-3


def test_deviations_from_another_groups_mean_are_no_variance():
    convolve = Geometry(batch=24, image=(4, 4), channels=24)

    def function(x, w):
        y = convolve(x, w).astype(F32)
        return ((y - y.mean((1, 2)).T[:, None, None]) ** 2).sum((1, 2))

    assert "squared_deviations" not in expressions(check(function, *convolve.arguments()))[0]


@pytest.mark.parametrize(
    ("norm", "shape"), [(batch_norm, (5, 9, 11, 24)), (group_norm, (2, 16, 24, 72))]
)
def test_an_input_from_elsewhere_is_read_once_for_its_mean_and_its_variance(norm, shape):
    def function(x, w):
        return norm(x) @ w

    args = normal(0, *shape, mean=20), normal(1, shape[-1], 8)
    assert "variance" in [x["kind"] for x in check(function, *args)["fusions"]]


def test_a_group_norm_with_channels_first():
    convolve = Geometry(image=(40, 72), batch=1, channels=24, orders=programs.CHANNELS_FIRST)

    def function(x, w):
        norm = programs.group_norm_with_channels_first
        return norm(convolve(norm(x), w))

    assert (
        sum("squared_deviations" in x for x in expressions(check(function, *convolve.arguments())))
        == 2
    )
