"""Assembles PTX into the cubin that the custom call carries, and checks it for races.

JAX would use whichever ptxas came with it, on one kernel at a time, and too late for a failure to
fall back to XLA.
"""

import base64
import functools
import re
import struct
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from xla_ws.errors import BuildError
from xla_ws.launch.cuda import cache, fences, hazards, toolkit
from xla_ws.launch.cuda.toolkit import Tool
from xla_ws.targets.architectures import HOPPER, Architecture

_FLAGS = "-v", "-lineinfo", "-suppress-debug-info"
"""The line tables would be most of a cubin, and a call takes longer the larger that is."""
_SCRATCH_FOLDERS = None, "/dev/shm"
"""The usual temporary folder, and one in memory for when that is full."""
_PTX, _CUBIN = "kernel.ptx", "kernel.cubin"
_ASYNC_MMA = "wgmma."
_ELF_HEADER = struct.Struct("<32xQ14xHH6x")


@dataclass(frozen=True)
class Assembly:
    cubin: str
    """In base 64."""
    spilled_bytes: int
    warnings: list[str]
    """Such as that the MMAs had to be serialized."""
    hazard: str | None
    """An instruction that races with an MMA, if ptxas has left one."""


def assemble(ptx: str, architecture: Architecture = HOPPER) -> Assembly:
    """Raises `BuildError` unless it has a whole cubin and could check it."""
    ptxas, disassemblers = toolkit.ptxas(), list(toolkit.installed("nvdisasm"))
    if ptxas.release == "12.9":
        ptx = fences.after_waits(ptx)
    versions = [tool.version for tool in (ptxas, *disassemblers)]
    flags = *_FLAGS, f"-arch={architecture.name}"
    key = cache.digest([ptx, flags, versions, _checker_source()])
    if known := cache.read(key, Assembly):
        return known
    cubin, log, sass = _in_a_scratch_folder(ptx, flags, ptxas, disassemblers)
    assembly = Assembly(
        cubin=base64.b64encode(cubin).decode(),
        spilled_bytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        warnings=[line for line in log.splitlines() if re.search(r"warning|\(C\d{4}\)", line)],
        hazard=None if sass is None else hazards.check(ptx, sass),
    )
    cache.write(key, assembly)
    return assembly


@functools.cache
def _checker_source() -> str:
    """A cached verdict is only as good as the code that reached it."""
    return Path(hazards.__file__).read_text() + Path(__file__).read_text() + repr(HOPPER.mmas)


def _in_a_scratch_folder(
    ptx: str, flags: Sequence[str], ptxas: Tool, disassemblers: Sequence[Tool]
) -> tuple[bytes, str, str | None]:
    """The cubin, ptxas's log and the disassembly. A full folder can make any step fail.

    Only an asynchronous MMA can race. With none there is no disassembly: nvdisasm is slow to start.
    """
    failures = []
    for parent in _SCRATCH_FOLDERS:
        try:
            with tempfile.TemporaryDirectory(dir=parent) as folder:
                Path(folder, _PTX).write_text(ptx)
                log = ptxas.run(*flags, _PTX, "-o", _CUBIN, folder=folder).stderr
                cubin = Path(folder, _CUBIN).read_bytes()
                if not _is_whole(cubin):
                    raise BuildError("ptxas wrote only a part of the cubin: is the disk full?")
                sass = _disassembled(disassemblers, folder) if _ASYNC_MMA in ptx else None
                return cubin, log, sass
        except OSError as error:
            failures.append(f"the kernel cannot be assembled in a temporary folder: {error}")
        except BuildError as error:
            failures.append(str(error))
    raise BuildError("; ".join(dict.fromkeys(failures)))


def _disassembled(disassemblers: Sequence[Tool], folder: str) -> str:
    """By the first that can. An nvdisasm does not read the cubins of a later major release."""
    failures = []
    for nvdisasm in disassemblers:
        try:
            return nvdisasm.run("--print-code", "--no-dataflow", _CUBIN, folder=folder).stdout
        except (OSError, BuildError) as error:
            failures.append(str(error))
    missing = "there is no nvdisasm, such as Triton's wheel holds: name one in TRITON_NVDISASM_PATH"
    raise hazards.cannot_check("; ".join(failures) or missing)


def _is_whole(elf: bytes) -> bool:
    """A full disk can cut it short. It ends with its table of segments."""
    if len(elf) < _ELF_HEADER.size:
        return False
    start, size, count = _ELF_HEADER.unpack_from(elf)
    return start + size * count == len(elf)
