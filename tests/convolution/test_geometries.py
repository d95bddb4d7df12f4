"""Convolutions by themselves and with both gradients, against float64."""

import pytest

from tests.convolution.programs import CHANNELS_FIRST, GEOMETRIES, MATMULS, Geometry
from tests.support.harness import F16, F32, check, with_gradients


def kinds(report):
    return [fusion["kind"] for fusion in report["fusions"]]


@pytest.mark.parametrize("name", GEOMETRIES)
def test_a_convolution_and_its_gradients(name):
    convolve = GEOMETRIES[name]
    report = check(with_gradients(convolve, 2), *convolve.arguments())
    assert kinds(report) == ["convolution"] * 3


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("name", ["a map of whole boxes", "strides"])
def test_other_types(name, dtype):
    convolve = GEOMETRIES[name]
    report = check(with_gradients(convolve, 2), *convolve.arguments(dtype))
    assert kinds(report) == ["convolution"] * 3


@pytest.mark.parametrize("name", MATMULS)
def test_one_that_is_a_matmul_becomes_one(name):
    convolve = MATMULS[name]
    report = check(with_gradients(convolve, 2), *convolve.arguments(), kinds=["matmul"])
    assert kinds(report) == ["matmul"] * 3


def test_an_upsampling_by_whole_patches_is_a_matmul():
    convolve = Geometry(taps=(2, 2), features=32, padding=((1, 1), (1, 1)), input_dilation=(2, 2))
    assert kinds(check(convolve, *convolve.arguments(), kinds=["matmul"])) == ["matmul"]


def test_a_1x1_with_channels_first_stays_a_convolution():
    convolve = Geometry(image=(7, 7), taps=(1, 1), orders=CHANNELS_FIRST)
    assert kinds(check(with_gradients(convolve, 2), *convolve.arguments())) == ["convolution"] * 3
