"""The parts' index arithmetic, on plain numbers and on the examples in their docstrings."""

import types

import pytest

from xla_ws.dtypes import BF16
from xla_ws.emitters.ir.terms import Call, Var
from xla_ws.emitters.parts import addressing, placement, scheduler
from xla_ws.fusion.ir.indexing import Axis, row_major

HEADS, ROWS, COLUMNS = Axis("heads", 1, 4), Axis("rows", 1, 100), Axis("columns", 1, 64)


def number(value, variables):
    if isinstance(value, Call):
        code = value.template.format(*(number(arg, variables) for arg in value.args))
        return eval(code, {"gl": types.SimpleNamespace(minimum=min)})
    return variables[value] if isinstance(value, Var) else value


def test_tiles_run_down_a_swizzle_group_and_the_last_group_may_be_short():
    order = [[None] * 3 for _ in range(3)]
    for tile in range(9):
        statements, row, column = scheduler.swizzled(tile, rows=3, columns=3, group=2)
        variables = {let.target: let.value for let in statements}
        order[number(row, variables)][number(column, variables)] = tile
    assert order == [[0, 2, 4], [1, 3, 5], [6, 7, 8]]


@pytest.mark.parametrize("tiles, ctas", [(1, 1), (132, 132), (133, 67), (256, 128)])
def test_a_persistent_grid_has_no_more_ctas_than_its_waves_need(tiles, ctas):
    assert scheduler.persistent_grid(tiles, sms=132) == ctas


def test_a_position_is_split_along_its_axes_and_put_together_in_another_order():
    positions = addressing.delinearize(207, (HEADS, ROWS))
    assert positions == {(HEADS,): 2, (ROWS,): 7}
    assert addressing.linearize(row_major((ROWS, HEADS)), positions) == 7 * 4 + 2


def test_an_operand_is_read_in_place_either_way_round():
    index = row_major((HEADS, ROWS, COLUMNS))
    plain = placement.of_input(index, BF16, BF16, (ROWS,), (COLUMNS,))
    transposed = placement.of_input(index, BF16, BF16, (COLUMNS,), (ROWS,))
    assert (plain.packed, plain.transposed) == (False, False)
    assert (transposed.packed, transposed.transposed) == (False, True)


def test_rows_that_tma_cannot_step_over_take_a_padded_relayout_copy():
    placed = placement.of_input(row_major((COLUMNS, ROWS)), BF16, BF16, (COLUMNS,), (ROWS,))
    assert (placed.packed, placed.packed_shape) == (True, (64, 104))
