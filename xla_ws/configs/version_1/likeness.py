"""Ranks the entries that are all for a fusion's key, by how much their text is like its own."""

import collections
import difflib
import re
from collections.abc import Iterable

from xla_ws.configs.version_1.old_keys import OldKey

_TOKEN = re.compile(r"[\w.]+(?:(?<=\de)[+-]\d+)?|[<>=!]=|[-+*/@&|<>]")
_VARIABLE = re.compile(r"\b[txy]\d+(_[a-z])?\b")
_CLAMPS = "3.40282e+38", "65504"
"""These keep a value within its type, and are not the program's constants."""


def of_keys(key: OldKey, other: OldKey) -> tuple[object, ...]:
    """Types count first. A kernel's own statistics and scales are in f32, so that type does not."""
    types = [[x for x in k.dtypes.split() if x != "f32"] for k in (key, other)]
    return -_surplus(*types), *of_expressions(key.expression, other.expression)


def of_expressions(text: str, other: str) -> tuple[bool, int, int, float]:
    """Constants count first, then the numbers of each operation, then their order."""
    tokens = [_TOKEN.findall(_VARIABLE.sub("", x)) for x in (text, other)]
    constants = [{x for x in each if x[0].isdigit() and x not in _CLAMPS} for each in tokens]
    in_order = difflib.SequenceMatcher(None, tokens[0], tokens[1]).ratio()
    return text == other, -_surplus(*constants), -_surplus(*tokens), in_order


def _surplus(first: Iterable[str], second: Iterable[str]) -> int:
    counts = collections.Counter(first)
    counts.subtract(second)
    return sum(map(abs, counts.values()))
