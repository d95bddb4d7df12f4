"""What a config's key survives, and what it tells apart."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xla_ws
from tests.support.tuned_programs import (
    BF16,
    F32,
    HEADS,
    LENGTH,
    PROGRAMS,
    UP,
    X,
    attention,
    band,
    loss,
    masked,
    scored,
    spec,
    with_gradient,
)
from xla_ws import backend
from xla_ws.configs.keys.key import Key
from xla_ws.targets.cards import DEFAULT_CARD

VERSION_2 = json.loads(Path(__file__).with_name("keys_version_2.json").read_text())
LOSS = PROGRAMS["loss"][1]
RESIDUAL = X, UP, spec(1024, 768)


def keys(fn, args, **options):
    fusions = xla_ws.inspect(fn, *args, force=True, target="h100", **options).fusions
    return [Key.of(x.choice.fusion, DEFAULT_CARD) for x in fusions]


def training_keys(fn):
    return keys(with_gradient(fn, 3), [HEADS[0], *HEADS])


def positions():
    return jnp.arange(LENGTH)[:, None], jnp.arange(LENGTH)


def of_positions(mask):
    return masked(lambda: mask(*positions()))


@pytest.mark.parametrize("name", VERSION_2)
def test_keys_are_those_in_users_files(name):
    """With any version of JAX. A key that has to change needs a new version, and a migration."""
    fn, args, options = PROGRAMS[name]
    assert [key.to_dict() for key in keys(fn, args, **options)] == VERSION_2[name]


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x, w, r: r + jax.nn.sigmoid(x @ w),
        lambda x, w, r: 1 / (1 + jnp.exp(-(x @ w))) + r * 1 + 0,
        lambda x, w, r: (jax.nn.sigmoid((x @ w).astype(F32)) + r).astype(BF16),
        lambda x, w, r: jax.nn.sigmoid(jax.lax.reduce_precision(x @ w, 8, 7)) + r,
        lambda x, w, r: jax.nn.sigmoid(x @ w / 3) - 0.25 * r,
    ],
)
def test_a_matmuls_key_survives_spellings_roundings_and_factors(spelling):
    assert keys(spelling, RESIDUAL) == keys(lambda x, w, r: jax.nn.sigmoid(x @ w) + r, RESIDUAL)


def test_epilogues_that_cost_or_gain_otherwise_have_other_keys():
    epilogues = [
        lambda y, r: y + r,
        lambda y, r: y * r,
        lambda y, r: 0.5 * (y + r),
        lambda y, r: jnp.maximum(y + r, 0),
        lambda y, r: jnp.maximum(y, 0) + r,
        lambda y, r: jnp.tanh(y) + r,
        lambda y, r: jnp.tanh(jnp.tanh(y)) + r,
        lambda y, r: jnp.sin(y) + r,
        lambda y, r: jnp.tanh(y) + r[0],
        lambda y, r: (jnp.tanh(y) + r).astype(F32),
        lambda y, r: (jnp.tanh(y) + r, y),
    ]
    found = {key for f in epilogues for key in keys(lambda x, w, r, f=f: f(x @ w, r), RESIDUAL)}
    assert len(found) == len(epilogues)


@pytest.mark.parametrize("total", [jnp.sum, lambda x: 2.0**15 * x.mean(), lambda x: x.sum() / 7])
def test_a_losss_keys_survive_its_factor(total):
    scaled = jax.value_and_grad(functools.partial(loss, total=total), (0, 1))
    assert keys(scaled, LOSS) == keys(jax.value_and_grad(loss, (0, 1)), LOSS)


def test_the_gradients_of_other_losses_have_other_keys():
    deeper = spec(1024, 512), spec(512, 4096), LOSS[2]
    programs = [PROGRAMS[name][:2] for name in ("loss_grad", "capped_loss_grad", "f32_loss_grad")]
    programs.append((PROGRAMS["loss_grad"][0], deeper))
    assert len({keys(*program)[1] for program in programs}) == len(programs)


@pytest.mark.parametrize(
    "spelling",
    [
        of_positions(lambda q, k: k <= q),
        of_positions(lambda q, k: ~(q - k + 1 <= 0)),
        masked(lambda: jnp.tril(jnp.ones((LENGTH, LENGTH), bool))),
        scored(lambda s: s + jnp.where(band(LENGTH, jnp), 0, -1e30).astype(BF16)),
        scored(lambda s: jnp.where(~band(LENGTH, jnp), -1e30, 0.7 * s), scores_in=F32),
    ],
)
def test_the_spellings_of_a_causal_mask_have_one_key(spelling):
    found = training_keys(spelling)
    assert found == training_keys(of_positions(lambda q, k: q >= k))
    assert [key.mask for key in found] == ["causal", "causal"]


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (attention, ""),
        (masked(lambda: band(LENGTH)), "causal"),
        (masked(lambda: band(100)), "window 100"),
        (masked(lambda: band(101, jnp)), "window 101"),
        (scored(lambda s: s + np.where(band(32), 0, -np.inf).astype(F32)), "window 32"),
        (scored(lambda s: jnp.where(band(LENGTH, jnp), s, -1e4)), "causal"),
        (scored(lambda s: jnp.where(band(LENGTH, jnp), s, -100)), "causal, skips no blocks"),
        (of_positions(lambda q, k: q + 8 >= k), "-8 <= query - key"),
        (of_positions(lambda q, k: abs(q - k) <= 16), "-16 <= query - key <= 16"),
    ],
)
def test_a_constant_mask_is_named_by_what_it_hides(fn, name):
    assert [key.mask for key in training_keys(fn)] == [name, name]


@pytest.mark.parametrize(
    "mask",
    [
        lambda size, q, k: q // size >= k // size,
        lambda size, q, k: (q >= k) & ((q - k) % size == 0),
        lambda size, q, k: (q >= k) | (k < size),
        lambda size, q, k: (k < LENGTH - size) & (q >= 0),
    ],
)
def test_other_constant_masks_are_told_apart_by_their_values(mask):
    def name(fn):
        (key,) = keys(fn, HEADS)
        return key.mask

    names = [name(of_positions(functools.partial(mask, size))) for size in (32, 64)]
    stored = mask(32, np.arange(LENGTH)[:, None], np.arange(LENGTH))
    assert names[0] != names[1]
    assert names[0] == name(masked(lambda: stored))
    assert names[0].endswith(f"keeps {stored.mean():.0%}")


@pytest.mark.parametrize("is_scanned", [False, True])
def test_the_backend_knows_a_constant_mask_as_inspect_does(is_scanned):
    """A newer JAX passes such a mask as an argument."""
    fn = masked(lambda: band(100))

    def scanned(q, k, v):
        return jax.lax.scan(lambda x, _: (fn(x, k, v), None), q, length=3)[0]

    program = scanned if is_scanned else fn
    with xla_ws.enabled(simulate=True, force=True), backend.recording() as reports:
        jax.jit(program).lower(*HEADS)
    found = [Key.of(x.choice.fusion, DEFAULT_CARD) for x in reports[0].fusions]
    assert found == keys(program, HEADS)
    assert [key.mask for key in found] == ["window 100"]


def test_a_long_mask_is_named_from_some_of_its_rows():
    args = [spec(1, 2**17, 1, 64)] * 3
    (key,) = keys(functools.partial(jax.nn.dot_product_attention, is_causal=True), args)
    assert key.mask == "causal"


def test_a_mask_that_arrives_at_run_time_is_named_by_its_form():
    def name(mask):
        fn = scored(lambda s, at: jnp.where(mask(at[:, None], at) & band(LENGTH, jnp), s, -jnp.inf))
        (key,) = keys(fn, [*HEADS, spec(LENGTH, dtype=jnp.int32)])
        return key.mask

    assert name(lambda q, k: q == k) == "causal & i32[m] - i32[n] == 0"
    assert name(lambda q, k: q - k < 64) == "causal & i32[m] - i32[n] < 64"
    assert name(lambda q, k: k >= q - 63) == "causal & i32[m] - i32[n] < 64"
    assert name(lambda q, k: k >= q - 127) == "causal & i32[m] - i32[n] < 128"


def test_each_kernel_of_a_backward_pass_has_a_key_of_its_own():
    """At 256 features and with few keys, dV, dK and dQ each take a kernel."""
    found = keys(with_gradient(attention, 3), [spec(2, 4, LENGTH, 256)] * 4)
    assert len(set(found)) == len(found) == 4
