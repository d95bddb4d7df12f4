"""The driver that every rewrite of an expression goes through."""

import pickle

import pytest

from tests.fusion.ir.programs import KEYS, Program, ops
from xla_ws.fusion.ir.expression import Rewriter, remembered
from xla_ws.fusion.ir.instructions import Id, Load, Pointwise
from xla_ws.fusion.ir.verify import MalformedExpression
from xla_ws.hlo.locations import Source


def is_op(instruction, op):
    return isinstance(instruction, Pointwise) and instruction.op == op


def subtract_by_adding(new, _, x):
    if is_op(x, "subtract"):
        return new.apply("add", x.args[0], new.apply("negate", x.args[1]))
    return None


def drop_abs(new, _, x):
    return x.args[0] if is_op(x, "abs") else None


def test_a_rule_that_declines_changes_nothing():
    p = Program()
    before = p.expression([p.sum(p.apply("tanh", p.dot()))])
    assert before.rewrite(lambda *_: None) == before


def test_uses_and_results_follow_a_replacement():
    p = Program()
    difference = p.apply("subtract", p.dot(), p.load(KEYS))
    before = p.expression([p.max(p.apply("subtract", p.load(KEYS), difference)), difference])
    after = before.rewrite(subtract_by_adding)
    assert ops(after) == ["negate", "add", "negate", "add"]
    p.assert_same(after, before)


def test_a_rule_sees_the_old_id_and_the_new_arguments():
    p = Program()
    x = p.load(KEYS)
    tanh = p.apply("tanh", p.apply("abs", x))
    seen = {}

    def rule(new, i, copy):
        seen[i] = copy
        return drop_abs(new, i, copy)

    new = Rewriter(p.expression([tanh]))
    after = new.run(rule)
    assert seen[tanh].args == (new.new_ids[x],)
    assert after.results == (new.new_ids[tanh],) != (tanh,)


def test_the_first_instruction_can_be_a_replacement():
    p = Program()
    after = p.expression([p.apply("abs", p.load(KEYS))]).rewrite(drop_abs)
    assert (ops(after), after.results) == ([], (0,))


def test_instructions_that_become_equal_are_merged():
    p = Program()
    x = p.load(KEYS)
    after = p.expression([p.apply("tanh", y) for y in (x, p.apply("abs", x))]).rewrite(drop_abs)
    assert ops(after) == ["tanh"]
    assert after.results[0] == after.results[1]


def test_what_no_result_needs_stays_until_it_is_pruned():
    p = Program()
    before = p.expression([p.apply("negate", p.apply("abs", p.load(KEYS)))])
    after = before.rewrite(lambda new, _, x: new.constant(0) if is_op(x, "negate") else None)
    assert after.of_type(Load)
    assert len(after.pruned().instructions) == 1
    assert p.evaluate(after.pruned()) == [0]


def test_an_id_has_no_truth_value():
    with pytest.raises(TypeError, match="compare an id with None"):
        bool(Id(0))


def test_the_tests_verify_each_rewrite(malformed_expressions):
    def forgets_an_argument(new, _, x):
        return new.apply("add", x.args[0]) if is_op(x, "abs") else None

    p = Program()
    with pytest.raises(MalformedExpression, match=r"after .*forgets_an_argument: %1 = add"):
        p.expression([p.apply("abs", p.load(KEYS))]).rewrite(forgets_an_argument)
    assert malformed_expressions.pop()


def of_a_dot(op, line):
    p = Program()
    dot = p.dot()
    return p.expression([p.add(Pointwise(op, (dot,), p[dot].dtype, source=Source("a.py", line)))])


def test_only_equal_expressions_from_the_same_lines_share_a_result():
    first_seen = remembered(lambda expression: expression)
    first, other_op, other_line = of_a_dot("tanh", 1), of_a_dot("abs", 1), of_a_dot("tanh", 2)
    assert first_seen(first) is first
    assert first_seen(of_a_dot("tanh", 1)) is first
    assert first_seen(other_op) is other_op
    assert first_seen(other_line) is other_line


def test_a_hash_is_not_sent_to_another_process():
    hashed = of_a_dot("tanh", 1)
    hash(hashed)
    received = pickle.loads(pickle.dumps(hashed))
    assert vars(received).keys() == {"instructions", "results"}
    assert received == hashed
