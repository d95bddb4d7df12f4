"""Rewritten modules in JAX's persistent compilation cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import xla_ws
from tests.support.harness import skip_if_the_plugin_is_foreign, spec
from xla_ws import backend, rewriter
from xla_ws.errors import XlaWsWarning
from xla_ws.launch import build

X = spec(256, 256)


@pytest.fixture
def folder(tmp_path):
    skip_if_the_plugin_is_foreign()
    settings = {
        "jax_compilation_cache_dir": str(tmp_path / "cache"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[name] for name in settings}
    for values in (settings, before):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        if values is settings:
            yield tmp_path / "cache"


@pytest.fixture
def plans(monkeypatch):
    """Grows by one for each module that is planned."""
    planned = []

    def counted(*args):
        planned.append(args)
        return rewriter.ModuleRewriter(*args)

    monkeypatch.setattr(backend, "ModuleRewriter", counted)
    return planned


def layer(x):
    return jnp.tanh(x @ x)


def lowered(fn=layer, compiler_options=None, **options):
    """It is traced anew, as in another process. The module names no caller's line."""
    options = {"target": "h100", "force": True, **options}
    with xla_ws.enabled(**options), jax._src.config.traceback_in_locations_limit(0):
        jitted = jax.jit(lambda x: fn(x), compiler_options=compiler_options)
        return jitted.trace(X).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("force", [True, False], ids=["fused", "left to XLA"])
def test_a_module_is_planned_once(folder, plans, force):
    first, second = lowered(force=force), lowered(force=force)
    assert first == second and ("xla_ws_matmul" in first) == force
    assert len(plans) == 1


def test_all_that_can_change_the_result_has_it_planned_again(folder, plans, tmp_path):
    configs = tmp_path / "configs.jsonl"
    for text in ("\n", "\n\n"):
        configs.write_text(text)
        lowered(configs=configs)
    lowered()
    lowered(lambda x: jnp.tanh(x @ x.T))
    lowered(target="h200")
    lowered(kinds="attention")
    lowered(compiler_options={"xla_allow_excess_precision": False})
    assert len(plans) == 7


def test_a_constant_that_jax_passes_as_an_argument_counts_too(folder, plans):
    for offset in (0, 1, 0):
        mask = np.tri(256, k=offset, dtype=bool)
        lowered(lambda x, mask=mask: jnp.where(mask, x @ x, 0), kinds="attention")
    assert len(plans) == 2


def test_a_report_is_made_for_whoever_collects_one(folder):
    lowered()
    with backend.recording() as reports:
        lowered()
    assert [len(report.fusions) for report in reports] == [1]


def test_a_damaged_entry_is_a_miss(folder, plans):
    first = lowered()
    (entry,) = folder.glob("xla_ws-*")
    entry.write_bytes(entry.read_bytes()[:-20])
    assert lowered() == first and len(plans) == 2


def test_a_kernel_that_failed_to_build_is_tried_again(folder, monkeypatch):
    def fail(*_):
        raise OSError("the disk is full")

    with monkeypatch.context() as patch, pytest.warns(XlaWsWarning, match="disk is full"):
        patch.setattr(build, "_build", fail)
        assert "xla_ws_matmul" not in lowered()
    assert "xla_ws_matmul" in lowered()


def test_nothing_is_kept_unless_jax_has_a_cache(plans):
    skip_if_the_plugin_is_foreign()
    assert lowered() == lowered() and len(plans) == 2
