"""The planner's own rules, with real matchers and with made-up ones."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from tests.support.harness import F32, spec
from xla_ws import inspection
from xla_ws.errors import FinalRefusal, Refusal
from xla_ws.fusion.matcher import Matcher
from xla_ws.fusion.plan import plan
from xla_ws.hlo.module import Module
from xla_ws.launch.kinds import MATCHERS
from xla_ws.options import Options

OPTIONS = Options(strict=True)


def graph_of(fn, *args):
    (graph,) = Module(inspection.lower(fn, args, {})).graphs
    return graph


def model(w, head, x):
    h = jnp.tanh(x @ w).reshape(1, -1, 8, 64)
    h = jax.nn.dot_product_attention(h, h, h).reshape(-1, 512)
    return jax.nn.logsumexp((h @ head).astype(F32), -1).sum()


def gelu_layer():
    return graph_of(lambda x, w: jax.nn.gelu(x @ w).T[:64], spec(128, 64), spec(64, 128))


def state_of(graph):
    return [
        (node, node.op, node.operands, tuple(node.users), dict(node.attributes))
        for node in graph.nodes
    ]


def test_the_graph_stays_as_it_was_read_and_the_fusions_refer_to_it():
    graph = graph_of(jax.grad(model, (0, 1)), spec(64, 512), spec(512, 1024), spec(128, 64))
    before, fusions = state_of(graph), []

    def accept(group):
        assert state_of(graph) == before
        fusions.extend(group)

    assert plan(graph, MATCHERS, OPTIONS, accept) == []
    assert state_of(graph) == before
    kinds = {fusion.spec.kind for fusion in fusions}
    assert kinds == {"matmul", "attention", "attention_backward", "cross_entropy"}
    handed_on = {y for fusion in fusions for y in fusion.outputs if not y.operands}
    for fusion in fusions:
        copied = (node for copy in fusion.copies for node in (copy.node, *copy.sources))
        nodes = {*fusion.dots, *fusion.inputs, *fusion.outputs, *copied}
        assert nodes - handed_on <= set(graph.nodes)

    again = []
    plan(graph, MATCHERS, OPTIONS, again.extend)
    assert [(x.spec, x.dots) for x in again] == [(x.spec, x.dots) for x in fusions]


@pytest.mark.parametrize("kind, goes_on", [(Refusal, True), (FinalRefusal, False)])
def test_a_refusal_brings_smaller_groups_unless_it_is_final(kind, goes_on):
    graph, proposed = gelu_layer(), []

    def refuse(group):
        proposed.append(group)
        raise kind("no-gain", f"refusal {len(proposed)}")

    (skipped,) = plan(graph, MATCHERS, OPTIONS, refuse)
    assert (len(proposed) > 1) == goes_on
    assert skipped.reason == "refusal 1" and skipped.dot in graph.nodes


class Tanhs(Matcher):
    name = "tanhs"
    anchors = frozenset({"tanh"})

    def match(self, anchor, context):
        raise Refusal("no-kind", "no kernel computes it")


@pytest.mark.parametrize(
    "kinds, reason",
    [({"tanhs"}, "no kernel computes it"), (set(), '"tanhs" is not among the kinds asked for')],
)
def test_the_matchers_say_which_operations_are_anchors(kinds, reason):
    options = dataclasses.replace(OPTIONS, kinds=frozenset(kinds))
    (skipped,) = plan(gelu_layer(), [Tanhs()], options, accept=pytest.fail)
    assert (skipped.dot.op, skipped.reason) == ("tanh", reason)
