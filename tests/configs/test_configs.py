"""Config files as people and other processes leave them, and the backend under them."""

import concurrent.futures
import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import xla_ws
from tests.support.harness import check, normal, spec
from xla_ws.configs import store
from xla_ws.configs.entry import Entry
from xla_ws.configs.keys.key import Key
from xla_ws.errors import ConfigError, OptionError
from xla_ws.targets.cards import DEFAULT_CARD

VERSION_1 = Path(__file__).with_name("configs_version_1.jsonl")
LARGE = spec(8192, 512), spec(512, 2048)
RECORD = {
    "version": 2,
    "card": "h100",
    "kind": "matmul",
    "shape": {"batch": 1, "m": 8192, "n": 2048, "k": 512},
    "dtypes": "bf16 bf16 -> bf16",
    "layout": "mk kn -> mn",
    "operations": "dot, tanh",
    "parameters": {"tile_m": 64, "tile_n": 128},
}
OTHER = {**RECORD, "card": "r100", "kind": "fft", "parameters": {"ctas": 2}}


def layer(x, w):
    return jnp.tanh(x @ w)


def attention(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def keys(fn, *args):
    fusions = xla_ws.inspect(fn, *args, force=True, target="h100").fusions
    return [Key.of(x.choice.fusion, DEFAULT_CARD) for x in fusions]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my configs.jsonl"


def report(path, fn=layer, args=LARGE, **options):
    return xla_ws.inspect(fn, *args, configs=path, target="h100", **options).to_dict()


def test_given_parameters_are_used_and_the_rest_filled_in(path):
    path.write_text(lines(OTHER, RECORD))
    (fusion,) = report(path)["fusions"]
    assert fusion["origin"] == f"{path}:2"
    assert fusion["parameters"].items() >= {"tile_m": 64, "tile_n": 128, "consumers": 1}.items()
    (fusion,) = report(path, args=(LARGE[0], spec(512, 4096)))["fusions"]
    assert fusion["origin"] == "cost model"


def test_a_verdict_for_xla_holds_unless_forced(path):
    path.write_text(lines({**RECORD, "run": "xla", "seconds": 3e-5, "xla_seconds": 2e-5}))
    assert [x["reason"] for x in report(path)["skipped"]] == [
        f"{path}:1 leaves it to XLA (20.0 µs for XLA and 30.0 µs for a kernel)"
    ]
    assert report(path, force=True)["fusions"][0]["parameters"]["tile_m"] == 64


def test_a_verdict_for_xla_holds_for_a_loss_in_chunks(path):
    def loss(x, w):
        return jax.nn.logsumexp(jnp.matmul(x, w, preferred_element_type=jnp.float32), -1).sum()

    fn, args = jax.grad(loss, (0, 1)), (spec(4096, 1024), spec(1024, 32000))
    store.write(path, {key: Entry("xla") for key in keys(fn, *args)})
    assert "cross_entropy" not in [x["kind"] for x in report(path, fn, args)["fusions"]]


def test_attention_that_lost_to_xla_is_not_fused_in_parts(path):
    args = [spec(8, 2048, 8, 64)] * 3
    store.write(path, {keys(attention, *args)[0]: Entry("xla", basis="measured")})
    result = report(path, attention, args)
    assert not result["fusions"]
    assert ["leaves it to XLA" in x["reason"] for x in result["skipped"]] == [True, True]


def test_an_entry_overrules_the_cost_model_in_a_running_program(path):
    args = normal(0, 10, 512), normal(1, 512, 72, scale=0.05)
    assert not xla_ws.inspect(layer, *args).fusions
    store.write(path, {keys(layer, *args)[0]: Entry(parameters={"tile_k": 128, "split_k": 2})})
    (fusion,) = check(layer, *args, configs=path, force=False, target="h100")["fusions"]
    assert fusion["parameters"].items() >= {"tile_k": 128, "split_k": 2}.items()


def test_a_program_is_compiled_again_once_its_file_has_changed(path):
    function, texts = jax.jit(layer), []
    for run in ("kernel", "xla"):
        path.write_text(lines({**RECORD, "run": run}))
        with xla_ws.enabled(configs=path, simulate=True, target="h100"):
            texts.append(function.lower(*LARGE).as_text())
    assert ["xla_ws_matmul" in text for text in texts] == [True, False]


def test_a_file_of_version_1_opens_whole_and_still_applies():
    table = store.read(VERSION_1)
    assert len(table) == len(VERSION_1.read_text().splitlines())
    gradient = jax.grad(lambda *xs: attention(*xs).astype(jnp.float32).sum(), (0, 1, 2))
    programs = (layer, LARGE), (gradient, [spec(8, 2048, 8, 64)] * 3)
    fusions = [x for fn, args in programs for x in report(VERSION_1, fn, args)["fusions"]]
    for fusion, entry in zip(fusions, table.values(), strict=True):
        assert fusion["origin"] == entry.origin
        assert fusion["parameters"].items() >= entry.parameters.items()


@pytest.mark.parametrize(
    "spelled",
    [
        lambda a, b: f"\ufeff{a}\r\n\r\n  \r\n{b}\r\n",
        lambda a, b: f"{a}{b}",
        lambda a, b: f"\ufeff{a}\ufeff{b}\n{a}",
        lambda a, b: f"{a}\r{json.dumps(json.loads(b), sort_keys=True, separators=',:')}",
    ],
)
def test_other_spellings_of_a_file_read_the_same(path, spelled):
    path.write_text(lines(OTHER, RECORD))
    plain = store.read(path)
    path.write_bytes(spelled(json.dumps(OTHER), json.dumps(RECORD)).encode())
    assert store.read(path) == plain
    assert len(plain) == 2


def test_the_last_of_the_most_trusted_entries_counts(path):
    bases = "measured", None, "partial", "estimated"
    path.write_text(lines(*({**RECORD, "basis": x} for x in bases)))
    assert report(path)["fusions"][0]["origin"] == f"{path}:2"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 1,', "not JSON"),
        ("[1]", "expected an object"),
        ("[" * 100_000, "nests too deeply"),
        ('{"version": 1, "version": 1}', '"version": it is given twice'),
        *(
            (json.dumps({k: x for k, x in (RECORD | change).items() if x != "gone"}), message)
            for change, message in (
                ({"version": 3}, '"version": a later xla_ws wrote version 3'),
                ({"version": 1}, '"operations": there is no such field'),
                ({"copies": "bf16[8]"}, '"copies": expected a list'),
                ({"mask": 128}, '"mask": expected text'),
                ({"version": True}, '"version": expected 1 or 2, not true'),
                ({"layout": "gone"}, '"layout": it is missing'),
                ({"kind": "mamtul"}, '"kind": expected .*"matmul" or'),
                ({"paramters": {}}, "\"paramters\": .*did you mean 'parameters'"),
                ({"shape": {"m": "8192"}}, '"m": expected a size'),
                ({"shape": {"batch": 1, "m": 1, "n": 1}}, '"k": it is missing'),
                ({"run": "both"}, '"run": expected "kernel" or "xla"'),
                ({"seconds": float("nan")}, '"seconds": expected a number'),
                ({"parameters": {"tile_n": 96}}, '"tile_n": .*power of two'),
                ({"parameters": {"band": "1); import os; (1"}}, '"band": .*must be an integer'),
                ({"parameters": {"stages": 3.0}}, '"stages": .*must be an integer'),
                ({"parameters": {"tile_m": 64, "consumers": 2}}, '"consumers": .*cannot share'),
            )
        ),
    ],
    ids=lambda text: text[-30:],
)
def test_a_bad_line_is_named_with_its_field_at_registration(path, text, message):
    path.write_text(f"{json.dumps(OTHER)}\n\n{text}\n")
    with pytest.raises(ConfigError, match=f"my configs.jsonl:3: .*{message}"):
        xla_ws.enabled(configs=path)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"tile_m": 128, "tile_n": 256, "stages": 8}, '"stages": .*shared memory'),
        ({"tile_m": 256, "tile_n": 256}, '"tile_n": .*registers'),
        ({"split_k": 3}, '"split_k": .*512 terms are no multiple of 24'),
        ({"persistent": False}, '"persistent": this kernel is always'),
    ],
)
def test_a_parameter_that_the_fusion_cannot_have_is_named(path, parameters, message):
    path.write_text(lines(OTHER, {**RECORD, "parameters": parameters}))
    with (
        pytest.raises(ConfigError, match=f"jsonl:2: field {message}.*test_configs.py"),
        xla_ws.enabled(configs=path, simulate=True, target="h100"),
    ):
        jax.jit(layer).lower(*LARGE)


def test_a_piece_of_attention_is_no_wider_than_a_head(path):
    args = [spec(8, 2048, 8, 64)] * 3
    store.write(path, {keys(attention, *args)[0]: Entry(parameters={"piece": 128})})
    with pytest.raises(ConfigError, match=r'"piece": .*wider than its 64 features'):
        report(path, attention, args)


def test_a_file_that_is_not_there(path):
    with pytest.raises(ConfigError, match="cannot read configs: no such file"):
        xla_ws.register(configs=path)
    with pytest.raises(OptionError, match="configs must be the path of a file"):
        xla_ws.register(configs=3)


def test_a_write_changes_only_its_own_lines(path, tmp_path):
    kept = json.dumps(OTHER, separators=(" , ", " : "))
    old = json.dumps({**RECORD, "basis": "partial", "note": "größer"})
    (real := tmp_path / "real").write_bytes(f"{old}{kept}\r\n\r\nhalf a lin\r\n{old}".encode())
    real.chmod(0o640)
    path.symlink_to(real)
    (key,) = keys(layer, *LARGE)
    store.write(path, {key: Entry("xla", basis="measured")})
    store.write(path, {key: Entry("kernel", basis="estimated")})
    new, *others = real.read_bytes().decode().split("\r\n")
    assert others == [kept, "", "half a lin", ""]
    assert json.loads(new).items() >= {"run": "xla", "basis": "measured", "note": "größer"}.items()
    assert (path.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)


def test_concurrent_writers_lose_nothing(path):
    """Each opens the file for itself, so that threads contend as processes do."""
    (key,) = keys(layer, *LARGE)
    entries = {dataclasses.replace(key, operations=str(n)): Entry(seconds=n) for n in range(64)}

    def write(key):
        store.write(path, {key: entries[key]})
        assert key in store.read(path)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(write, entries))
    assert store.read(path) == entries
    assert list(path.parent.iterdir()) == [path]
