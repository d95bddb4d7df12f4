"""The check of machine code for races with an MMA, which ptxas can introduce."""

import dataclasses
import subprocess

import jax.numpy as jnp
import pytest
from harness import F16, F32, check, kernel_of, lowered_for_h100, normal, spec

from xla_ws.cards import CARDS
from xla_ws.errors import BuildError
from xla_ws.launch import assembler, build, compiler, hazards

MMA = "HGMMA.64x16x16.F32 R8, gdesc[UR4], R8, gsb0"
OTHER_MMA = "HGMMA.64x16x16.F32 R16, gdesc[UR4], R16, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x{}".format
READ = "FADD R0, R15, 1"

LISTINGS = {
    "after the wait": ([MMA, WAIT(0), READ], None),
    "before the wait": ([MMA, READ, WAIT(0)], READ),
    "another register": ([OTHER_MMA, READ, WAIT(0)], None),
    "the older of two groups": ([MMA, OTHER_MMA, WAIT(1), READ, WAIT(0)], None),
    "the newer of two groups": ([OTHER_MMA, MMA, WAIT(1), READ, WAIT(0)], READ),
    "past a branch": ([MMA, "@P0 BRA `(.L_x_1)", WAIT(0), ".L_x_1:", READ], READ),
    "in the next turn": ([".L_x_1:", READ, MMA, "@P0 BRA `(.L_x_1)", WAIT(0)], READ),
    "an unused half": ([MMA, "PRMT R1, R1, 0x7610, R15", WAIT(0)], None),
    "jumped over": ([MMA, "BRA `(.L_x_1)", READ, ".L_x_1:", WAIT(0)], None),
}


@pytest.mark.parametrize("name", LISTINGS)
def test_it_follows_each_path_to_the_wait(name):
    lines, expected = LISTINGS[name]
    sass = "\n".join(x if x.endswith(":") else f"    /*0a40*/  {x} ;" for x in lines)
    assert hazards.first_hazard(sass) == expected


@pytest.mark.parametrize("second", [lambda h: h.astype(F32), jnp.floor], ids=["widened", "floor"])
@pytest.mark.parametrize("warp_specialize", [False, True])
def test_a_product_that_is_rounded_to_f16_waits_for_its_mma(monkeypatch, second, warp_specialize):
    def fn(x, w):
        return (h := x @ w), second(h)

    monkeypatch.setitem(CARDS, "h100", dataclasses.replace(CARDS["h100"], multiprocessors=1))
    options = {"target": "h100", "warp_specialize": warp_specialize}
    args = normal(0, 400, 72, dtype=F16), normal(1, 72, 64, scale=0.125, dtype=F16)
    bound = kernel_of(fn, *args, **options)
    assert bound.parameters.deferred and not compiler.compile_kernel(bound.kernel).hazard
    check(fn, *args, **options)


def test_a_kernel_with_a_hazard_fails_to_build(monkeypatch, tmp_path):
    monkeypatch.setenv("XLA_WS_CACHE_DIR", str(tmp_path))
    build._build.cache_clear()
    real = hazards.first_hazard
    monkeypatch.setattr(hazards, "first_hazard", lambda sass: real(sass.replace("DEPBAR", "NOP")))
    with pytest.raises(BuildError, match="before the MMA that it needs is done"):
        lowered_for_h100(jnp.matmul, spec(64, 64), spec(64, 64), force=True)


def test_a_check_that_was_cut_short_is_not_cached(monkeypatch, tmp_path):
    def killing(command, real=subprocess.run, **options):
        is_the_check = "--print-code" in command
        return real(["sh", "-c", "kill -9 $$"] if is_the_check else command, **options)

    monkeypatch.setenv("XLA_WS_CACHE_DIR", str(tmp_path))
    ptx = ".version 8.6\n.target sm_90a\n.address_size 64\n.visible .entry idle() { ret; }"
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "run", killing)
        assembler.assemble(ptx)
    assert not list(tmp_path.iterdir())
    assembler.assemble(ptx)
    assert list(tmp_path.iterdir())
