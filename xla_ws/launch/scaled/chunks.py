"""A loop over chunks whose kernel is in scaled f16.

The operands are converted whole, before the loop, by the same calls as for any other kernel. Only
the fallback splits a chunk at a time, so nothing is copied for it.
"""

import dataclasses
from collections.abc import Sequence

from jax import Array

from xla_ws.fusion.wrappers import ChunkLoop
from xla_ws.launch.host.chunks import Chunks
from xla_ws.launch.scaled.function import WithFallback


class ScaledChunks(Chunks):
    _kernel: WithFallback

    def __init__(self, loop: ChunkLoop, inputs: Sequence[Array], kernel: WithFallback) -> None:
        super().__init__(loop, inputs, kernel)
        operands = [load for load in loop.expression.operands if load.is_converted]
        self._scaled = {load: kernel.scaled(load.input, inputs) for load in operands}
        self._in_f16 = {
            load: self._padded(load, x.elements)
            for load, x in self._scaled.items()
            if load in loop.sliced
        }

    def _launch(self, inputs: Sequence[Array], start: Array) -> list[Array]:
        """A chunk keeps the unit and the magnitudes of its whole operand."""
        operands = {}
        for load, whole in self._scaled.items():
            if load in self._in_f16:
                chunk = self._chunk(load, self._in_f16[load], start)
                operands[self._loop.sliced[load].input] = dataclasses.replace(whole, elements=chunk)
            else:
                operands[load.input] = whole
        return self._kernel.run(inputs, operands)
