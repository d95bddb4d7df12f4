"""The register budgets, on the shapes of CTA that the kernels use."""

import pytest

from xla_ws.emitters import registers


@pytest.mark.parametrize("warpgroups, expected", [(1, 248), (2, 248), (3, 168), (5, 96)])
def test_a_cta_starts_with_an_even_share_of_the_register_file(warpgroups, expected):
    assert registers.at_launch(warpgroups) == expected


def test_warpgroups_share_the_registers_of_a_tile():
    assert registers.for_tile(128, 256, warpgroups=2) == 128
    assert registers.columns_within(128, rows=128, warpgroups=2) == 256
