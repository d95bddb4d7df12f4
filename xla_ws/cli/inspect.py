"""Shows what would be fused in a program, and why the rest would not. It needs no GPU."""

import argparse
import dataclasses
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xla_ws import backend
from xla_ws.cli import flags, printing, targets
from xla_ws.emitters.kernel import BoundKernel
from xla_ws.errors import BuildError, InputError
from xla_ws.launch import build
from xla_ws.launch.choice import Choice
from xla_ws.launch.cuda.compiler import Binary
from xla_ws.report.page import document
from xla_ws.report.report import Fused, Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", metavar="TARGET", help=targets.HELP)
    printing.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--emit", metavar="DIR", type=Path, help="write each kernel's Gluon and PTX"
    )
    parser.add_argument(
        "--html", metavar="FILE", type=Path, help="write a page with the graph and the kernels"
    )


def main(arguments: argparse.Namespace) -> int:
    checked = backend.parse_options(flags.given_options(arguments))
    if arguments.html and targets.is_read_from(arguments.html, arguments.program):
        raise InputError(f"{arguments.html}: the page would overwrite the program")
    report, module = targets.preview(arguments.program, checked)
    if arguments.emit:
        report = _emit(report, arguments.emit)
    if arguments.html:
        _write_page(document.render(report, module, arguments.program), arguments.html)
    if arguments.json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        printing.show(report, arguments.details, sys.stdout)
    return 0


def _write_page(page: str, path: Path) -> None:
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{path}: cannot write the page there: {error.strerror}") from None


def _emit(report: Report, folder: Path) -> Report:
    """Returns the report of the kernels as they were compiled."""
    names = report.kernel_names()

    def write(choice: Choice) -> tuple[BoundKernel, Binary]:
        name = names[choice.bound]
        try:
            bound, binary = build.compiled(choice.launched.spec, choice.parameters, choice.card)
        except Exception as error:
            (folder / f"{name}.py").write_text(choice.bound.kernel.source, encoding="utf-8")
            raise BuildError(f"{folder / name}.py failed to compile: {error}") from error
        (folder / f"{name}.py").write_text(bound.kernel.source, encoding="utf-8")
        (folder / f"{name}.ptx").write_text(binary.ptx, encoding="utf-8")
        return bound, binary

    distinct = {fused.bound: fused.choice for fused in report.fusions}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor() as pool:
            compiled = dict(zip(distinct, pool.map(write, distinct.values()), strict=True))
    except OSError as error:
        raise InputError(f"{folder}: cannot write kernels there: {error.strerror}") from None

    def as_compiled(fused: Fused) -> Fused:
        bound, binary = compiled[fused.bound]
        return dataclasses.replace(fused, bound=bound, binary=binary)

    return dataclasses.replace(report, fusions=tuple(map(as_compiled, report.fusions)))
