"""What a fault costs, with one process and with several, and switching while a thread compiles."""

import contextlib
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

import xla_ws
from tests.support.harness import ON_GPU, assert_contract, fused, normal
from xla_ws import backend, rewriter
from xla_ws.errors import BuildError, XlaWsWarning
from xla_ws.fusion.attention.matcher import AttentionMatcher
from xla_ws.fusion.matmul import matcher as matmul
from xla_ws.launch import build
from xla_ws.launch.host import dispatch
from xla_ws.selection import groups

FORCED = {"simulate": not ON_GPU, "force": True}
X, NARROW, WIDE = normal(0, 64, 64), normal(1, 64, 64, scale=0.1), normal(2, 64, 128, scale=0.1)


def two_layers(x, narrow, wide):
    hidden = jnp.tanh(x @ narrow)
    return jnp.tanh(hidden @ wide)


def fail(*_):
    raise KeyError("out of luck")


def break_the_wide_dot(monkeypatch, stage):
    if stage == "matching":
        owner, name, is_wide = matmul, "_regions", lambda dot: dot.shape[1] == 128
    else:
        owner, name, is_wide = groups, "choose", lambda xs: xs[0].dots[0].shape[1] == 128
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda x, *rest: fail() if is_wide(x) else real(x, *rest))


@pytest.mark.parametrize("stage", ["matching", "pricing"])
def test_an_error_in_planning_costs_one_fusion(monkeypatch, stage):
    break_the_wide_dot(monkeypatch, stage)
    with pytest.warns(XlaWsWarning, match="out of luck") as caught:
        result, report = fused(two_layers, X, NARROW, WIDE, strict=False)
    (warning,), (fusion,), (skipped,) = caught, report["fusions"], report["skipped"]
    assert (warning.filename, warning.lineno) == (__file__, two_layers.__code__.co_firstlineno + 2)
    assert fusion["sizes"]["n"] == 64 and "out of luck" in skipped["reason"]
    assert_contract(result, two_layers, X, NARROW, WIDE)
    with pytest.raises(KeyError, match=r"(?s)out of luck.*planning the dot at"):
        fused(two_layers, X, NARROW, WIDE)


def test_an_error_in_attentions_matcher_leaves_the_other_fusions(monkeypatch):
    def layers(x, w):
        for _ in range(2):
            x = jnp.tanh(x @ w)[None, :, None]
            x = jax.nn.dot_product_attention(x, x, x)[0, :, 0]
        return x

    monkeypatch.setattr(AttentionMatcher, "fuse", fail)
    with pytest.warns(XlaWsWarning, match="out of luck") as caught:
        result, report = fused(layers, X, NARROW, strict=False)
    assert len(caught) == len({warning.lineno for warning in caught})
    assert sum("tanh" in str(fusion["expression"]) for fusion in report["fusions"]) == 2
    assert_contract(result, layers, X, NARROW)


@pytest.mark.parametrize(
    "owner, name, raised",
    [
        (rewriter, "Module", KeyError),
        (matmul, "_regions", KeyError),
        (dispatch, "Call", BuildError),
    ],
)
def test_with_several_processes_no_host_falls_back(monkeypatch, owner, name, raised):
    build._build.cache_clear()
    monkeypatch.setattr(owner, name, fail)
    with warnings.catch_warnings(action="ignore", category=XlaWsWarning), xla_ws.enabled(**FORCED):
        jax.jit(lambda x: jnp.tanh(x @ x)).lower(X)
        monkeypatch.setattr(jax, "process_count", lambda: 2)
        with pytest.raises(raised, match=r"(?s)out of luck.*several processes"):
            jax.jit(lambda x: jnp.tanh(x @ x)).lower(X)


class Gate:
    """Holds the first thread that passes it until `during`'s block has ended."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def wait(self):
        self.reached.set()
        assert self.opened.wait(120)

    @contextlib.contextmanager
    def during(self, call):
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(call)
            assert self.reached.wait(120)
            yield
            self.opened.set()
            future.result()


@pytest.fixture
def switch():
    yield lambda on: xla_ws.register(**FORCED) if on else xla_ws.unregister()
    xla_ws.unregister()


@pytest.mark.parametrize("starts_on", [False, True])
@pytest.mark.parametrize("stage", ["hashing", "tracing", "lowering"])
def test_a_switch_during_another_threads_call_leaves_nothing_stale(
    monkeypatch, switch, stage, starts_on
):
    gate, negation = Gate(), jax.jit(jnp.negative).lower(1.0).compiler_ir()
    monkeypatch.setattr(backend, "rewrite", lambda *_: negation)
    wait_in = lambda here: here == stage and gate.wait()

    class Static:
        def __hash__(self):
            wait_in("hashing")
            return 0

    identity = jax.extend.core.Primitive("identity")
    identity.def_abstract_eval(lambda x: x)
    jax.interpreters.mlir.register_lowering(identity, lambda _, x: wait_in("lowering") or [x])
    fn = jax.jit(lambda x, _: wait_in("tracing") or identity.bind(x), static_argnums=1)
    static = Static()

    switch(starts_on)
    with gate.during(lambda: fn(1.0, static)):
        switch(not starts_on)
    for on in (not starts_on, starts_on, not starts_on):
        switch(on)
        assert float(fn(1.0, static)) == (-1 if on else 1)


def test_a_switch_beside_an_idle_thread_keeps_what_was_compiled(switch):
    gate, fn = Gate(), jax.jit(lambda x: jnp.tanh(x @ x))
    with backend.recording() as reports, gate.during(gate.wait):
        for on in (True, False, True):
            switch(on)
            fn.lower(X)
    assert len(reports) == 1
