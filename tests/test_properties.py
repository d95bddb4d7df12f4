import os

import pytest
from harness import check
from random_programs import random_program

SEEDS = range(int(os.environ.get("XLA_WS_TEST_SEEDS", "150")))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_matmul_is_fused_and_meets_the_contract(seed):
    fn, args = random_program(seed)
    report = check(fn, *args, warp_specialize=seed % 5 != 0)
    assert report["fusions"]
    assert not report["skipped"]
