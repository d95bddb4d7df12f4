"""Seeded matmul programs: any sizes, dimension orders and views, with a random epilogue."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.support.harness import BF16, F16, F32, normal

LONG = [1, 7, 8, 24, 63, 64, 65, 72, 128, 129, 200, 264]
SHORT = [1, 2, 3, 4]

UNARY = [
    jax.nn.gelu,
    jax.nn.silu,
    jax.nn.relu,
    jax.nn.softplus,
    jax.nn.leaky_relu,
    jax.nn.hard_swish,
    jnp.tanh,
    jnp.sin,
    jnp.square,
    lambda y: jax.nn.gelu(y, approximate=False),
    lambda y: y / (2 + jnp.abs(y)),
    lambda y: jnp.clip(y, -1, 0.5),
    lambda y: y.astype(F32) * 0.3,
]
BINARY = [jnp.add, jnp.subtract, jnp.multiply, jnp.maximum]


class Builder:
    """Each method returns a function of the list of arguments, to which it may add."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.seed = seed
        self.args = []

    def argument(self, shape, dtype, scale=1.0):
        number = len(self.args)
        self.args.append(normal((self.seed, number), *shape, scale=scale, dtype=dtype))
        return lambda args: args[number]

    def viewed(self, shape, dtype, scale=1.0):
        """An array of `shape`: an argument, or a view of one."""
        kind = self.random.choice(["plain", "plain", "transpose", "slice", "reshape", "broadcast"])
        if kind == "plain" or not shape:
            return self.argument(shape, dtype, scale)
        if kind == "transpose":
            order = self.random.sample(range(len(shape)), len(shape))
            x = self.viewed([shape[d] for d in np.argsort(order)], dtype, scale)
            return lambda args: x(args).transpose(order)
        if kind == "reshape":
            x = self.argument(self.random.sample(shape, len(shape)), dtype, scale)
            return lambda args: x(args).reshape(shape)
        axis = self.random.randrange(len(shape))
        if kind == "broadcast":
            x = self.argument([1 if d == axis else n for d, n in enumerate(shape)], dtype, scale)
            return lambda args: jnp.broadcast_to(x(args), shape)
        start, step = self.random.choice([0, 3, 8, shape[axis]]), self.random.choice([1, 1, 2])
        stop = start + step * shape[axis]
        larger = [
            stop + self.random.choice([0, 8]) if d == axis else n for d, n in enumerate(shape)
        ]
        x = self.argument(larger, dtype, scale)
        return lambda args: lax.slice_in_dim(x(args), start, stop, step, axis)

    def sizes(self, letters, long):
        chosen = letters[: self.random.choice([0, 1, 1, 1, 1, 2, 2] if long else [0, 0, 1, 2])]
        sizes = [self.random.choice(LONG if long and not i else SHORT) for i in range(len(chosen))]
        return dict(zip(chosen, self.random.sample(sizes, len(sizes)), strict=True))

    def shuffled(self, *groups):
        letters = [letter for group in groups for letter in group]
        return "".join(self.random.sample(letters, len(letters)) if self.chance(0.5) else letters)

    def chance(self, probability):
        return self.random.random() < probability

    def dots(self):
        """One dot or two that share an operand, and the shape of each."""
        b, m, n, k = (self.sizes(s, s != "ab") for s in ("ab", "mp", "nq", "kl"))
        size = b | m | n | k
        lhs, rhs, out = self.shuffled(b, m, k), self.shuffled(b, k, n), self.shuffled(b, m, n)
        dtype, scale = self.random.choice([BF16, BF16, F16]), np.prod([1, *k.values()]) ** -0.5
        result = self.random.choice([dtype, dtype, F32])
        dot = lambda x, w, g="": jnp.einsum(
            f"{lhs},{g}{rhs}->{g}{out}", x, w, preferred_element_type=result
        )
        x, shape = self.viewed([size[d] for d in lhs], dtype), [size[d] for d in rhs]
        kind = self.random.choice(["one", "one", "two", "sliced"])
        if kind == "sliced":
            w = self.viewed([2, *shape], dtype, scale)
            dots = lambda args: list(dot(x(args), w(args), "g"))
        else:
            ws = [self.viewed(shape, dtype, scale) for _ in range(1 + (kind == "two"))]
            dots = lambda args: [dot(x(args), w(args)) for w in ws]
        return dots, [size[d] for d in out], dtype

    def step(self, shape, dtype):
        kind = self.random.choice(["unary", "operand", "operand", "mask", "iota"])
        some_axes = [n if self.chance(0.6) else 1 for n in shape]
        if kind == "operand":
            op = self.random.choice(BINARY)
            other = self.viewed(some_axes, self.random.choice([dtype, dtype, F32]))
            return lambda y, args: op(y, other(args))
        if kind == "mask":
            number = len(self.args)
            self.args.append(normal((self.seed, number), *some_axes) > -0.5)
            return lambda y, args: jnp.where(args[number], y, 0.25)
        if kind == "iota" and shape:
            i, j = (self.random.randrange(len(shape)) for _ in range(2))
            at = lambda axis: lax.broadcasted_iota(jnp.int32, shape, axis)
            return lambda y, args: jnp.where((at(i) + 1) % 3 <= at(j), y, -y)
        op = self.random.choice(UNARY)
        return lambda y, args: op(y)


def random_program(seed):
    """Returns a function and its arguments."""
    build = Builder(seed)
    dots, shape, dtype = build.dots()
    steps = [build.step(shape, dtype) for _ in range(build.random.randrange(4))]
    kept = [build.chance(0.3) for _ in steps]
    activation, flattened = build.random.choice(UNARY), build.chance(0.2)

    def fn(*args):
        y, *gate = dots(args)
        y = activation(y) * gate[0] if gate else y
        outputs = []
        for step, keep in zip(steps, kept, strict=True):
            if keep:
                outputs.append(y)
            y = step(y, args)
        return [*outputs, y.T.reshape(-1) if flattened else y]

    return fn, build.args
