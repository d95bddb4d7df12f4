"""Whatever parameters a config may give, the result is right."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import pytest

import xla_ws
from tests.support import losses
from tests.support.harness import F16, F32, check, kernel_of, normal, seeds, spec, with_gradients
from xla_ws.configs import store
from xla_ws.configs.entry import Entry
from xla_ws.configs.keys.key import Key
from xla_ws.errors import ParameterError
from xla_ws.launch.completion import completed
from xla_ws.targets.cards import CARDS

VALUES = {
    "tile_m": [64, 128, 256],
    **{name: [16, 32, 64, 128, 256] for name in ("tile_n", "tile_k", "piece")},
    "stages": [2, 3, 5],
    "operand_stages": [2, 3],
    "exchange_stages": [1, 2],
    "consumers": [1, 2, 4],
    "warps": [4, 8, 16],
    "deferred": [0, 24, 64, 256],
    "band": [1, 3, 64],
    "split_k": [1, 2, 3],
    **{name: [False, True] for name in ("persistent", "alternate", "resident", "warp_specialize")},
}


def programs():
    x, w, u = normal(0, 300, 240), *(normal(n, 240, 264, scale=0.06) for n in (1, 2))
    q, k, v = (normal(n, 1, 300, 1, 64) for n in range(3))
    attention = lambda q, k, v, bias=None: jax.nn.dot_product_attention(
        q, k, v, bias, is_causal=True
    )
    loss = lambda x, w, labels: losses.integer_labels(x @ w, labels)
    return [
        (lambda x, w, u: jax.nn.silu(x @ w) * (x @ u), (x, w, u)),
        (lambda x, w, r: ((y := jnp.tanh(x @ w) + r), y.sum(0)), (x, w, normal(3, 300, 264))),
        (with_gradients(attention, 3), (q, k, v)),
        (attention, (q, k, v, normal(3, 1, 1, 300, 300))),
        (with_gradients(loss, 2), (x, w, jnp.arange(300) * 7 % 264)),
    ]


@pytest.mark.parametrize("seed", seeds(5))
def test_any_parameters_that_are_accepted_meet_the_contract(seed, tmp_path, monkeypatch):
    monkeypatch.setitem(CARDS, "h100", card := dataclasses.replace(CARDS["h100"], sms=2))
    chance, entries = random.Random(seed), {}
    fn, args = (each := programs())[seed % len(each)]
    for fused in xla_ws.inspect(fn, *args, force=True, target="h100").fusions:
        given = {}
        for name in chance.sample(list(VALUES), 8):
            more = {**given, name: chance.choice(VALUES[name])}
            try:
                completed(fused.choice.fusion, more, card)
            except ParameterError:
                continue
            given = more
        entries[Key.of(fused.choice.fusion, card)] = Entry(parameters=given)
    store.write(path := tmp_path / "configs.jsonl", entries)
    print(*(entry.parameters for entry in entries.values()))
    report = check(fn, *args, configs=path, target="h100")
    for fusion, entry in zip(report["fusions"], entries.values(), strict=True):
        assert fusion["parameters"].items() >= entry.parameters.items()


def test_what_is_not_given_yields_to_what_is():
    args = [spec(4, 2048, 16, 64)] * 3
    (fused,) = xla_ws.inspect(jax.nn.dot_product_attention, *args).fusions
    assert (fused.bound.parameters.stages, fused.bound.parameters.resident) == (4, True)
    fill = lambda **given: completed(fused.choice.fusion, given, CARDS["h100"])
    assert (fill(tile_n=256, piece=64).tile_m, fill(tile_n=256, piece=64).stages) == (128, 2)
    assert not fill(tile_m=256, consumers=4, tile_n=128).resident


X, W, U = normal(0, 5, 4096), *(normal(n, 4096, 72, scale=0.02) for n in (1, 2))
THIN = {
    "plain": (jnp.matmul, X, W),
    "gated": (lambda x, w, u: jax.nn.silu(x @ w) * (x @ u), X, W, U),
    "rounded": (lambda x, w: (y := x @ w, jnp.where(y > 0.25, y, 0)), X.astype(F16), W.astype(F16)),
    "summed": (
        lambda x, w, b: ((y := jnp.tanh(x @ w + b)), y.sum(0)),
        X,
        W,
        normal(3, 72, dtype=F32),
    ),
    "broadcast": (lambda x, w: jnp.broadcast_to(x[:, :1], x.shape) @ w, X, W),
    "over short dimensions": (
        lambda x, w: jnp.einsum("abcm,acbn->mn", x, w),
        normal(0, 6, 16, 32, 24),
        normal(1, 6, 32, 16, 40, scale=0.02),
    ),
    "batched, over two dimensions": (
        lambda x, w: jax.nn.gelu(jnp.einsum("bckm,cbnk->bnm", x, w)),
        normal(0, 2, 3, 1024, 24),
        normal(1, 3, 2, 40, 1024, scale=0.02),
    ),
}


@pytest.mark.parametrize("name", THIN)
def test_a_thin_matmul_that_is_forced_splits_its_sum(name):
    (fusion,) = check(*THIN[name])["fusions"]
    assert fusion["launch"]["grid"] >= fusion["parameters"]["split_k"] > 1
    assert fusion["sizes"]["k"] in (4096, 3072)


def test_a_sum_stays_whole_if_it_is_odd_or_the_card_is_full():
    for m, k in ((8, 4099), (8192, 4096)):
        bound = kernel_of(jnp.matmul, spec(m, k), spec(k, 1024), kinds=["matmul"])
        assert bound.parameters.split_k == 1
