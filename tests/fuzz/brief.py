"""Runs a few of the fuzzer's seeds from a test."""

import functools

from . import campaign
from .generator import generate


def check_seeds(seeds, **style):
    """Asserts that each program meets the contract, and gives the kinds that were fused."""
    kinds, attempt = set(), functools.partial(campaign.attempt, **style)
    for outcome in campaign.outcomes(seeds, workers=1, limit=300, task=attempt):
        assert not outcome.failure, f"{outcome.failure}\n{generate(outcome.seed, **style)}"
        kinds |= outcome.kinds
    return kinds
