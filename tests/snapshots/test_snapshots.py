"""The examples in `tests/golden/` are what xla_ws generates today."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from tests.snapshots import programs, record

KERNEL = '''
def kernel(x, y):
    """A docstring."""
    total = x + y  # A comment.
    return gl.exp(total)
'''


@pytest.mark.parametrize("example", programs.EXAMPLES)
def test_an_example_is_up_to_date(example):
    files = (Path(__file__).parents[1] / "golden" / example).glob("*.py")
    # Equal fusions share a kernel, whose comments quote the first such program of the process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        generated = pool.submit(record.readable_kernels, programs.EXAMPLES[example]).result()
    assert generated == {x.stem: x.read_text() for x in files}, "see `make accept-snapshots`"


def test_a_snapshot_sees_all_but_names_and_comments():
    renamed = KERNEL.replace("total", "t").replace("A ", "Another ").replace("kernel", "k")
    assert record.without_names(renamed) == record.without_names(KERNEL)
    for old, new in ("x + y", "y + x"), ("gl.exp", "gl.log"):
        assert record.without_names(KERNEL.replace(old, new)) != record.without_names(KERNEL)
