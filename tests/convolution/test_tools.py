"""Convolutions under a mesh, on the report's page, in config files and in the compiler."""

import json

import jax
import pytest

import xla_ws
from tests.convolution.programs import GEOMETRIES, Geometry, batch_norm
from tests.fuzz.references import as_written
from tests.report.test_html import page_of
from tests.support import meshes
from tests.support.harness import assert_close, check, fused, lowered_for_h100, with_gradients
from tests.support.reference import exact
from xla_ws.configs.keys.key import Key

CONVOLVE = Geometry(batch=4, image=(8, 8))
TRAINING = with_gradients(lambda x, w: batch_norm(CONVOLVE(x, w)), 2)


def keys(function, *args):
    fusions = xla_ws.inspect(function, *args, force=True).fusions
    return [Key.of(x.choice.fusion, x.choice.card) for x in fusions]


@pytest.mark.parametrize(
    ("specs", "fusions"), [("d.-.-.- -", 3), ("- -.-.-.d", 3), ("-.d.-.- -", 0)]
)
def test_the_batch_and_the_features_may_be_sharded_and_the_pixels_not(specs, fusions):
    args = CONVOLVE.arguments()
    result, report = fused(TRAINING, *meshes.placed(meshes.mesh(d=2), specs, args), simulate=True)
    assert sum(x["kind"] == "convolution" for x in report["fusions"]) == fusions
    assert_close(result, as_written(TRAINING)(*args), exact(TRAINING, *args))


def test_windows_with_equal_sizes_have_keys_of_their_own():
    forms = (
        Geometry(taps=(1, 3)),
        Geometry(taps=(3, 1)),
        Geometry(taps=(3, 1), kernel_dilation=(2, 1)),
    )
    assert len({key for x in forms for key in keys(x, *x.arguments())}) == 3


@pytest.mark.hopper
def test_an_entry_splits_the_sum_of_the_kernels_gradient_into_any_number_of_parts(tmp_path):
    convolve = Geometry(batch=9, image=(7, 7))
    x, w = convolve.arguments()

    def gradient(x, w, dy):
        return jax.vjp(lambda w: convolve(x, w), w)[1](dy)

    args, path = (x, w, convolve(x, w)), tmp_path / "configs.jsonl"
    (key,) = keys(gradient, *args)
    path.write_text(json.dumps({"version": 2, **key.to_dict(), "parameters": {"split_k": 3}}))
    (fusion,) = check(gradient, *args, configs=path, force=False)["fusions"]
    assert fusion["parameters"]["split_k"] == 3


def test_the_page_shows_them():
    assert "convolution_0" in "".join(
        page_of(TRAINING, *CONVOLVE.arguments(), force=True).itertext()
    )


@pytest.mark.parametrize(("name", "specialize"), [("odd sizes", True), ("transposed", False)])
def test_the_kernels_compile(name, specialize):
    convolve = GEOMETRIES[name]
    options = {"force": True, "warp_specialize": specialize}
    lowered = lowered_for_h100(
        lambda *xs: batch_norm(convolve(*xs)), *convolve.arguments(), **options
    )
    assert "@triton_kernel_call_ffi" in lowered.as_text()
