"""The portable passes keep a tile program's meaning, and the simulator would notice a race."""

import dataclasses
import re

import numpy as np
import pytest

from tests.support import tile_programs as examples
from xla_ws.emitters.ir.program import Mma, MmaWait, find, statements
from xla_ws.emitters.ir.synchronized import SyncThreads
from xla_ws.emitters.ir.terms import Buffer
from xla_ws.emitters.kernel import Kernel
from xla_ws.emitters.portable.mma_order import order_mmas
from xla_ws.errors import ParameterError
from xla_ws.simulator.faults import EarlyRead, Overwrite, SimulationError, UnwrittenOutput
from xla_ws.simulator.run import simulate
from xla_ws.targets.architectures import ARCHITECTURES, HOPPER


def kernel(build, stages=3, architecture=ARCHITECTURES[80]):
    return Kernel.of(build(), dataclasses.replace(examples.PLAIN, stages=stages), architecture)


def run(build, source=None, stages=3):
    inputs, expected = examples.example(build)
    result = np.empty(expected.shape, np.float32)
    simulate(kernel(build, stages), inputs, [result], source=source)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("stages", [1, 2, 3, 8])
@pytest.mark.parametrize("build", examples.MEANINGS)
def test_a_ring_of_any_depth_keeps_the_meaning(build, stages):
    run(build, stages=stages)


def test_only_the_portable_lowering_can_do_with_one_stage():
    with pytest.raises(ParameterError, match="at least 2 stages"):
        kernel(examples.matmul, stages=1, architecture=HOPPER)


def test_a_step_adds_the_last_block_before_it_makes_new_scores():
    (step,) = (x for x in statements(order_mmas(examples.attention().body)) if _is_over_keys(x))
    assert [x.target for x in step.body if isinstance(x, Mma)] == [examples.ACC, examples.S]
    assert not find(MmaWait, step)


def test_a_main_loop_has_one_barrier_and_a_slot_for_each_stage():
    (partition,) = kernel(examples.matmul).partitions
    (loop,) = (x for x in statements(partition.body) if _is_over_keys(x))
    assert sum(isinstance(x, SyncThreads) for x in loop.body) == 1
    assert [x.slots for x in find(Buffer, partition.body)] == [3, 3]


def _is_over_keys(statement):
    return getattr(statement, "variable", None) == examples.J


FAULTS = {
    "a wait for too few groups": (r"wait_group\(1\)", "wait_group(2)", EarlyRead),
    "no empty group at the end": (r"(\n +)(async_copy.commit_group)", r"\1    \2", EarlyRead),
    "a copy into the slot in use": (r"\(j \+ 2\) % 3", "j % 3", (Overwrite, EarlyRead)),
    "a copy past the last step": (r"j \+ 2 < 5", "j + 2 < 6", SimulationError),
    "a tile skipped": (r"program_id\(0\), 3", "program_id(0), 2", UnwrittenOutput),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_simulator_catches(name):
    pattern, replacement, fault = FAULTS[name]
    source, changes = re.subn(pattern, replacement, kernel(examples.matmul).source)
    assert changes
    with pytest.raises(fault):
        run(examples.matmul, source)


@pytest.mark.parametrize("build", [examples.matmul, examples.late_exchange])
def test_no_wait_or_barrier_in_a_loop_can_be_dropped_unnoticed(build):
    source = kernel(build, stages=2).source
    guards = list(re.finditer(r"(?m)(?<=^ {12})(gl.barrier|async_copy.wait_group).*", source))
    assert len(guards) >= 2
    for guard in guards:
        with pytest.raises(SimulationError):
            run(build, f"{source[: guard.start()]}pass{source[guard.end() :]}", stages=2)
