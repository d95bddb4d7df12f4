"""Writes a function line by line, and knows the shape and type of each value in scope."""

import contextlib
import itertools
import random
import re
from dataclasses import dataclass, field

import jax

from .program import NAMES, Normal, Value

_TYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32", "int32": "i32", "bool": "bool"}
_TYPES |= {"int8": "i8", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


@dataclass
class Scope:
    """The body of a function. If it is scanned or mapped, it runs `length` times."""

    length: int | None = None
    lines: list = field(default_factory=list)
    shared: list = field(default_factory=list)
    """Values that later steps may use again."""
    slices: dict = field(default_factory=dict)
    """Each parameter that is a slice, and the array that it is a slice of."""


class Writer:
    """`dtype` is the type of the activations, and of most inputs."""

    def __init__(
        self,
        seed,
        f32=False,
        experts=False,
        generation=False,
        losses=False,
        attention=False,
        norms=False,
        quantized=False,
        convolutions=False,
    ):
        self.has_experts, self.generates, self.has_losses = experts, generation, losses
        self.has_attention, self.has_norms, self.convolves = attention, norms, convolutions
        self.quantizes, self.is_ragged = quantized, experts or (quantized and seed % 4 == 0)
        self.random = random.Random(seed)
        styles = {"pure": 6, "mixed": 3, "master weights": 1}
        self.style = self.weighted(styles) if f32 else "16 bits"
        self.is_f32 = self.style in ("pure", "mixed")
        if f32:
            self.dtype = "f32" if self.is_f32 else "bf16"
        else:
            self.dtype = self.pick("bf16", "bf16", "f16")
        self.inputs = {}
        self.orders = {}
        """For the shape of each image so far, the order of its dimensions."""
        self.scopes = [Scope()]
        self._values = {}
        self._numbers = itertools.count()

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def weighted(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def name(self, stem):
        return f"{stem}{next(self._numbers)}"

    def declare(self, stem, shape, dtype):
        value = Value(self.name(stem), tuple(shape), dtype)
        self._values[value.name] = value
        return value

    def write(self, *lines):
        self.scopes[-1].lines += lines

    def let(self, stem, expression):
        names = sorted(self._values.keys() & re.findall(r"\w+", expression))
        function = eval(f"lambda {', '.join(names)}: {expression}", dict(NAMES))
        result = jax.eval_shape(function, *(self._values[name].spec for name in names))
        value = self.declare(stem, result.shape, _TYPES[result.dtype.name])
        self.write(f"{value} = {expression}")
        return value

    def cast(self, x, dtype):
        return x if x.dtype == dtype else self.let("x", f"{x}.astype({dtype})")

    def narrowed(self, *operands):
        """In a program of mixed types, one of them may be cast to bf16."""
        if self.style != "mixed" or self.chance(0.4):
            return operands
        chosen = self.random.randrange(len(operands))
        return [self.cast(x, "bf16") if i == chosen else x for i, x in enumerate(operands)]

    def input(self, stem, shape, dtype=None, distribution=None, depth=None):
        """A new argument of the program. In a loop or a map it may differ from turn to turn."""
        dtype, distribution = dtype or self.dtype, distribution or Normal()
        depth = len(self.scopes) - 1 if depth is None else depth
        scope = self.scopes[depth]
        if depth and not (scope.length and self.chance(0.6)):
            return self.input(stem, shape, dtype, distribution, depth - 1)
        value = self.declare(stem, shape, dtype)
        if depth:
            stacked = (scope.length, *shape)
            scope.slices[value] = self.input(stem, stacked, dtype, distribution, depth - 1)
        else:
            self.inputs[value] = distribution
        return value

    def some_axes(self, shape):
        """A shape that broadcasts to `shape`."""
        return [n if self.chance(0.6) else 1 for n in shape]

    def share(self, x, probability=1.0):
        if self.chance(probability):
            self.scopes[-1].shared.append(x)
        return x

    def earlier(self, fits):
        """A shared value that fits, from any enclosing scope, if there is one."""
        found = [x for scope in self.scopes for x in scope.shared if fits(x)]
        return self.pick(*found) if found else None

    @contextlib.contextmanager
    def scope(self, length=None):
        self.scopes.append(Scope(length))
        yield self.scopes[-1]
        self.scopes.pop()

    def define(self, stem, parameters, scope, result):
        name = self.name(stem)
        body = (f"    {line}" for line in (*scope.lines, f"return {result}"))
        self.write(f"def {name}({listed(parameters)}):", *body)
        return name


def listed(items):
    return ", ".join(map(str, items))
