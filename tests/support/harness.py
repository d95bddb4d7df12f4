"""Runs a program through the backend, on the GPU if there is one and else on the simulator."""

import importlib.metadata
import os

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest

import xla_ws
from tests.fuzz.references import as_written, jit_like_a_gpu
from tests.support.lines import SLACK, LineJudge
from tests.support.reference import exact, exact_each
from xla_ws import backend, inspection

ON_GPU = backend.card_of(jax.local_devices()[0]) is not None
TARGET = os.environ.get("XLA_WS_TEST_TARGET")
"""The card whose kernels run, if it is not the one that is present, or the H100."""
_CARD = inspection.card_for(backend.parse_options({"target": TARGET}))
IS_PORTABLE = _CARD.architecture.is_portable
ROOMY = pytest.mark.skipif(_CARD.shared_memory < 2**17, reason="it does not fit in 99 KiB")
_FORCED = {"target": TARGET, "simulate": not ON_GPU, "force": True, "strict": True}
BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32

CPU_ERROR_CAP = 1e-2
"""XLA on the CPU can be far less accurate than on the GPU, which would make the bound too kind."""
UNCAPPED = np.inf
"""For a program whose own roundings cost over 1%, on a GPU too."""


def seeds(default):
    return range(int(os.environ.get("XLA_WS_TEST_SEEDS", default)))


def dot_in_f32(x, w):
    return jnp.dot(x, w, preferred_element_type=F32)


def normal(seed, *shape, scale=1.0, mean=0.0, dtype=BF16):
    values = mean + scale * np.random.default_rng(seed).standard_normal(shape)
    return jnp.asarray(np.asarray(values).astype(dtype))


def spec(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def with_gradients(fn, count=3, cotangent=jnp.cos):
    """Of the first `count` arguments. `cotangent` makes one from the output."""

    def both(*args):
        y, backward = jax.vjp(lambda *xs: fn(*xs, *args[count:]), *args[:count])
        return y, backward(cotangent(y))

    return both


def fused(fn, *args, **options):
    """The result of `fn` with the backend forced on, and the report as a dictionary."""
    (result,), report = fused_each(fn, [args], **options)
    return result, report


def fused_each(fn, inputs, **options):
    options = {**_FORCED, **options}
    with xla_ws.enabled(**options), backend.recording() as reports, jit_like_a_gpu() as jit:
        jitted = jit(lambda *xs: fn(*xs))
        results = jax.block_until_ready([jitted(*args) for args in inputs])
    return results, reports[-1].to_dict()


def compiled(fn, *args, **options):
    """`fn` with the backend forced on, for any arguments of these types, and the report."""
    options = {**_FORCED, **options}
    with xla_ws.enabled(**options), backend.recording() as reports, jit_like_a_gpu() as jit:
        executable = jit(lambda *xs: fn(*xs)).lower(*args).compile()
    return executable, reports[-1].to_dict()


def skip_if_the_plugin_is_foreign():
    plugins = importlib.metadata.distributions(name="jax-cuda13-plugin")
    if (plugin := next(plugins, None)) and plugin.version != jaxlib.__version__:
        pytest.skip("the CUDA plugin is for another jaxlib")


def lowered_for_h100(fn, *args, **options):
    skip_if_the_plugin_is_foreign()
    with xla_ws.enabled(**{"target": "h100", "strict": True, **options}):
        return jax.jit(lambda *xs: fn(*xs)).trace(*args).lower(lowering_platforms=("cuda",))


def rewritten(fn, *args, **options):
    """The StableHLO that the default options leave on an H100, with no kernel compiled."""
    with xla_ws.enabled(target="h100", simulate=True, strict=True, **options):
        return jax.jit(lambda *xs: fn(*xs)).lower(*args).as_text()


def kernel_of(fn, *args, **options):
    (fusion,) = xla_ws.inspect(fn, *args, force=True, strict=True, **options).fusions
    return fusion.bound


def check(fn, *args, cap=CPU_ERROR_CAP, **options):
    """Asserts the numerics contract, and returns the report."""
    return check_each(fn, [args], [cap], **options)


def check_each(fn, inputs, caps=None, **options):
    """For inputs of one type, which share their compilations."""
    results, report = fused_each(fn, inputs, **options)
    truths, caps = exact_each(fn, inputs), caps or [CPU_ERROR_CAP] * len(inputs)
    xla = as_written(fn)
    for result, args, truth, cap in zip(results, inputs, truths, caps, strict=True):
        assert_close(result, xla(*args), truth, cap)
    return report


def check_lines(fn, *args, slack=SLACK, may_vanish=False, **options):
    """Asserts the contract for each row and each column of every result, and returns the report.

    With `may_vanish`, a result may be finite where XLA's has a NaN from a masked position.
    """
    result, report = fused(fn, *args, **options)
    LineJudge(fn, *args).check(result, args, slack, may_vanish)
    return report


def assert_contract(result, fn, *args, cap=CPU_ERROR_CAP):
    assert_close(result, as_written(fn)(*args), exact(fn, *args), cap)


def assert_close(result, xla, truth, cap=CPU_ERROR_CAP):
    leaves = jax.tree.leaves
    assert jax.tree.structure(result) == jax.tree.structure(xla)
    for ours, theirs, true in zip(leaves(result), leaves(xla), leaves(truth), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs, true = (np.asarray(x).astype(np.float64) for x in (ours, theirs, true))
        finite = np.isfinite(theirs)
        np.testing.assert_array_equal(ours[~finite], theirs[~finite])
        ours, theirs, true = ours[finite], theirs[finite], true[finite]
        error, xla_error, size = map(np.linalg.norm, (ours - true, theirs - true, true))
        # A result that is zero but for rounding, as a key bias's gradient is, has no scale to cap.
        if not ON_GPU and xla_error < size:
            xla_error = min(xla_error, cap * size)
        assert error <= 2 * xla_error + 1e-4 * size
