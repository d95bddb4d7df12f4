"""How large and how deep a program may be. `docs/usage.md` states the figures."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.mlir import ir

from xla_ws.errors import LimitError
from xla_ws.hlo import walk

FILE_BYTES = 128 * 2**20
BRACKETS = 500
DEPTH = 100
OPERATIONS = 1_000_000

_TOO_DEEP = f"its regions and calls nest more than {DEPTH} deep, which is the limit"
_TOO_LARGE = f"once inlined it has more than {OPERATIONS:,} operations, which is the limit"

_STRING, _COMMENT = r'"(?:[^"\\\n]++|\\.)*+"?', r"//.*|/\*(?s:.*?)(?:\*/|\Z)"
_OPERATOR = r"[<>]=|[-=]>|[/=-]"
_NOT_BRACKETS = re.compile(rf'(?:[^][(){{}}<>"/=-]++|{_STRING}|{_COMMENT}|{_OPERATOR})++')


def check_brackets(text: str) -> None:
    """The parsers of MLIR and of HLO recurse at each bracket, and would overflow the stack."""
    depth = 0
    for bracket in _NOT_BRACKETS.sub("", text):
        depth = depth + 1 if bracket in "([{<" else max(depth - 1, 0)
        if depth > BRACKETS:
            raise LimitError(f"its brackets nest more than {BRACKETS} deep, which is the limit")


class _Extent(NamedTuple):
    operations: int
    depth: int


@contextlib.contextmanager
def planning(*modules: ir.Module) -> Iterator[None]:
    """Checks the modules, and names the one limit that only planning runs into."""
    for module in modules:
        check_module(module)
    try:
        yield
    except RecursionError:
        raise LimitError("the program has a chain of views too long to follow") from None


def check_module(module: ir.Module) -> None:
    """Measures what inlining would make of each function, in one pass and with nothing inlined."""
    symbols = ir.SymbolTable(module.operation)
    known: dict[str, _Extent] = {}

    def of_function(name: str, level: int) -> _Extent:
        if name not in known:
            known[name] = _Extent(0, 0)  # A recursive call stays a call.
            known[name] = of_regions(symbols[name].operation, level)
        return known[name]

    def of_regions(parent: ir.Operation, level: int) -> _Extent:
        if level > DEPTH:
            raise LimitError(_TOO_DEEP)
        operations = depth = 0
        for op in (view.operation for block in walk.blocks(parent) for view in block.operations):
            if (callee := walk.callee(op)) and callee in symbols:
                inner = of_function(callee, level + 1)
            else:
                inner = of_regions(op, level + 1) if len(op.regions) else _Extent(0, 0)
            operations, depth = operations + 1 + inner.operations, max(depth, inner.depth)
            if operations > OPERATIONS:
                raise LimitError(_TOO_LARGE)
        if level + depth > DEPTH:
            raise LimitError(_TOO_DEEP)
        return _Extent(operations, depth + 1)

    total = 0
    for op in walk.operations(module.body):
        name = op.attributes["sym_name"].value if op.name == "func.func" else None
        extent = of_function(name, 1) if name else of_regions(op, 1)
        total += extent.operations
        if total > OPERATIONS:
            raise LimitError(_TOO_LARGE)
