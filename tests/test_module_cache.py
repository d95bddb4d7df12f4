"""Rewritten modules in JAX's persistent compilation cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import xla_ws
from tests.support.harness import skip_if_the_plugin_is_foreign, spec
from xla_ws import backend, module_cache, rewriter
from xla_ws.errors import XlaWsWarning
from xla_ws.fusion.matmul.matcher import MatmulMatcher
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
    """It is traced anew, as in another process, and from another line at each call."""
    options = {"target": "h100", "force": True, **options}
    with xla_ws.enabled(**options):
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


@pytest.mark.parametrize("owner, name", [(build, "_build"), (MatmulMatcher, "match")])
def test_a_fusion_that_an_error_cost_is_tried_again(folder, monkeypatch, owner, name):
    def fail(*_):
        raise MemoryError("no room")

    with monkeypatch.context() as patch, pytest.warns(XlaWsWarning, match="no room"):
        patch.setattr(owner, name, fail)
        assert "xla_ws_matmul" not in lowered()
    assert "xla_ws_matmul" in lowered()


def test_random_keys_need_not_be_read(folder, plans):
    keys = jax.random.split(jax.random.key(0), 256)
    for _ in range(2):
        lowered(lambda x: (x @ x, jax.vmap(jax.random.uniform)(keys)), kinds="attention")
    assert len(plans) == 1


def test_nothing_is_kept_by_code_that_has_been_edited_since_its_import(folder, monkeypatch):
    monkeypatch.setattr(module_cache, "_IMPORTED_AT", 0)
    monkeypatch.setattr(module_cache, "_installation", module_cache._installation.__wrapped__)
    lowered()
    assert not list(folder.glob("xla_ws-*"))


def test_nothing_is_kept_if_jaxs_cache_is_off(folder, plans):
    with jax._src.config.enable_compilation_cache(False):
        assert lowered() == lowered() and len(plans) == 2
