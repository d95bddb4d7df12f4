"""Reads the keys of version 1, which held a fusion's expression as text.

That text is read into terms, and compared with a fusion by the fields that both can give. It hides
the values of a constant mask, so such an entry is for every mask of its form, as it always was.
"""

import ast
import contextlib
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from xla_ws import dtypes
from xla_ws.configs.keys import key
from xla_ws.configs.keys.key import Key, Shape
from xla_ws.configs.keys.subject import Subject
from xla_ws.configs.version_1.old_arithmetic import without_narrowing
from xla_ws.fusion.describe import describe
from xla_ws.fusion.spec import ArrayType
from xla_ws.launch.attention.key_format import KEYS_STATIONARY, QUERIES_STATIONARY, TRAINING
from xla_ws.launch.keys import masks, outline
from xla_ws.launch.keys.outline import Outline
from xla_ws.launch.keys.terms import REDUCTIONS, KeyTerm, Terms, upstream
from xla_ws.launch.kinds import CONFIGURABLE
from xla_ws.launch.matmul.key_format import FUSES_INTO_CONSUMER

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.USub: "negate",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
_FUNCTIONS = {
    "exp": "exponential",
    "expm1": "exponential_minus_one",
    "log1p": "log_plus_one",
    "sigmoid": "logistic",
    "max": "maximum",
    "min": "minimum",
    "where": "select",
    "invert": "not",
    "within": "kept",
}
_MALFORMED = (
    *(SyntaxError, ValueError, LookupError, TypeError),
    *(OverflowError, RecursionError, MemoryError),
)
"""The last is what Python's parser raises for deep nesting."""
_TYPE = re.compile(r"bool|other|bf16|(f|i|ui)\d+")
_INPUT = re.compile(r"x(\d+)(?:_[a-z])?")
_CHARACTERS = re.compile(r"[\w\s.,;()=+\-*/@&|<>!]*", re.ASCII)

OLD_CARDS = "h100", "h200"
"""Version 1 knew only these. Its entries for any other are kept, but neither checked nor used."""


@dataclass(frozen=True)
class OldKey:
    card: str
    kind: str
    shape: Shape
    dtypes: str
    layout: str
    expression: str

    @property
    def digest(self) -> str:
        return key.digest(vars(self))

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "shape": key.in_usual_order(self.shape)}


@functools.lru_cache(maxsize=1024)
def old_key(subject: Subject, card: str) -> OldKey:
    """What version 1 would write for the fusion as it is spelled today."""

    def types(arrays: Iterable[ArrayType]) -> str:
        return " ".join(dtypes.short_name(x.dtype) for x in arrays)

    spec, whole = subject.spec, subject.whole
    inputs = " ".join(subject.layout(load.index) for load in spec.expression.loads)
    outputs = " ".join(map(subject.layout, spec.output_indices))
    return OldKey(
        card,
        spec.kind,
        tuple(sorted(spec.sizes.items())),
        f"{types(whole.inputs)} -> {types(whole.outputs)}",
        f"{inputs} -> {outputs}" + (", rides" if subject.fuses_into_consumer else ""),
        "; ".join(describe(whole)),
    )


@functools.lru_cache(maxsize=1024)
def comparable(subject: Subject, card: str) -> Key:
    """A fusion's key, less what version 1 did not store."""
    shape = tuple(sorted(subject.spec.sizes.items()))
    return _comparable(without_narrowing(subject.outline), card, subject.spec.kind, shape)


@functools.lru_cache(maxsize=4096)
def readings(old: OldKey) -> tuple[Key, ...]:
    """The `comparable` keys that it can stand for. There are none if it is not well formed."""
    with contextlib.suppress(*_MALFORMED):
        return tuple(_comparable(x, old.card, old.kind, old.shape) for x in _outlines(old))
    return ()


def _comparable(seen: Outline, card: str, kind: str, shape: Shape) -> Key:
    format = CONFIGURABLE[kind].key_format
    parts = masks.described(format.mask_parts(seen), lambda leaf: leaf.dtype or leaf.op)
    return Key(
        card,
        kind,
        shape,
        format.dtypes(seen),
        format.layout(seen),
        format.operations(seen),
        " & ".join(parts),
        format.variant(seen),
    )


def _outlines(old: OldKey) -> list[Outline]:
    input_types, output_types = _sides(old.dtypes)
    layouts, output_layouts = _sides(old.layout.removesuffix(", rides"))
    reader = _Reader(input_types, _saved_logits(old, input_types))
    results = reader.results(old.expression)
    terms = upstream(results)
    dots = [term for term in terms if term.op == "dot"]
    # The layouts are those of the kernel, and a loss leaves its chained dots to XLA.
    count = len(outline.operands(dots if old.kind == "cross_entropy" else terms))
    first_dot = min(dots, key=lambda dot: sorted(map(reader.rank, dot.args)), default=None)

    contexts = [FUSES_INTO_CONSUMER if old.layout.endswith(", rides") else ""]
    if old.kind == "attention":
        contexts = _forward_contexts(results, output_types)
    elif old.kind == "attention_backward":
        contexts = _backward_contexts(terms, reader, layouts[count:])
    fields = layouts[:count], layouts[count:], output_types, output_layouts
    return [Outline(results, first_dot, *fields, context) for context in contexts]


def _saved_logits(old: OldKey, input_types: tuple[str, ...]) -> int | None:
    """The input of a loss's gradient that held the logits. Only block maxima came after it."""
    if old.kind != "cross_entropy" or dict(old.shape)["k"]:
        return None
    has_block_maxima = f"clamp(-3.40282e+38, x{len(input_types) - 1}," in old.expression
    return len(input_types) - (2 if has_block_maxima else 1)


def _sides(text: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    inputs, outputs = text.split("->")
    return tuple(inputs.split()), tuple(outputs.split())


def _forward_contexts(results: tuple[KeyTerm, ...], types: tuple[str, ...]) -> list[str]:
    """Guesses whether a forward kernel was one for training.

    Such a kernel saved bare reductions in f32. The program's own outputs can be bare reductions
    too, but never the sum of a softmax.
    """
    pairs = zip(results, types, strict=True)
    bare = [y for y, dtype in pairs if dtype == "f32" and y.op in REDUCTIONS]
    sums = [y for y in bare if y.op in ("sum", "chained_dot")]
    has_maximum = any(term.op == "amax" for term in upstream(results))
    if has_maximum and masks.probabilities(upstream(sums)):
        return [TRAINING]
    return ["", TRAINING] if bare else [""]


def _backward_contexts(
    terms: list[KeyTerm], reader: "_Reader", others: tuple[str, ...]
) -> list[str]:
    """Guesses which side was stationary, from the layout of the saved row max.

    That was the first input, if there was one, and it lies along the queries.
    """
    exponents = (p.args[0] for p in masks.probabilities(terms))
    maxima = (x.args[1] for x in exponents if x.op == "subtract" and x.args[1].op == "load")
    if any(reader.rank(load)[0] == 0 for load in maxima):
        if "n" in others[0]:
            return [KEYS_STATIONARY]
        if "m" in others[0]:
            return [QUERIES_STATIONARY]
    return [KEYS_STATIONARY, QUERIES_STATIONARY]


class _Reader:
    """The text is Python's syntax: assignments to `t0`, ... and `y0`, ..., from inputs `x0`, ..."""

    def __init__(self, input_types: tuple[str, ...], logits: int | None) -> None:
        self._types, self._logits, self._terms = input_types, logits, Terms()
        self._assigned: dict[str, KeyTerm] = {}
        self._ranks: dict[KeyTerm, tuple[int, str]] = {}

    def results(self, text: str) -> tuple[KeyTerm, ...]:
        if not _CHARACTERS.fullmatch(text):
            raise ValueError(text)
        for statement in ast.parse(text).body:
            match statement:
                case ast.Assign([ast.Name(name)], value):
                    self._assigned[name] = self._term(value)
                case _:
                    raise ValueError(text)
        return tuple(term for name, term in self._assigned.items() if name.startswith("y"))

    def rank(self, load: KeyTerm) -> tuple[int, str]:
        """Inputs were numbered in the order of their first use."""
        return self._ranks[load]

    def _term(self, node: ast.expr) -> KeyTerm:
        apply = self._terms.apply
        match node:
            case ast.Constant(int(value) | float(value)):
                return self._terms.constant(value)
            case ast.Name(name):
                return self._named(name)
            case ast.BinOp(left, ast.MatMult(), right):
                is_dot = isinstance(left, ast.Name) and _INPUT.fullmatch(left.id)
                op = "dot" if is_dot else "chained_dot"
                return apply(op, self._term(left), self._term(right))
            case ast.BinOp(left, operator, right):
                return apply(_OPERATORS[type(operator)], self._term(left), self._term(right))
            case ast.Compare(left, [relation], [right]):
                return apply(_OPERATORS[type(relation)], self._term(left), self._term(right))
            case ast.UnaryOp(sign, operand):
                return apply(_OPERATORS[type(sign)], self._term(operand))
            case ast.Call(ast.Name(name), args) if args:
                op = "convert" if _TYPE.fullmatch(name) else _FUNCTIONS.get(name, name)
                return apply(op, *map(self._term, args))
        raise ValueError(ast.dump(node))

    def _named(self, name: str) -> KeyTerm:
        if name == "iota":
            return KeyTerm("iota")
        if name in ("inf", "nan"):
            return self._terms.constant(float(name))
        if given := _INPUT.fullmatch(name):
            number = int(given[1])
            layout = "mn" if number == self._logits else ""
            load = self._terms.leaf(name, KeyTerm("load", dtype=self._types[number], layout=layout))
            self._ranks[load] = number, name
            return load
        return self._assigned[name]
