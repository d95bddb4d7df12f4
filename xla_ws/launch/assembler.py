"""Assembles PTX.

JAX would do it later, when a failure can no longer fall back to XLA, and one kernel at a time.
"""

import base64
import contextlib
import dataclasses
import functools
import os
import re
import shutil
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from xla_ws import jax_internals
from xla_ws.errors import BuildError
from xla_ws.launch import cache, hazards, libraries

CAPABILITY = 90
_FLAGS = "-v", f"-arch=sm_{CAPABILITY}a"
_OLDEST = 12, 8
"""The first release that reads our version of PTX."""
_ELF_HEADER = struct.Struct("<32xQ14xHH6x")


@dataclass(frozen=True)
class Assembly:
    cubin: str
    """In base 64. If it is empty, JAX makes its own."""
    spilled_bytes: int
    warnings: list[str]
    """Such as that the MMAs had to be serialized."""
    hazard: str | None
    """An instruction that races with an MMA, if ptxas has left one."""


def assemble(ptx: str) -> Assembly:
    """Makes a cubin with JAX's ptxas, or else with one on the PATH.

    Without either, Triton's checks the PTX. Its cubin may be too new for the driver.
    """
    folders = [f"{jax_internals.cuda_path}/bin"] if jax_internals.cuda_path else []
    ptxas = shutil.which("ptxas", path=os.pathsep.join([*folders, *os.get_exec_path()]))
    with contextlib.suppress(OSError, BuildError):
        if ptxas and _release(ptxas) >= _OLDEST:
            return _kept(ptxas, ptx)
    libraries.jax_triton()
    from triton.backends.nvidia.compiler import get_ptxas

    return dataclasses.replace(_kept(get_ptxas(CAPABILITY).path, ptx), cubin="")


@functools.cache
def _version(ptxas: str) -> str:
    done = subprocess.run([ptxas, "--version"], capture_output=True, check=False)
    return done.stdout.decode(errors="replace")


def _release(ptxas: str) -> tuple[int, ...]:
    found = re.search(r"release (\d+)\.(\d+)", _version(ptxas))
    return tuple(map(int, found.groups())) if found else ()


def _kept(ptxas: str, ptx: str) -> Assembly:
    if known := cache.read(key := cache.digest([ptx, _version(ptxas), _FLAGS]), Assembly):
        return known
    if (assembly := _assemble(ptxas, ptx)).cubin:
        cache.write(key, assembly)
    return assembly


def _assemble(ptxas: str, ptx: str) -> Assembly:
    try:
        with tempfile.TemporaryDirectory() as scratch:
            source, output = Path(scratch, "kernel.ptx"), Path(scratch, "kernel.cubin")
            source.write_text(ptx)
            log, cubin = _run(ptxas, str(source), str(output)), output.read_bytes()
            hazard = hazards.first_hazard(_disassembled(output))
    except (OSError, BuildError):  # The folder may be full or missing. Pipes need none.
        log, cubin, hazard = _run(ptxas, "/proc/self/fd/0", "/proc/self/fd/1", ptx), b"", None
    return Assembly(
        cubin=base64.b64encode(cubin).decode() if _is_whole(cubin) else "",
        spilled_bytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        warnings=[line for line in log.splitlines() if re.search(r"warning|\(C\d{4}\)", line)],
        hazard=hazard,
    )


def _disassembled(cubin: Path) -> str:
    """By Triton's nvdisasm. Nothing, if there is none or it cannot read this release's code."""
    libraries.jax_triton()
    from triton import knobs

    try:
        command = [knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", str(cubin)]
    except RuntimeError:
        return ""
    if (done := subprocess.run(command, capture_output=True, check=False)).returncode < 0:
        raise BuildError(f"nvdisasm was killed by signal {-done.returncode}")
    return done.stdout.decode()


def _run(ptxas: str, source: str, output: str, piped: str = "") -> str:
    command = [ptxas, *_FLAGS, source, "-o", output]
    done = subprocess.run(command, input=piped.encode(), capture_output=True, check=False)
    log = done.stderr.decode(errors="replace")
    if done.returncode:
        raise BuildError(f"ptxas failed with status {done.returncode}: {log.strip() or ptxas}")
    return log


def _is_whole(elf: bytes) -> bool:
    """A full disk can cut it short. It ends with its table of segments."""
    if len(elf) < _ELF_HEADER.size:
        return False
    start, size, count = _ELF_HEADER.unpack_from(elf)
    return start + size * count == len(elf)
