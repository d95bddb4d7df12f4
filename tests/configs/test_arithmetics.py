"""Each arithmetic for f32 operands has entries of its own, in files and in attributes."""

import json

import jax
import jax.numpy as jnp
import pytest

import xla_ws
from tests.support.harness import BF16, F32, spec, with_gradients
from tests.support.tuned_programs import attention, loss
from xla_ws import inspection, options
from xla_ws.configs.keys.key import Key
from xla_ws.configs.keys.subject import Subject
from xla_ws.configs.lookup import Lookup
from xla_ws.configs.version_1 import old_keys
from xla_ws.hlo import annotations, walk
from xla_ws.launch.kinds import KINDS
from xla_ws.targets.cards import DEFAULT_CARD
from xla_ws.tuning.annotate import annotate
from xla_ws.tuning.worklist import worklist

HEADS, HALF_HEADS = spec(2, 4, 512, 64, dtype=F32), spec(2, 4, 512, 64, dtype=BF16)
X, W = spec(1024, 256, dtype=F32), spec(256, 4096, dtype=F32)
BAND = 77
FORCED = {"force": True, "target": "h100"}
NARROWED = {**FORCED, "narrow_float32": True}


def at_the_highest_precision(*args):
    with jax.default_matmul_precision("highest"):
        return attention(*args)


PROGRAMS = {
    "matmul": (lambda x, w: jnp.tanh(x @ w), (X, W)),
    "loss": (loss, (X, W, spec(1024, dtype=jnp.int32))),
    "attention": (with_gradients(attention), [HEADS] * 3),
    "highest": (with_gradients(at_the_highest_precision), [HEADS] * 3),
    "f32 queries": (with_gradients(attention), [HEADS, HALF_HEADS, HALF_HEADS]),
    "bf16": (attention, [HALF_HEADS] * 3),
}


def inspect(name, **given):
    fn, args = PROGRAMS[name]
    return xla_ws.inspect(fn, *args, **given)


def variants(name, **given):
    return [Key.of(x.choice.fusion, DEFAULT_CARD).variant for x in inspect(name, **given).fusions]


def is_steered(report):
    """For each fusion."""
    return [x["parameters"]["band"] == BAND for x in report.to_dict()["fusions"]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "configs.jsonl"


def write_version_1(path, report):
    keys = (old_keys.old_key(Subject.of(x.choice.fusion), "h100") for x in report.fusions)
    records = ({"version": 1, **key.to_dict(), "parameters": {"band": BAND}} for key in keys)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def test_attention_names_its_arithmetic():
    def both(words):
        return [f"saves for backward, {words}", f"keeps keys, {words}"]

    assert variants("attention", **FORCED) == both("scaled f16")
    assert variants("attention", **NARROWED) == both("narrowed")
    assert variants("highest", **NARROWED) == both("in three parts")
    assert variants("f32 queries", **FORCED) == ["saves for backward", "keeps keys"]
    assert variants("f32 queries", **NARROWED) == both("narrowed")


def test_attention_with_nothing_to_narrow_keeps_its_key():
    assert variants("bf16", **NARROWED) == variants("bf16", **FORCED) == [""]


@pytest.mark.parametrize("name", ["matmul", "loss", "attention"])
def test_an_entry_of_version_1_for_f32_steers_only_the_narrowed_form(name, path):
    write_version_1(path, inspect(name, **NARROWED))
    assert set(is_steered(inspect(name, configs=path, **NARROWED))) == {True}
    report = inspect(name, configs=path, **FORCED)
    assert set(is_steered(report)) == {False}
    differences = report.to_dict()["unmatched_configs"][0]["nearest"]["differences"]
    assert differences["arithmetic"]["fusion"] == "scaled f16"


def test_an_entry_of_version_1_steers_no_parts_even_if_it_has_their_text(path):
    write_version_1(path, inspect("highest", **FORCED))
    assert is_steered(inspect("highest", configs=path, **FORCED)) == [False, False]


@pytest.mark.parametrize("given", [FORCED, NARROWED])
def test_an_entry_of_version_1_for_one_f32_operand_steers_both_forms(given, path):
    write_version_1(path, inspect("f32 queries", **FORCED))
    assert is_steered(inspect("f32 queries", configs=path, **given)) == [True, True]


def steered_under(module, *givens):
    return [is_steered(inspection.preview(module, options.parse(x))[0]) for x in givens]


@pytest.mark.parametrize(("version", "steers_scaled"), [({"version": 1}, False), ({}, True)])
def test_an_attribute_of_version_1_steers_only_the_narrowed_form(version, steers_scaled):
    module = inspection.lower(*PROGRAMS["matmul"], {})
    annotations.write(walk.dots(module)[0], annotations.CONFIG, {**version, "band": BAND})
    assert steered_under(module, NARROWED, FORCED) == [[True], [steers_scaled]]


def test_an_attribute_that_was_written_for_the_narrowed_form_steers_no_other(path):
    write_version_1(path, inspect("matmul", **NARROWED))
    module = inspection.lower(*PROGRAMS["matmul"], {})
    annotate(module, options.parse(NARROWED), Lookup.in_file(DEFAULT_CARD, path), KINDS)
    assert steered_under(module, NARROWED, FORCED) == [[True], [False]]


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "expected"),
    [
        (128, 2048, 2048, {"scaled f16"}),
        (4, 2048, 2048, {"in two parts"}),
        (8192, 2, 16384, {"scaled f16", "in two parts"}),
    ],
)
def test_the_tuner_lists_each_form_until_one_is_taken(heads, queries, keys, expected, path):
    path.touch()
    args = [spec(1, heads, length, 64, dtype=F32) for length in (queries, keys, keys)]
    module, given = inspection.lower(attention, args, {}), options.parse({"target": "h100"})
    groups = worklist(module, given, Lookup.in_file(DEFAULT_CARD, path), ["attention"])
    assert {group.keys[0].variant for group in groups} == expected
