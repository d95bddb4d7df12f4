"""Operands whose rows TMA cannot address, which the producer's threads copy where they lie."""

import jax.numpy as jnp
import pytest

import xla_ws
from tests.support.harness import BF16, F32, check, normal, spec

FORMS = {
    "rows of the left": ("mk,kn->mn", (150, 100), (100, 72)),
    "both": ("mk,nk->mn", (150, 74), (72, 74)),
    "columns of the left": ("km,kn->mn", (100, 150), (100, 72)),
    "a batch": ("bmk,bnk->bmn", (2, 150, 36), (2, 72, 36)),
    "two sums": ("amk,akn->mn", (2, 150, 100), (2, 100, 72)),
}


def packed_inputs(fusion):
    return [name for name in fusion["packed"] if name.startswith("x")]


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("form", FORMS)
def test_rows_of_whole_words_need_no_copy(form, dtype):
    spelling, *shapes = FORMS[form]
    args = (normal(n, *shape, scale=0.3, dtype=dtype) for n, shape in enumerate(shapes))
    (fusion,) = check(lambda x, y: jnp.tanh(jnp.einsum(spelling, x, y)), *args)["fusions"]
    assert not packed_inputs(fusion)


def test_what_lies_beside_a_slice_is_not_read():
    x = normal(0, 150, 110).at[:, :2].set(jnp.nan).at[:, 102:].set(jnp.nan).at[140:].set(jnp.nan)
    report = check(lambda x, w: jnp.tanh(x[:140, 2:102] @ w), x, normal(1, 100, 72, scale=0.1))
    assert not packed_inputs(report["fusions"][0])


@pytest.mark.parametrize(("depth", "columns"), [(301, 256), (300, 8192)])
def test_odd_rows_are_copied_and_so_are_those_that_many_tiles_load(depth, columns):
    args = spec(16384, depth), spec(depth, columns)
    report = xla_ws.inspect(lambda x, w: jnp.tanh(x @ w), *args, force=True).to_dict()
    assert packed_inputs(report["fusions"][0]) == ["x0"]
