"""A brief run of the fuzzer, and proof that it would notice a fault."""

import functools
import os
import re
import time

import numpy as np
import pytest

from tests.fuzz import campaign
from tests.fuzz.brief import check_seeds
from tests.fuzz.generator import generate
from tests.fuzz.oracle import Allowance, Output, Trial, Violation
from tests.fuzz.program import Normal, Program, Value
from tests.fuzz.ranges import Distorted
from tests.support.harness import ON_GPU
from xla_ws.launch.host import dispatch
from xla_ws.simulator.run import simulate

ATTENTION = """
def program(q, k, v):
    s = jnp.einsum("hqd,hkd->hqk", q, k, preferred_element_type=f32) / 4
    p = nn.softmax(jnp.where(jnp.arange(264) <= jnp.arange(264)[:, None], s, -1e9))
    return jnp.einsum("hqk,hkd->hqd", p.astype(bf16), v)
"""
STORED = r"\.store\((?!gl\.)(\w+)"
FAULTS = {
    "no rescaling": (
        r"convert_layout\(correction,",
        "convert_layout(correction * 0 + 1,",
        "misses the bound",
    ),
    "a mask off by one": (" <= ", " < ", "misses the bound"),
    "a block skipped": (r"in range\(full_low,", "in range(full_low + 1,", "output 0"),
    "an error of 1%": (STORED, r".store((\1 * 1.01)", "misses the bound"),
    "a NaN lost": (STORED, r".store(gl.where(\1 == \1, \1, 0)", "where XLA has nan"),
    "a NaN made": (STORED, r".store(gl.where(\1 > 1, float('nan'), \1)", "has nan"),
}


def test_random_programs_meet_the_contract():
    kinds = check_seeds(range(4))
    assert kinds == {"matmul", "attention", "attention_backward", "cross_entropy"}


def test_random_f32_programs_meet_the_contract():
    kinds = check_seeds([0, 9, 10], f32=True)
    assert kinds >= {"matmul", "attention", "attention_backward"}


@pytest.mark.parametrize("f32", [False, True])
def test_random_programs_with_experts_meet_the_contract(f32):
    kinds = check_seeds(range(3), f32=f32, experts=True)
    assert "ragged_dot" in kinds


def test_random_programs_that_generate_meet_the_contract():
    kinds = check_seeds(range(8), generation=True)
    assert kinds >= {"skinny_matmul", "attention"}


def test_random_programs_with_norms_meet_the_contract():
    kinds = check_seeds([0, 1, 173], norms=True)
    assert "rowwise" in kinds


@pytest.mark.parametrize("f32, seeds", [(False, [38, 54, 64]), (True, [244, 264])])
def test_random_programs_with_convolutions_meet_the_contract(f32, seeds):
    kinds = check_seeds(seeds, f32=f32, convolutions=True)
    assert kinds >= {"convolution", "rowwise"}


def test_random_programs_in_8_bits_meet_the_contract():
    kinds = check_seeds(range(4), quantized=True)
    assert kinds >= {"matmul", "ragged_dot"}


@pytest.mark.parametrize("f32", [False, True])
def test_a_seed_always_gives_the_same_program(f32):
    first, second = generate(3, f32), generate(3, f32)
    assert str(first) == str(second) != str(generate(4, f32))
    np.testing.assert_equal(first.arguments(), second.arguments())


@functools.cache
def attention_with_a_nan():
    q, k, v = (Value(name, (2, 264, 16), "bf16") for name in "qkv")
    trial = Trial(Program(0, ATTENTION, dict.fromkeys((q, k, v), Normal()), {v: np.nan}, {}, 132))
    trial.judge()
    assert trial.allowances == {Allowance.VANISHED}
    return trial


@pytest.mark.skipif(ON_GPU, reason="the faults are planted in the simulator")
@pytest.mark.parametrize("fault", FAULTS)
def test_the_oracle_finds_a_planted_fault(fault, monkeypatch):
    trial, (pattern, replacement, message) = attention_with_a_nan(), FAULTS[fault]

    def faulty(kernel, *arrays):
        source, count = re.subn(pattern, replacement, kernel.source)
        assert count
        simulate(kernel, *arrays, source=source)

    monkeypatch.setattr(dispatch, "simulate", faulty)
    with pytest.raises(Violation, match=message):
        trial.judge()


def test_the_oracle_finds_small_rows_that_an_f32_program_has_lost(monkeypatch):
    x, w = (Value(name, (64, 64), "f32") for name in "xw")
    inputs = {x: Distorted(Normal(), "spread", 0, (-15, 0)), w: Normal()}
    trial = Trial(Program(0, "program = jnp.matmul", inputs, {}, {}, 132, is_f32=True))
    trial.judge()

    def flushed(draw):
        (y,) = Trial.outputs(trial, draw)
        y.ours[abs(y.ours) < 1e-10] = 0
        return [y]

    monkeypatch.setattr(trial, "outputs", flushed)
    with pytest.raises(Violation, match="a line misses the bound"):
        trial.judge()


ONE_KEY_TO_A_QUERY = """
def program(q, k, v):
    def attend(q):
        s = jnp.where(jnp.eye(64, dtype=bool), jnp.dot(q, k.T, preferred_element_type=f32), -inf)
        return jnp.exp(s - nn.logsumexp(s, -1, keepdims=True)) @ v
    return jax.vjp(attend, q)[1](v[::-1])
"""


def test_a_gradient_that_cancels_is_held_to_tf32_in_a_program_of_16_bits_too():
    q, k, v = (
        Value("q", (64, 64), "bf16"),
        Value("k", (64, 64), "bf16"),
        Value("v", (64, 64), "f32"),
    )
    trial = Trial(Program(0, ONE_KEY_TO_A_QUERY, dict.fromkeys((q, k, v), Normal()), {}, {}, 132))
    trial.judge()
    assert trial.allowances == {Allowance.RESIDUE}


def test_an_infinity_may_stand_for_a_nan_only_where_float64_has_it(monkeypatch):
    x = Value("x", (2,), "bf16")
    trial = Trial(Program(0, "program = jnp.negative", {x: Normal()}, {}, {}, 132))

    def judge(*values):
        output = Output(*(np.array([1, value]) for value in values))
        monkeypatch.setattr(trial, "outputs", lambda _: [output])
        trial.judge()

    judge(np.inf, np.nan, np.inf)
    assert trial.allowances == {Allowance.SWAPPED}
    for ours, xla, exact in (1, np.nan, np.inf), (-np.inf, np.nan, np.inf), (np.inf, 1, np.inf):
        with pytest.raises(Violation, match="where XLA has"):
            judge(ours, xla, exact)


def test_a_sum_may_overflow_only_near_the_end_of_the_range(monkeypatch):
    def judge(size):
        inputs = {Value("x", (100,), "f32"): Normal(scale=0, mean=size)}
        trial = Trial(Program(0, "program = jnp.sum", inputs, {}, {}, 132))
        (y,) = trial.outputs(0)
        monkeypatch.setattr(trial, "outputs", lambda _: [Output(np.inf * y.ours, y.xla, y.exact)])
        trial.judge()
        return trial.allowances

    assert judge(1e34) == {Allowance.RANGE}
    with pytest.raises(Violation, match="has inf"):
        judge(1e32)


def test_a_product_with_a_one_hot_may_ignore_an_infinity_and_must_then_be_right(monkeypatch):
    x = Value("x", (), "f32")
    source = "program = lambda x: (jnp.array([x, -inf]) * np.float32([1, 0])).sum()"
    trial = Trial(Program(0, source, {x: Normal()}, {}, {}, 132))

    def judge(factor):
        def outputs(draw):
            (y,) = Trial.outputs(trial, draw)
            return [Output(factor * trial._program.arguments(draw)[0], y.xla, y.exact)]

        monkeypatch.setattr(trial, "outputs", outputs)
        trial.judge()

    judge(1)
    assert trial.allowances == {Allowance.VANISHED}
    with pytest.raises(Violation, match="misses the bound"):
        judge(2)


def test_a_campaign_outlives_workers_that_crash_or_hang():
    crashes = list(campaign.outcomes([3, 4], workers=1, limit=60, task=os._exit))
    assert [x.failure for x in crashes] == [
        f"crash: the worker ended with status {status}" for status in (3, 4)
    ]
    (hang,) = campaign.outcomes([60], workers=2, limit=0.1, task=time.sleep)
    assert hang.failure.startswith("hang")
    assert campaign.summary([*crashes, hang]).endswith("3 failed: 3 4 60")


HUGE_SCORES = """
def program(x, w):
    s = x @ w.T / 3
    return jnp.exp(s - nn.logsumexp(s, -1, keepdims=True))
"""


def references_for_huge_scores(seed):
    x, w = (Value(name, (64, 16), "f32") for name in "xw")
    inputs = {x: Normal(scale=1e10, mean=3e10), w: Normal(mean=3)}
    (y,) = Trial(Program(seed, HUGE_SCORES, inputs, {}, {}, 132, is_f32=True)).outputs(0)
    is_a_softmax = all(np.allclose(p.max(-1), 1) for p in (y.xla, y.exact))
    return campaign.Outcome(seed, None if is_a_softmax else "wrong: a reference is no softmax")


def test_the_references_give_a_softmax_of_huge_scores():
    """That takes a rounded product in XLA's exponent, and an unrounded logsumexp in float64's."""
    (outcome,) = campaign.outcomes([0], workers=1, limit=300, task=references_for_huge_scores)
    assert not outcome.failure
