"""A kernel may use only the MMAs that its card's architecture lists."""

import dataclasses

import jax.numpy as jnp
import pytest

from tests.support.harness import kernel_of, spec
from xla_ws.dtypes import BF16
from xla_ws.emitters.kernel import check_mmas
from xla_ws.errors import BuildError
from xla_ws.targets.architectures import HOPPER


def program(subscripts):
    fn = lambda x, w: jnp.tanh(jnp.einsum(subscripts, x, w))
    return kernel_of(fn, spec(128, 128), spec(128, 128)).kernel.program


def hopper_with(**changes):
    return dataclasses.replace(HOPPER, mmas=(dataclasses.replace(HOPPER.mma(BF16), **changes),))


def test_an_operand_type_needs_a_row():
    with pytest.raises(BuildError, match="sm_90 has no MMA for bfloat16"):
        check_mmas(program("mk,kn->mn"), dataclasses.replace(HOPPER, mmas=()))


def test_an_mma_is_no_wider_than_its_row_allows():
    with pytest.raises(BuildError, match="at most 8 columns"):
        check_mmas(program("mk,kn->mn"), hopper_with(max_columns=8))


def test_the_k_major_rule_holds_for_both_operands():
    strict = hopper_with(needs_k_major=True)
    check_mmas(program("mk,nk->mn"), strict)
    for subscripts in ("mk,kn->mn", "km,nk->mn"):
        with pytest.raises(BuildError, match="needs K-major operands"):
            check_mmas(program(subscripts), strict)
