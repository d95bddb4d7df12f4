"""Config files and attributes of version 1 steer the fusions that they were written for.

Commit 82e1da8 wrote the files in `version_1/`, and they are never written again. Each entry has a
`band` of its own, by which it is known. `steered.json` has the entries that each program took.
"""

import json
import re
from pathlib import Path

import jax.numpy as jnp
import pytest

import xla_ws
from tests.support.tuned_programs import PROGRAMS, UP, X, project
from xla_ws import inspection, options
from xla_ws.configs import store
from xla_ws.configs.entry import Entry
from xla_ws.configs.keys.key import Key
from xla_ws.configs.lookup import Lookup
from xla_ws.configs.version_1 import old_keys
from xla_ws.errors import ConfigError
from xla_ws.hlo.standalone import files
from xla_ws.launch.kinds import KINDS
from xla_ws.targets.cards import DEFAULT_CARD
from xla_ws.tuning import tuner
from xla_ws.tuning.annotate import annotate

FOLDER = Path(__file__).with_name("version_1")
CONFIGS = FOLDER / "configs.jsonl"
STEERED = json.loads((FOLDER / "steered.json").read_text())
RECORDS = [json.loads(line) for line in CONFIGS.read_text().splitlines()]
DIGESTS = options.parse({"target": "h100", "deterministic": True})


def steered(report):
    fusions = (x for x in report.to_dict()["fusions"] if x["origin"] != "cost model")
    return sorted([x["kind"], x["parameters"]["band"]] for x in fusions)


def inspect(name, configs=CONFIGS, **given):
    fn, args, own = PROGRAMS[name]
    return xla_ws.inspect(fn, *args, configs=configs, target="h100", **own, **given)


@pytest.mark.parametrize("name", PROGRAMS)
def test_entries_steer_the_same_fusions(name):
    assert steered(inspect(name, force=True)) == sorted(STEERED[name])


@pytest.mark.parametrize(
    ("name", "line"), [("relu", 10), ("times", 20), ("wide_window", 67), ("scaled_loss_grad", 73)]
)
def test_verdicts_for_xla_hold(name, line):
    reasons = [x["reason"] for x in inspect(name).to_dict()["skipped"]]
    assert any(f"configs.jsonl:{line} (measured) leaves it to XLA" in x for x in reasons)


def bands(report):
    return [x["parameters"]["band"] for x in report.to_dict()["fusions"]]


def write(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def written_for(*names):
    return [record for record in RECORDS if record["note"] in names]


def lowered(name):
    return inspection.lower(*PROGRAMS[name][:2], {})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "configs.jsonl"


def test_every_key_can_be_read():
    table = store.read(CONFIGS)
    assert len(table) == len(RECORDS)
    assert all(map(old_keys.readings, table))


@pytest.mark.parametrize(
    ("written", "other"),
    [
        ("plus", "times"),
        ("gelu", "relu"),
        ("causal", "full"),
        ("local", "wide_local"),
        ("window_grad", "wide_window_grad"),
        ("bf16_scores", "bf16_scores_grad"),
        ("bf16_scores_grad", "cap_grad"),
        ("bf16_scores", "f32_queries"),
        ("loss_grad", "capped_loss_grad"),
    ],
)
def test_an_entry_steers_no_fusion_of_another_sort(path, written, other):
    records = [x for x in written_for(written) if x["expression"] != "y0 = x0 + x1 @ x2"]
    assert steered(inspect(other, write(path, *records), force=True)) == []


@pytest.mark.parametrize(
    ("name", "spelling", "other"),
    [
        ("swiglu", "sigmoid(t0)", "(where(t0 >= 0, 1, exp(-abs(t0))) / (1 + exp(-abs(t0))))"),
        ("causal", "True & where(iota + 0 >= iota, True, False)", "iota <= iota"),
        ("loss", "f32(t0)", "t0"),
    ],
)
def test_an_entry_that_another_jax_spelled_otherwise_steers_too(path, name, spelling, other):
    record = written_for(name)[0]
    assert spelling in record["expression"]
    write(path, {**record, "expression": record["expression"].replace(spelling, other)})
    assert record["parameters"]["band"] in bands(inspect(name, path, force=True))


@pytest.mark.parametrize(
    "text", ["", "y0 = (", "y0 = x9 @ x1", "import os", "y0 = 'a'", "y0 = " + "-" * 100_000 + "1"]
)
def test_an_expression_that_cannot_be_read_matches_nothing(path, text):
    write(path, {**written_for("plus")[0], "expression": text})
    (unmatched,) = inspect("plus", path).to_dict()["unmatched_configs"]
    assert list(unmatched["nearest"]["differences"]) == ["expression"]


def test_a_forward_pass_that_saved_only_its_maximum_may_be_one_for_training(path):
    expression = "t0 = x0 @ x1; t1 = amax(t0); y0 = exp(t0 - t1) @ x2 * exp(t1 - t1); y1 = t1"
    fields = {"dtypes": "bf16 bf16 bf16 -> bf16 f32", "layout": "bmk bnk bnk -> bmk bm"}
    write(path, {**written_for("bf16_scores")[0], **fields, "expression": expression})
    assert steered(inspect("bf16_scores_grad", path)) == [["attention", 149]]


def test_an_entry_holds_for_an_epilogue_that_a_kernel_now_rounds(path):
    def shifted(x, w):
        scaled = x @ w * 0.5
        return scaled - scaled.max(-1, keepdims=True)

    fields = {"dtypes": "bf16 bf16 -> bf16", "layout": "mk kn -> mn"}
    write(path, {**written_for("plus")[0], **fields, "expression": "y0 = x0 @ x1 * 0.5"})
    assert steered(xla_ws.inspect(shifted, X, UP, configs=path, target="h100")) == [["matmul", 119]]


def test_the_tuner_neither_measures_nor_estimates_them_again(path, monkeypatch):
    path.write_bytes(CONFIGS.read_bytes())
    monkeypatch.setattr(tuner, "Trial", lambda group, *_: pytest.fail(f"it times {group.keys}"))
    given = options.parse({"simulate": True, "target": "h100"})
    tuning = tuner.Tuner(path, given, lambda: Lookup.in_file(DEFAULT_CARD, path))
    modules = list(map(lowered, ("gelu_grad", "causal_grad", "loss_grad", "scaled_loss_grad")))
    tuning.run(modules)
    tuning.estimate(modules)
    assert path.read_bytes() == CONFIGS.read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [("estimated", "partial", 2), ("measured", "estimated", 1), ("measured", "measured", 2)],
)
def test_a_new_entry_leaves_the_old_line_and_counts_unless_less_trusted(path, old, new, line):
    before = write(path, {**written_for("causal")[0], "basis": old}).read_text()
    (fused,) = inspect("causal", path).fusions
    entry = Entry(parameters={"band": 3}, basis=new)
    store.write(path, {Key.of(fused.choice.fusion, DEFAULT_CARD): entry})
    assert path.read_text().startswith(before)
    report = inspect("causal", path).to_dict()
    assert report["fusions"][0]["origin"].startswith(f"{path}:{line} ")
    assert report["unmatched_configs"] == []


def test_a_parameter_that_a_changed_kernel_cannot_have_yields(path):
    (record,) = written_for("f32_queries")
    write(path, {**record, "parameters": {**record["parameters"], "stages": 16}})
    (fusion,) = inspect("f32_queries", path).to_dict()["fusions"]
    assert fusion["origin"] == f"{path}:1 (measured), without its stages, which did not fit"
    assert {**fusion["parameters"], "stages": 0} == {**record["parameters"], "stages": 0}


def test_a_parameter_that_the_same_kernel_cannot_have_is_still_an_error(path):
    (record,) = written_for("plus")
    write(path, {**record, "parameters": {**record["parameters"], "stages": 16}})
    with pytest.raises(ConfigError, match=r'configs.jsonl:1: field "stages"'):
        inspect("plus", path)


def test_attributes_with_digests_steer_the_same_fusions():
    report = inspection.preview(files.load(FOLDER / "annotated.mlir"), DIGESTS)[0]
    assert bands(report) == [band for _, band in STEERED["digests"]]
    assert report.to_dict()["unmatched_configs"] == []


def test_attributes_steer_them_even_if_every_expression_has_changed(tmp_path):
    text = (FOLDER / "annotated.mlir").read_text()
    (path := tmp_path / "model.mlir").write_text(re.sub('fusion = "..', 'fusion = "zz', text))
    report = inspection.preview(files.load(path), DIGESTS)[0]
    assert bands(report) == [band for _, band in STEERED["digests"]]


def test_a_digest_that_cannot_be_placed_is_reported(tmp_path):
    text = (FOLDER / "annotated.mlir").read_text()
    text = re.sub(r"\{[^{}]*band = 189[^{}]*\}, ", "", text).replace("8bb92a1d1f07", "unknown")
    (path := tmp_path / "model.mlir").write_text(text)
    report = inspection.preview(files.load(path), DIGESTS)[0]
    assert 190 not in bands(report)
    (unmatched,) = report.to_dict()["unmatched_configs"]
    assert unmatched["nearest"]["differences"]["fusion"]["entry"] == "unknown"


def test_annotating_with_old_entries_writes_attributes_that_steer_alike():
    module = lowered("digests")
    assert annotate(module, DIGESTS, Lookup.in_file(DEFAULT_CARD, CONFIGS), KINDS) == (9, 0)
    assert "version = 1" not in str(module)
    assert bands(inspection.preview(module, DIGESTS)[0]) == [x for _, x in STEERED["digests"]]


def test_old_entries_that_now_share_a_key_stay_apart_as_attributes(path):
    def layers(x, first, second):
        return jnp.tanh(2 * project(x, first)), jnp.tanh(3 * project(x, second))

    record = {**written_for("plus")[0], "dtypes": "bf16 bf16 -> bf16", "layout": "mk kn -> mn"}
    texts = {n: f"y0 = tanh({n} * (x0 @ x1))" for n in (2, 3)}
    write(path, *({**record, "expression": x, "parameters": {"band": n}} for n, x in texts.items()))
    module = inspection.lower(layers, (X, UP, UP), {})
    annotate(module, DIGESTS, Lookup.in_file(DEFAULT_CARD, path), KINDS)
    assert bands(inspection.preview(module, DIGESTS)[0]) == [2, 3]
