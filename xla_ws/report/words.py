"""How the text and the page write counts, shares and places."""

import os
import re
from collections.abc import Iterable
from typing import Any

from xla_ws.utils.printable import printable

type Entry = dict[str, Any]


def local(text: str) -> str:
    """Text that holds paths, with those under the current folder made relative."""
    text = re.sub(rf"(^| ){re.escape(os.getcwd() + os.sep)}", r"\1", text)
    return printable(text)


def pairs(entry: Entry) -> str:
    return " ".join(f"{name}={value}" for name, value in entry.items())


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def flops(n: int) -> str:
    for prefix, scale in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6)):
        if n >= scale:
            return f"{n / scale:.1f} {prefix}FLOP"
    return f"{n:,} FLOP"


def share(part: float, whole: float) -> str:
    """It says 0% and 100% only if they are exact."""
    percent = round(100 * part / whole)
    if 0 < part < whole and percent in (0, 100):
        return "under 1%" if percent == 0 else "over 99%"
    return f"{percent}%"


def scopes(entries: Iterable[Entry]) -> list[str]:
    """Their name stacks. Those that differ only in numbers, as layers' do, stand once with `*`."""
    alike: dict[tuple[str, ...], list[list[str]]] = {}
    for scope in filter(None, (entry["scope"] for entry in entries)):
        parts = re.split(r"(\d+)", scope)
        alike.setdefault(tuple(parts[::2]), []).append(parts)
    return [
        printable("".join(x[0] if len(set(x)) == 1 else "*" for x in zip(*group, strict=True)))
        for group in alike.values()
    ]


def first_few(items: list[str], most: int) -> str:
    rest = len(items) - most
    return ", ".join(items[:most]) + (f" and {rest} more" if rest > 0 else "")
