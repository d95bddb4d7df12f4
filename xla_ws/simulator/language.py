"""The names that a printed kernel imports, bound to a simulated machine."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from xla_ws import dtypes
from xla_ws.simulator import registers
from xla_ws.simulator.global_memory import Pointer
from xla_ws.simulator.machine import Machine, Waiting
from xla_ws.simulator.portable import PortableMachine
from xla_ws.simulator.registers import Tensor, Type, lifted, values
from xla_ws.simulator.shared_memory import Mbarrier, Ring, Slot, View


def namespace(machine: Machine) -> dict[str, Any]:
    """The globals in which a kernel's source runs, in place of its imports."""

    @dataclass(frozen=True)
    class Memory(View):
        def load(self, layout: Any) -> Tensor:
            return machine.read(self)

        def store(self, value: Tensor) -> None:
            machine.write(self, value)

    def allocate(dtype: Type, shape: Sequence[int], layout: Any, name: str) -> Ring[Memory]:
        box = range(shape[1]), range(shape[2])
        slots = (Slot(f"{name}[{i}]", data) for i, data in enumerate(np.empty(shape, dtype.numpy)))
        return Ring(name, [Memory(slot, box, slot.data) for slot in slots])

    def allocate_barriers(count: int, name: str) -> Ring[Mbarrier]:
        return Ring(name, [Mbarrier(f"{name}[{i}]") for i in range(count)])

    names = {
        "gl": SimpleNamespace(
            **_PURE,
            barrier=machine.barrier,
            allocate_shared_memory=allocate,
            inline_asm=machine.inline_asm,
            program_id=lambda axis: machine.cta if axis == 0 else 0,
            num_programs=lambda axis: machine.grid,
            warp_specialize=machine.warp_specialize,
        ),
        "hopper": SimpleNamespace(
            fence_async_shared=machine.fence,
            warpgroup_mma=machine.mma,
            warpgroup_mma_wait=machine.mma_wait,
        ),
        "mbarrier": SimpleNamespace(
            allocate_mbarrier=allocate_barriers,
            arrive=machine.arrive,
            expect=machine.arrive,
            init=Mbarrier.init,
            wait=Waiting,
        ),
        "tma": SimpleNamespace(
            async_load=lambda *args, cache_policy=None: machine.load(*args),
            async_store=machine.store,
            async_atomic_add=functools.partial(machine.store, adds=True),
            store_wait=machine.store_wait,
        ),
        "async_copy": SimpleNamespace(
            async_load=machine.gather, mbarrier_arrive=machine.arrive_after_gathers
        ),
        "gluon": SimpleNamespace(jit=lambda f: f, constexpr_function=lambda f: f),
        "libdevice": registers.Libdevice(),
        "tl": SimpleNamespace(PropagateNan=SimpleNamespace(ALL=True)),
    }
    if isinstance(machine, PortableMachine):
        del names["hopper"], names["mbarrier"], names["tma"]
        names["ampere"] = SimpleNamespace(mma_v2=machine.warp_mma)
        names["async_copy"] = SimpleNamespace(
            async_load=machine.gather,
            commit_group=machine.commit_group,
            wait_group=machine.wait_group,
        )
    return names


def _layout(*_: Any) -> None:
    """Layouts say which thread holds which value. They do not change the values."""


def _full(shape: Sequence[int], value: Any, dtype: Type, layout: Any = None) -> Tensor:
    return Tensor(np.full(shape, value, dtype.numpy))


def _where(condition: Any, x: Any, y: Any) -> Any:
    """Between two Python floats, Triton chooses in f32."""
    if type(x) is float and type(y) is float:
        x = np.float32(x)
    return np.where(condition, x, y)


def _reduce(
    x: Tensor, axis: int, combine: Callable[..., Tensor], keep_dims: bool = False
) -> Tensor:
    """Combines halves until one value is left. A tile's sides are powers of two."""
    while x.shape[axis] > 1:
        x = combine(*map(Tensor, np.split(values(x), 2, axis)))
    return x if keep_dims else Tensor(values(x).squeeze(axis))


_LAYOUTS = (
    "BlockedLayout",
    "DotOperandLayout",
    "NVMMADistributedLayout",
    "NVMMASharedLayout",
    "SliceLayout",
)
_PURE: dict[str, Any] = {
    **{dtypes.gluon_name(d).removeprefix("gl."): Type(d) for d in dtypes.FROM_MLIR.values()},
    **dict.fromkeys(("constexpr", "shared_memory_descriptor", "tensor", "tuple"), object),
    **dict.fromkeys(_LAYOUTS, _layout),
    **{name: lifted(getattr(np, name)) for name in ("abs", "exp")},
    "where": lifted(_where),
    "atomic_add": Pointer.add,
    "atomic_cas": Pointer.compare_and_swap,
    "CachePolicy": dict,
    "max": lambda x, axis=None, keep_dims=False: Tensor(values(x).max(axis, keepdims=keep_dims)),
    "arange": lambda start, stop, layout: Tensor(np.arange(start, stop, dtype=np.int32)),
    "cast": lambda x, dtype: Tensor(values(x)).to(dtype),
    "convert_layout": lambda x, *_, **__: x,
    "fma": lifted(lambda x, y, z: (x.astype(np.float64) * y + z).astype(x.dtype)),
    "full": _full,
    "inline_asm_elementwise": registers.inline_asm,
    "full_like": lambda x, value, dtype: _full(x.shape, value, dtype),
    "join": lifted(lambda x, y: np.stack([x, y], -1)),
    "load": Pointer.load,
    "num_warps": lambda: None,  # Only a layout asks.
    "reduce": _reduce,
    "store": Pointer.store,
    "sum": lambda x, axis, keep_dims=False: _reduce(x, axis, operator.add, keep_dims),
    "maximum": registers.extremum(np.fmax, np.maximum),
    "minimum": registers.extremum(np.fmin, np.minimum),
    "split": lambda x: (x[..., 0], x[..., 1]),
    "static_range": range,
    "to_tensor": lambda x: Tensor(np.int32(x)) if isinstance(x, int) else x,
    "zeros": lambda shape, dtype, layout: _full(shape, 0, dtype),
}
