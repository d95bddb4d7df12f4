"""Parses the command line, and turns each expected error into one line."""

import argparse
import os
import sys
from collections.abc import Sequence

from absl.flags import argparse_flags

from xla_ws import __version__, compatibility
from xla_ws.cli import annotate, bench, flags, inspect, run, tune
from xla_ws.errors import XlaWsError

_COMMANDS = {"inspect": inspect, "run": run, "tune": tune, "annotate": annotate, "bench": bench}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        compatibility.check()
        return _COMMANDS[arguments.command].main(arguments)
    except XlaWsError as error:
        print(f"xla-ws: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        if arguments.command == "run":
            raise
        print("xla-ws: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse_flags.ArgumentParser(
        prog="xla-ws", description="Fused GPU kernels for plain JAX programs."
    )
    parser.add_argument("--version", action="version", version=f"xla-ws {__version__}")
    commands = parser.add_subparsers(
        dest="command", required=True, parser_class=argparse.ArgumentParser
    )
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        flags.add_options(command)
    return parser
