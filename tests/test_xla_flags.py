"""XLA's flags reach the planner by every route that reaches XLA."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import xla_ws
from tests.support.harness import ON_GPU, normal
from xla_ws import backend, jax_internals, options, xla_flags
from xla_ws.errors import OptionError
from xla_ws.xla_flags import XlaFlags

DETERMINISTIC = "xla_gpu_deterministic_ops"
EXCLUDE = "xla_gpu_exclude_nondeterministic_ops"
EXCESS = "xla_allow_excess_precision"
FORCED = {"simulate": not ON_GPU, "force": True, "strict": True}


@pytest.fixture(params=["variable", "file"])
def set_flags(request, monkeypatch, tmp_path):
    def set_flags(text):
        (file := tmp_path / "my flags").write_text(text)
        monkeypatch.setenv("XLA_FLAGS", text if request.param == "variable" else str(file))

    return set_flags


@pytest.mark.parametrize(
    "text, is_deterministic",
    [
        ("", False),
        (f"--{DETERMINISTIC}", True),
        (f"\n\t --{EXCLUDE}=1\r\n", True),
        (f"--{DETERMINISTIC}='true'", True),
        (f'--{DETERMINISTIC}="True"', True),
        (f"--{DETERMINISTIC}=true --{DETERMINISTIC}=false", False),
        (f"--{DETERMINISTIC}=0\n--{DETERMINISTIC}", True),
        (f"--{DETERMINISTIC}=true --{EXCLUDE}=false", True),
        (f"--xla_dump_to='a --{DETERMINISTIC} b'", False),
        (f'--xla_dump_to="a\\" --{DETERMINISTIC} b"', False),
        (f"--xla_dump_to='a\\' --{DETERMINISTIC}", True),
        (f"--xla_dump_to=a # --{DETERMINISTIC}", False),
    ],
)
def test_determinism_is_read_from_the_variable_or_its_file(set_flags, text, is_deterministic):
    set_flags(text)
    assert options.parse({}).is_deterministic == is_deterministic
    assert options.parse({"deterministic": not is_deterministic}).is_deterministic != (
        is_deterministic
    )


XLA_KEEPS_THE_ROUNDING = f"""
import jax, jax.numpy as jnp
lowered = jax.jit(lambda x: (x * x + x).astype("float32")).lower(jnp.ones(3, "bfloat16"))
print(lowered.compile().as_text() == lowered.compile({{"{EXCESS}": False}}).as_text())
"""


@pytest.mark.parametrize(
    "text",
    [
        f'--{EXCESS} --{EXCESS}="F\\alse"',
        f"--{EXCESS}=0 --xla_dump_hlo_pass_re='x'--{EXCESS}='1'",
        f"--{EXCESS}=false stop --{EXCESS}=true",
    ],
)
def test_xla_reads_odd_flags_in_the_same_way(set_flags, text):
    set_flags(text)
    command = sys.executable, "-c", XLA_KEEPS_THE_ROUNDING
    printed = subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, text=True)
    assert printed.strip() == str(not options.parse({}).allows_excess_precision)


def test_a_file_that_has_gone_counts_as_the_strictest(monkeypatch, tmp_path):
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "gone"))
    assert xla_flags.read() == XlaFlags(is_deterministic=True, allows_excess_precision=False)


def test_compiler_options_win_over_the_variable(set_flags):
    set_flags(f"--{DETERMINISTIC} --{EXCESS}=false")
    assert xla_flags.read() == XlaFlags(True, False)
    assert xla_flags.read([(DETERMINISTIC, "False"), (EXCESS, 1)]) == XlaFlags(False, True)
    lowered = jax.jit(jnp.sin, compiler_options={EXCESS: "True"}).lower(1.0)
    assert jax_internals.flags_of(lowered) == XlaFlags(True, True)


def test_flags_are_not_options():
    for name in ("flags", "allows_excess_precision"):
        with pytest.raises(OptionError, match="unknown option"):
            xla_ws.enabled(**{name: False})


@pytest.fixture
def planned(monkeypatch):
    """The flags that each module was planned under."""
    seen, rewriter = [], backend.ModuleRewriter

    def watched(module, given, *rest):
        seen.append(XlaFlags(given.is_deterministic, given.allows_excess_precision))
        return rewriter(module, given, *rest)

    monkeypatch.setattr(backend, "ModuleRewriter", watched)
    return seen


def test_jits_of_one_function_are_planned_apart_only_if_their_flags_differ(planned):
    fn, x = lambda x: jnp.tanh(x @ x), normal(0, 64, 64)
    with xla_ws.enabled(**FORCED):
        for given in ({}, {EXCLUDE: True}, {EXCESS: False}, {EXCESS: True}, {EXCLUDE: 1}):
            assert "xla_ws_matmul" in jax.jit(fn, compiler_options=given).lower(x).as_text()
    assert planned == [XlaFlags(False, True), XlaFlags(True, True), XlaFlags(False, False)]


def test_compile_plans_again_under_the_options_that_were_in_force_at_lower():
    attention = lambda q, k, v: jax.nn.dot_product_attention(q, k, v).astype("float32").sum()
    args = [normal(seed, 1, 256, 1, 64) for seed in range(3)]
    with backend.recording() as reports:
        with xla_ws.enabled(**FORCED):
            lowered = jax.jit(jax.grad(attention, (0, 1, 2))).lower(*args)
        lowered.compile({EXCESS: True})
        assert len(reports) == 1
        result = lowered.compile({DETERMINISTIC: True})(*args)
        with xla_ws.enabled(**FORCED, deterministic=True):
            expected = jax.jit(jax.grad(attention, (0, 1, 2)))(*args)
    default, by_flag, by_option = (
        [x.bound.kernel.source for x in report.fusions] for report in reports
    )
    assert default != by_flag == by_option
    assert all((a == b).all() for a, b in zip(result, expected, strict=True))


def test_inspect_sees_a_jitted_functions_compiler_options():
    attention = lambda q, k, v: jax.nn.dot_product_attention(q, k, v).astype("float32").sum()
    gradients = jax.grad(attention, (0, 1, 2))
    args = [normal(seed, 1, 256, 1, 64) for seed in range(3)]

    def kernels(fn, **given):
        return len(xla_ws.inspect(fn, *args, force=True, **given).fusions)

    by_flag = kernels(jax.jit(gradients, compiler_options={DETERMINISTIC: True}))
    assert kernels(gradients) != by_flag == kernels(gradients, deterministic=True)
