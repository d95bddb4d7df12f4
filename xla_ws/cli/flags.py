"""The backend's options, as flags."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from xla_ws.backend import parse_options
from xla_ws.errors import OptionError
from xla_ws.launch.kinds import KINDS
from xla_ws.options import Options
from xla_ws.targets.cards import CARDS

_SWITCHES = {
    "simulate": "run kernels on the CPU simulator",
    "force": "fuse whatever is legal, even where XLA is expected to be faster",
    "strict": "fail when a fusion does not build, instead of leaving it to XLA",
    "warp_specialize": "give the copies warps of their own (the default)",
    "deterministic": "give the same bits on every run",
    "narrow_float32": "allow rounding f32 dot operands to bf16",
    "tune": "measure each fusion that has no config yet, when it is compiled",
}


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("backend options")
    group.add_argument("--target", metavar="CARD", help=f"plan for {' or '.join(CARDS)}")
    group.add_argument(
        "--kinds",
        type=lambda text: [kind.strip() for kind in text.split(",") if kind.strip()],
        help=f"a comma-separated subset of {', '.join(KINDS)}",
    )
    group.add_argument("--configs", metavar="FILE", help="a file of tuned parameters")
    group.add_argument("--dump-to", metavar="DIR", help="write the IR of every stage there")
    for name, meaning in _SWITCHES.items():
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, action=argparse.BooleanOptionalAction, help=meaning)


def for_configs(arguments: argparse.Namespace) -> tuple[Options, Path, frozenset[str]]:
    """The options, the config file and the kinds for `tune` and `annotate`.

    These plan with every kind on. `--kinds` only picks the fusions that they then act on.
    """
    given = given_options(arguments)
    picked = parse_options(given)
    if not picked.configs:
        raise OptionError("name the config file, as in --configs configs.jsonl")
    kinds = frozenset(name for name in KINDS if name in picked.kinds)
    return parse_options({**given, "kinds": None}), picked.configs, kinds


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    values = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Options)}
    return {name: value for name, value in values.items() if value is not None}
