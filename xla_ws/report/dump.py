"""Writes the IR of every stage into a folder, for the option `dump_to`."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xla_ws.emitters.passes.printer import print_block
from xla_ws.errors import InputError
from xla_ws.fusion.describe import describe
from xla_ws.fusion.ir.verify import listing
from xla_ws.hlo import walk
from xla_ws.report.report import Fused, Report

_LONGEST_NAME = 100


class Dump:
    """The folder of one module. Each stage is written when it is done, so an error keeps it."""

    def __init__(self, parent: Path, module: Any) -> None:
        name = re.sub(r"\W", "_", walk.module_name(module), flags=re.ASCII)[:_LONGEST_NAME]
        prepare(parent)
        with _naming(parent):
            self._folder = _new_folder(parent, name)

    def module(self, stage: str, module: Any) -> None:
        self._write(f"{stage}.mlir", module.operation.get_asm(large_elements_limit=64))

    def kernels(self, report: Report) -> None:
        self._write("report.txt", report.details())
        names = report.kernel_names()
        for bound, fused in {fused.bound: fused for fused in report.fusions}.items():
            for number, (stage, text) in enumerate(_stages(fused).items()):
                self._write(f"{names[bound]}.{number}_{stage}", text)

    def _write(self, name: str, text: str) -> None:
        path = self._folder / name
        with _naming(path):
            path.write_text(text.rstrip("\n") + "\n", encoding="utf-8")


def prepare(parent: Path) -> None:
    """Makes the folder that holds the dumps. Raises `InputError` if it cannot."""
    with _naming(parent):
        parent.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot dump there: {error.strerror}") from None


def _new_folder(parent: Path, name: str) -> Path:
    """`name_0`, or the next that no other module, thread or process has taken."""
    numbers = itertools.count()
    while True:
        folder = parent / f"{name}_{next(numbers)}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder


def _stages(fused: Fused) -> dict[str, str]:
    """The text of one kernel at each stage, in order."""
    spec, kernel = fused.bound.spec, fused.bound.kernel
    passes = kernel.after_each_pass(fused.bound.parameters)
    stages = {
        "expression.txt": "\n".join((*describe(spec), "", listing(spec.expression))),
        "tile_program.txt": print_block(kernel.program.body),
        **{f"{name}.txt": print_block(body, roles=True) for name, body in passes.items()},
        "partitions.py": kernel.source,
    }
    if fused.binary:
        stages["compiled.ptx"] = fused.binary.ptx
    return stages
