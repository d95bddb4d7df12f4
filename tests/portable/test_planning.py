"""What fuses on a card that has not been timed, and the tools that plan for one."""

import json

import jax
import jax.numpy as jnp
import pytest

import xla_ws
from tests.support.harness import F32, spec, with_gradients
from xla_ws.cli.main import main
from xla_ws.configs.keys.key import Key
from xla_ws.errors import ConfigError
from xla_ws.targets.cards import CARDS

PORTABLE = [name for name, card in CARDS.items() if card.architecture.is_portable]
DECODER = "examples/decoder_block.py:example"


def causal(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def gelu(x, w):
    return jax.nn.gelu(x @ w)


def report(fn, *args, **options):
    return xla_ws.inspect(fn, *args, strict=True, **options).to_dict()


def reasons(report):
    return {x["reason_name"]: x["reason"] for x in report["skipped"]}


def test_the_names():
    assert sorted(PORTABLE) == ["a10", "a100", "b200", "l4", "l40s", "rtx4090", "rtx5090"]


@pytest.mark.parametrize("target", PORTABLE)
def test_causal_attention_fuses_by_default_with_its_gradient(target):
    planned = report(with_gradients(causal), *[spec(2, 4096, 16, 128)] * 3, target=target)
    assert [x["kind"] for x in planned["fusions"]] == ["attention", "attention_backward"]
    for launch in (x["launch"] for x in planned["fusions"]):
        assert launch["shared_memory"] <= CARDS[target].shared_memory
        assert [x["role"] for x in launch["partitions"]] == ["compute"]


def test_a_small_gain_is_not_enough():
    args = spec(32768, 768), spec(768, 3072)
    (forced,) = report(gelu, *args, target="a100", force=True)["fusions"]
    assert 1.05 < forced["estimated_xla_seconds"] / forced["estimated_seconds"] < 1.3
    assert "under the 1.3 times" in reasons(report(gelu, *args, target="a100"))["no-gain"]
    assert report(gelu, *args, target="h100")["fusions"]


def test_no_kernel_replaces_a_lone_library_call():
    args = [spec(8192, 8192, dtype=F32)] * 2
    assert list(reasons(report(jnp.matmul, *args, target="rtx4090"))) == ["nothing-to-fuse"]
    assert report(jnp.matmul, *args, target="h100")["fusions"]


def test_xla_is_not_charged_for_what_it_loses_on_hopper():
    unaligned = lambda x, w: jnp.tanh(x @ w), spec(8192, 768), spec(768, 50257)
    assert not report(*unaligned, target="a100")["fusions"]
    in_full_f32 = jax.default_matmul_precision("highest")(jax.nn.dot_product_attention)
    assert not report(in_full_f32, *[spec(1, 2048, 16, 128, dtype=F32)] * 3, target="rtx5090")[
        "fusions"
    ]


def test_a_few_queries_get_a_short_tile():
    args = spec(8, 1, 8, 256), *[spec(8, 4096, 4, 256)] * 2
    (fusion,) = report(jax.nn.dot_product_attention, *args, target="a100", force=True)["fusions"]
    assert fusion["parameters"]["tile_m"] == 64


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_a_type_that_the_card_lacks_is_refused_by_name(dtype):
    fn = lambda x, w: jnp.tanh(jnp.dot(x, w.T, preferred_element_type=F32))
    args = [spec(256, 256, dtype=dtype)] * 2
    text = reasons(report(fn, *args, target="a100", force=True))["card-lacks-type"]
    assert text.startswith("the A100 has no instructions for f8E")
    assert report(fn, *args, target="l4", force=True)["fusions"]


def test_what_does_not_fit_in_shared_memory_is_refused():
    fn = jax.default_matmul_precision("highest")(with_gradients(causal))
    args = [spec(1, 512, 2, 128, dtype=F32)] * 3
    refused = report(fn, *args, target="l4", force=True, kinds="attention")
    assert "the L4's 99 KiB" in reasons(refused)["shared-memory"]


def test_estimated_configs_are_kept_for_each_card_and_read_back(tmp_path):
    path, args = tmp_path / "configs.jsonl", (spec(4096, 2048), spec(2048, 8192))
    for target in ("a100", "rtx4090"):
        assert (
            main(["tune", DECODER, "--estimate", "--target", target, "--configs", str(path)]) == 0
        )
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert {x["card"] for x in records} == {"a100", "rtx4090"}
    assert not any(x["parameters"]["warp_specialize"] for x in records)

    (planned,) = xla_ws.inspect(gelu, *args, target="a100", force=True).fusions
    key = Key.of(planned.choice.fusion, CARDS["a100"])
    record = {"version": 2, **key.to_dict(), "parameters": {"tile_m": 64, "stages": 3}}
    path.write_text(json.dumps(record))
    (fusion,) = report(gelu, *args, target="a100", configs=path)["fusions"]
    assert (fusion["parameters"]["tile_m"], fusion["parameters"]["stages"]) == (64, 3)

    path.write_text(json.dumps({**record, "parameters": {"consumers": 2}}))
    with pytest.raises(ConfigError, match="the a100 has only one partition"):
        report(gelu, *args, target="a100", configs=path)


def test_an_entry_of_version_1_for_such_a_card_still_opens(tmp_path):
    with open("tests/configs/configs_version_1.jsonl") as file:
        record = json.loads(file.readline())
    path = tmp_path / "configs.jsonl"
    path.write_text(json.dumps({**record, "card": "b200", "kind": "fft", "parameters": {"n": 2}}))
    planned = report(gelu, spec(256, 256), spec(256, 256), target="b200", configs=path, force=True)
    assert [x["kind"] for x in planned["unmatched_configs"]] == ["fft"]


def test_the_page_the_dump_and_the_kernels_of_a_portable_target(tmp_path):
    flags = {"--html": "page.html", "--dump-to": "dump", "--emit": "out"}
    paths = [x for flag, name in flags.items() for x in (flag, str(tmp_path / name))]
    assert main(["inspect", DECODER, "--target", "rtx4090", *paths]) == 0
    page = (tmp_path / "page.html").read_text()
    assert "wait_group" in page and "shared memory over time" in page
    (rings,) = tmp_path.glob("dump/*/matmul_0.4_rings.txt")
    assert "commit_group" in rings.read_text()
    assert ".target sm_89" in (tmp_path / "out/matmul_0.ptx").read_text()
