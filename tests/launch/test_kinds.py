"""The registry, and what every family in it promises."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest

import xla_ws
from tests.convolution.programs import Geometry
from tests.support import losses
from tests.support.harness import spec, with_gradients
from xla_ws import backend
from xla_ws.emitters.parameters import STORED
from xla_ws.errors import OptionError, ParameterError
from xla_ws.launch import kinds
from xla_ws.launch.kinds import CONFIGURABLE, KINDS

each_family = pytest.mark.parametrize("kind", CONFIGURABLE)


@functools.cache
def choices():
    """One for each family."""

    def model(x, w, labels):
        heads = jnp.tanh(x @ w).reshape(1, 256, 4, 64)
        mixed = jax.nn.dot_product_attention(heads, heads, heads).reshape(x.shape)
        routed = jax.lax.ragged_dot(mixed, w.reshape(2, 256, 128), labels[:2])
        return losses.integer_labels(routed @ w[:, :128].T, labels)

    args = spec(256, 256), spec(256, 256), spec(256, dtype=jnp.int32)
    report = xla_ws.inspect(with_gradients(model, 2), *args, force=True, strict=True)
    skinny = xla_ws.inspect(jnp.matmul, spec(1, 256), spec(256, 256), force=True, strict=True)
    convolution = xla_ws.inspect(Geometry(), *Geometry().arguments(), force=True, strict=True)
    fusions = report.fusions + skinny.fusions + convolution.fusions
    return {x.choice.fusion.spec.kind: x.choice for x in fusions}


def test_a_kind_is_named_after_its_first_family():
    assert [row.families[0].spec_type.kind for row in KINDS.values()] == list(KINDS)
    assert kinds.name_of("attention_backward") == "attention"


def test_the_option_takes_the_registered_kinds():
    assert all(name in backend.parse_options({}).kinds for name in KINDS)
    assert backend.parse_options({"kinds": "Matmul"}).kinds == {"matmul"}
    with pytest.raises(OptionError, match=r"choose from .*matmul, attention, cross_entropy"):
        backend.parse_options({"kinds": "attention_backward"})


@each_family
def test_a_family_describes_its_specs(kind):
    choice = choices()[kind]
    assert type(choice.fusion.spec) is choice.family.spec_type
    assert tuple(choice.fusion.spec.sizes) == choice.family.size_names


@each_family
def test_candidates_have_the_familys_type_and_survive_being_stored(kind):
    choice = choices()[kind]
    assert choice.tiles()
    for p in (*choice.tiles(), *choice.splits()):
        assert list(p.to_dict()) == list(STORED)
        assert choice.family.parameter_type.from_dict(p.to_dict()) == p


@each_family
def test_neighbours_change_only_the_familys_own_parameters(kind):
    choice = choices()[kind]
    for change in choice.family.neighbours(choice.parameters):
        assert change.keys() <= vars(choice.parameters).keys()


@each_family
def test_a_parameter_has_one_default(kind):
    for field in dataclasses.fields(CONFIGURABLE[kind].parameter_type):
        assert field.default in (STORED[field.name].default, dataclasses.MISSING)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("matmul", "resident", True),
        ("matmul", "alternate", True),
        ("cross_entropy", "persistent", False),
        ("attention", "deferred", 64),
        ("attention_backward", "resident", True),
    ],
)
def test_a_parameter_that_a_family_lacks_can_only_have_its_default(kind, name, value):
    stored, parameter_type = choices()[kind].parameters.to_dict(), CONFIGURABLE[kind].parameter_type
    assert stored[name] == STORED[name].default
    with pytest.raises(ParameterError) as raised:
        parameter_type.from_dict({**stored, name: value})
    assert raised.value.field == name
