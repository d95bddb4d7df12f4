"""A label's logit, which a warp looks for only in the subtiles that have one of its labels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xla_ws
from tests.support import losses
from tests.support.harness import F32, UNCAPPED, check, dot_in_f32, fused, kernel_of, normal, spec
from xla_ws.emitters.ir.program import If, Let, find
from xla_ws.emitters.ir.terms import Read

TOKENS, WORDS = 200, 1100


def words():
    return jnp.arange(WORDS)


PICKS = {
    "indexed": lambda z, labels: z[jnp.arange(TOKENS), labels.clip(0, WORDS - 1)],
    "compared": lambda z, labels: jnp.where(labels[:, None] == words(), z, 0).sum(1),
    "unequal": lambda z, labels: jnp.where(labels[:, None] != words(), 0, z).sum(1),
    "of a shard": lambda z, labels: jnp.where(words() + labels[3] == labels[:, None], z, 0).sum(1),
    "one for all": lambda z, labels: jnp.where(labels[3] == words(), z, 0).sum(1),
    "the diagonal": lambda z, _: (z * jnp.eye(TOKENS, WORDS, 300, dtype=bool)).sum(1),
}
DENSE = {
    "a fill": lambda z, labels: jnp.where(labels[:, None] == words(), z, 0.5).sum(1),
    "all but one": lambda z, labels: jnp.where(labels[:, None] != words(), z, 0).sum(1),
    "backwards": lambda z, labels: jnp.where(labels[:, None] - words() == 7, z, 0).sum(1),
    "in steps": lambda z, labels: jnp.where(labels[:, None] == words() // 3, z, 0).sum(1),
}


@pytest.mark.parametrize("name", PICKS | DENSE)
def test_every_label_is_found(name):
    def loss(x, w, labels):
        z = dot_in_f32(x, w)
        return jax.nn.logsumexp(z, 1) - (PICKS | DENSE)[name](z, labels)

    # Most rows share a subtile, so that a lone label is all that leads to any other.
    labels = np.full(TOKENS, 5, np.int32)
    labels[3::17] = 63, 64, 255, 256, 511, 700, 1023, 1024, WORDS - 1, WORDS, -100, 2**31 - 1
    args = normal(0, TOKENS, 64), normal(1, 64, WORDS, scale=0.2), jnp.asarray(labels)
    each, _ = fused(loss, *args, kinds="cross_entropy")
    np.testing.assert_allclose(each, loss(*args), rtol=1e-4, atol=1e-3)
    (fusion,) = xla_ws.inspect(loss, *args, force=True, kinds="cross_entropy").fusions
    assert ("any_within" in fusion.bound.kernel.source) == (name in PICKS)


@pytest.mark.hopper
def test_labels_are_found_under_the_next_tile():
    def loss(x, w, labels):
        return losses.integer_labels((x @ w).astype(F32), labels).sum()

    labels = jax.random.randint(jax.random.key(0), (1100,), 0, 4200)
    args = normal(0, 1100, 520), normal(1, 520, 4200, scale=0.05), labels
    forward, _ = check(jax.value_and_grad(loss), *args, cap=UNCAPPED)["fusions"]
    assert forward["parameters"]["deferred"]


def test_the_branch_needs_no_other_warp():
    """Warps differ in whether they take it, which the simulator cannot show."""

    def picked(x, w, weights, labels):
        return jnp.where(labels[:, None] == words(), dot_in_f32(x, w) * weights, 0).sum(1)

    args = spec(TOKENS, 64), spec(64, WORDS), spec(WORDS, dtype=F32), spec(TOKENS, dtype=jnp.int32)
    body = kernel_of(picked, *args).kernel.program.body
    (branch,) = find(If, body)
    assert find(Read, body) and not find(Read, branch)
    assert all(isinstance(statement, Let) for statement in branch.body)
