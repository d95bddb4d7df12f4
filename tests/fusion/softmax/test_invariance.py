"""The gradient through a softmax's maximum is found to be zero exactly where it is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from xla_ws.fusion.ir.indexing import Space
from xla_ws.fusion.softmax.invariance import stand_ins
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.hlo.module import Module

Q, K, V, COTANGENT = (
    np.random.default_rng(n).standard_normal((rows, 4), np.float32)
    for n, rows in enumerate((5, 7, 7, 5))
)
GATE = np.linspace(0.5, 1.5, 7, dtype=np.float32)

# Each gives the output from `e = exp(s - m)` and `v`.
INVARIANT = {
    "softmax": lambda e, v: e / e.sum(1, keepdims=True) @ v,
    "divided last": lambda e, v: e @ v / e.sum(1, keepdims=True),
    "by the mean": lambda e, v: e / e.mean(1, keepdims=True) @ v,
    "gated": lambda e, v: e * GATE / (e * GATE).sum(1, keepdims=True) @ v,
}
NOT_INVARIANT = {
    "plus one": lambda e, v: e / (e.sum(1, keepdims=True) + 1) @ v,
    "divided twice": lambda e, v: e / e.sum(1, keepdims=True) ** 2 @ v,
    "by a root": lambda e, v: e / jnp.sqrt(e.sum(1, keepdims=True)) @ v,
}


def gradient(normalized, of_the_max=lambda m: m):
    def attend(q, k, v):
        s = q @ k.T
        return normalized(jnp.exp(s - of_the_max(s.max(1, keepdims=True))), v)

    return lambda q, k, v, cotangent: jax.vjp(attend, q, k, v)[1](cotangent)[0]


def replaced_comparisons(function):
    module = Module(jax.jit(function).lower(Q, K, V, COTANGENT).compiler_ir())
    (graph,) = module.graphs
    scores = Scores(next(node for node in graph.nodes if node.op == "dot"))
    assert scores.after_comparing
    space = Space(scores=scores.first.shape)
    _, keys = space.axes("scores")
    found = stand_ins(scores, space, scores.positions(space), (keys,))
    return [(flags.operands[0].op, stand_in.op) for flags, stand_in in found.items()]


@pytest.mark.parametrize("name", {**INVARIANT, **NOT_INVARIANT})
def test_the_comparison_is_replaced_only_if_the_maximum_has_no_gradient(name):
    normalized = {**INVARIANT, **NOT_INVARIANT}[name]
    through, stopped = gradient(normalized), gradient(normalized, jax.lax.stop_gradient)
    with jax.default_matmul_precision("highest"):
        gradients = jax.jit(lambda *xs: (through(*xs), stopped(*xs)))(Q, K, V, COTANGENT)
    has_no_gradient = np.allclose(*gradients, atol=1e-4)
    assert has_no_gradient == (name in INVARIANT)
    assert replaced_comparisons(through) == (
        [("compare", "exponential")] if has_no_gradient else []
    )


def test_a_dependence_that_floats_would_hide_is_found():
    nearly = gradient(lambda e, v: e / (e.sum(1, keepdims=True) + 1e-30) @ v)
    assert not replaced_comparisons(nearly)
