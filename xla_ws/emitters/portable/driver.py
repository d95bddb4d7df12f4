"""The passes of the portable lowering, in order.

Without `setmaxnreg`, a producer warp would take as many registers as a consumer's. So there is one
partition, whose threads start the copies of later steps before they multiply.
"""

import dataclasses
from collections.abc import Callable

from xla_ws.emitters.ir.program import Block, Program
from xla_ws.emitters.ir.synchronized import Partition
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.emitters.passes import shared_memory
from xla_ws.emitters.passes.dead_code import without_dead_code
from xla_ws.emitters.passes.roles import assign_roles
from xla_ws.emitters.portable.barriers import insert_barriers
from xla_ws.emitters.portable.instructions import select_instructions
from xla_ws.emitters.portable.mma_order import order_mmas
from xla_ws.emitters.portable.rings import prefetch
from xla_ws.errors import SharedMemoryError


def lower(program: Program, p: BlockLevelParameters) -> tuple[Partition, ...]:
    *_, body = after_each_pass(program, p).values()
    return (Partition("compute", body, p.warps, registers=None),)


def fit[P: BlockLevelParameters](parameters: P, limit: int, needed: Callable[[P], int]) -> P:
    """As on Hopper, and then once more with a single stage, so that nothing is copied ahead."""
    parameters = parameters.unspecialized()
    try:
        return shared_memory.fit(parameters, limit, needed)
    except SharedMemoryError:
        return shared_memory.fit(dataclasses.replace(parameters, stages=1), limit, needed)


def after_each_pass(program: Program, p: BlockLevelParameters) -> dict[str, Block]:
    bodies = {}
    body = bodies["roles"] = assign_roles(program.body)
    body = bodies["mma_order"] = order_mmas(body)
    body = bodies["rings"] = without_dead_code(prefetch(body, p))
    body = bodies["barriers"] = insert_barriers(body)
    bodies["instructions"] = select_instructions(body)
    return bodies
