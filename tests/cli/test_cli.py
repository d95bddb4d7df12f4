import ast
import json
import subprocess
import sys

import jax
import pytest
from jax.extend.mlir import ir

import xla_ws
from tests.support.harness import ON_GPU, spec
from xla_ws import jax_internals
from xla_ws.cli.main import main
from xla_ws.hlo import limits
from xla_ws.hlo.standalone import files

MODEL = """\
import jax
import jax.numpy as jnp


def mlp(x, w, v):
    return jax.nn.gelu(x @ w, approximate=False) @ v


shapes = (8192, 1024), (1024, 4096), (4096, 1024)
pair = mlp, [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
number = 3


def factory():
    print("building")
    return pair


def broken():
    raise KeyError("no such layer")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my_model.py").write_text(MODEL)
    yield tmp_path
    sys.modules.pop("my_model", None)


def command(*words):
    return subprocess.run([sys.executable, "-m", "xla_ws", *words], capture_output=True, text=True)


def assert_is_the_mlp(capsys, target):
    assert main(["inspect", target, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    (fusion,), (skipped,) = report["fusions"], report["skipped"]
    assert fusion["sizes"] == {"batch": 1, "m": 8192, "n": 4096, "k": 1024}
    assert skipped["operands"] == ["bf16[8192,4096]", "bf16[4096,1024]"]
    return fusion


@pytest.mark.parametrize("target", ["my_model.py:pair", "my_model.py:factory", "my_model:pair"])
def test_inspect_a_function(target, capsys, folder):
    assert assert_is_the_mlp(capsys, target)["source"] == f"{folder / 'my_model.py'}:6"


def mlp(x, w, v):
    return jax.nn.gelu(x @ w) @ v


ARGS = spec(8192, 1024), spec(1024, 4096), spec(4096, 1024)
FORMATS = {
    "text": lambda lowered: lowered.as_text().encode(),
    "text with locations": lambda lowered: lowered.as_text(debug_info=True).encode(),
    "text from Windows": lambda lowered: (
        lowered.as_text().replace("\n", "\r\n").encode("utf-8-sig")
    ),
    "text in UTF-16": lambda lowered: lowered.as_text().encode("utf-16"),
    "bytecode": lambda lowered: jax_internals.module_to_bytecode(lowered.compiler_ir()),
    "artifact": lambda _: jax.export.export(jax.jit(mlp))(*ARGS).mlir_module_serialized,
    "hlo": lambda lowered: lowered.as_text("hlo", debug_info=True).encode(),
}


@pytest.mark.parametrize("name", FORMATS)
def test_inspect_a_file(name, capsys, folder):
    (folder / "dump").write_bytes(FORMATS[name](jax.jit(mlp).lower(*ARGS)))
    source = assert_is_the_mlp(capsys, "dump")["source"]
    assert source in ("dump:3", f"{__file__}:{mlp.__code__.co_firstlineno + 1}")


def test_the_printed_report_has_every_figure_and_keeps_names_as_text(capsys, folder):
    (folder / "[bold]a:b.py").write_text(MODEL)
    flags = "--details", "--no-warp-specialize", "--target=h200"
    assert main(["inspect", "[bold]a:b.py:pair", *flags]) == 0
    printed = capsys.readouterr().out
    for words in (
        *("on h200", "[bold]a:b.py:6", "erfc(", "x0: bf16[8192,1024]", "warp_specialize=False"),
        *("grid=128", "threads=256", "partitions", "shared memory", "traffic saved   128.0 MiB"),
        *("estimated time", "left to XLA", "cuBLAS does as well"),
    ):
        assert words in printed


def test_emit_writes_gluon_and_ptx(folder):
    (folder / "my_model.py").write_text(MODEL.replace("8192", "64").replace("4096", "64"))
    assert main(["inspect", "my_model.py:pair", "--force", "--emit", "out/kernels"]) == 0
    source = (folder / "out/kernels/matmul_0.py").read_text()
    assert ast.parse(source)
    assert "my_model.py:6  return jax.nn.gelu(" in source
    assert ".target sm_90a" in (folder / "out/kernels/matmul_0.ptx").read_text()


@pytest.mark.parametrize(
    "words, content, cause",
    [
        (["inspect", "missing.mlir"], None, "no such file"),
        (["inspect", "."], None, "is a directory"),
        (["inspect", "a.mlir"], b" \n", "empty"),
        (["inspect", "a.mlir"], b"module {\n  func.func @main(", "line 2"),
        (["inspect", "a.mlir"], b"module {}", "no public function"),
        (["inspect", "a.mlir"], b"\x80\x81\x00", "neither text nor"),
        (["inspect", "a.mlir"], "module {\n// café\n}".encode("latin-1"), "line 2: not UTF-8"),
        (["inspect", "a.mlir"], "module {}".encode("utf-16-le"), "not UTF-8"),
        (["inspect", "a.mlir"], "module {}".encode("utf-32"), "not UTF-8"),
        (["inspect", "a.py:f"], "f = 'café'".encode("latin-1"), "not UTF-8"),
        (["run", "a.py"], "print(1)".encode("utf-16"), "not UTF-8"),
        (["inspect", "a.mlirbc"], b"ML\xefR\x0dnonsense", "not valid"),
        (["inspect", "a.mlirbc"], b"ML\xefR\x0dStableHLO_v1.9.0\x00\x01", "not valid"),
        (["inspect", "a.txt"], b"HloModule m\nENTRY e { x = f32[ }", "cannot read"),
        (["inspect", "a.txt"], b"HloModule m, is_scheduled=true\n", "already optimized"),
        (["inspect", "missing.py:f"], None, "no such file"),
        (["inspect", "a.py:f"], b"def f(:", "line 1"),
        (["inspect", "missing:f"], None, "No module named"),
        (["inspect", "my_model.py"], None, "say what to inspect"),
        (["inspect", "my_model.py:other"], None, "defines no 'other'"),
        (["inspect", "my_model.py:mlp"], None, "needs example arguments"),
        (["inspect", "my_model.py:number"], None, "not int"),
        (["inspect", "my_model.py:broken"], None, "line 20: KeyError"),
        (["inspect", "my_model.py:pair", "--emit", "my_model.py"], None, "cannot write"),
        (["run", "missing.py"], None, "no such file"),
        (["run", "a.py"], b"", "empty"),
    ],
)
def test_bad_input_gets_one_line_that_names_it_and_the_cause(words, content, cause, capfd, folder):
    name = words[1].partition(":")[0]
    if content is not None:
        (folder / name).write_bytes(content)
    assert main(words) == 1
    printed = capfd.readouterr()
    (line,) = printed.err.splitlines()
    assert line.startswith(f"xla-ws: {name}")
    assert cause in line
    assert not printed.out


def regions(depth):
    opening = '"stablehlo.case"(%i) ({\n'
    closing = "stablehlo.return\n}) : (tensor<i32>) -> ()\n"
    return f"func.func @main(%i: tensor<i32>) {{\n{opening * depth}{closing * depth}return\n}}"


def calls(depth, width):
    function = lambda n, body: f"func.func @f{n}() {{\n{body}return\n}}\n"
    callers = (function(n + 1, f"call @f{n}() : () -> ()\n" * width) for n in range(depth))
    return function(0, "") + "".join(callers)


def hlo_calls(depth, width):
    text = "HloModule m\ng0 { x = f32[] constant(0) }\n"
    for n in range(1, depth + 1):
        body = "".join(f"x{i} = f32[] call(), to_apply=g{n - 1}\n" for i in range(width))
        entry = "ENTRY " if n == depth else ""
        text += f"{entry}g{n} {{ {body}}}\n"
    return text


def bytecode(text):
    with jax_internals.make_ir_context():
        return jax_internals.module_to_bytecode(ir.Module.parse(text))


def aliases(depth):
    chain = "".join(f"#a{n + 1} = [#a{n}]\n" for n in range(depth))
    return f"#a0 = 1\n{chain}func.func @main() attributes {{a = #a{depth}}} {{ return }}"


DEEP, LARGE = "nest more than 100 deep", "more than 1,000,000 operations"
PAST_THE_LIMITS = {
    "brackets": (lambda: "module {" * 50_000, "brackets nest more than 500"),
    "tuples in HLO": (lambda: "HloModule m\nENTRY e { x = " + "(" * 50_000, "brackets nest"),
    "regions": (lambda: regions(100), DEEP),
    "regions in bytecode": (lambda: bytecode(regions(100)), DEEP),
    "calls": (lambda: calls(100, 1), DEEP),
    "calls in HLO": (lambda: hlo_calls(100, 1), DEEP),
    "doubling": (lambda: calls(60, 2), LARGE),
    "doubling in bytecode": (lambda: bytecode(calls(60, 2)), LARGE),
    "doubling in HLO": (lambda: hlo_calls(60, 2), LARGE),
    "aliases": (lambda: aliases(100_000), "crashes the parser"),
}


@pytest.mark.parametrize("name", PAST_THE_LIMITS)
def test_input_past_a_limit_is_refused(name, capfd, folder):
    make, cause = PAST_THE_LIMITS[name]
    content = make()
    (folder / "big").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert main(["inspect", "big"]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("xla-ws: big: ") and cause in line


def test_a_file_past_the_size_limit_is_refused(capsys, folder):
    with (folder / "big").open("wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    assert main(["inspect", "big"]) == 1
    assert "over 128 MiB" in capsys.readouterr().err


def test_input_at_the_limits_is_read(folder):
    unpaired = f'// {"(" * 600}\nfunc.func private @g() attributes {{a = "\\"{"[" * 600}"}}\n'
    long_enough_to_rehearse = " " * files._SHALLOW_BYTES
    (folder / "a.mlir").write_text(unpaired + regions(99) + calls(99, 1) + long_enough_to_rehearse)
    assert main(["inspect", "a.mlir"]) == 0


SCRIPT = """\
import sys
import jax.numpy as jnp, jax
from my_model import mlp
x = jnp.ones((64, 64), jnp.bfloat16)
print(__name__, sys.argv, jax.jit(mlp)(x, x, x)[0, 0])
sys.exit(3)
"""


def test_run_passes_on_arguments_and_exit_status_and_ends_with_a_summary(folder):
    (folder / "script.py").write_text(SCRIPT)
    words = ["script.py", "--force", "-v", "--", "--help", "a b"]
    simulate = [] if ON_GPU else ["--simulate"]
    done = command("run", "--force", *simulate, *words)
    assert (done.returncode, done.stdout) == (3, f"__main__ {words} 4096\n")
    assert "2 fusions in 2 kernels, 0 dots left to XLA" in done.stderr
    assert "my_model.py:6" in done.stderr


def test_run_shows_a_failing_scripts_own_traceback(folder):
    (folder / "script.py").write_text("1 / 0")
    done = command("run", "script.py")
    assert done.returncode == 1
    assert done.stderr.splitlines()[1] == '  File "script.py", line 1, in <module>'


RECURSIVE = """
func.func @main(%x: tensor<64x64xbf16>, %b: tensor<64xbf16>) -> tensor<64x64xbf16> {
  %0 = stablehlo.dot %x, %x : (tensor<64x64xbf16>, tensor<64x64xbf16>) -> tensor<64x64xbf16>
  %1 = stablehlo.broadcast %b, sizes = [64] : (tensor<64xbf16>) -> tensor<64x64xbf16>
  %2 = stablehlo.add %0, %1 : tensor<64x64xbf16>
  %3 = func.call @main(%2, %b) : (tensor<64x64xbf16>, tensor<64xbf16>) -> tensor<64x64xbf16>
  return %3 : tensor<64x64xbf16>
}
"""


def test_inspect_a_written_file_that_calls_itself(capsys, folder):
    (folder / "a.mlir").write_text(RECURSIVE)
    assert main(["inspect", "a.mlir", "--json", "--force"]) == 0
    (fusion,) = json.loads(capsys.readouterr().out)["fusions"]
    assert (fusion["source"], fusion["inputs"]) == ("a.mlir:3", ["bf16[64,64]", "bf16[64]"])


def test_bench_gives_no_timings_of_the_simulator(capsys):
    assert main(["bench", "matmul", "--simulate"]) == 1
    assert "on a GPU" in capsys.readouterr().err


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"xla-ws {xla_ws.__version__}\n"
