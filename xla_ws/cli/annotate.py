"""Writes each fusion's entry of a config file on its dot, as an xla_ws.config attribute."""

import argparse
import sys
from pathlib import Path

from xla_ws import inspection
from xla_ws.cli import flags, targets
from xla_ws.configs.lookup import Lookup
from xla_ws.errors import InputError
from xla_ws.hlo import limits
from xla_ws.hlo.standalone import files
from xla_ws.report import words
from xla_ws.tuning.annotate import annotate
from xla_ws.utils import atomic


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", metavar="TARGET", help=targets.HELP)
    parser.add_argument(
        "--output", "-o", metavar="FILE", type=Path, required=True, help="gets StableHLO text"
    )


def main(arguments: argparse.Namespace) -> int:
    options, path, kinds = flags.for_configs(arguments)
    output, program = arguments.output, arguments.program
    lookup = Lookup.in_file(inspection.card_for(options), path)
    is_script = not targets.is_file(program) and targets.is_read_from(output, program)
    if is_script or targets.is_read_from(output, str(path)):
        raise InputError(f"{output}: the module would overwrite an input of another kind")
    with limits.planning(module := targets.load(program)):
        annotated, unknown = annotate(module, options, lookup, kinds)
    try:
        atomic.write(output, files.as_text(module).encode())
    except OSError as error:
        raise InputError(f"{output}: cannot write the module there: {error.strerror}") from None
    missing = f"; {unknown} with no entry for the {lookup.card.name}" if unknown else ""
    print(f"xla_ws: {words.count(annotated, 'fusion')} annotated{missing}", file=sys.stderr)
    return 0
