"""Sums that parts of a row took against their own maxima add up to the whole row's."""

import numpy as np
import pytest

from tests.fusion.ir.programs import Program
from xla_ws.fusion.softmax import merge

INF = np.inf


def computed(formula, *numbers, **options):
    p = Program()
    result = formula(p, *map(p.constant, numbers), **options)
    return p.evaluate(p.expression([result]))[0].item()


@pytest.mark.parametrize("scale", [None, 0.125])
def test_sums_of_probabilities(scale):
    def total(scores):
        return np.exp((scores - scores.max()) * (scale or 1)).sum()

    row = np.array([0.0, 1.0, 3.0, -2.0])
    parts = (computed(merge.rescaled, total(x), x.max(), 3, scale=scale) for x in np.split(row, 2))
    assert sum(parts) == pytest.approx(total(row))


def test_sums_of_shifted_scores():
    row, labels = np.array([0.0, 1.0, 3.0, -2.0]), np.array([0.1, 0.2, 0.3, 0.4])
    parts = (
        computed(merge.shifted, c @ (s - s.max()), c.sum(), s.max(), 3)
        for s, c in zip(np.split(row, 2), np.split(labels, 2), strict=True)
    )
    assert sum(parts) == pytest.approx(labels @ (row - 3))


@pytest.mark.parametrize("row_max", [3, -INF])
def test_a_fully_masked_part_adds_nothing(row_max):
    assert computed(merge.rescaled, 0, -INF, row_max) == 0
    assert computed(merge.shifted, 0, 0, -INF, row_max) == 0


def test_infinities_do_not_become_nan():
    assert computed(merge.rescaled_beside_infinity, np.nan, INF, INF) == 1
    assert computed(merge.shifted, np.nan, INF, 3, 3) == -INF
    assert computed(merge.shifted, 0, 0, 3, INF) == 0
