"""`xla-ws bench` and what it races, as far as they can be checked without a GPU's timings."""

import functools
import itertools
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import xla_ws
from tests.support.harness import ON_GPU, normal
from tests.support.reference import exact
from xla_ws.bench import overhead, suites
from xla_ws.bench.case import Case, Suite
from xla_ws.bench.measure import abstract
from xla_ws.bench.models import gpt2
from xla_ws.bench.suites import SUITES
from xla_ws.bench.workloads import convolutions, experts, float32, norms, quantized
from xla_ws.bench.workloads.operands import FORMS, Operand, from_memory
from xla_ws.bench.workloads.sweep import unseen
from xla_ws.cli import bench
from xla_ws.cli.main import main
from xla_ws.judging import accuracy, race
from xla_ws.launch.kinds import FAMILIES
from xla_ws.tuning import candidates

CASES = [(kind, x) for kind in ("matmul", "attention") for x in SUITES[kind].cases if x.flops]


@pytest.mark.parametrize("kind, case", CASES, ids=[f"{c.name} {c.sizes}" for _, c in CASES])
def test_each_case_runs_our_kernels(kind, case):
    function, types = abstract(case.program)
    report = xla_ws.inspect(function, *types, force=case.force, strict=True).to_dict()
    backward_kernels = 2 if case.sizes[-1] > 128 else 1
    expected = [kind] + ["attention_backward"] * (
        backward_kernels if "backward" in case.name else 0
    )
    assert [fusion["kind"] for fusion in report["fusions"]] == expected
    assert not report["skipped"]


TARGETS = """
import jax, jax.numpy as jnp, numpy as np

def layer(x, w, rows, keys, *, activation):
    print("tracing")
    return {"y": activation(x @ w)[rows], "keys": keys, "name": "static"}

x, keys = jax.ShapeDtypeStruct((64, 64), jnp.bfloat16), jax.random.split(jax.random.key(0))
good = layer, (x, x, np.arange(32), keys), {"activation": jax.nn.gelu}
abstract_rows = layer, (x, x, jax.ShapeDtypeStruct((32,), jnp.int32), keys)
mismatched = jnp.matmul, (x, np.ones(3))
silent = (lambda x: None), (x,)
"""
FILE = "[b]$a_$.py"
"""Markup to rich, and a faulty formula to matplotlib."""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / FILE).write_text(TARGETS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return tmp_path


@pytest.fixture
def command(monkeypatch, capsys, folder):
    """Runs the whole command on any device, with one call for a timing."""
    monkeypatch.setattr(bench, "_device", lambda simulate: "a device")
    monkeypatch.setattr(race, "race", functools.partial(race.race, rounds=2))
    monkeypatch.setattr(race, "INTERVAL", 1e-9)

    def run(*arguments):
        simulate = [] if ON_GPU else ["--simulate"]
        status = main(["bench", *arguments, "--force", *simulate])
        return status, *capsys.readouterr()

    return run


def small_case(name, **changes):
    args = normal(0, 64, 64), normal(1, 64, 64)
    return replace(Case(name, (64,), lambda: (jax.numpy.matmul, args), 2e6, 64), **changes)


def test_a_users_function_gives_a_table_and_a_plot(command, folder):
    status, out, _ = command(f"{FILE}:good", "--plot", "plot.svg")
    title, headings, ours, xla = out.strip().splitlines()
    assert status == 0
    assert title.startswith(f"{FILE}:good on a device")
    assert "peak MiB" in headings and "compile s" in headings and "tokens/s" not in headings
    assert (ours.split()[:2], xla.split()[0]) == ([f"{FILE}:good", "xla_ws"], "xla")
    assert f">{FILE}:good<" in (folder / "plot.svg").read_text()


def test_a_stablehlo_file_is_checked_and_raced(command, folder):
    layer = jax.jit(lambda x, w, rows: jax.nn.gelu(x[rows] @ w))
    args = normal(0, 64, 64), normal(1, 64, 64), jax.numpy.arange(32)
    (folder / "model.mlir").write_text(layer.lower(*args).as_text())
    status, out, _ = command("model.mlir", "--json")
    (row,) = json.loads(out)["results"]
    assert (status, row["fusions"], row["meets_contract"]) == (0, 1, True)


def test_the_sweep_tunes_first_and_races_the_result(command, monkeypatch, folder):
    sweep = SUITES["sweep"]
    assert len(sweep.cases) >= 60
    monkeypatch.setitem(SUITES, "sweep", replace(sweep, cases=sweep.cases[6:7]))
    monkeypatch.setattr(candidates, "_MAX_TILES", 1)
    monkeypatch.setattr(FAMILIES["matmul"], "neighbours", lambda p: [])
    status, out, _ = command("sweep", "--json", "--configs", "kept.jsonl")
    printed = json.loads(out)
    (row,) = printed["results"]
    assert (status, list(row["timings"])) == (0, ["xla_ws", "xla", "tuned"])
    assert printed["sweep"]["least_speedup"] == row["speedup"]["xla"]
    assert '"basis": "measured"' in (folder / "kept.jsonl").read_text()


def test_the_moe_suite_is_checked_and_raced_at_a_tiny_size(command, monkeypatch):
    layer, *_, product = experts.cases("tiny")
    padded = functools.partial(layer.program, experts.padded_dot)
    too_large = replace(layer, reference=padded, is_too_large_for_xla=True)
    monkeypatch.setitem(SUITES, "moe", Suite("sizes", (too_large, product)))
    status, out, err = command("moe", "--json")
    assert status == 0, err
    contenders = [set(row["timings"]) - {"torch"} for row in json.loads(out)["results"]]
    assert contenders == [{"xla_ws"}, {"xla_ws", "xla", "even batch", "dense"}]


def test_the_f32_suite_is_checked_and_raced_at_a_tiny_size(command, monkeypatch):
    tiny = float32.cases("tiny")
    assert [case.name for case in tiny] == [case.name for case in SUITES["f32"].cases]
    names = ["attention, with backward, highest", "x @ w", "MLP, with backward, rows of 1e±15"]
    raced = tuple(next(case for case in tiny if case.name == name) for name in names)
    for case in tiny:
        function, types = abstract(case.program)
        assert jax.tree.leaves(jax.eval_shape(function, *types))
    monkeypatch.setitem(SUITES, "f32", Suite("sizes", raced))
    if not ON_GPU:  # XLA has no TF32 on a CPU, so its error there is no yardstick.
        monkeypatch.setattr(accuracy, "contract", accuracy.same_function)
    status, out, err = command("f32", "--json")
    rows = json.loads(out)["results"]
    assert (status, [row["work"] for row in rows]) == (0, names), err
    for row in rows:
        can_narrow = not row["work"].endswith(("highest", "1e±15"))
        assert ("narrow_float32" in row["memory"]) == can_narrow


def test_the_fp8_suite_is_checked_and_raced_at_a_tiny_size(command, monkeypatch):
    tiny = quantized.cases("tiny")
    assert [case.name for case in tiny] == [case.name for case in SUITES["fp8"].cases]
    assert all(jax.eval_shape(f, *types).size for f, types in (abstract(x.program) for x in tiny))
    forced = tuple(replace(case, force=True) for case in (tiny[0], tiny[-2]))
    monkeypatch.setitem(SUITES, "fp8", Suite("sizes", forced))
    status, out, err = command("fp8", "--json")
    assert status == 0, err
    assert [row["fusions"] for row in json.loads(out)["results"]] == [2, 1]


def test_each_norms_case_traces_at_a_tiny_size_and_its_gradient_has_every_argument():
    tiny = norms.cases("tiny")
    assert [case.name for case in tiny] == [case.name for case in SUITES["norms"].cases]
    for case in tiny[1::2]:
        function, (*primals, cotangent) = abstract(case.program)
        out, *gradients = jax.eval_shape(function, *primals, cotangent)
        assert (out, gradients) == (cotangent, primals)


def test_the_convolution_suite_is_checked_and_raced_at_a_tiny_size(command, monkeypatch):
    tiny = {case.name: case for case in convolutions.cases("tiny")}
    assert list(tiny) == [case.name for case in SUITES["convolution"].cases]
    for name, case in tiny.items():
        function, types = abstract(case.program)
        out, *gradients = jax.tree.leaves(jax.eval_shape(function, *types))
        assert out.dtype == ("float32" if "f32" in name else "bfloat16")
        assert gradients == (jax.tree.leaves(types[:-1]) if name.endswith("_grad") else [])
    raced = tuple(tiny[name] for name in ("conv3x3", "patch_embedding", "transposed_block"))
    monkeypatch.setitem(SUITES, "convolution", Suite("sizes", raced))
    status, out, err = command("convolution", "--json")
    assert status == 0, err
    assert all(row["fusions"] for row in json.loads(out)["results"])


def test_the_unet_block_is_the_same_function_with_channels_first():
    tiny = {case.name: case for case in convolutions.cases("tiny")}
    programs = (tiny[name].program() for name in ("unet_block", "unet_block_nchw"))
    last, first = (exact(function, *args) for function, args in programs)
    np.testing.assert_allclose(first.transpose(0, 2, 3, 1), last, atol=1e-9)


@pytest.mark.parametrize("name, millions", [("resnet", 25.557), ("unet", 121.107)])
def test_a_convolutional_model_has_its_size_and_a_gradient_for_each_parameter(name, millions):
    (case,) = suites.models([name], ["training"]).cases
    step, (params, *others) = abstract(case.program)
    assert sum(x.size for x in jax.tree.leaves(params)) == pytest.approx(millions * 1e6, rel=1e-4)
    assert jax.eval_shape(step, params, *others)["momentum"] == params


def test_the_unseen_sizes_are_the_same_on_every_run_and_none_is_the_sweeps():
    first, again, swept = (
        [case.sizes for case in x.cases] for x in (SUITES["unseen"], unseen(), SUITES["sweep"])
    )
    assert first == again and set(first).isdisjoint(swept)


def test_a_seed_draws_other_sizes_with_every_form_of_operand():
    first, other = unseen().cases, unseen(1).cases
    assert all(a.sizes != b.sizes for a, b in zip(first, other, strict=True))
    for kind, form in itertools.product(("gated", "attention", "one query", "loss"), FORMS):
        assert any(kind in x.name and x.name.endswith(form) for x in other)


@pytest.mark.parametrize("form", FORMS)
def test_an_operand_keeps_its_shape_and_scale_in_every_form(form):
    function, args = from_memory(lambda x: x, [Operand((63, 64), 0.25, form)])
    operand = function(*args)
    assert (operand.shape, operand.dtype) == ((63, 64), jax.numpy.bfloat16)
    assert float(operand.astype("float32").std()) == pytest.approx(0.25, rel=0.1)


def test_a_case_that_is_left_to_xla_is_listed_and_not_run(command, monkeypatch):
    def no_dot():
        return jax.numpy.tanh, [normal(0, 64)]

    def drawn(seed):
        cases = small_case(f"seed {seed}"), small_case("no dot", program=no_dot)
        return Suite("N", cases, times_only_fused=True)

    monkeypatch.setattr(bench.sweep, "unseen", drawn)
    printed = json.loads(command("unseen", "--seed", "7", "--json")[1])
    (row,) = printed["results"]
    assert (row["work"], printed["unseen"]["least_speedup"]) == ("seed 7", row["speedup"]["xla"])
    assert [case["work"] for case in printed["left_to_xla"]] == ["no dot"]
    table = command("unseen", "--seed", "7")[1]
    assert "1 of the 2 cases of unseen are left to XLA" in table and "\n  no dot (" in table


def test_equal_programs_of_a_brief_case_are_timed_once(command, monkeypatch):
    monkeypatch.setitem(SUITES, "matmul", Suite("N", (small_case("brief", is_brief=True),)))
    (row,) = json.loads(command("matmul", "--json", "--kinds", "attention")[1])["results"]
    assert (row["fusions"], row["timings"]["xla_ws"]) == (0, row["timings"]["xla"])


def test_overhead_needs_no_gpu(monkeypatch, capsys):
    for name, value in (("MODEL", gpt2.SIZES["tiny"]), ("GROWTH", 2), ("DOTLESS", [10])):
        monkeypatch.setattr(overhead, name, value)
    assert main(["bench", "overhead", "--json", "--simulate"]) == 0
    out, err = capsys.readouterr()
    costs = json.loads(out)["overhead"]
    assert [cost["work"] for cost in costs] == [
        *("lowering 10 operations with no dot", "one call"),
        *("lowering 1 layers", "lowering 1 layers again", "lowering 2 layers"),
    ]
    assert all(cost["xla"] > 0 and cost["work"] in err for cost in costs)


def test_json_has_every_contender_and_a_failure_costs_nothing_else(command, monkeypatch):
    peers = {"cudnn": lambda: (lambda x, w: x @ w, ()), "wrong": lambda: (lambda x, w: w @ x, ())}
    broken = Suite("N", (small_case("broken", program=lambda: 1 / 0), small_case("next")))
    monkeypatch.setitem(suites.SUITES, "matmul", broken)
    sampled = small_case("sampled", peers=peers, sample=lambda x: x[:, :])
    monkeypatch.setitem(suites.SUITES, "attention", Suite("N", (sampled,)))
    status, out, err = command("matmul", "attention", "--json")
    printed = json.loads(out)
    assert status == 1
    assert [failure["work"] for failure in printed["failures"]] == ["broken", "sampled"]
    assert "broken: ZeroDivisionError" in err and "wrong computes something else" in err
    assert err.count("on a device") == 2
    for row, peer in zip(printed["results"], ("xla", "cudnn"), strict=True):
        for key in ("timings", "tokens_per_second", "memory", "compile_seconds"):
            assert list(row[key]) == ["xla_ws", peer]
        ours, theirs = (timing["seconds"] for timing in row["timings"].values())
        assert row["speedup"] == {peer: theirs / ours}
        assert row["tokens_per_second"][peer] == 64 / theirs
        assert row["memory"][peer]["peak"] - row["memory"][peer]["temporary"] == 3 * 64 * 64 * 2
        assert row["fusions"] == 1 and row["meets_contract"]


@pytest.mark.parametrize(
    "factor, cause, is_timed",
    [(4, "outside the numerics contract", True), (400, "computes something else", False)],
)
def test_a_result_outside_the_contract_fails(command, monkeypatch, factor, cause, is_timed):
    distances, factors = accuracy.distances, iter([1, factor, 1])  # Ours come second.

    def inflated(*results):
        return [replace(x, error=x.error * next(factors)) for x in distances(*results)]

    monkeypatch.setattr(accuracy, "distances", inflated)
    monkeypatch.setitem(suites.SUITES, "matmul", Suite("N", (small_case("work"),)))
    status, out, err = command("matmul")
    assert status == 1 and cause in err
    assert "work (outside the contract)" in out if is_timed else not out


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["matmul", "gpt3"], "unknown target 'gpt3': choose from matmul"),
        (["vit", "--mode", "generation"], "vit has no mode generation"),
        (["matmul", "--seed", "1"], "only unseen draws its sizes"),
        (["absent.py:f"], "absent.py"),
        ([f"{FILE}:absent"], "it defines no 'absent'"),
        ([f"{FILE}:layer"], "it needs example arguments"),
        ([f"{FILE}:abstract_rows"], "give a real array for the argument int32[32]"),
        ([f"{FILE}:mismatched"], "TypeError"),
        ([f"{FILE}:silent"], "returns no arrays"),
        (["matmul", "--plot", "absent/plot.png"], "No such file or directory"),
        (["matmul", "--plot", "plot.txt"], "must end in one of .png"),
        (["models", "mlp", "loss", "--plot", "plot.png"], "need kernels on a GPU"),
    ],
)
def test_bad_input_gives_one_line_and_no_timings(capsys, folder, arguments, cause):
    assert main(["bench", *arguments, "--simulate"]) == 1
    out, err = capsys.readouterr()
    assert not out and not list(folder.glob("plot*"))
    assert cause in err and len(err.splitlines()) == 1


def test_only_what_needs_an_optional_package_asks_for_it(tmp_path):
    script = """
import sys
sys.modules.update(flax=None, optax=None, matplotlib=None)
from xla_ws.cli.main import main
for line in "matmul attention gpt2", "llama", "vit", "mlp", "loss", "matmul --plot " + sys.argv[1]:
    main(["bench", "--simulate", *line.split(maxsplit=2)])
"""
    command = [sys.executable, "-c", script, tmp_path / "plot.png"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    lines = [line for line in done.stderr.splitlines() if line.startswith("xla-ws: ")]
    needs = [line.split()[3].rstrip(":") for line in lines]
    assert needs == ["kernels", "optax", "flax", "flax", "optax", "matplotlib"]


@pytest.mark.parametrize("name", suites.MODELS)
def test_a_model_has_a_case_for_each_mode_and_cudnn_if_it_has_attention_with_no_cap(name):
    inference, training, *generation = suites.models([name]).cases
    assert len(generation) == (name in ("gpt2", "llama", "mixture"))
    assert list(inference.foreign) == list(training.foreign) == ["torch"]
    assert (inference.name, training.name) == (f"{name}, inference", f"{name}, training")
    assert list(training.peers) == ([] if name in ("gemma", "resnet") else ["cudnn"])
    assert training.reference.args[0].remat and not training.program.args[0].remat


@pytest.mark.parametrize("seconds, calls", [(0.001, 320), (0.1, 4), (0.4, 2)])
def test_a_round_takes_no_more_calls_than_it_needs(monkeypatch, seconds, calls):
    made = []
    monkeypatch.setattr(race, "time", SimpleNamespace(perf_counter=lambda: len(made) * seconds))
    (timing,) = race.race({"f": lambda: made.append(1)}, (), rounds=1).values()
    assert timing.seconds == pytest.approx(seconds)
    assert len(made) <= calls
