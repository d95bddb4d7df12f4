"""One TMA descriptor for boxes whose rows end anywhere, as those of a ragged dot's groups do.

TMA checks a box only against the sizes of its descriptor, which the host fixes. So the rows get a
size of 2**30, and a box is placed as far short of that as it is short of its group's `end`. Two
more dimensions bring the address back, as it wraps around at 2**64:

    coordinate          stride
    2**30               2**34 - pitch
    end                 pitch
    2**30 - end + row   pitch                   in all: 2**64 + row * pitch

Triton's `tools/ragged_tma.py` describes this method.
"""

from xla_ws.emitters.ir.terms import Tensor, Value

EXTRA_RANK = 2
_ROWS = 2**30
_UNBOUNDED = 0x7FFF0000


def described(tensor: Tensor) -> Tensor:
    """The tensor as its descriptor has it."""
    if not tensor.is_ragged:
        return tensor
    *outer, _, columns = tensor.shape
    pitch = tensor.strides[-2]
    shape = _UNBOUNDED, _UNBOUNDED, *outer, _ROWS, columns
    return Tensor(
        tensor.name, tensor.dtype, shape, (2**64 // _ROWS - pitch, pitch, *tensor.strides)
    )


def coordinates(at: tuple[Value, ...], end: Value) -> tuple[Value, ...]:
    *outer, row, column = at
    return _ROWS, end, *outer, _ROWS - end + row, column
