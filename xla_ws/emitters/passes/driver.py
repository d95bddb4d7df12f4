"""The passes, in order."""

from xla_ws.emitters.ir.program import Program
from xla_ws.emitters.ir.synchronized import Partition
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.emitters.passes.partition import partition
from xla_ws.emitters.passes.ping_pong import alternate
from xla_ws.emitters.passes.pipelines import derive_channels
from xla_ws.emitters.passes.prefetch import prefetch
from xla_ws.emitters.passes.roles import assign_roles
from xla_ws.emitters.passes.shared_memory import stage_stores


def specialize(program: Program, parameters: BlockLevelParameters) -> tuple[Partition, ...]:
    body = derive_channels(assign_roles(program.body), parameters)
    if not parameters.warp_specialize:
        body = prefetch(body)
    if parameters.alternate and parameters.consumers > 1:
        body = alternate(body, parameters)
    return tuple(map(stage_stores, partition(body, parameters)))
