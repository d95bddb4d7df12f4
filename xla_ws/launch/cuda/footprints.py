"""Spares Triton's Membar pass an analysis that could tell it nothing.

Membar puts a barrier between a write and another access to shared memory that may overlap. For
that it lists every byte that each view can cover, its footprint, which takes about a second for a
kernel. But in most kernels the threads write only the tiles that they stage for TMA to store.
Such a write gets a barrier on each side, whatever it overlaps.

Triton does not know the footprint of `select(true, buffer, poison)`. It then lists no bytes, and
assumes an overlap with all of shared memory. So to hide a footprint is safe in any kernel.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

_WRITE = "ttg.local_store"
_GATHER = "ttg.async_copy_global_to_local"
_STAGED_WRITE = ["ttng.async_tma_store_wait", _WRITE, "ttng.fence_async_shared"]
_READS = "ttg.local_load", "ttng.warp_group_dot"


@contextlib.contextmanager
def hidden(module: Any) -> Iterator[None]:
    """Hides the footprints that cannot save a barrier, in a module of TritonGPU IR."""
    from triton._C.libtriton import ir

    builder = ir.builder(module.context)
    aliases = []
    for allocation in _needless(module):
        buffer = allocation.get_result(0)
        builder.set_insertion_point_after(allocation)
        placeholder = builder.create_poison(buffer.get_type())
        buffer.replace_all_uses_with(placeholder)
        unknown = builder.create_poison(buffer.get_type())
        alias = builder.create_select(builder.get_int1(True), buffer, unknown)
        placeholder.replace_all_uses_with(alias)
        aliases.append((alias, buffer))
    yield
    for alias, buffer in aliases:
        alias.replace_all_uses_with(buffer)


def uses_scratch(module: Any) -> bool:
    """Whether Triton passes values through shared memory of its own, as for a sum over warps."""
    operations: list[Any] = []
    module.walk(operations.append)
    return any(map(_has_scratch, operations))


def _needless(module: Any) -> list[Any]:
    """The allocations that only the partitions use, if all their threads' writes are staged."""
    operations: list[Any] = []
    module.walk(operations.append)
    launch = next((op for op in operations if op.get_name() == "ttg.warp_specialize"), None)
    if launch is None:
        return []
    set_up = [op for op in operations if _is_beside(op, launch)]
    if not _writes_are_staged([op for op in operations if not _is_beside(op, launch)]):
        return []
    used = {op.get_operand(i).id() for op in set_up for i in range(op.get_num_operands())}
    allocations = (op for op in set_up if op.get_name() == "ttg.local_alloc")
    return [op for op in allocations if op.get_result(0).id() not in used]


def _is_beside(operation: Any, other: Any) -> bool:
    block = operation.get_block()
    return block is not None and block.id() == other.get_block().id()


def _writes_are_staged(operations: list[Any]) -> bool:
    """A gather writes too, and so does an operation to which Triton has given scratch memory."""
    if any(op.get_name() == _GATHER or _has_scratch(op) for op in operations):
        return False
    names = [name for op in operations if (name := op.get_name()) in (*_STAGED_WRITE, *_READS)]
    writes = (at for at, name in enumerate(names) if name == _WRITE)
    return all(names[at - 1 : at + 2] == _STAGED_WRITE for at in writes)


def _has_scratch(operation: Any) -> bool:
    return operation.get_int_attr("allocation.size") is not None
