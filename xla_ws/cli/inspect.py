"""Shows what would be fused in a program, and why the rest would not. It needs no GPU."""

import argparse
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich.console import Console

from xla_ws import inspection, options
from xla_ws.cli import flags, targets
from xla_ws.emitters.kernel import BoundKernel
from xla_ws.errors import BuildError, InputError
from xla_ws.launch.compiler import Binary, compile_kernel
from xla_ws.report.report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "program",
        metavar="TARGET",
        help="a StableHLO file (text or bytecode), an HLO text dump from before XLA's "
        "optimizations, or file.py:name or module:name giving (function, arguments)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--emit", metavar="DIR", type=Path, help="write each kernel's Gluon and PTX"
    )


def main(arguments: argparse.Namespace) -> int:
    checked = options.parse(flags.given_options(arguments))
    report = inspection.inspect_module(targets.load(arguments.program), checked)
    if arguments.emit:
        report = _emit(report, arguments.emit)
    if arguments.json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        console = Console()
        Console(width=console.width if console.is_terminal else 200).print(report)
    return 0


def _emit(report: Report, folder: Path) -> Report:
    """Returns the report with the compiler's own figures."""
    names = report.kernel_names()

    def write(bound: BoundKernel) -> Binary:
        (folder / f"{names[bound]}.py").write_text(bound.kernel.source, encoding="utf-8")
        try:
            binary = compile_kernel(bound.kernel)
        except Exception as error:
            raise BuildError(f"{names[bound]} failed to compile: {error}") from error
        (folder / f"{names[bound]}.ptx").write_text(binary.ptx, encoding="utf-8")
        return binary

    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor() as pool:
            binaries = dict(zip(names, pool.map(write, names), strict=True))
    except OSError as error:
        raise InputError(
            f"{error.filename}: cannot write kernels there: {error.strerror}"
        ) from None
    fusions = tuple(dataclasses.replace(f, binary=binaries[f.bound]) for f in report.fusions)
    return dataclasses.replace(report, fusions=fusions)
