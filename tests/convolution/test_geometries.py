"""Convolutions by themselves and with both gradients, against float64."""

import pytest

from tests.convolution.programs import GEOMETRIES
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
