"""Runs an unchanged script with the backend on, and prints a summary at the end."""

import argparse
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from xla_ws import backend
from xla_ws.cli import flags, printing, targets
from xla_ws.report.report import Report
from xla_ws.report.words import local


def add_arguments(parser: argparse.ArgumentParser) -> None:
    printing.add_arguments(parser)
    # One REMAINDER keeps every word after the script's name for the script, `--` among them.
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]")
    parser.usage = "xla-ws run [options] SCRIPT [ARGS ...]"
    parser.set_defaults(fail=parser.error)


def main(arguments: argparse.Namespace) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        arguments.fail("name the script to run")
    script = Path(words[0])
    targets.check_script(script)
    backend.register(**flags.given_options(arguments))
    sys.argv = words
    sys.path.insert(0, str(script.resolve().parent))
    with backend.recording() as reports:
        try:
            runpy.run_path(words[0], run_name="__main__")
        except Exception as error:
            _print_as_python_would(error, words[0])
            return 1
        finally:
            _summarize(reports, arguments.configs, arguments.details)
    return 0


def _print_as_python_would(error: Exception, script: str) -> None:
    """Prints the traceback without the frames that led to the script."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != script:
        frames = frames.tb_next
    traceback.print_exception(error.with_traceback(frames))


def _summarize(reports: Sequence[Report], configs: str | None, in_detail: bool) -> None:
    """Prints to standard error, so that the script's output stays its own."""
    sys.stdout.flush()
    if not reports:
        message = "xla_ws: 0 fusions; no program with a dot reached the backend"
        if configs:
            message += f", so every entry of {local(configs)} matched nothing"
        print(message, file=sys.stderr)
        return
    printing.show(Report.of_all(reports), in_detail, sys.stderr)
