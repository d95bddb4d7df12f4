"""Which ptxas makes the cubin, and what happens when a tool or the disk fails."""

import base64
import dataclasses
import os
import resource
import tempfile
import warnings

import jax
import jax.numpy as jnp
import pytest

from tests.support import xla_gpu
from tests.support.harness import kernel_of, lowered_for_h100, spec
from xla_ws.errors import BuildError, XlaWsWarning
from xla_ws.launch import build
from xla_ws.launch.cuda import assembler, cache, compiler, fences, hazards, toolkit
from xla_ws.targets import cuda_driver
from xla_ws.targets.architectures import HOPPER


@pytest.fixture(scope="module")
def kernel():
    return kernel_of(jnp.matmul, spec(64, 64), spec(64, 64)).kernel


@pytest.fixture(scope="module")
def ptx(kernel):
    return compiler.compile_kernel(kernel).ptx


@pytest.fixture(autouse=True)
def empty_caches(ptx, monkeypatch, tmp_path):
    monkeypatch.setenv("XLA_WS_CACHE_DIR", str(tmp_path / "cache"))
    build._build.cache_clear()
    toolkit._warn_once.cache_clear()


@pytest.fixture
def fake(tmp_path):
    """Writes a tool that states a release, and otherwise runs `body`."""

    def write(name, release, body="exit 1"):
        path = tmp_path / release / name
        path.parent.mkdir(exist_ok=True)
        version = f'[ "$1" = --version ] && echo "tools, release {release}, V" && exit'
        path.write_text(f"#!/bin/sh\n{version}\n{body}\n")
        path.chmod(0o755)
        return str(path)

    return write


@pytest.fixture
def only(monkeypatch):
    """Makes these the only tools of a name that are installed."""

    def install(name, *paths, real=toolkit.installed):
        tools = [toolkit.Tool(path, toolkit._version(path)) for path in paths]
        monkeypatch.setattr(toolkit, "installed", lambda x: tools if x == name else real(x))

    return install


def test_the_cubin_does_not_depend_on_the_ptxas_that_came_with_jax(ptx, fake, monkeypatch):
    expected = assembler.assemble(ptx)
    assert base64.b64decode(expected.cubin).startswith(b"\x7fELF")
    folder = os.path.dirname(fake("ptxas", "13.5"))
    os.symlink(folder, f"{folder}/bin")
    monkeypatch.setattr("xla_ws.jax_internals.cuda_path", folder)
    monkeypatch.setenv("XLA_WS_CACHE_DIR", folder)
    assert assembler.assemble(ptx) == expected


@xla_gpu.needs_the_compiler
def test_xla_takes_the_cubin_and_assembles_nothing(monkeypatch):
    real = compiler.compile_kernel
    without_ptx = lambda kernel: dataclasses.replace(real(kernel), ptx="nonsense")
    monkeypatch.setattr(compiler, "compile_kernel", without_ptx)
    program, _ = xla_gpu.compiled(lambda x: jnp.tanh(x @ x), spec(64, 64), force=True)
    build._build.cache_clear()
    assert xla_gpu.KERNEL in program.as_text()


@pytest.mark.parametrize("release", toolkit.KNOWN_RELEASES)
def test_a_known_ptxas_in_tritons_variable_is_used(release, fake, monkeypatch):
    monkeypatch.setattr(cuda_driver, "major_version", lambda: 13)
    monkeypatch.setenv("TRITON_PTXAS_PATH", path := fake("ptxas", release))
    assert toolkit.ptxas().path == path


@pytest.mark.parametrize(
    "release, objection",
    [("12.6", "is release 12.6"), ("13.5", "is release 13.5"), ("13.0", "CUDA 12"), ("x", "run")],
)
def test_any_other_is_passed_over_with_one_warning(release, objection, fake, only, monkeypatch):
    monkeypatch.setattr(cuda_driver, "major_version", lambda: 12)
    monkeypatch.setenv("TRITON_PTXAS_PATH", path := fake("ptxas", release))
    only("ptxas", path, known := fake("ptxas", "12.9"))
    with pytest.warns(XlaWsWarning, match=f"TRITON_PTXAS_PATH.*{objection}") as caught:
        assert toolkit.ptxas().path == toolkit.ptxas().path == known
    assert len(caught) == 1


def test_with_no_known_ptxas_the_error_names_those_there_are(ptx, fake, only):
    only("ptxas", path := fake("ptxas", "12.6"))
    with pytest.raises(BuildError, match=f"{path} is release 12.6.*TRITON_PTXAS_PATH"):
        assembler.assemble(ptx)


def test_a_failure_falls_back_to_xla_with_all_that_ptxas_said(monkeypatch):
    real = assembler.assemble
    monkeypatch.setattr(compiler, "assemble", lambda ptx, _: real(ptx.replace("ret;", "rot;", 1)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lowered = lowered_for_h100(jnp.matmul, spec(64, 64), spec(64, 64), force=True, strict=False)
    (message,) = (str(x.message) for x in caught)
    assert "ptxas failed with status" in message and "'rot'" in message
    assert "dot_general" in lowered.as_text() and "xla_ws_matmul" not in lowered.as_text()


@pytest.mark.parametrize(
    "body, message",
    [("kill -11 $$", "killed by signal 11"), ("echo ELF > kernel.cubin", "part of the cubin")],
)
def test_a_ptxas_that_crashes_or_writes_too_little_fails_the_build(body, message, ptx, fake, only):
    only("ptxas", fake("ptxas", "12.9", body))
    with pytest.raises(BuildError, match=message):
        assembler.assemble(ptx)


@pytest.mark.parametrize(
    "body, message",
    [
        (None, "there is no nvdisasm"),
        ("echo 'nvdisasm fatal : too new' >&2; exit 1", "nvdisasm fatal : too new"),
        ("kill -9 $$", "killed by signal 9"),
        ("exit 0", "empty"),
        ("echo '0000: EXIT'", "empty"),
        ("echo '  /*0000*/  EXIT ;'", "shows none"),
    ],
)
def test_a_kernel_that_was_not_checked_neither_passes_nor_is_cached(body, message, ptx, fake, only):
    only("nvdisasm", *([fake("nvdisasm", "13.1", body)] if body else []))
    with pytest.raises(BuildError, match=f"cannot be checked for races.*{message}"):
        assembler.assemble(ptx)
    assert not cache.folder().exists()


def test_a_kernel_with_no_mma_is_not_disassembled(fake, only):
    only("nvdisasm", fake("nvdisasm", "13.1"))
    empty = ".version 8.6\n.target sm_90a\n.address_size 64\n.visible .entry empty() { ret; }\n"
    assert assembler.assemble(empty).hazard is None


def test_an_nvdisasm_that_is_too_old_gives_way_to_the_next(ptx, fake, only):
    real = [tool.path for tool in toolkit.installed("nvdisasm")]
    only("nvdisasm", fake("nvdisasm", "11.8"), *real)
    assert assembler.assemble(ptx).hazard is None


def test_with_no_room_for_any_file_the_build_fails(ptx):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(BuildError, match=r"temporary folder.*File too large"):
            assembler.assemble(ptx)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_without_the_usual_temporary_folder_a_kernel_is_still_checked(ptx, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    monkeypatch.setattr(hazards, "first_hazard", lambda sass: "HGMMA" in sass and "a race")
    assert assembler.assemble(ptx).hazard == "a race"


def test_another_checker_does_not_trust_a_cached_verdict(ptx, monkeypatch, tmp_path):
    assert assembler.assemble(ptx).hazard is None
    monkeypatch.setattr(hazards, "first_hazard", lambda sass: "a race")
    assert assembler.assemble(ptx).hazard is None
    (source := tmp_path / "hazards.py").write_text("# A later version.")
    monkeypatch.setattr(hazards, "__file__", str(source))
    monkeypatch.setattr(assembler, "_checker_source", assembler._checker_source.__wrapped__)
    assert assembler.assemble(ptx).hazard == "a race"


def test_tritons_environment_is_part_of_the_key(kernel, monkeypatch):
    assert ".loc" in compiler.compile_kernel(kernel).ptx
    with monkeypatch.context() as patch:
        patch.setenv("TRITON_DISABLE_LINE_INFO", "1")
        assert ".loc" not in compiler.compile_kernel(kernel).ptx
    assert ".loc" in compiler.compile_kernel(kernel).ptx


def test_libdevice_is_part_of_the_key(monkeypatch, tmp_path):
    before = compiler._triton_state(compiler.OPTIONS, HOPPER)
    (other := tmp_path / "libdevice.bc").write_bytes(b"other")
    monkeypatch.setenv("TRITON_LIBDEVICE_PATH", str(other))
    assert compiler._triton_state(compiler.OPTIONS, HOPPER) != before


def test_another_architecture_in_tritons_environment_changes_nothing(kernel, ptx, monkeypatch):
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm80")
    instructions = lambda text: [x for x in text.splitlines() if x.endswith(";")]
    assert instructions(compiler.compile_kernel(kernel).ptx) == instructions(ptx)


FENCE, WAIT = "fence.proxy.async.shared::cta;", "wgmma.wait_group.sync.aligned 0;"


@pytest.mark.parametrize(
    "between, moves",
    [
        ([], True),
        (["add.s32 %r1, %r1, 1;", "// a comment", "$L__tmp3:", WAIT, ""], True),
        (["st.shared.b32 [%r1], %r2;"], False),
        (["mov.b32 %r1, 0; bar.sync 0;"], False),
        (["$L__BB0_2:"], False),
        (["@%p1 bra $L__BB0_2;"], False),
    ],
)
def test_a_fence_passes_a_wait_but_no_access_and_no_jump(between, moves):
    lines = [FENCE, *between, WAIT, "ret;"]
    expected = [*between, WAIT, FENCE, "ret;"] if moves else lines
    assert fences.after_waits("\n".join(lines)).split("\n") == expected


def test_a_fence_just_before_a_wait_assembles(ptx):
    wait = "wgmma.wait_group.sync.aligned"
    assert assembler.assemble(ptx.replace(wait, f"{FENCE}\n{wait}")).hazard is None


@pytest.mark.parametrize("width", [64, 128])
def test_attentions_forward_kernel_does_not_spill(width):
    causal = lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True)
    bound = kernel_of(causal, *[spec(4, 4096, 16, width)] * 3)
    assert compiler.compile_kernel(bound.kernel).spilled_bytes == 0
