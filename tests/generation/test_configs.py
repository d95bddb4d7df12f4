"""Stored entries for what generation fuses."""

import jax.numpy as jnp
import pytest

import xla_ws
from tests.generation.test_caches import FP8, attend
from tests.support.harness import BF16, spec
from xla_ws.configs import store
from xla_ws.configs.entry import Entry
from xla_ws.configs.keys.key import Key
from xla_ws.targets.cards import DEFAULT_CARD

LAYER = spec(16, 4096), spec(4096, 4096)


def layer(x, w):
    return jnp.tanh(x @ w)


def planned(*args, fn=layer, **options):
    return xla_ws.inspect(fn, *args, target="h100", strict=True, **options)


@pytest.fixture
def stored(tmp_path):
    """Adds an entry for the layer's fusion of some kind, and gives the file."""
    store.check_writable(path := tmp_path / "configs.jsonl")

    def add(kind, entry):
        (fused,) = planned(*LAYER, kinds=kind, force=True).fusions
        store.write(path, {Key.of(fused.choice.fusion, DEFAULT_CARD): entry})
        return path

    return add


def test_an_entry_for_a_matmul_holds_until_the_skinny_matmul_has_one(stored):
    def kind_and_stages(path):
        (fusion,) = planned(*LAYER, configs=path).to_dict()["fusions"]
        return fusion["kind"], fusion["parameters"]["stages"]

    assert kind_and_stages(stored("matmul", Entry("kernel", {"stages": 3}))) == ("matmul", 3)
    path = stored("skinny_matmul", Entry("kernel", {"stages": 2}))
    assert kind_and_stages(path) == ("skinny_matmul", 2)


def test_a_dot_that_an_entry_leaves_to_xla_does_not_become_a_skinny_matmul(stored):
    assert planned(*LAYER).fusions
    assert not planned(*LAYER, configs=stored("matmul", Entry("xla"))).fusions


def test_caches_of_different_types_have_different_keys():
    def fn(q, k, v, lengths):
        return attend(q, k.astype(BF16), v.astype(BF16), lengths)

    def variant(dtype):
        cache = spec(8, 4096, 8, 128, dtype=dtype)
        args = spec(8, 4, 8, 128), cache, cache, spec(8, dtype=jnp.int32)
        (fused,) = planned(*args, fn=fn).fusions
        return Key.of(fused.choice.fusion, DEFAULT_CARD).variant

    assert variant(BF16) == ""
    assert variant(jnp.int8) == "keys from i8, values from i8"
    assert variant(FP8) != variant(jnp.int8)
