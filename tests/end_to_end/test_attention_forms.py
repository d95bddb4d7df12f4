"""Attention with shared biases, statistics, several dots, updated masks and branches."""

import pytest

from tests.support import attention_forms as forms
from tests.support.harness import check

LENGTH = 136
SCORES = f"[{forms.BATCH},{forms.HEADS},{LENGTH},{LENGTH}]"


@pytest.mark.parametrize("name", forms.FORMS)
def test_every_dot_fuses_and_no_scores_reach_memory(name):
    program, args = forms.FORMS[name](LENGTH)
    report = check(program, *args)
    assert not report["skipped"]
    assert {x["kind"] for x in report["fusions"]} <= {"attention", "attention_backward"}
    arrays = [array for x in report["fusions"] for array in x["inputs"] + x["outputs"]]
    reads_a_whole_bias = any(x.shape[-2:] == (LENGTH, LENGTH) for x in args)
    assert any(SCORES in x for x in arrays) == reads_a_whole_bias
