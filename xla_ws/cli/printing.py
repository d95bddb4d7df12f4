"""Prints a report for `inspect` and `run`."""

import argparse
from typing import TextIO

from rich.console import Console

from xla_ws.report import text
from xla_ws.report.report import Report

_HINT = "--details lists each fusion and each dot. docs/reasons.md explains the reasons."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--details", action="store_true", help="after the summary, list each fusion and each dot"
    )


def show(report: Report, in_detail: bool, stream: TextIO) -> None:
    if not stream.isatty():
        print(text.plain(report.to_dict(), in_detail), file=stream)
        return
    console = Console(file=stream)
    console.print(text.render(report.to_dict(), in_detail))
    if not in_detail:
        console.print(f"\n{_HINT}", style="dim", highlight=False)
