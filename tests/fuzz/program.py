"""A program as source text, with a distribution for each input, so that one can draw them again."""

import linecache
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from tests.support.hard_data import magnitudes

NAMES = {
    "jax": jax,
    "jnp": jnp,
    "lax": jax.lax,
    "nn": jax.nn,
    "np": np,
    "inf": np.inf,
    "bf16": jnp.bfloat16,
    "f16": jnp.float16,
    "f32": jnp.float32,
    "i32": jnp.int32,
    "i8": jnp.int8,
    "u8": jnp.uint8,
    "i4": jnp.int4,
    "u4": jnp.uint4,
    "e4m3": jnp.float8_e4m3fn,
    "e5m2": jnp.float8_e5m2,
    "policies": jax.checkpoint_policies,
    "checkpoint_name": checkpoint_name,
    "magnitudes": lambda n, decades: magnitudes(np.random.default_rng(n), n, -decades, decades),
}
"""All that the source may use."""


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple
    dtype: str

    def __str__(self):
        return self.name

    @property
    def size(self):
        return int(np.prod(self.shape))

    @property
    def is_float(self):
        return self.dtype in ("bf16", "f16", "f32")

    @property
    def spec(self):
        return jax.ShapeDtypeStruct(self.shape, NAMES.get(self.dtype, bool))


@dataclass(frozen=True)
class Normal:
    """Booleans are true where it is positive."""

    scale: float = 1.0
    mean: float = 0.0
    channels: float = 0.0
    """The spread of the means along the last axis, as trained activations have them."""
    outliers: float = 1.0
    """The factor of one element in 200."""

    def draw(self, rng, value):
        x = rng.standard_normal(value.shape) + self.channels * rng.standard_normal(value.shape[-1:])
        x = self.mean + self.scale * np.where(rng.random(value.shape) < 0.005, self.outliers * x, x)
        return x > 0 if value.dtype == "bool" else x


@dataclass(frozen=True)
class Integers:
    low: int
    high: int
    ascending: bool = False

    def draw(self, rng, value):
        x = rng.integers(self.low, self.high, value.shape)
        return np.sort(x) if self.ascending else x


@dataclass(frozen=True)
class Program:
    seed: int
    source: str
    inputs: dict
    """Each `Value`'s distribution."""
    poison: dict
    """Some inputs hold a NaN or an infinity, at one random position."""
    options: dict
    sms: int
    """On a small card, each block takes several tiles even at these sizes."""
    is_f32: bool = False
    """Whether it computes in f32, so that each row and each column of its results is judged."""

    def function(self):
        file = f"<seed {self.seed}>"
        linecache.cache[file] = (len(self.source), None, self.source.splitlines(True), file)
        names = dict(NAMES)
        exec(compile(self.source, file, "exec"), names)
        return names["program"]

    def arguments(self, draw=0, antidote=None):
        """`antidote` takes the place of the poison, in units of its input's scale."""
        rng, arrays = np.random.default_rng((self.seed, draw)), []
        for value, distribution in self.inputs.items():
            x = np.array(distribution.draw(rng, value))
            if value in self.poison:
                odd = self.poison[value] if antidote is None else antidote * distribution.scale
                x.flat[rng.integers(x.size)] = odd
            arrays.append(x.astype(value.spec.dtype))
        return arrays

    def __str__(self):
        lines = [f"# seed {self.seed}, {self.options}, {self.sms} SMs"]
        for x, distribution in self.inputs.items():
            poison = f" with one {self.poison[x]}" if x in self.poison else ""
            lines.append(f"# {x}: {x.dtype}{list(x.shape)} {distribution}{poison}")
        return "\n".join([*lines, self.source])
