"""The option `dump_to`."""

import jax
import jax.numpy as jnp
import pytest

import xla_ws
from tests.support.harness import spec
from xla_ws.errors import InputError, OptionError
from xla_ws.selection import groups

ARGUMENTS = spec(128, 64), spec(64, 128)


def layer(x, w):
    return jax.nn.relu(x @ w) ** 2


def dump(fn, folder, **options):
    with xla_ws.enabled(simulate=True, force=True, dump_to=folder, **options):
        jax.jit(fn).lower(*ARGUMENTS)


def texts(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_each_stage_has_a_file(tmp_path):
    dump(layer, tmp_path / "new")
    files = texts(tmp_path / "new/jit_layer_0")
    assert "call @relu" in files["0_original.mlir"]
    assert "call @relu" not in files["1_canonical.mlir"]
    assert "call @xla_ws_matmul" in files["2_spliced.mlir"]
    assert "1 fusion in 1 kernel" in files["report.txt"]
    assert "max(x0 @ x1, 0)" in files["matmul_0.0_expression.txt"]
    assert "copy(x0[" in files["matmul_0.1_tile_program.txt"]
    lines = [line.split() for line in files["matmul_0.2_roles.txt"].splitlines()]
    assert {words[0] for words in lines if words[1].startswith("copy(")} == {"producer"}
    assert "mbarrier" not in files["matmul_0.2_roles.txt"]
    assert "mbarrier.wait" in files["matmul_0.3_barriers.txt"]
    assert "def producer(" in files["matmul_0.4_partitions.py"]


def test_inspect_dumps_the_passes_that_each_kernel_takes(tmp_path):
    gradient = jax.grad(lambda *xs: jax.nn.dot_product_attention(*xs).astype(jnp.float32).sum())
    xla_ws.inspect(gradient, *[spec(2, 2048, 8, 128)] * 3, dump_to=tmp_path)
    names = {path.name for path in tmp_path.glob("jit__lambda*/*")}
    assert {"attention_0.4_ping_pong.txt", "attention_backward_1.4_partitions.py"} <= names


def test_a_second_module_of_the_same_name_overwrites_nothing(tmp_path):
    dump(layer, tmp_path)
    dump(layer, tmp_path, warp_specialize=False)
    assert "matmul_0.4_partitions.py" in texts(tmp_path / "jit_layer_0")
    assert "matmul_0.4_prefetch.txt" in texts(tmp_path / "jit_layer_1")


def test_a_functions_name_cannot_lead_out_of_the_folder(tmp_path):
    fn = lambda x, w: layer(x, w)
    fn.__name__ = "../" + 300 * "x"
    dump(fn, tmp_path / "dumps")
    assert [x.parent.parent for x in tmp_path.rglob("report.txt")] == [tmp_path / "dumps"]


def test_an_error_keeps_the_stages_before_it(tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "plan", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        dump(layer, tmp_path, strict=True)
    assert texts(tmp_path / "jit_layer_0").keys() == {"0_original.mlir", "1_canonical.mlir"}


def test_a_bad_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="file: cannot dump there"):
        xla_ws.enabled(dump_to=tmp_path / "file")
    with pytest.raises(OptionError, match="dump_to must be the path of a folder, not True"):
        dump(layer, True)
