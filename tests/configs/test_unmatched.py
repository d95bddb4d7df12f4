"""The report says which entries of a user's file no fusion took, and why."""

import json
import sys

import jax
import jax.numpy as jnp
import pytest

import xla_ws
from tests.configs.test_configs import LARGE, OTHER, RECORD, layer, lines
from tests.support.harness import spec
from tests.support.tuned_programs import HEADS, PROGRAMS
from xla_ws.cli.main import main

OLD = {
    **{name: x for name, x in RECORD.items() if name != "operations"},
    "version": 1,
    "expression": "y0 = tanh(x0 @ x1)",
}
WIDER = {**RECORD["shape"], "n": 4096}
SCRIPT = """
import jax, jax.numpy as jnp
x, w = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((8192, 512), (512, 2048)))
example = lambda x, w: jnp.tanh(x @ w), (x, w)
if __name__ == "__main__":
    jax.jit(example[0]).lower(x, w)
    jax.jit(lambda x, w: jnp.sin(x @ w)).lower(x, w)
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", sys.argv.copy())
    (tmp_path / "script.py").write_text(SCRIPT)
    yield tmp_path / "configs.jsonl"
    xla_ws.unregister()


def unmatched(path, fn=layer, args=LARGE):
    return xla_ws.inspect(fn, *args, configs=path, target="h100").to_dict()["unmatched_configs"]


@pytest.mark.parametrize(
    ("record", "field", "value"),
    [
        (RECORD, "shape", WIDER),
        (RECORD, "dtypes", "f16 f16 -> f16"),
        (RECORD, "layout", "mk nk -> mn"),
        (RECORD, "operations", "dot, erf"),
        (RECORD, "kind", "cross_entropy"),
        (OLD, "shape", WIDER),
        (OLD, "dtypes", "f16 f16 -> f16"),
        (OLD, "layout", "mk kn -> mn, rides"),
        (OLD, "expression", "y0 = erf(x0 @ x1)"),
    ],
)
def test_the_field_that_differs_is_named(path, record, field, value):
    path.write_text(lines(record, {**record, field: value}))
    (entry,) = unmatched(path)
    assert entry["entry"] == f"{path}:2"
    assert "test_configs.py" in entry["nearest"]["source"]
    assert entry["nearest"]["differences"] == {field: {"entry": value, "fusion": record[field]}}


def test_the_nearest_of_several_fusions_is_named(path):
    def layers(x, narrow, wide, q):
        return layer(x, narrow), layer(x, wide), jax.nn.dot_product_attention(q, q, q)

    path.write_text(lines({**RECORD, "shape": WIDER}))
    (entry,) = unmatched(path, layers, (LARGE[0], spec(512, 256), spec(512, 3072), HEADS[0]))
    assert entry["nearest"]["differences"]["shape"]["fusion"]["n"] == 3072


def test_an_entry_for_another_mask_says_so(path):
    path.write_text("")
    (path.parent / "masks.py").write_text(
        "from tests.support.tuned_programs import PROGRAMS\nwindow = PROGRAMS['window'][:2]"
    )
    main(["tune", "masks.py:window", "--estimate", "--target=h100", f"--configs={path}"])
    (entry,) = unmatched(path, *PROGRAMS["wide_window"][:2])
    assert entry["nearest"]["differences"] == {
        "mask": {"entry": "window 128", "fusion": "window 256"}
    }


def test_a_verdict_for_xla_is_a_match_and_other_cards_are_counted(path):
    path.write_text(lines({**RECORD, "run": "xla"}, OTHER, {**OTHER, "layout": "x"}))
    report = xla_ws.inspect(layer, *LARGE, configs=path, target="h100")
    assert report.to_dict()["unmatched_configs"] == []
    assert report.to_dict()["configs_for_other_cards"] == {"r100": 2}
    assert repr(report).endswith("config entries for other cards: r100=2")


def test_a_program_with_no_fusion_has_no_nearest(path):
    path.write_text(lines(RECORD))
    assert [x["nearest"] for x in unmatched(path, jnp.tanh, LARGE[:1])] == [None]


def test_the_text_the_json_and_the_page_say_it(path, capsys):
    path.write_text(lines({**RECORD, "shape": WIDER, "layout": "<b>[red]"}))
    command = ["inspect", "script.py:example", "--target=h100", f"--configs={path}"]
    assert main([*command, "--details", "--html=page.html"]) == 0
    assert capsys.readouterr().out.splitlines()[-5:] == [
        "matched nothing  configs.jsonl:1",
        "  for             matmul batch=1 m=8192 n=4096 k=512",
        "  nearest         matmul at script.py:4",
        "  shape           is n=4096 in the entry, and n=2048 in the fusion",
        '  layout          is "<b>[red]" in the entry, and "mk kn -> mn" in the fusion',
    ]
    page = (path.parent / "page.html").read_text()
    assert "is n=4096 in the entry" in page and "&lt;b&gt;[red]" in page
    assert main([*command, "--json"]) == 0
    (entry,) = json.loads(capsys.readouterr().out)["unmatched_configs"]
    assert list(entry["nearest"]["differences"]) == ["shape", "layout"]


def test_a_run_lists_the_entries_that_none_of_its_programs_matched(path, capsys):
    path.write_text(lines(OLD, {**RECORD, "operations": "dot, sine"}, {**RECORD, "shape": WIDER}))
    assert main(["run", "--simulate", "--target=h100", f"--configs={path}", "script.py"]) == 0
    assert [x for x in capsys.readouterr().err.splitlines() if "matched nothing" in x] == [
        "  matched nothing  configs.jsonl:3  for matmul batch=1 m=8192 n=4096 k=512; nearest matmul"
        " at script.py:4; shape is n=4096 in the entry, and n=2048 in the fusion"
    ]
