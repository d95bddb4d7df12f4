"""The passes of Hopper's lowering, in order."""

from xla_ws.emitters.hopper import ragged_tma
from xla_ws.emitters.hopper.barriers import insert_barriers
from xla_ws.emitters.hopper.partition import partition
from xla_ws.emitters.hopper.ping_pong import ping_pong
from xla_ws.emitters.hopper.prefetch import prefetch
from xla_ws.emitters.hopper.staging import stage_stores
from xla_ws.emitters.ir.program import Block, Program
from xla_ws.emitters.ir.synchronized import Partition
from xla_ws.emitters.parameters import FEWEST_STAGES, TOO_FEW_STAGES, BlockLevelParameters
from xla_ws.emitters.passes import shared_memory
from xla_ws.emitters.passes.roles import assign_roles
from xla_ws.errors import ParameterError

fit = shared_memory.fit


def lower(program: Program, p: BlockLevelParameters) -> tuple[Partition, ...]:
    """Turns a program for one thread of control into partitions that meet at barriers."""
    if p.stages < FEWEST_STAGES:
        raise ParameterError("stages", TOO_FEW_STAGES)
    *_, body = after_each_pass(program, p).values()
    return tuple(map(stage_stores, partition(body, p)))


def after_each_pass(program: Program, p: BlockLevelParameters) -> dict[str, Block]:
    """The program's body after each of the passes that come before it is partitioned."""
    bodies = {}
    body = bodies["roles"] = assign_roles(ragged_tma.with_coordinates(program.body))
    body = bodies["barriers"] = insert_barriers(body, p)
    if not p.warp_specialize:
        body = bodies["prefetch"] = prefetch(body)
    if p.alternate and p.consumers > 1:
        bodies["ping_pong"] = ping_pong(body, p)
    return bodies
