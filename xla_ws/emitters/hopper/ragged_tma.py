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

import dataclasses

from xla_ws.emitters.ir.program import Block, Copy, Statement, Store, expand
from xla_ws.emitters.ir.terms import Tensor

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


def with_coordinates(body: Block) -> Block:
    """Gives each box of a ragged tensor the coordinates that its descriptor takes."""

    def placed(s: Statement) -> Block:
        if not (
            isinstance(s, Copy | Store) and isinstance(s.tensor, Tensor) and s.tensor.is_ragged
        ):
            return (s,)
        end, *outer, row, column = s.at
        return (dataclasses.replace(s, at=(_ROWS, end, *outer, _ROWS - end + row, column)),)

    return expand(body, placed)
