"""The parameters of kernels that have a matmul's main loop."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from xla_ws.emitters.parameters import BlockLevelParameters


@dataclass(frozen=True)
class MatmulParameters(BlockLevelParameters):
    deferred: int = 0
    """Columns whose epilogue waits in registers, to run under the next tile's MMAs."""

    UNSUPPORTED: ClassVar[Mapping[str, str]] = {
        "resident": "this kernel has no queries to keep in registers",
        "persistent": "this kernel is always persistent",
        "alternate": "this kernel's consumers do not take turns",
    }

    def with_fewer_registers(self) -> Self | None:
        return dataclasses.replace(self, deferred=0) if self.deferred else None
