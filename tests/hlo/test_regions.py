"""Attention whose forward and backward passes lie in different regions."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ad_checkpoint, lax

import xla_ws
from tests.support import losses
from tests.support.attentions import full_size
from tests.support.harness import BF16, F32, check, fused, lowered_for_h100, normal, rewritten
from tests.support.programs import PROGRAMS

BATCH, SEQ, HEADS, WIDTH, LAYERS = 2, 72, 3, 32, 2
POLICIES = jax.checkpoint_policies
SCORES = re.compile(rf"tensor<(?!0x)[\dx]*{HEADS}x[\dx]*{SEQ}x{SEQ}x")


def padded(q, k, v, lengths):
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths, is_causal=True)


def flax_masked(q, k, v, lengths):
    valid = jnp.arange(SEQ) < lengths[:, None]
    mask = nn.combine_masks(nn.make_attention_mask(valid, valid), nn.make_causal_mask(valid))
    return nn.dot_product_attention(q, k, v, mask=mask)


def named(q, k, v, lengths):
    s = jnp.einsum("bqhd,bkhd->bhqk", q, k) * WIDTH**-0.5
    s = jnp.where(np.tri(SEQ, dtype=bool), 5 * jnp.tanh(s / 5), -jnp.inf)
    p = ad_checkpoint.checkpoint_name(jax.nn.softmax(s.astype(F32)).astype(BF16), "p")
    return jnp.einsum("bhqk,bkhd->bqhd", p, v)


def divided_late(q, k, v, lengths):
    s = jnp.einsum("bqhd,bkhd->bhqk", q * WIDTH**-0.5, k)
    s = jnp.where(jnp.arange(SEQ) < lengths[:, None, None, None], s, -1e30)
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return jnp.einsum("bhqk,bkhd->bqhd", e, v) / e.sum(-1).swapaxes(1, 2)[..., None]


def layer(attend):
    def apply(x, weights, lengths):
        q, k, v = ((x @ w).reshape(*x.shape[:2], HEADS, WIDTH) for w in weights)
        return x + attend(q, k, v, lengths).reshape(x.shape)

    return apply


def scanned(step, **options):
    return lambda x, ws, n: lax.scan(lambda x, w: (step(x, w, n), None), x, ws, **options)[0]


def once(step):
    return lambda x, ws, n: step(x, ws[0], n)


def by_sequence(attend):
    return lambda *args: lax.map(lambda xs: attend(*xs), [x[:, None] for x in args])[:, 0]


def saving(policy, **options):
    return functools.partial(jax.checkpoint, policy=policy, **options)


def gradient(stack):
    def fn(x, weights, lengths, cotangent):
        y, pullback = jax.vjp(lambda x, w: stack(x, w, lengths), x, weights)
        return y, pullback(cotangent)

    return fn


@functools.cache
def example():
    x, cotangent = (normal(seed, BATCH, SEQ, HEADS * WIDTH) for seed in (0, 1))
    weights = normal(2, LAYERS, 3, HEADS * WIDTH, HEADS * WIDTH, scale=0.08)
    return x, weights, jnp.array([SEQ, 50]), cotangent


def lowered(fn, *args):
    with xla_ws.enabled(target="h100", simulate=True, strict=True, force=True, kinds="attention"):
        return jax.jit(lambda *xs: fn(*xs)).lower(*args).as_text()


def kinds(report):
    return [fusion["kind"].removeprefix("attention") for fusion in report["fusions"]]


def carried(text):
    """The types that loops carry and barriers pass."""
    lines = re.findall(r"stablehlo\.(?:while|optimization_barrier).*", text)
    return re.findall(r"tensor<(\w+)>", " ".join(lines))


STACKS = {
    "scan": (padded, scanned),
    "reversed": (named, functools.partial(scanned, reverse=True)),
    "unrolled by two": (
        divided_late,
        lambda f: lambda x, w, n: scanned(f, unroll=2)(x, jnp.concatenate([w, w]), n),
    ),
    "fully unrolled": (padded, functools.partial(scanned, unroll=True)),
    "nested": (padded, lambda f: lambda x, w, n: scanned(scanned(f))(x, w[:, None], n)),
    "fori_loop": (
        padded,
        lambda f: lambda x, w, n: lax.fori_loop(0, 2, lambda i, x: f(x, w[i], n), x),
    ),
    "remat": (flax_masked, lambda f: scanned(jax.checkpoint(f))),
    "dots saved": (divided_late, lambda f: scanned(saving(POLICIES.dots_saveable)(f))),
    "dots saved, no loop": (flax_masked, lambda f: once(saving(POLICIES.dots_saveable)(f))),
    "dots saved, no barrier": (
        named,
        lambda f: scanned(saving(POLICIES.dots_saveable, prevent_cse=False)(f)),
    ),
    "all saved": (divided_late, lambda f: once(saving(POLICIES.everything_saveable)(f))),
    "weights saved": (named, lambda f: scanned(saving(POLICIES.save_only_these_names("p"))(f))),
    "dots of a loop saved": (
        padded,
        lambda f: saving(POLICIES.dots_saveable)(scanned(f, reverse=True)),
    ),
    "all of a loop saved": (named, lambda f: saving(POLICIES.everything_saveable)(scanned(f))),
    "a loop's output saved": (
        lambda *args: ad_checkpoint.checkpoint_name(by_sequence(flax_masked)(*args), "o"),
        lambda f: once(saving(POLICIES.save_only_these_names("o"))(f)),
    ),
}


@pytest.mark.parametrize("name", STACKS)
def test_no_scores_are_left_and_the_gradient_meets_the_contract(name):
    attend, stack = STACKS[name]
    fn = gradient(stack(layer(attend)))
    assert "_backward" in kinds(check(fn, *example(), kinds="attention"))
    assert not SCORES.search(lowered(fn, *example()))


@pytest.mark.parametrize(
    "name", ["scan_stack_grad", "scan_remat_stack_grad", "unrolled_remat_stack_grad"]
)
def test_a_stack_of_layers_holds_no_scores(name):
    fn, args = full_size(name)
    assert not re.search(r"tensor<[\dx]*16x[\dx]*2048x2048x|2048x2048xi1", rewritten(fn, *args))


def test_a_scanned_stack_of_checkpointed_layers_meets_the_contract():
    fn, args = PROGRAMS["scan_remat_stack_grad"]("small")
    assert set(kinds(check(fn, *args))) == {"matmul", "", "_backward", "rowwise"}


def test_a_scan_hands_over_row_statistics_and_runs_the_forward_kernel_once():
    fn = gradient(scanned(layer(padded)))
    assert kinds(xla_ws.inspect(fn, *example(), force=True, kinds="attention").to_dict()) == [
        "",
        "_backward",
    ]
    assert carried(lowered(fn, *example())).count(f"{LAYERS}x{BATCH}x{HEADS}x{SEQ}xf32") == 2


def test_a_mask_is_made_from_its_lengths_inside_the_loop_and_behind_the_barrier():
    def stack(x, weights, lengths):
        valid = jnp.arange(SEQ) < lengths[:, None]
        mask = nn.combine_masks(nn.make_attention_mask(valid, valid), nn.make_causal_mask(valid))
        step = layer(lambda q, k, v, mask: nn.dot_product_attention(q, k, v, mask=mask))
        return scanned(jax.checkpoint(step))(x, weights, mask)

    types = carried(lowered(gradient(stack), *example()))
    assert types
    assert not any(f"{SEQ}x{SEQ}" in kind for kind in types)


@pytest.mark.parametrize("policy", [None, POLICIES.dots_saveable])
def test_a_window_of_each_layers_own_before_an_mlp(policy):
    def windowed(q, k, v, window):
        distance = jnp.arange(SEQ)[:, None] - jnp.arange(SEQ)
        return jax.nn.dot_product_attention(q, k, v, mask=(distance >= 0) & (distance < window))

    @saving(policy)
    def block(x, own):
        x = layer(windowed)(x, *own)
        return x + jax.nn.gelu(x @ own[0][0]), None

    fn = gradient(lambda x, weights, windows: lax.scan(block, x, (weights, windows))[0])
    assert "_backward" in kinds(check(fn, *example(), kinds="attention"))
    assert not SCORES.search(lowered(fn, *example()))


def test_what_a_checkpoint_with_no_barrier_recomputes_is_not_saved():
    remat = saving(POLICIES.dots_with_no_batch_dims_saveable, prevent_cse=False)
    text = lowered(gradient(scanned(remat(layer(padded)))), *example())
    assert not SCORES.search(text)
    assert not any(kind.endswith("f32") for kind in carried(text))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpointed"])
def test_a_barrier_of_the_users_own_keeps_its_constant(wrap):
    def fn(x, t):
        hidden = lax.optimization_barrier((t, jnp.float32(1.5 * 2**23)))
        return wrap(lambda t, large: (jnp.tanh(x @ x), (t + large) - large))(*hidden)

    (_, rounded), report = fused(fn, normal(0, 64, 64), jnp.array([0.3, 1.7, -5.6]))
    assert (len(report["fusions"]), rounded.tolist()) == (1, [0, 2, -6])


def planned(fn, *args, **options):
    return kinds(xla_ws.inspect(fn, *args, force=True, strict=True, **options).to_dict())


def test_a_complex_constant_in_a_loop():
    def turned(q, *others):
        return padded((q.astype(F32) * 1j * np.complex64(0.6 + 0.8j)).real.astype(BF16), *others)

    fn = gradient(scanned(layer(turned)))
    assert planned(fn, *example(), kinds="attention") == ["", "_backward"]


def test_loops_in_a_row_pair_with_their_own_gradients():
    def stack(x, weights, lengths):
        x = x[:, None]
        for w in weights:
            x = lax.map(lambda x, w=w: layer(padded)(x, w, lengths[:1]), x)
        return x[:, 0]

    assert sorted(planned(gradient(stack), *example(), kinds="attention")) == [
        *[""] * 2,
        *["_backward"] * 2,
    ]


def test_a_loss_over_the_chunks_that_a_loop_is_given():
    def loss(x, w, labels):
        each = lambda c: losses.integer_labels(c[0] @ w.T, c[1])
        return lax.map(each, (x, labels)).sum()

    args = normal(0, 2, 32, 64), normal(1, 272, 64, scale=0.3), jnp.arange(64).reshape(2, 32) * 3
    assert kinds(check(jax.grad(loss, (0, 1)), *args)) == ["cross_entropy"] * 2


def test_a_sum_that_a_kernel_adds_to_is_no_slice_of_the_loops_stack():
    """On a GPU, XLA would write the stack's entry from a buffer that the kernel never saw."""

    def total(x, biases):
        step = lambda x, bias: (jax.nn.dot_product_attention(x, x, x, bias), None)
        return jnp.sin(lax.scan(step, x, biases)[0].astype(F32)).sum()

    args = normal(0, 2, 64, 2, 32, scale=0.5), normal(1, 2, 1, 2, 64, 64, dtype=F32)
    assert kinds(check(jax.grad(total, (0, 1)), *args)) == ["", "_backward"]
    text = lowered_for_h100(jax.grad(total, (0, 1)), *args, force=True).as_text()
    pattern = r"(%\d+):\d = stablehlo.custom_call @\w+\(.*(%\d+)\) .*output_operand_aliases.*"
    ((result, operand),) = re.findall(pattern, text)
    assert f"{operand} = stablehlo.optimization_barrier" in text
    assert text.count(f"stablehlo.optimization_barrier {result}#") == 2


def test_effects_stay_in_their_loops_and_in_order():
    seen = []

    @jax.custom_vjp
    def watched(x, step):
        return x

    def note(what, step):
        jax.debug.callback(lambda i: seen.append(f"{what}{i}"), step, ordered=True)

    watched.defvjp(
        lambda x, step: (note("forward", step), (x, step))[1],
        lambda step, g: (note("back", step), (g, None))[1],
    )

    def stack(x, weights, lengths):
        step = lambda x, wi: (watched(layer(padded)(x, wi[0], lengths), wi[1]), None)
        return lax.scan(step, x, (weights[:2], jnp.arange(2)))[0]

    _, report = fused(gradient(stack), *example(), kinds="attention")
    jax.effects_barrier()
    assert kinds(report) == ["", "_backward"]
    assert seen == ["forward0", "forward1", "back1", "back0"]


@pytest.mark.parametrize(
    "slot", [lambda i: i, lambda i: 3 - i, lambda i: i // 2, lambda i: i + 1], ids=range(4)
)
def test_two_loops_of_the_users_own_read_the_entries_that_they_name(slot):
    """They are joined only if each entry is written once and read once."""

    def fn(x, w):
        def write(i, stack):
            return lax.dynamic_update_index_in_dim(
                stack, jnp.tanh(x @ w[i]), i, 0, allow_negative_indices=False
            )

        def read(i, total):
            entry = lax.dynamic_index_in_dim(stack, slot(i), 0, False, allow_negative_indices=False)
            return jnp.tanh(total @ w[i] + entry)

        stack = lax.fori_loop(0, 4, write, jnp.zeros((4, *x.shape), BF16))
        return lax.fori_loop(0, 4, read, x)

    assert len(check(fn, normal(0, 40, 32), normal(1, 4, 32, 32, scale=0.2))["fusions"]) == 2


def test_scores_are_not_made_again_if_their_maximum_takes_another_way():
    def fn(q, k, v):
        def first(keys):
            block_max = (s := q @ keys.T).max(-1, keepdims=True)
            return s, block_max, jnp.exp(s - block_max).sum(-1)

        scores, block_maxima, sums = lax.map(first, k)
        row_max = block_maxima.max(0)
        return lax.map(lambda xs: jnp.exp(xs[0] - row_max) @ xs[1], (scores, v)), sums

    identity = jnp.stack([jnp.eye(72, dtype=BF16)] * 2)
    q, k = normal(0, 72, 32, scale=2), normal(1, 2, 72, 32, scale=2)
    (weights, _), report = fused(fn, q, k, identity)
    assert report["fusions"]
    np.testing.assert_array_equal(weights.max((0, 2)), 1)


def test_saved_scores_of_a_forward_pass_whose_output_is_not_needed():
    def fn(*args):
        return gradient(once(saving(POLICIES.dots_saveable)(layer(padded))))(*args)[1]

    assert kinds(check(fn, *example(), kinds="attention")) == ["", "_backward"]
    assert not SCORES.search(lowered(fn, *example()))


def test_probabilities_that_a_scan_returns_stay_whole():
    def stack(x, weights, lengths):
        def step(x, w):
            p = jax.nn.softmax((x @ w[0]) @ x.mT / 10)
            return x + p @ x, p

        x, each = lax.scan(step, x, weights[:2])
        return x + each[..., :1].sum(0)

    assert set(kinds(check(gradient(stack), *example()))) == {"matmul"}
