"""Runs a program over a mesh, and compares its results and its collectives with plain XLA's."""

import collections
import math
import re

import jax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import xla_ws
from tests.fuzz.references import as_written
from tests.support.harness import CPU_ERROR_CAP, F32, assert_close
from tests.support.reference import exact
from xla_ws import backend

_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


def mesh(explicit=False, platform="cpu", **sizes):
    types = (AxisType.Explicit if explicit else AxisType.Auto,) * len(sizes)
    devices = jax.devices(platform)[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=devices)


def spec(text):
    """`"dm.-.t"` cuts the first dimension over `d` and `m`, and the third over `t`."""
    return P(*(None if axes == "-" else tuple(axes) for axes in text.split(".") if axes))


def placed(over, specs, args):
    pairs = zip(args, specs.split(), strict=True)
    return [jax.device_put(x, NamedSharding(over, spec(s) if x.ndim else P())) for x, s in pairs]


def collectives(program):
    """Each one's kind, and the elements that it gives a device."""
    found = []
    for types, kind in _COLLECTIVE.findall(program.as_text()):
        shapes = (re.findall(r"\d+", sizes) for sizes in re.findall(r"\[([\d,]*)\]", types))
        found.append((kind, sum(math.prod(map(int, shape)) for shape in shapes)))
    return found


def moved(program):
    elements = collections.Counter()
    for kind, count in collectives(program):
        elements[kind] += count
    return elements


def compiled(over, specs, fn, *args, **options):
    """The report, and the program with the backend and without."""
    simulate = over.devices.flat[0].platform == "cpu"
    options = {"simulate": simulate, "force": True, "strict": True, **options}
    sharded = placed(over, specs, args)
    with jax.set_mesh(over):
        plain = jax.jit(lambda *xs: fn(*xs)).lower(*sharded).compile()
        with xla_ws.enabled(**options), backend.recording() as reports:
            ours = jax.jit(lambda *xs: fn(*xs)).lower(*sharded).compile()
    return reports[-1].to_dict(), ours, plain


def run(over, specs, fn, *args, like=None, cap=CPU_ERROR_CAP, **options):
    """Asserts the contract and XLA's output shardings. `like` is `fn` as written for one device.

    Returns the report, and what the collectives move with the backend and without.
    """
    report, ours, plain = compiled(over, specs, fn, *args, **options)
    results, xla = (program(*placed(over, specs, args)) for program in (ours, plain))
    for y, theirs in zip(*map(jax.tree.leaves, (results, xla)), strict=True):
        assert y.sharding.is_equivalent_to(theirs.sharding, y.ndim)
    if over.devices.flat[0].platform == "cpu" and all(x.dtype == F32 for x in args):
        xla = as_written(like or fn)(*args)  # A GPU rounds to TF32, and a CPU does not.
    assert_close(results, xla, exact(like or fn, *args), cap)
    return report, moved(ours), moved(plain)


def check(over, specs, fn, *args, **options):
    """Also asserts that no collective moves more than XLA's would."""
    report, ours, theirs = run(over, specs, fn, *args, **options)
    assert not ours - theirs
    return report
