"""The simulator must catch each way of getting a kernel's synchronization wrong."""

import re

import numpy as np
import pytest

from tests.support import tile_programs as examples
from xla_ws.simulator.faults import Deadlock, EarlyRead, Overwrite, SimulationError, UnwrittenOutput
from xla_ws.simulator.run import simulate


def run(build, source=None, seed=0):
    inputs, expected = examples.example(build)
    result = np.empty(expected.shape, np.float32)
    simulate(examples.kernel(build), inputs, [result], seed=seed, source=source)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("build", examples.MEANINGS)
def test_a_sound_kernel_is_right_under_any_schedule(build, seed):
    run(build, seed=seed)


FAULTS = {
    "dropped wait for data": (r"warp_wait\(lhs_full.*", "pass", EarlyRead),
    "dropped wait for space": (r"mbarrier.wait\(lhs_empty.*", "pass", (Overwrite, SimulationError)),
    "dropped wait for the MMA": (r"warpgroup_mma_wait\(1", "warpgroup_mma_wait(2", Overwrite),
    "dropped last wait": (r"warpgroup_mma_wait\(0", "warpgroup_mma_wait(1", (EarlyRead, Overwrite)),
    "wrong consumer parity": (r"(wait\(lhs_full.* & 1)", r"\1 ^ 1", EarlyRead),
    "wrong producer parity": (r" & 1 \^ 1", " & 1", Deadlock),
    "parity that never flips": (r"(wait\(lhs_full.*), .*", r"\1, 0)", (EarlyRead, Deadlock)),
    "arrive count too low": ("count=8", "count=4", (Overwrite, Deadlock)),
    "arrive count too high": ("count=8", "count=12", Deadlock),
    "dropped release": (r"warp_arrive\(lhs.*pred.*", "pass", Deadlock),
    "too many bytes expected": ("24576", "24592", Deadlock),
    "too few bytes expected": ("24576", "8192", (EarlyRead, Deadlock)),
    "dropped fence": (r"hopper.fence_async_shared\(\)", "pass", EarlyRead),
    "skipped tile": (r"program_id\(0\), 3", "program_id(0), 2", UnwrittenOutput),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", FAULTS)
def test_it_catches(name, seed):
    pattern, replacement, fault = FAULTS[name]
    source, changes = re.subn(pattern, replacement, examples.kernel(examples.matmul).source)
    assert changes
    with pytest.raises(fault):
        run(examples.matmul, source, seed)


@pytest.mark.parametrize("build", [examples.attention, examples.exchange, examples.late_exchange])
def test_no_wait_that_the_passes_insert_can_be_dropped_unnoticed(build):
    source = examples.kernel(build).source
    barriers = set(re.findall(r"(?<!def )(?:mbarrier.|warp_)wait\((\w+)", source))
    assert len(barriers) == 6
    # An exchange in every step already keeps the consumers within a step of each other, and three
    # slots of `rhs` are released before the producer may load the next `lhs`.
    for barrier in barriers - {"shared_empty", "rhs_empty"}:
        with pytest.raises(SimulationError):
            run(build, re.sub(rf"(mbarrier.|warp_)wait\({barrier}.*", "pass", source))


def test_a_deadlock_names_who_waits_for_what():
    source = examples.kernel(examples.matmul).source.replace("count=8", "count=9")
    with pytest.raises(
        Deadlock, match=r"\(producer\) on lhs_empty\[0\] \(phase 0, 8 of 9 arrivals"
    ):
        run(examples.matmul, source)
