"""Times each fusion's candidates against XLA on this GPU, and stores the winners in --configs."""

import argparse
import functools
import math
import time
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from xla_ws import backend, inspection
from xla_ws.cli import flags, targets
from xla_ws.configs import store
from xla_ws.configs.lookup import Lookup
from xla_ws.errors import OptionError, XlaWsError
from xla_ws.hlo import limits
from xla_ws.report import words
from xla_ws.selection.groups import FusionGroup
from xla_ws.tuning.tuner import Tuner

_SHOWN = "tile_m", "tile_n", "tile_k", "stages", "split_k"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("programs", metavar="TARGET", nargs="+", help=targets.HELP)
    parser.add_argument(
        "--budget", metavar="SECONDS", type=float, default=math.inf, help="then start nothing more"
    )
    parser.add_argument(
        "--estimate", action="store_true", help="store the cost model's choices; needs no GPU"
    )


def main(arguments: argparse.Namespace) -> int:
    start = time.monotonic()
    options, path, kinds = flags.for_configs(arguments)
    if not arguments.budget > 0:
        raise OptionError(
            f"--budget must be a positive number of seconds, not {arguments.budget:g}"
        )
    card = inspection.card_for(options)
    modules = list(map(targets.load, arguments.programs))
    lookup = functools.partial(Lookup.in_file, card, path)
    tuner = Tuner(path, options, lookup, kinds, start + arguments.budget)
    if not arguments.estimate and (obstacle := backend.cannot_time(options, card)):
        raise XlaWsError(f"{obstacle}; --estimate stores the cost model's choices with no GPU")
    with limits.planning(*modules):
        store.check_writable(path)
        if arguments.estimate:
            tuner.estimate(modules)
        else:
            tuner.run(modules)
        groups = tuner.groups(modules)

    console = Console(width=240)
    if groups:
        console.print(_table(groups))
    entries = [entry for group in groups for entry in group.entries]
    done = sum(bool(x and (x.is_final or arguments.estimate)) for x in entries)
    measured = sum(map(len, tuner.measured))
    held = f"entries for {done} of {words.count(len(entries), 'fusion')} on the {card.name}"
    progress = f"{measured} measured in {time.monotonic() - start:.0f} s"
    console.print(Text(f"{words.local(str(path))} has {held}; {progress}"), soft_wrap=True)
    # Running out of the budget is not a failure.
    has_failed = done < len(entries) and time.monotonic() < tuner.deadline
    return 1 if has_failed else 0


def _table(groups: Sequence[FusionGroup]) -> Table:
    table = Table("kind", "source", "shape", "run", "parameters", "basis", box=None)
    for heading in ("µs", "XLA's µs"):
        table.add_column(heading, justify="right")
    for row in (row for group in groups for row in _rows(group)):
        table.add_row(*map(Text, row))
    return table


def _rows(group: FusionGroup) -> Iterator[list[str]]:
    for n, (fusion, entry) in enumerate(zip(group.fusions, group.entries, strict=True)):
        spec, source = fusion.spec, words.local(str(fusion.dots[0].locate()))
        row = [spec.kind, source, words.pairs(spec.sizes)]
        if entry:
            shown = {name: x for name, x in entry.parameters.items() if name in _SHOWN}
            times = (
                f"{x * 1e6:.1f}" if x and not n else "" for x in (entry.seconds, entry.xla_seconds)
            )
            row += entry.run, words.pairs(shown), entry.basis or "", *times
        yield row
