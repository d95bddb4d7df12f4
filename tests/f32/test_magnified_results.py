"""No result that the program magnifies near zero is computed in scaled f16, even by force."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_ws
from tests.support.harness import F32, check_lines, normal, spec

MATRIX, HEADS = spec(256, 256, dtype=F32), spec(2, 256, 64, dtype=F32)


def report_of(fn, *args):
    return xla_ws.inspect(fn, *args, target="h100", force=True, strict=True).to_dict()


def assert_all_in_scaled_f16(report):
    assert report["fusions"] and not report["skipped"]
    assert all(fusion["scaled_f16"] for fusion in report["fusions"] if fusion["dots"])


MAGNIFIERS = {
    "log": (jnp.log, "logarithm"),
    "log2": (jnp.log2, "logarithm"),
    "log of a magnitude": (lambda y: jnp.log(abs(y)), "logarithm"),
    "log of a sum": (lambda y: jnp.log(y.T[:16] + 1e-30), "logarithm"),
    "log of a join": (lambda y: jnp.log(jnp.concatenate([y, -y])), "logarithm"),
    "reciprocal": (jnp.reciprocal, "divides by"),
    "a clamped divisor": (lambda y: 3 / jnp.maximum(2 * y, 1e-30), "divides by"),
    "an integer power": (lambda y: y**-2, "divides by"),
    "rsqrt": (lambda y: lax.rsqrt(y * y), "power"),
    "a negative power": (lambda y: y**-1.5, "power"),
    "a fractional power": (lambda y: abs(y) ** 0.1, "power"),
    "an unknown power": (lambda y: y ** y.mean(), "power"),
    "log of a minimum": (lambda y: jnp.log(abs(y).min(1)), "logarithm"),
    "log of gathered rows": (lambda y: jnp.log(y[y[:, 0].argsort()]), "logarithm"),
    "a complex log": (lambda y: jnp.log(y + 0j).real, "logarithm"),
    "log of gamma": (lax.lgamma, "logarithm"),
    "log in a condition": (
        lambda y: lax.while_loop(lambda y: jnp.log(y).min() < 0, jnp.cosh, y),
        "logarithm",
    ),
    "log in a loop": (lambda y: lax.map(jnp.log, y), "logarithm"),
    "a divisor in a branch": (
        lambda y: lax.cond(y.sum() > 0, jnp.reciprocal, jnp.sin, y),
        "divides by",
    ),
}


@pytest.mark.parametrize("name", MAGNIFIERS)
def test_a_matmul_stays_with_xla(name):
    after, reason = MAGNIFIERS[name]
    report = report_of(lambda x, w: after(x @ w), MATRIX, MATRIX)
    assert not report["fusions"]
    assert reason in report["skipped"][0]["reason"]


@pytest.mark.parametrize("after, fuses", [(jnp.log, False), (jnp.sin, True)])
def test_the_search_follows_a_result_out_of_a_loop(after, fuses):
    def layers(x, ws):
        return after(lax.scan(lambda x, w: (abs(x @ w), None), x, ws)[0])

    report = report_of(layers, MATRIX, spec(3, 256, 256, dtype=F32))
    assert bool(report["fusions"]) == fuses


def test_the_search_follows_a_gradient_out_of_its_loop():
    def total(ws, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, ws)[0].sum()

    def logarithms(ws, x):
        return jnp.log(abs(jax.grad(total)(ws, x)))

    report = report_of(logarithms, spec(3, 256, 256, dtype=F32), MATRIX)
    (skipped,) = report["skipped"]
    assert len(report["fusions"]) == 2 and "logarithm" in skipped["reason"]


@pytest.mark.parametrize("m, k, n", [(4096, 256, 1), (4096, 1, 256), (4, 8, 4)])
def test_what_xla_multiplies_in_full_f32_is_not_scaled(m, k, n):
    x, w = spec(8, m, k, dtype=F32), spec(8, k, n, dtype=F32)
    report = report_of(lambda x, w: jnp.tanh(x @ w), x, w)
    assert not any(fusion["scaled_f16"] for fusion in report["fusions"])


def test_a_divisor_stays_with_xla_if_another_fusion_has_taken_the_division():
    report = report_of(lambda x, v, w: (x @ v) / (x @ w), MATRIX, MATRIX, MATRIX)
    (fusion,), (skipped,) = report["fusions"], report["skipped"]
    assert "/" in fusion["expression"] and "divides by" in skipped["reason"]


HARMLESS = {
    "softplus": jax.nn.softplus,
    "softplus by hand": lambda y: jnp.log(1 + jnp.exp(y)),
    "softsign": jax.nn.soft_sign,
    "gelu": jax.nn.gelu,
    "a cube": lambda y: y * jnp.tanh(y + y**3.0),
    "a cube by an integer array": lambda y: y ** jnp.array(3),
    "an exponent": lambda y: 0.5**y,
    "a dividend": lambda y: y / 3,
    "a maximum, whose gradient divides by a count": lambda y: jnp.maximum(y, 0),
    "rms norm": lambda y: y * lax.rsqrt(jnp.square(y).mean(-1, keepdims=True)),
    "l2 norm": lambda y: y / jnp.linalg.norm(y, axis=-1, keepdims=True),
    "layer norm": jax.nn.standardize,
    "a loss": lambda y: -jax.nn.log_softmax(y)[:, 0],
}


@pytest.mark.parametrize("name", HARMLESS)
def test_ordinary_layers_and_their_gradients_fuse(name):
    def both(x, w):
        y, pullback = jax.vjp(lambda x, w: HARMLESS[name](x @ w), x, w)
        return y, pullback(jnp.cos(y))

    assert_all_in_scaled_f16(report_of(both, MATRIX, MATRIX))


def adam(g, m, v):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
    return m / (jnp.sqrt(v) + 1e-8)


@pytest.mark.parametrize(
    "update",
    [adam, lambda g, m, v: g / (jnp.sqrt(g * g) + 1e-8), lambda g, m, v: g * lax.rsqrt(v + g * g)],
    ids=["Adam", "Adam's first step", "Adagrad"],
)
def test_a_weight_gradient_fuses_before_an_optimizer(update):
    assert_all_in_scaled_f16(report_of(lambda x, dy, m, v: update(x.T @ dy, m, v), *[MATRIX] * 4))


@pytest.mark.parametrize(
    "after, is_scaled", [(jnp.log, False), (jnp.reciprocal, False), (jnp.negative, True)]
)
def test_attention_takes_two_parts(after, is_scaled):
    def attend(q, k, v):
        return after((jax.nn.softmax(q @ k.mT) @ v)[..., :16])

    (fusion,) = report_of(attend, HEADS, HEADS, HEADS)["fusions"]
    assert (fusion["kind"], fusion["scaled_f16"]) == ("attention", is_scaled)


@pytest.mark.parametrize("after", [jnp.log, jnp.reciprocal])
def test_one_tiny_element_among_both_signs_keeps_its_digits(after):
    table = np.array(normal(0, 64, 256, dtype=F32))
    table[5, 7] = 1e-20
    check_lines(lambda x, w: after(abs(x @ w)), np.eye(64, dtype=F32), table)
