"""Stand-ins for Gluon's register tensors, their types and their arithmetic."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.special

from xla_ws import dtypes
from xla_ws.simulator.faults import EarlyRead, SimulationError


@dataclass(frozen=True)
class Type:
    numpy: dtypes.DType

    @property
    def primitive_bitwidth(self) -> int:
        return 8 * self.numpy.itemsize

    @property
    def fp_mantissa_width(self) -> int:
        return int(np.finfo(self.numpy).nmant)

    @property
    def exponent_bias(self) -> int:
        return int(np.finfo(self.numpy).maxexp) - 1

    def is_int_signed(self) -> bool:
        return self.numpy.kind == "i"


class Tensor:
    """Its array is None while the MMA that produces it is in flight."""

    def __init__(self, array: Any) -> None:
        self.array = None if array is None else np.asarray(array)

    @property
    def shape(self) -> tuple[int, ...]:
        return values(self).shape

    @property
    def dtype(self) -> Type:
        return Type(values(self).dtype)

    @property
    def type(self) -> SimpleNamespace:
        """Only a layout asks."""
        return SimpleNamespace(layout=None)

    def to(self, dtype: Type, bitcast: bool = False) -> "Tensor":
        array = values(self)
        if dtype.numpy in dtypes.FP8 and not bitcast:  # The instruction saturates.
            largest = float(jnp.finfo(dtype.numpy).max)
            array = array.clip(-largest, largest)
        return Tensor(array.view(dtype.numpy) if bitcast else array.astype(dtype.numpy))

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        return Tensor(values(self).reshape(shape))

    def broadcast_to(self, shape: Sequence[int]) -> "Tensor":
        return Tensor(np.broadcast_to(values(self), shape))

    def permute(self, order: Sequence[int]) -> "Tensor":
        return Tensor(values(self).transpose(order))

    def __getitem__(self, index: Any) -> "Tensor":
        return Tensor(values(self)[index])

    def __bool__(self) -> bool:
        return bool(values(self))

    def __index__(self) -> int:
        return int(values(self))


class _Product(Tensor):
    """A product in f32. The compilers may contract it into an FMA, so here it always is."""

    def __init__(self, rounded: Any, factors: tuple[Any, Any]) -> None:
        super().__init__(rounded)
        self._factors = factors

    @property
    def unrounded(self) -> Any:
        x, y = (np.float32(factor) for factor in self._factors)
        return np.multiply(x, y, dtype=np.float64)


def values(x: Any) -> Any:
    """A tensor's array. A Python number is its own value."""
    if not isinstance(x, Tensor):
        return x
    if x.array is None:
        raise EarlyRead("an MMA's result is used before a wait has retired it")
    return x.array


def lifted(function: Callable[..., Any]) -> Callable[..., Any]:
    """A NumPy function as one of tensors. Python numbers stay so, and take their partner's type."""

    def apply(*args: Any, **_: Any) -> Any:
        result = function(*map(values, args))
        return Tensor(result) if any(isinstance(arg, Tensor) for arg in args) else int(result)

    return apply


def _truncated(x: Any, y: Any) -> Any:
    """Divides integers as C does, towards zero."""
    return (x - np.fmod(x, y)) // y


def _multiply(x: Any, y: Any) -> Tensor:
    factors = values(x), values(y)
    product = np.asarray(operator.mul(*factors))
    return _Product(product, factors) if product.dtype == dtypes.F32 else Tensor(product)


def _contracting(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Tensor]:
    """A sum or a difference that takes one product, if it has any, before that is rounded."""

    def apply(x: Any, y: Any) -> Tensor:
        if isinstance(x, _Product):
            return Tensor(np.float32(function(x.unrounded, values(y))))
        if isinstance(y, _Product):
            return Tensor(np.float32(function(values(x), y.unrounded)))
        return Tensor(function(values(x), values(y)))

    return apply


def _define_operators() -> None:
    """Gives `Tensor` its arithmetic, its reflected arithmetic and its comparisons."""
    names = "truediv", "and", "or", "xor", "lshift", "rshift"
    binary = {name: getattr(operator, f"__{name}__") for name in names}
    binary |= {"floordiv": _truncated, "mod": np.fmod}
    methods = {name: lifted(function) for name, function in binary.items()}
    methods |= {
        "mul": _multiply,
        "add": _contracting(operator.add),
        "sub": _contracting(operator.sub),
    }
    for name, method in methods.items():
        setattr(Tensor, f"__{name}__", method)
        setattr(Tensor, f"__r{name}__", lambda x, y, method=method: method(y, x))
    for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "invert"):
        setattr(Tensor, f"__{name}__", lifted(getattr(operator, name)))


_define_operators()


def extremum(ignoring_nan: Callable[..., Any], keeping_nan: Callable[..., Any]) -> Any:
    """A stand-in for `gl.maximum` or `gl.minimum`."""

    def apply(x: object, y: object, propagate_nan: bool = False) -> object:
        return lifted(keeping_nan if propagate_nan else ignoring_nan)(x, y)

    return apply


def _flushed(x: Any) -> Any:
    """Takes subnormal numbers to zero, as `.ftz` does."""
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, 0 * x, x)


def _leading_zeros(x: Any) -> Any:
    smeared = x.astype(np.uint64)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> shift
    return 64 - np.bitwise_count(smeared).astype(np.int32)


_INSTRUCTIONS: dict[str, Callable[..., Any]] = {
    "cvt.rn.bf16x2.f32": lambda x: x.astype(dtypes.BF16),
    "cvt.rn.f16x2.f32": lambda x: x.astype(dtypes.F16),
    "lop3.b32": lambda x, y, z: x & y ^ z,
    "shr.b32": lambda x, by, y, z: x >> by & y ^ z,
    "mul.rn.f32": np.multiply,
    "sub.rn.f32": np.subtract,
    "tanh.approx.f32": np.tanh,
    "ex2.approx.ftz.f32": lambda x: _flushed(np.exp2(x)),
    "rcp.approx.ftz.f32": lambda x: _flushed(1 / _flushed(x)),
}


def inline_asm(
    text: str, constraints: str, args: Sequence[Any], dtype: Type, is_pure: bool, pack: int
) -> Tensor:
    """Triton converts nothing for these, so the GPU would take another type's bits as they are."""
    wanted = "float32" if constraints.endswith("f") else "uint16" if pack == 2 else "int32"
    if others := {x.dtype.numpy.name for x in args if isinstance(x, Tensor)} - {wanted}:
        raise SimulationError(f"`{text}` takes {wanted}, and is given {others.pop()}")
    instruction = next(_INSTRUCTIONS[word] for word in text.split() if word in _INSTRUCTIONS)
    if len(args) == 2 and text.startswith("cvt"):  # Two values share a register.
        halves = instruction(np.stack([values(x) for x in args], -1))
        return Tensor(halves.view(dtype.numpy)[..., 0])
    return lifted(instruction)(*args).to(dtype)


class Libdevice:
    """A function that is not listed here is NumPy's or SciPy's of the same name."""

    rsqrt = staticmethod(lifted(lambda x: 1 / np.sqrt(x)))
    lgamma = staticmethod(lifted(lambda x: scipy.special.gammaln(np.where(np.isinf(x), abs(x), x))))
    round = staticmethod(
        lifted(lambda x: np.trunc(x + np.copysign(np.nextafter(x.dtype.type(0.5), 0), x)))
    )
    popc = staticmethod(lifted(lambda x: np.bitwise_count(x.astype(np.uint64)).astype(np.int32)))
    clz = staticmethod(lifted(_leading_zeros))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        for library in (np, scipy.special):
            if hasattr(library, name):
                return lifted(getattr(library, name))
        raise SimulationError(f"the simulator has no stand-in for libdevice.{name}")
