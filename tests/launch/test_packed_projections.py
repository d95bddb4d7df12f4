"""The gradient of a packed QKV projection, into which attention stores dK and dV directly."""

import jax
import jax.numpy as jnp
import pytest

import xla_ws
from tests.support import xla_gpu
from tests.support.harness import BF16, F32, check, check_lines, normal, spec, with_gradients

HEADS = 2


def attend(q, k, v):
    """Each is batch, sequence, heads, head dimension."""
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def heads_first(q, k, v):
    return (jax.nn.softmax(q @ k.mT / 8) @ v).swapaxes(1, 2)


def split(y):
    return [t.reshape(*y.shape[:2], HEADS, -1) for t in jnp.split(y, 3, -1)]


def stacked(y):
    return y.reshape(*y.shape[:2], 3, HEADS, -1)


def indexed(y, order=(0, 1, 2)):
    y = stacked(y)
    return [y[:, :, n] for n in order]


def as_timm_does(y):
    y = stacked(y).transpose(2, 0, 3, 1, 4)
    return heads_first(y[0], y[1], y[2])


def for_one_example(y):
    y = y.reshape(len(y), 3, HEADS, -1)
    return attend(y[:, 0], y[:, 1], y[:, 2])


SPELLINGS = {
    "split": lambda y: attend(*split(y)),
    "indexed": lambda y: attend(*indexed(y)),
    "in another order": lambda y: attend(*indexed(y, (1, 2, 0))),
    "within each head": lambda y: attend(*jnp.split(y.reshape(*y.shape[:2], HEADS, -1), 3, -1)),
    "under vmap": jax.vmap(for_one_example),
    "transposed": as_timm_does,
}


def layer(attention):
    return with_gradients(lambda x, w: attention(x @ w), 2)


def arguments(depth=64, dtype=BF16):
    x = normal(0, 2, 200, 64, dtype=dtype)
    return x, normal(1, 64, 3 * HEADS * depth, scale=1 / 8, dtype=dtype)


def shares_an_array(fn, *args, **options):
    report = xla_ws.inspect(fn, *args, force=True, strict=True, kinds="attention", **options)
    return any(y.shared_shape for fusion in report.fusions for y in fusion.bound.outputs)


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_stored_in_place(name):
    fn, args = layer(SPELLINGS[name]), arguments()
    assert shares_an_array(fn, *args)
    check(fn, *args, kinds="attention")


def test_a_padded_head_leaves_its_neighbours_alone():
    fn, args = layer(SPELLINGS["within each head"]), arguments(40)
    assert shares_an_array(fn, *args)
    check(fn, *args, kinds="attention")


@pytest.mark.parametrize("scale", [1, 1e-15], ids=["scaled f16", "the fallback"])
def test_in_f32(scale):
    def attention(y):
        return SPELLINGS["split"](y) * jnp.array([1, scale]).reshape(2, 1, 1, 1)

    fn, args = layer(attention), arguments(dtype=F32)
    assert shares_an_array(fn, *args)
    check_lines(fn, *args, kinds="attention")


@pytest.mark.parametrize(
    "attention, options",
    [
        (lambda y: attend(*(2 * t if n == 0 else t for n, t in enumerate(split(y)))), {}),
        (lambda y: attend(*indexed(y, (0, 1, 1))), {}),
        (lambda y: attend(*split(jnp.tanh(y))), {}),
        (SPELLINGS["split"], {"deterministic": True}),
    ],
    ids=["XLA computes a part", "a part is used twice", "XLA fuses the whole", "two kernels"],
)
def test_other_gradients_are_stored_apart(attention, options):
    fn, args = layer(attention), arguments()
    assert not shares_an_array(fn, *args, **options)
    check(fn, *args, kinds="attention", **options)


@xla_gpu.needs_the_compiler
@pytest.mark.parametrize("name", ["split", "transposed"])
def test_xla_only_converts_dq(name):
    program, _ = xla_gpu.compiled(layer(SPELLINGS[name]), spec(32, 1024, 128), spec(128, 384))
    text = program.as_text()
    assert text.count(" dynamic-update-slice(") == 1
    assert " concatenate(" not in text and " pad(" not in text
