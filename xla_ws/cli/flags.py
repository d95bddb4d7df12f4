"""The backend's options, as flags."""

import argparse
import dataclasses
from typing import Any

from xla_ws.cards import CARDS
from xla_ws.options import KINDS, Options

_SWITCHES = {
    "simulate": "run kernels on the CPU simulator",
    "force": "fuse whatever is legal, even where XLA is expected to be faster",
    "strict": "fail when a fusion does not build, instead of leaving it to XLA",
    "warp_specialize": "give the copies warps of their own (the default)",
    "deterministic": "give the same bits on every run",
    "narrow_float32": "allow rounding f32 dot operands to bf16",
}


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("backend options")
    group.add_argument("--target", metavar="CARD", help=f"plan for {' or '.join(CARDS)}")
    group.add_argument(
        "--kinds",
        type=lambda text: [kind.strip() for kind in text.split(",") if kind.strip()],
        help=f"a comma-separated subset of {', '.join(KINDS)}",
    )
    for name, meaning in _SWITCHES.items():
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, action=argparse.BooleanOptionalAction, help=meaning)


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    values = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Options)}
    return {name: value for name, value in values.items() if value is not None}
