"""The tuner, with a clock that the test sets, and the commands `tune` and `annotate`."""

import dataclasses
import functools
import json
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import mlir

import xla_ws
from tests.quantized import programs as quantized
from tests.support import losses, meshes
from tests.support.harness import F32, ON_GPU, assert_contract, check, fused, normal, spec
from xla_ws import backend, inspection
from xla_ws.bench import custom
from xla_ws.bench.reference import widened
from xla_ws.cli.main import main
from xla_ws.configs import store
from xla_ws.configs.lookup import Lookup
from xla_ws.errors import BuildError, XlaWsWarning
from xla_ws.fusion.attention.numerics import scaled
from xla_ws.hlo.standalone import files
from xla_ws.hlo.standalone.calling import Function
from xla_ws.launch.cuda import compiler
from xla_ws.launch.kinds import FAMILIES
from xla_ws.targets.cards import DEFAULT_CARD
from xla_ws.tuning import candidates, judge, trial
from xla_ws.tuning.compilers import Compilers
from xla_ws.tuning.tuner import Tuner

SMALL = spec(72, 64), spec(64, 96)


def layer(x, w):
    return jnp.tanh(x @ w)


def two_layers(x, w):
    return jax.nn.silu(layer(x, w) @ w.T)


def attention(q, k, v, lengths):
    """Its gradient is right only for cotangents that come from the division."""
    s = jnp.einsum("bqd,bkd->bqk", q, k, preferred_element_type=F32)
    s = jnp.where(jnp.arange(len(k[0])) < lengths[:, None, None], s, -1e30)
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return jnp.einsum("bqk,bkd->bqd", e.astype(v.dtype), v) / e.sum(-1, keepdims=True)


def gradient(fn, count):
    return jax.value_and_grad(lambda *xs: jnp.sin(fn(*xs).astype(F32)).sum(), range(count))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture
def path(tmp_path):
    store.check_writable(path := tmp_path / "configs.jsonl")
    return path


@pytest.fixture
def clock(monkeypatch):
    """In each race the last contender wins, until the test says otherwise. XLA is a last one."""

    class Clock:
        races, xla = 0, 3.0

        def __call__(self, contenders, arguments, *length):
            self.races += 1
            if length == trial._FINAL:
                return [2.0, self.xla][: len(contenders)]
            return [*[2.0] * (len(contenders) - 1), 1.0]

    monkeypatch.setattr(trial, "_seconds", clock := Clock())
    monkeypatch.setattr(candidates, "_MAX_TILES", 2)
    for kind, family in FAMILIES.items():
        changes = [] if kind.startswith("attention") else [{"stages": 2}]
        monkeypatch.setattr(family, "neighbours", lambda p, changes=changes: changes)
    return clock


def tune(path, fn, *args, given=None, **fields):
    chosen = backend.parse_options({"simulate": not ON_GPU, **(given or {})})
    tuner = Tuner(path, chosen, functools.partial(Lookup.in_file, DEFAULT_CARD, path), **fields)
    tuner.run([inspection.lower(fn, args, {})])
    return list(store.read(path).values())


def test_the_winner_is_stored_and_used_and_not_measured_again(path, clock):
    (entry,) = tune(path, layer, *SMALL)
    assert (entry.run, entry.basis, entry.parameters["warp_specialize"]) == (
        "kernel",
        "measured",
        False,
    )
    assert entry.xla_seconds / entry.seconds == pytest.approx(1.5, 1e-3)
    before = clock.races, path.read_bytes()
    tune(path, layer, *SMALL)
    assert (clock.races, path.read_bytes()) == before
    args = normal(0, 72, 64), normal(1, 64, 96, scale=0.1)
    (fusion,) = check(layer, *args, configs=path, force=False, target="h100")["fusions"]
    assert fusion["parameters"] == entry.parameters


@pytest.mark.parametrize("is_scaled", [True, False])
def test_attention_in_f32_is_measured_in_the_form_that_runs(path, clock, monkeypatch, is_scaled):
    monkeypatch.setattr(scaled, "can_serve", lambda group: is_scaled)
    fn, args = gradient(attention, 3), (*[spec(1, 64, 32, dtype=F32)] * 3, spec(1, dtype=jnp.int32))
    entries = tune(path, fn, *args, given={"force": True})
    assert [(x.run, x.basis) for x in entries] == [("kernel", "measured")] * 2
    report = xla_ws.inspect(fn, *args, configs=path, target="h100", force=True).to_dict()
    assert [x["scaled_f16"] for x in report["fusions"]] == [is_scaled] * 2
    assert [x["parameters"] for x in report["fusions"]] == [x.parameters for x in entries]


def test_one_disturbed_round_does_not_oust_the_cost_models_choice(path, clock, monkeypatch):
    def seconds(contenders, arguments, *length):
        """The last contender wins the first race, and the first wins all others."""
        if not clock.races:
            return clock(contenders, arguments, *length)
        return [1.0, *[2.0] * (len(contenders) - 1)]

    monkeypatch.setattr(trial, "_seconds", seconds)
    (entry,) = tune(path, layer, *SMALL)
    (fusion,) = xla_ws.inspect(layer, *SMALL, force=True, target="h100").to_dict()["fusions"]
    assert (entry.basis, entry.parameters) == ("measured", fusion["parameters"])


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float8_e4m3fn, F32])
def test_both_contenders_start_from_the_arrays_in_memory(path, clock, monkeypatch, dtype):
    finals = []

    def seconds(contenders, arguments, *length):
        if length == trial._FINAL:
            finals.append([x.dtype for x in arguments])
        return clock(contenders, arguments, *length)

    def converting(x, w):
        return layer(x, w.astype(x.dtype) / 4)

    monkeypatch.setattr(trial, "_seconds", seconds)
    args = spec(72, 64), spec(64, 96, dtype=dtype)
    (entry,) = tune(path, converting, *args)
    assert finals and all(types == [jnp.bfloat16, dtype] for types in finals)
    assert entry.run == "kernel" and entry.copies[0].startswith("bf16[64,96]")
    assert xla_ws.inspect(converting, *args, configs=path, target="h100").fusions


def test_xla_is_a_candidate(path, clock):
    clock.xla = 1.0
    (entry,) = tune(path, layer, *SMALL)
    assert (entry.run, entry.basis, clock.races) == ("xla", "measured", 2)


@pytest.mark.parametrize(("fn", "run"), [(layer, "kernel"), (jnp.matmul, "xla")])
def test_a_kernel_that_saves_no_pass_has_to_win_by_more(path, clock, fn, run):
    clock.xla = 2.06
    assert [entry.run for entry in tune(path, fn, *SMALL)] == [run]


def test_a_candidate_with_a_wrong_result_is_dropped(path, clock, monkeypatch):
    honest = trial.function_of

    def spoiled(choice, binary):
        factor = 1 if choice.parameters.warp_specialize else 1.05
        return lambda *xs: [y * factor for y in honest(choice, binary)(*xs)]

    monkeypatch.setattr(trial, "function_of", spoiled)
    with pytest.warns(XlaWsWarning, match="drops .*warp_specialize=False.*test_tuning.py"):
        (entry,) = tune(path, layer, *SMALL)
    assert entry.parameters.items() >= {"warp_specialize": True, "stages": 2}.items()


def test_xla_keeps_a_fusion_whose_kernels_are_all_wrong(path, clock, monkeypatch):
    honest = trial.function_of
    monkeypatch.setattr(trial, "function_of", lambda *x: lambda *xs: [-y for y in honest(*x)(*xs)])
    with pytest.warns(XlaWsWarning, match="drops"):
        (entry,) = tune(path, layer, *SMALL)
    assert (entry.run, entry.note) == ("xla", "no kernel met the contract")


@pytest.mark.filterwarnings("error::xla_ws.errors.XlaWsWarning")
@pytest.mark.parametrize("is_narrowed", [False, True])
def test_kernels_are_checked_where_xla_is_no_yardstick(path, clock, monkeypatch, is_narrowed):
    if not is_narrowed:
        for module in judge, trial:
            monkeypatch.setattr(module, "if_it_fits", lambda *_: None)
    args = [spec(*x.shape, dtype=F32) for x in SMALL]
    fn = layer if is_narrowed else lambda *xs: layer(*(x.astype(jnp.bfloat16) for x in xs))
    (entry,) = tune(path, fn, *args, given={"narrow_float32": is_narrowed})
    assert (entry.run, entry.xla_seconds is not None) == ("kernel", is_narrowed)


@pytest.mark.filterwarnings("error::xla_ws.errors.XlaWsWarning")
def test_a_kernel_in_scaled_f16_is_tuned_with_its_prologue(path, clock):
    def fn(h, w):
        return jnp.tanh(jax.nn.gelu(h) @ w)

    args = normal(0, 72, 64, dtype=F32), normal(1, 64, 96, scale=0.1, dtype=F32)
    (entry,) = tune(path, fn, *args)
    assert (entry.run, entry.basis) == ("kernel", "measured")
    (fused,) = xla_ws.inspect(fn, *args, configs=path, target="h100").fusions
    assert fused.bound.spec.prologues and str(path) in fused.choice.origin


@pytest.mark.filterwarnings("error::xla_ws.errors.XlaWsWarning")
def test_both_passes_of_an_f32_loss_are_tuned(path, clock):
    fn = jax.value_and_grad(lambda x, w, y: losses.integer_labels(x @ w, y).mean(), (0, 1))
    args = *(spec(*x.shape, dtype=F32) for x in SMALL), spec(72, dtype=jnp.int32)
    tune(path, fn, *args)
    entries = [entry for key, entry in store.read(path).items() if key.kind == "cross_entropy"]
    assert [(x.run, x.basis) for x in entries] == [("kernel", "measured")] * 2


def test_an_interrupted_run_keeps_what_it_measured_and_the_next_goes_on(path, clock, monkeypatch):
    def interrupted(*args):
        if len(store.read(path)) == 2 and any(x.is_final for x in store.read(path).values()):
            raise KeyboardInterrupt
        return clock(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trial, "_seconds", interrupted)
        tune(path, two_layers, *SMALL)
    assert [x.basis for x in store.read(path).values()] == ["measured", "partial"]
    assert tune(path, two_layers, *SMALL, deadline=0)[1].basis == "partial"
    first = path.read_text().splitlines()[0]
    assert [x.basis for x in tune(path, two_layers, *SMALL)] == ["measured"] * 2
    assert path.read_text().startswith(first)


@pytest.mark.filterwarnings("error::xla_ws.errors.XlaWsWarning")
def test_kernels_that_stand_or_fall_together(path, clock):
    args = *[spec(2, 72, 32)] * 3, spec(2, dtype=jnp.int32)
    entries = tune(path, gradient(attention, 3), *args, kinds=["attention"])
    assert [(x.run, x.basis) for x in entries] == [("kernel", "measured")] * 2
    report = xla_ws.inspect(gradient(attention, 3), *args, configs=path, target="h100").to_dict()
    assert [x["parameters"] for x in report["fusions"]] == [x.parameters for x in entries]


@pytest.mark.filterwarnings("error::xla_ws.errors.XlaWsWarning")
def test_a_sharded_loss_is_tuned_at_its_local_shape(path, clock):
    over = meshes.mesh(d=2, m=2)
    args = meshes.placed(over, "d m d", (normal(0, 40, 64), normal(1, 272, 64), jnp.arange(40)))
    loss = gradient(lambda x, w, labels: losses.integer_labels(x @ w.T, labels), 2)
    with jax.set_mesh(over):
        module = inspection.lower(loss, args, {})
    chosen, lookup = (
        backend.parse_options({"simulate": not ON_GPU}),
        lambda: Lookup.in_file(DEFAULT_CARD, path),
    )
    Tuner(path, chosen, lookup, ["cross_entropy"]).run([module])
    first, _ = store.read(path)
    assert dict(first.shape) == {"batch": 1, "m": 20, "n": 136, "k": 64}


def test_other_processes_compile_into_the_cache_and_report_errors(monkeypatch):
    (fusion,) = xla_ws.inspect(layer, *SMALL, force=True).fusions
    cramped = dataclasses.replace(
        fusion.choice, card=dataclasses.replace(DEFAULT_CARD, shared_memory=9)
    )
    compilers = Compilers()
    try:
        with pytest.raises(BuildError, match="more than 9 bytes of shared memory"):
            compilers.submit(cramped).result()
        parameters, binary = compilers.submit(fusion.choice).result()
    finally:
        compilers.close()
    monkeypatch.delattr(compiler, "_compile")
    assert (parameters, binary) == (
        fusion.bound.parameters,
        compiler.compile_kernel(fusion.bound.kernel),
    )


def test_tuning_at_compile_time_needs_the_card(path):
    with pytest.warns(XlaWsWarning, match="not tune: kernels would have to run on the H[12]00"):
        fused(layer, normal(0, 72, 64), normal(1, 64, 96), tune=True, configs=path, simulate=True)
    assert not path.read_text()


def garble(path):
    path.write_bytes(b"\0\0")


@pytest.mark.parametrize("damage, cause", [(Path.mkdir, "not a regular"), (garble, "not JSON")])
def test_a_damaged_cache_only_stops_tuning(damage, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_WS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(backend, "cannot_time", lambda *_: None)
    damage(tmp_path / "configs.jsonl")
    with pytest.warns(XlaWsWarning, match=f"does not tune: .*{cause}"):
        assert check(layer, normal(0, 72, 64), normal(1, 64, 96), tune=True)["fusions"]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::xla_ws.errors.XlaWsWarning")
@pytest.mark.hopper
def test_tuning_at_compile_time(path):
    args = normal(0, 4096, 512), normal(1, 512, 1024, scale=0.04)
    (fusion,) = check(layer, *args, tune=True, configs=path)["fusions"]
    (entry,) = store.read(path).values()
    assert (fusion["parameters"], fusion["origin"]) == (entry.parameters, f"{path}:1 (measured)")


MODEL = """\
import jax
import jax.numpy as jnp

@jax.jit
def project(x, w):
    return x @ w

def step(x, w, v):
    def block(x, _):
        q = jnp.tanh(project(x, w)).reshape(8, 2048, 8, 64)
        x = jax.nn.dot_product_attention(q, q, q, is_causal=True).reshape(x.shape)
        return jax.nn.silu(project(x, w)), None

    return (jax.lax.scan(block, x, length=2)[0] @ v).astype(jnp.float32).sum()

shapes = (8, 2048, 512), (512, 512), (512, 8)
example = jax.grad(step, (0, 1)), [jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in shapes]
"""


@pytest.fixture
def command(tmp_path, capsys):
    (tmp_path / "model.py").write_text(MODEL)

    def run(words, status=0):
        assert main([*words.split(), "--target=h100"]) == status
        return "".join(capsys.readouterr())

    return run


def test_estimates_go_from_the_file_to_the_dots_and_into_the_report(command, tmp_path):
    inspected = lambda words: json.loads(command(f"inspect {words} --json"))["fusions"]
    plain = inspected("model.py:example")
    assert "; 0 measured" in command("tune model.py:example --configs c.jsonl --estimate")
    records = [json.loads(x) for x in (tmp_path / "c.jsonl").read_text().splitlines()]
    assert {(x["run"], x["basis"]) for x in records} == {
        ("kernel", "estimated"),
        ("xla", "estimated"),
    }
    estimated = inspected("model.py:example --configs c.jsonl")
    assert [x["parameters"] for x in estimated] == [x["parameters"] for x in plain]

    for n, record in enumerate(records):
        record["parameters"]["band"] = 100 + n
    (tmp_path / "c.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
    wanted = [x["parameters"] for x in inspected("model.py:example --configs c.jsonl")]
    command("annotate model.py:example --configs c.jsonl --kinds attention --output out.mlir")
    origins = {(x["kind"], x["origin"].split()[0]) for x in inspected("out.mlir")}
    assert origins == {
        ("matmul", "cost"),
        *((f"attention{x}", "xla_ws.config") for x in ("", "_backward")),
    }
    command("annotate out.mlir --configs c.jsonl --kinds matmul --output out.mlir")
    assert [x["parameters"] for x in inspected("out.mlir")] == wanted
    assert "xla_ws.site" not in (tmp_path / "out.mlir").read_text()


def annotated(tmp_path, fn, args, attribute):
    text = jax.jit(fn).lower(*args).as_text()
    (path := tmp_path / "m.mlir").write_text(
        re.sub(r"(dot_general .*?) : \(", rf"\1 {{xla_ws.config = {attribute}}} : (", text)
    )
    return path


def test_the_backend_obeys_an_attribute_in_a_module_that_is_called(tmp_path):
    args = normal(0, 72, 64), normal(1, 64, 96, scale=0.1)
    module = files.load(annotated(tmp_path, layer, args, "{tile_n = 16 : i32, stages = 2}"))
    assert mlir.serialize_portable_artifact(module, "1.9.0")
    call = lambda *xs: Function.of(module)(*xs)[0]
    result, report = fused(call, *args, force=False)
    assert report["fusions"][0]["parameters"].items() >= {"tile_n": 16, "stages": 2}.items()
    assert_contract(result, layer, *args)
    assert_contract(jax.jit(call)(*args), layer, *args)


def test_a_module_has_the_reference_that_its_function_has():
    def fn(x, w, tokens):
        noise = jax.random.uniform(jax.random.key(0), x.shape, x.dtype) * np.arange(
            64, dtype=x.dtype
        )
        step = lambda x, _: (jnp.tanh(x @ w), x.max())
        return jax.tree.leaves(jax.lax.scan(step, x[tokens] + noise, length=2))

    module = jax.jit(fn).lower(spec(72, 64), spec(64, 64), spec(72, dtype=jnp.int32)).compiler_ir()
    case = custom.case_of_module("m.mlir", module)
    call, (arrays,) = case.program(*case.given)
    expected = jax.jit(widened(fn))(*map(arrays.get, range(3)))
    for ours, theirs in zip(jax.jit(widened(call))(arrays), expected, strict=True):
        assert ours.dtype == F32
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tune model.py:example --estimate", "name the config file"),
        (
            "tune model.py:example --configs c.jsonl --simulate",
            "--estimate stores the cost model's",
        ),
        ("tune model.py:example --configs c.jsonl --budget 0", "--budget must be a positive"),
        ("tune model.py:example --configs model.py --estimate", "model.py:1: not JSON"),
        ("tune model.py:example --configs . --estimate", "not a regular file"),
        ("annotate model.py:example --configs c.jsonl -o out.mlir", "cannot read configs"),
        ("annotate model.py:example --configs configs.jsonl -o model.py", "would overwrite"),
        ("annotate model.py:example --configs configs.jsonl -o configs.jsonl", "would overwrite"),
        ("annotate m.mlir --configs configs.jsonl -o out.mlir", "tile_n must be an integer"),
        ("inspect m.mlir", 'xla_ws.config at m.mlir:3: field "tile_n": tile_n must be an integer'),
    ],
)
def test_bad_input_gives_one_line_and_changes_no_file(command, path, tmp_path, words, message):
    annotated(tmp_path, layer, SMALL, '{tile_n = "64"}')
    before = {x: x.read_bytes() for x in tmp_path.iterdir()}
    (line,) = command(words, status=1).splitlines()
    assert message in line
    assert {x: x.read_bytes() for x in tmp_path.iterdir() if x.is_file()} == before


def test_ragged_dots_are_tuned_on_a_fair_routing_and_keyed_by_what_is_ragged(path, clock):
    def fn(x, w, dy, at, sizes):
        y, pullback = jax.vjp(lambda w: jax.lax.ragged_dot(x[at], w, sizes), w)
        return jnp.tanh(y), pullback(dy)

    integers = (spec(n, dtype=jnp.int32) for n in (150, 3))
    args = spec(50, 64), spec(3, 64, 72), spec(150, 72), *integers
    assert [(x.run, x.basis) for x in tune(path, fn, *args)] == [("kernel", "measured")] * 2
    assert [(x.layout, x.variant, dict(x.shape)["groups"]) for x in store.read(path)] == [
        ("mk gkn -> mn", "ragged m, gathers lhs", 3),
        ("km kn -> gmn", "ragged k, gathers lhs", 3),
    ]
    report = xla_ws.inspect(fn, *args, configs=path).to_dict()
    assert [x["origin"].startswith(str(path)) for x in report["fusions"]] == [True, True]


def with_a_cache_write(x, levels, scale, cache, at):
    y = x @ (levels.astype(x.dtype) * scale)
    return jax.lax.dynamic_update_slice_in_dim(cache, y[:, None], at, 1)


def greedy(x, table):
    return (x @ table.T).argmax(-1)


def paged(q, keys, values, table, lengths):
    return attention(q, *(x[table].reshape(len(q), -1, 64) for x in (keys, values)), lengths)


INT4, I32 = (functools.partial(spec, dtype=x) for x in (jnp.int4, jnp.int32))
STEPS = [
    (with_a_cache_write, (spec(2, 256), INT4(256, 256), spec(256), spec(2, 9, 256), I32())),
    (greedy, (spec(2, 256), spec(512, 256))),
    (paged, (spec(2, 4, 64), spec(9, 64, 64), spec(9, 64, 64), I32(2, 4), I32(2))),
]


@pytest.mark.parametrize(("fn", "args"), STEPS, ids=[fn.__name__ for fn, _ in STEPS])
def test_what_reads_or_writes_in_place_is_tuned(path, clock, fn, args):
    (entry, *_) = tune(path, fn, *args)
    assert (entry.run, entry.basis) == ("kernel", "measured")
    (fusion,) = xla_ws.inspect(fn, *args, configs=path).to_dict()["fusions"]
    assert fusion["origin"].startswith(str(path))
    assert len(fusion["inputs"]) == len(args)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.int8])
def test_dots_in_8_bits_are_tuned(path, clock, dtype):
    def mlp(x, x_scale, w, w_scale):
        y = jnp.tanh(quantized.scaled_after(x, x_scale, w, w_scale))
        hidden = quantized.in_blocks(y, dtype)
        return quantized.by_blocks(*hidden, w.reshape(1, 128, 2, 128), x_scale[0])

    x, w = spec(72, 128, dtype=dtype), spec(128, 256, dtype=dtype)
    entries = tune(path, mlp, x, spec(72, 1, dtype=F32), w, spec(1, 256, dtype=F32))
    assert {x.run for x in entries} == {"kernel"}
    assert {key.variant for key in store.read(path)} >= {"", "block scales"}
