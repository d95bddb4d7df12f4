"""The cycle collector's threshold belongs to the user's process."""

import gc

import pytest

from xla_ws.utils import collector


def test_the_threshold_comes_back_after_overlapping_uses_and_an_error():
    usual = gc.get_threshold()
    second = collector.seldom()
    with pytest.raises(KeyError), collector.seldom():
        second.__enter__()
        assert gc.get_threshold()[0] > usual[0]
        raise KeyError
    second.__exit__(None, None, None)
    assert gc.get_threshold() == usual
