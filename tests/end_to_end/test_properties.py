import dataclasses

import pytest

from tests.support.harness import check, seeds
from tests.support.random_programs import random_program
from xla_ws.targets.cards import CARDS


@pytest.mark.parametrize("seed", seeds(20))
def test_a_random_matmul_is_fused_and_meets_the_contract(seed, monkeypatch):
    # On a small card, each block takes several tiles even at these sizes.
    card = dataclasses.replace(CARDS["h100"], sms=[1, 3, 132][seed % 3])
    monkeypatch.setitem(CARDS, "h100", card)
    fn, args = random_program(seed)
    report = check(fn, *args, target="h100", warp_specialize=seed % 5 != 0)
    assert report["fusions"]
    assert not report["skipped"]
