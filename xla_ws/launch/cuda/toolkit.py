"""Finds ptxas and nvdisasm, and runs them."""

import functools
import importlib.resources
import os
import re
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from xla_ws import jax_internals
from xla_ws.errors import BuildError, XlaWsWarning
from xla_ws.launch.cuda import libraries
from xla_ws.targets import cuda_driver

KNOWN_RELEASES = "12.9", "13.0"
"""Of ptxas. Others spill registers in these kernels, as 13.5 does, or cannot read their PTX."""


@dataclass(frozen=True)
class Tool:
    path: str
    version: str
    """All that `--version` prints."""

    @property
    def release(self) -> str | None:
        found = re.search(r"release (\d+\.\d+)", self.version)
        return found[1] if found else None

    def run(self, *arguments: str, folder: str) -> subprocess.CompletedProcess[str]:
        """A failure is a `BuildError` of one line, which holds the tool's own message."""
        done = _run(self.path, *arguments, folder=folder)
        if done.returncode == 0:
            return done
        if done.returncode < 0:
            outcome = f"was killed by signal {-done.returncode}"
        else:
            outcome = f"failed with status {done.returncode}"
        lines = (done.stderr or done.stdout).splitlines()
        said = [" ".join(x.split()) for x in lines if x.strip() and not x.startswith("ptxas info")]
        name = os.path.basename(self.path)
        raise BuildError(f"{name} {outcome} ({self.path}): {' | '.join(said) or 'no message'}")


def ptxas() -> Tool:
    """The first one of a known release whose cubins the driver can load."""
    passed_over = []
    for tool in installed("ptxas"):
        if (objection := _objection(tool)) is None:
            return tool
        passed_over.append(f"{tool.path} {objection}")
        if tool.path == _chosen_path("ptxas"):
            _warn_once(f"xla_ws does not use TRITON_PTXAS_PATH: {tool.path} {objection}")
    raise BuildError(
        f"there is no usable ptxas {' or '.join(KNOWN_RELEASES)}, such as Triton's wheel holds "
        f"({'; '.join(passed_over) or 'none was found'}): name one in TRITON_PTXAS_PATH"
    )


def installed(name: str) -> Iterator[Tool]:
    """The one that Triton's variable names, then Triton's own, JAX's, and the one on the PATH."""
    libraries.jax_triton()
    folders = [str(importlib.resources.files("triton.backends.nvidia") / "bin")]
    if jax_internals.cuda_path:
        folders.append(f"{jax_internals.cuda_path}/bin")
    found = [shutil.which(name, path=folder) for folder in folders]
    paths = _chosen_path(name), *found, shutil.which(name)
    for path in dict.fromkeys(os.path.abspath(path) for path in paths if path):
        yield Tool(path, _version(path))


def _chosen_path(name: str) -> str | None:
    value = os.environ.get(f"TRITON_{name.upper()}_PATH")
    return os.path.abspath(shutil.which(value) or value) if value else None


def _objection(tool: Tool) -> str | None:
    if tool.release is None:
        return "does not run"
    if tool.release not in KNOWN_RELEASES:
        return f"is release {tool.release}, and not {' or '.join(KNOWN_RELEASES)}"
    driver = cuda_driver.major_version()
    if driver and driver < int(tool.release.partition(".")[0]):
        return f"is release {tool.release}, whose cubins a driver for CUDA {driver} cannot load"
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, XlaWsWarning, stacklevel=1)


@functools.cache
def _version(path: str) -> str:
    try:
        return _run(path, "--version").stdout
    except OSError:
        return ""


def _run(*command: str, folder: str | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, cwd=folder, capture_output=True, check=False, text=True, errors="replace"
    )
