"""The check of machine code for races with an MMA, which ptxas can introduce."""

import dataclasses

import jax.numpy as jnp
import pytest

from tests.support.harness import F16, F32, check, kernel_of, lowered_for_h100, normal, spec
from xla_ws.errors import BuildError
from xla_ws.launch import build
from xla_ws.launch.cuda import assembler, compiler, hazards
from xla_ws.targets.cards import CARDS

MMA = "HGMMA.64x16x16.F32 R8, gdesc[UR4], R8, gsb0"
OTHER_MMA = "HGMMA.64x16x16.F32 R16, gdesc[UR4], R16, gsb0"
CHAINED_MMA = "HGMMA.64x16x16.F32 R16, R12, gdesc[UR4], R16, gsb0"
EMPTY_MMA = "HGMMA.64x8x16.F16 RZ, gdesc[URZ], RZ, !UPT, gsb0"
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
    "a wait that may not run": ([MMA, f"@P0 {WAIT(0)}", READ], READ),
    "in a subroutine": ([MMA, "CALL.REL.NOINC `($slow)", WAIT(0), "$slow:", READ, "RET"], READ),
    "as another MMA's operand": ([MMA, CHAINED_MMA, WAIT(0)], CHAINED_MMA),
    "the oldest of many groups": ([MMA, *[OTHER_MMA] * 9, READ, WAIT(0)], READ),
    "closed by an empty MMA": ([MMA.removesuffix(", gsb0"), EMPTY_MMA, WAIT(0), READ], None),
    "in TF32": ([MMA.replace("16.F32", "8.F32.TF32"), READ, WAIT(0)], READ),
    "in fp8": (["QGMMA.64x16x32.F32.E5M2.E4M3 R8, gdesc[UR4], R8, gsb0", READ, WAIT(0)], READ),
    "in int8": (["IGMMA.64x16x32.S8.S8 R8, gdesc[UR4], R8, gsb0", READ, WAIT(0)], READ),
    "no MMA, despite its name": (["HFMA2.MMA R15, -RZ, RZ, 0, 0", READ], None),
}
UNCHECKABLE = {
    "fp8 into f16": ["QGMMA.64x16x32.F16.E4M3.E4M3 R8, gdesc[UR4], R8, gsb0", WAIT(0)],
    "uint8": ["IGMMA.64x16x32.U8.U8 R8, gdesc[UR4], R8, gsb0", WAIT(0)],
    "bits": ["BGMMA.64x16x256.AND.POPC R8, gdesc[UR4], R8, gsb0", WAIT(0)],
    "sparse": [MMA.replace("64x16x16", "SP.64x16x32"), WAIT(0)],
    "an f16 accumulator": [MMA.replace("F32", "F16"), WAIT(0)],
    "a warp's MMA": ["HMMA.16816.F32 R8, R4, R2, R8"],
    "an indirect branch": [MMA, "BRX R6 -0x10", WAIT(0)],
    "a missing label": [MMA, "@P0 BRA `(.L_x_1)", WAIT(0)],
    "an end before the wait": [MMA, "NOP"],
    "a line that is no instruction": [MMA, ".byte 0x12", WAIT(0)],
}


def listing(lines):
    return "\n".join(x if x.endswith(":") else f"    /*0a40*/  {x} ;" for x in lines)


@pytest.mark.parametrize("name", LISTINGS)
def test_it_follows_each_path_to_the_wait(name):
    lines, expected = LISTINGS[name]
    assert hazards.first_hazard(listing(lines)) == expected


@pytest.mark.parametrize("name", UNCHECKABLE)
def test_what_it_does_not_understand_does_not_pass(name):
    with pytest.raises(BuildError, match="cannot be checked for races"):
        hazards.first_hazard(listing(UNCHECKABLE[name]))


def ptx_with_an_mma(form, immediates):
    return f"""
.version 8.6
.target sm_90a
.address_size 64
.visible .entry kernel(.param .u64 pointer) {{
    .reg .b64 p;
    .reg .b32 d<4>;
    ld.param.u64 p, [pointer];
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.{form} {{d0, d1, d2, d3}}, p, p, {immediates};
    wgmma.commit_group.sync.aligned;
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 0;
    st.global.v4.b32 [p], {{d0, d1, d2, d3}};
    ret;
}}"""


def test_real_machine_code_passes_only_with_an_mma_that_it_knows():
    forms = {"m64n8k16.f32.f16.f16": "0, 1, 1, 0, 0", "m64n8k8.f32.tf32.tf32": "0, 1, 1"}
    forms |= {"m64n8k32.f32.e4m3.e5m2": "0, 1, 1", "m64n8k32.s32.s8.s8": "0"}
    for known in forms.items():
        assert assembler.assemble(ptx_with_an_mma(*known)).hazard is None
    with pytest.raises(BuildError, match=r"IGMMA.* is an unknown kind of MMA"):
        assembler.assemble(ptx_with_an_mma("m64n8k32.s32.u8.u8", "0"))


@pytest.mark.parametrize("second", [lambda h: h.astype(F32), jnp.floor], ids=["widened", "floor"])
@pytest.mark.parametrize("warp_specialize", [False, True])
def test_a_dot_that_is_rounded_to_f16_waits_for_its_mma(monkeypatch, second, warp_specialize):
    def fn(x, w):
        return (h := x @ w), second(h)

    monkeypatch.setitem(CARDS, "h100", dataclasses.replace(CARDS["h100"], sms=1))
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
