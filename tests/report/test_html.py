import dataclasses
import functools
import os
import re
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import pytest

from tests.support.harness import F32, spec
from xla_ws import inspection, options
from xla_ws.cli.main import main
from xla_ws.errors import XlaWsWarning
from xla_ws.hlo.standalone import files
from xla_ws.launch.choice import Choice
from xla_ws.report.page import document, layout, places, schedule, sources
from xla_ws.report.page.anatomy import Anatomy
from xla_ws.report.report import Report

AWKWARD = """<b>&amp;"'</script><script>alert(1)</script>"""


def mlp(x, gate, up, down):
    hidden = jax.nn.silu(x @ gate) * (x @ up)
    return hidden @ down


MLP = spec(8192, 1024), spec(1024, 4096), spec(1024, 4096), spec(4096, 1024)
QKV = [spec(4, 2048, 8, 128)] * 3


def attention(q, k, v):
    return (jax.nn.dot_product_attention(q, k, v, is_causal=True).astype(F32) ** 2).sum()


def layers(x, weights):
    for w in weights:
        x = mlp(x, *w)
    return x


def preview(fn, *args, **given):
    return inspection.preview(inspection.lower(fn, args, {}), options.parse(given))


def parsed(html):
    """Strictly, as XML, so that a stray bracket or ampersand is an error. No link may dangle."""
    html = re.sub(r"(<meta [^>]*)>", r"\1/>", html.removeprefix("<!doctype html>"))
    root = ElementTree.fromstring(html)
    anchors = [x.get("id") for x in root.iterfind(".//*[@id]")]
    assert len(anchors) == len(set(anchors))
    assert {x.get("href") for x in root.iterfind(".//*[@href]")} <= {f"#{x}" for x in anchors}
    return root


def page_of(fn, *args, **given):
    return parsed(document.render(*preview(fn, *args, **given), "title"))


def part(page, anchor):
    return page.find(f".//*[@id='{anchor}']")


def words(element):
    return "".join(element.itertext())


def cards(element, kind):
    return [x.find("text").text for x in element.iterfind(f".//g[@class='card {kind}']")]


def headings(page):
    return [x.text for x in page.iterfind(".//text[@class='heading']")]


def row(element, first):
    found = (list(map(words, x)) for x in element.iterfind(".//tr"))
    return next(cells for cells in found if cells[0] == first)


@pytest.fixture(scope="module")
def planned():
    return preview(mlp, *MLP)


@pytest.fixture(scope="module")
def page(planned):
    return parsed(document.render(*planned, "title"))


@pytest.fixture
def program(tmp_path):
    path = tmp_path / "mlp.mlir"
    path.write_text(jax.jit(mlp).lower(*MLP).as_text())
    return path


def test_it_loads_nothing(page):
    assert not {x.tag for x in page.iter()} & {"script", "link", "img", "iframe", "object"}
    assert not page.findall(".//*[@src]")
    assert not re.search(r"@import|url\((?!#)", page.find(".//style").text)


def test_a_fusion_has_one_colour_in_the_graph_and_in_the_source(page):
    graph = part(page, "graph")
    assert (cards(graph, "fused"), cards(graph, "left")) == (["matmul_0"], ["XLA's dot"])
    assert len(graph.findall(".//path[@class='edge']")) == 1
    (line,) = part(page, "source").iterfind(".//tr[@class='fused']")
    assert words(line[0]) == str(mlp.__code__.co_firstlineno + 1)
    assert words(line[1]).startswith("hidden = jax.nn.silu(x @ gate) * (x @ up)")
    assert line.get("style") == graph.find(".//a[@href='#matmul_0']").get("style")
    assert "return hidden @ down" in words(part(page, "left"))


def test_the_partitions_stand_side_by_side(page, planned):
    source = planned[0].fusions[0].bound.kernel.source
    rows = page.findall(".//table[@class='code partitions']/tbody/tr")
    pairs = [[words(x) for x in tr.iterfind("td")] for tr in rows]
    for name, lines in zip(("producer", "consumer"), zip(*pairs, strict=True), strict=True):
        body = re.search(rf"def {name}\(.*?\):\n(.*?)\n\n\n", source, re.S)[1]
        assert [x for x in lines if x] == [x.strip() for x in body.splitlines()]
    assert any("wait(lhs_empty" in ours and "wait(lhs_full" in theirs for ours, theirs in pairs)


def test_a_barrier_links_to_the_lines_that_use_it(page):
    tr = next(x for x in page.iterfind(".//tr") if words(x[0]) == "lhs_full")
    assert list(map(words, tr))[1:4] == ["lhs, rhs", "4", "1 arrival and 48.0 KiB"]
    for cell, call in ((tr[4], "mbarrier.expect"), (tr[5], "warp_wait")):
        lines = [words(part(page, x.get("href")[1:])) for x in cell.iter("a")]
        assert lines and all(x.startswith(f"{call}(lhs_full") for x in lines)


def test_shared_memory_adds_up_to_the_cards(page):
    names = "lhs", "rhs", "staging", "barriers, arguments and padding", "free, of 227.0 KiB"
    sizes = [float(row(page, name)[-1].removesuffix(" KiB")) for name in names]
    assert sizes[:2] == [64, 128] and sum(sizes) == pytest.approx(227, abs=0.2)


@pytest.mark.parametrize("warp_specialize", [True, False])
def test_on_the_timeline_a_slot_is_read_only_between_writes(warp_specialize):
    report, _ = preview(jax.grad(attention, (0, 1, 2)), *QKV, warp_specialize=warp_specialize)
    assert len(report.fusions) == 2
    for fused in report.fusions:
        anatomy = Anatomy("kernel", fused.bound)
        traced = schedule.trace(anatomy)
        assert traced.is_complete
        assert {buffer for buffer, _ in traced.slots} == set(anatomy.buffers)
        for (buffer, _), spans in traced.slots.items():
            writes, reads = ([x for x in spans if x.kind == kind] for kind in ("write", "read"))
            assert bool(writes) == (buffer.fill is None)
            assert min((x.end for x in writes), default=0) <= min(x.start for x in reads)
            assert all(w.end <= r.start or r.end <= w.start for w in writes for r in reads)


def test_a_scan_is_a_frame_with_its_backward_pass():
    def scanned(q, ks, v):
        step = lambda q, k: (jax.nn.dot_product_attention(q, k, v, is_causal=True), None)
        return jax.lax.scan(step, q, ks)[0].astype(F32).sum()

    page = page_of(jax.grad(scanned, (0, 1)), QKV[0], spec(3, *QKV[1].shape), QKV[2])
    assert cards(page, "fused") == ["attention_0", "attention_backward_1"]
    assert re.fullmatch(r"loop  test_html.py:\d+, with its backward pass", headings(page)[1])


def test_layers_are_drawn_once_even_with_no_locations(tmp_path, monkeypatch):
    monkeypatch.setattr(places, "_MAX_ROWS", 5)
    monkeypatch.setattr(sources, "_MAX_LINES", 5)
    path = tmp_path / "layers.mlir"
    path.write_text(jax.jit(layers).lower(MLP[0], [MLP[1:]] * 8).as_text())
    html = document.render(*inspection.preview(files.load(path), options.parse({})), "title")
    page = parsed(html)
    assert "8 times, the first drawn" in headings(page)
    assert cards(page, "fused") == ["matmul_0"]
    assert "stablehlo.dot_general" in words(part(page, "source"))
    assert row(part(page, "left"), "3")[1] == "elsewhere"
    assert len(part(page, "source").findall(".//span[@class='badges']")) == 5


@pytest.mark.parametrize("fn, dots", [(lambda x: x @ x, 1), (lambda x: x + 1, 0), (lambda x: x, 0)])
def test_a_program_with_no_fusion(fn, dots):
    page = page_of(fn, spec(8, 8, dtype=F32))
    assert "0 fusions in 0 kernels" in words(page)
    assert len(cards(page, "left")) == dots


def test_a_kernel_that_fails_to_build_is_drawn_as_xlas(monkeypatch):
    monkeypatch.setattr(Choice, "bound", property(lambda _: 1 / 0))
    with pytest.warns(XlaWsWarning):
        page = page_of(mlp, *MLP)
    assert (cards(page, "fused"), len(cards(page, "left"))) == ([], 3)
    assert "its kernel failed to build: division by zero" in words(part(page, "left"))


def test_names_paths_and_lines_stay_text(tmp_path):
    path = tmp_path / f"{AWKWARD}.py"
    path.parent.mkdir(parents=True)
    path.write_text(f"f = lambda x, w: jax.nn.gelu(x @ w) @ w.T  # {AWKWARD}\x1b\u202e\n")
    exec(compile(path.read_text(), str(path), "exec"), names := {"jax": jax})
    page = parsed(document.render(*preview(names["f"], *MLP[:2]), f"{AWKWARD}\udcff"))
    assert not {x.tag for x in page.iter()} & {"script", "b"}
    assert page.find(".//h1").text == rf"{AWKWARD}\udcff"
    assert str(path) in words(part(page, "source"))
    assert rf"# {AWKWARD}\x1b\u202e" in words(part(page, "source"))
    assert f"{path}:1" in {x.get("title") for x in page.iter("a")}


def test_a_functions_name_stays_text(program):
    name = AWKWARD.replace('"', r"\22")
    other = f'func.func public @"{name}"() {{ return }}\n  func.func public @main'
    program.write_text(program.read_text().replace("func.func public @main", other))
    page = parsed(document.render(*inspection.preview(files.load(program), options.parse({})), ""))
    assert headings(page)[0].startswith(AWKWARD)


def test_the_origin_of_the_parameters_is_shown(planned):
    class WithOrigin(Report):
        def to_dict(self):
            plain = super().to_dict()
            return {**plain, "fusions": [{**x, "origin": AWKWARD} for x in plain["fusions"]]}

    report, module = planned
    fields = (getattr(report, x.name) for x in dataclasses.fields(report))
    shown = parsed(document.render(WithOrigin(*fields), module, "title"))
    assert AWKWARD in map(words, shown.iter("dd"))


@pytest.mark.parametrize("name", ["missing.py", "pipe.py", "notes.txt"])
def test_only_source_files_are_opened(name, tmp_path):
    os.mkfifo(tmp_path / "pipe.py")
    (tmp_path / "notes.txt").write_text("private\n")
    exec(compile("f = lambda x: x @ x", str(tmp_path / name), "exec"), names := {})
    page = page_of(names["f"], spec(8, 8, dtype=F32))
    assert f"{name} is not here to be shown" in words(page) and "private" not in words(page)


def test_boxes_do_not_overlap_and_edges_run_downward():
    reads = {n: [m for m in range(n) if (n * m + n) % 7 == 1] for n in range(30)}
    sizes = {n: (40 + 30 * (n % 4), 20 + 10 * (n % 3)) for n in reads}
    placed = layout.arrange(reads, sizes, width=400)
    assert placed.width <= 400
    for a, (x, y) in placed.corners.items():
        beside = (u for b, (u, v) in placed.corners.items() if b != a and v == y and u >= x)
        assert x + sizes[a][0] <= min(beside, default=placed.width + 1e-6)
        assert all(placed.corners[b][1] + sizes[b][1] < y for b in reads[a])
    assert set(placed.edges) == {(b, a) for a in reads for b in reads[a]}


def test_the_page_opens_with_the_summary(page):
    summary = words(part(page, "summary"))
    assert page.find("body/section").get("id") == "summary"
    assert "67% of 206.2 GFLOP" in summary and "nothing-to-fuse: 1 dot" in summary


def test_a_graph_with_many_long_edges_fits_beside_the_source():
    def unlike_layers(x, weights):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, x).real.sum()

    weights = [spec(100 + n, 101 + n, dtype=jnp.complex64) for n in range(30)]
    page = page_of(jax.grad(unlike_layers, 1), spec(4, 128, 100, dtype=jnp.complex64), weights)
    (graph,) = page.iterfind(".//svg[@class='graph']")
    assert len(cards(page, "left")) == 89 and float(graph.get("viewBox").split()[2]) < 840


def test_a_kernel_with_a_slot_that_follows_no_counter_has_a_timeline():
    def latent(q, cache):
        return jax.nn.softmax(q @ cache.mT) @ cache[..., :512]

    page = page_of(latent, spec(32, 128, 576), spec(32, 8192, 576))
    assert cards(page, "fused") == ["attention_0"]


def test_the_command_writes_the_page_and_still_prints(program, tmp_path, capsys):
    assert main(["inspect", str(program), "--html", str(tmp_path / "page.html")]) == 0
    assert "1 fusion in 1 kernel" in capsys.readouterr().out
    assert cards(parsed((tmp_path / "page.html").read_text("utf-8")), "fused") == ["matmul_0"]


@pytest.mark.parametrize(
    "name, complaint",
    [
        ("no/page.html", "cannot write the page there: No such file or directory"),
        (".", "cannot write the page there: Is a directory"),
        ("mlp.mlir", "the page would overwrite the program"),
    ],
)
def test_an_unwritable_file_gets_one_line(name, complaint, program, tmp_path, capsys):
    before = program.read_text()
    assert main(["inspect", str(program), "--html", str(tmp_path / name)]) == 1
    assert capsys.readouterr() == ("", f"xla-ws: {tmp_path / name}: {complaint}\n")
    assert program.read_text() == before


def test_the_data_files_are_packaged():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    patterns = project["tool"]["setuptools"]["package-data"]["xla_ws.report.page"]
    data = [x for x in Path(document.__file__).parent.glob("*.*") if x.suffix != ".py"]
    assert data and all(any(map(x.match, patterns)) for x in data)
