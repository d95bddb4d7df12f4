"""Assembles PTX.

JAX would do it later, when a failure can no longer fall back to XLA, and one kernel at a time.
"""

import base64
import dataclasses
import os
import re
import shutil
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xla_ws import jax_internals
from xla_ws.errors import BuildError
from xla_ws.launch import cache, libraries

CAPABILITY = 90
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


def assemble(ptx: str) -> Assembly:
    """With the ptxas that JAX would use. Triton's only checks: it may be too new for the driver."""
    libraries.jax_triton()
    from triton import knobs

    folders = [f"{jax_internals.cuda_path}/bin"] if jax_internals.cuda_path else []
    path = shutil.which("ptxas", path=os.pathsep.join([*folders, *os.get_exec_path()]))
    ptxas = path and knobs.NvidiaTool.from_path(path)
    if ptxas and tuple(map(int, ptxas.version.split("."))) >= _OLDEST:
        return _kept(ptxas, ptx)
    return dataclasses.replace(_kept(knobs.nvidia.ptxas_blackwell, ptx), cubin="")


def _kept(ptxas: Any, ptx: str) -> Assembly:
    return cache.kept([ptx, ptxas.version], Assembly, lambda: _assemble(ptxas.path, ptx))


def _assemble(ptxas: str, ptx: str) -> Assembly:
    try:
        with tempfile.TemporaryDirectory() as scratch:
            source, output = Path(scratch, "kernel.ptx"), Path(scratch, "kernel.cubin")
            source.write_text(ptx)
            log, cubin = _run(ptxas, str(source), str(output)), output.read_bytes()
    except (OSError, BuildError):  # The folder may be full or missing. Pipes need none.
        log, cubin = _run(ptxas, "/proc/self/fd/0", "/proc/self/fd/1", ptx), b""
    return Assembly(
        cubin=base64.b64encode(cubin).decode() if _is_whole(cubin) else "",
        spilled_bytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        warnings=[line for line in log.splitlines() if re.search(r"warning|\(C\d{4}\)", line)],
    )


def _run(ptxas: str, source: str, output: str, piped: str = "") -> str:
    command = [ptxas, "-v", f"-arch=sm_{CAPABILITY}a", source, "-o", output]
    done = subprocess.run(command, input=piped.encode(), capture_output=True, check=False)
    log = done.stderr.decode(errors="replace")
    if done.returncode:
        raise BuildError(f"ptxas failed: {log.strip()}")
    return log


def _is_whole(elf: bytes) -> bool:
    """A full disk can cut it short. It ends with its table of segments."""
    if len(elf) < _ELF_HEADER.size:
        return False
    start, size, count = _ELF_HEADER.unpack_from(elf)
    return start + size * count == len(elf)
