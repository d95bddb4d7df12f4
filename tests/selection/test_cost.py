"""What the cost model charges a fusion for: copies of its inputs, and the kernels around it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import xla_ws
from tests.support.harness import F32, spec
from xla_ws import backend, inspection
from xla_ws.bench import suites
from xla_ws.bench.measure import abstract
from xla_ws.bench.workloads import sweep
from xla_ws.configs import store
from xla_ws.configs.entry import Entry
from xla_ws.configs.keys.key import Key
from xla_ws.configs.lookup import Lookup
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.launch import cost
from xla_ws.launch.choice import Choice
from xla_ws.launch.family import Margin
from xla_ws.launch.kinds import FAMILIES, KINDS
from xla_ws.selection import verdict
from xla_ws.targets.cards import DEFAULT_CARD
from xla_ws.tuning.annotate import annotate

BF16, FP8, I8, I32 = jnp.bfloat16, jnp.float8_e4m3fn, jnp.int8, jnp.int32
K, N = 4096, 14336
attend = jax.nn.dot_product_attention


def report(fn, *args, **options):
    return xla_ws.inspect(fn, *args, target="h100", strict=True, **options)


def choices(fn, *args, **options):
    return [fused.choice for fused in report(fn, *args, **options).fusions]


def host_code(choice):
    return choice.family.host_code(choice.bound)


def copies(fn, *args):
    """The bytes that are moved for each copy."""
    found = choices(fn, *args, force=True)
    assert found
    return [copy.traffic for x in found for copy in x.fusion.copies if not copy.is_shared]


def gate(x, w, u):
    return jax.nn.silu(x @ w.astype(BF16)) * (x @ u.astype(BF16))


def gate_arguments(rows, dtype):
    return spec(rows, K), *[spec(K, N, dtype=dtype)] * 2


def gate_as_a_matmul(dtype, **options):
    """Unlike a skinny matmul, that needs a copy of weights in another type."""
    return choices(gate, *gate_arguments(64, dtype), kinds="matmul", **options)


def layer(x, w):
    return jnp.tanh(x @ w)


@pytest.mark.parametrize("dtype", [I8, FP8, jnp.int4, F32])
def test_weights_that_xla_converts_in_its_gemm_are_read_in_place_or_left_to_it(dtype):
    for rows in (16, 64):
        pays = rows == 16 or dtype != FP8
        (choice,) = choices(gate, *gate_arguments(rows, dtype), force=not pays)
        assert choice.fusion.spec.kind == "skinny_matmul" and not choice.fusion.copies
    assert gate_as_a_matmul(BF16)
    planned = report(gate, *gate_arguments(64, dtype), kinds="matmul")
    assert not planned.fusions
    assert "224.0 MiB of its inputs copied first" in planned.skipped[0].reason


@pytest.mark.parametrize("dtype", [I8, F32])
def test_with_many_rows_xla_converts_first_too_so_the_fusion_stays(dtype):
    (plain,), (cast,) = (choices(gate, *gate_arguments(8192, x)) for x in (BF16, dtype))
    assert cast.time > plain.time
    assert cast.xla_time - cast.time == pytest.approx(plain.xla_time - plain.time)


@pytest.mark.parametrize("case", suites.SUITES["copies"].cases, ids=lambda case: case.name)
def test_the_suite_of_copies_is_read_in_place_or_left_to_xla(case):
    function, types = abstract(case.program)
    assert choices(function, *types, force=True)
    copied = (copy for choice in choices(function, *types) for copy in choice.fusion.copies)
    assert all(copy.traffic <= 2**20 for copy in copied)  # Only queries are that small.


def rms_norm(x):
    wide = x.astype(F32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True))).astype(BF16)


def rotated(x):
    a, b = jnp.split(x, 2, -1)
    angle = jnp.arange(a.shape[-1], dtype=BF16)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


SIZE = 256 * 256
WEIGHTS = {
    "int8": (lambda w, _: w.astype(BF16), spec(256, 256, dtype=I8), [3 * SIZE]),
    "fp8": (lambda w, _: w.astype(BF16) * 3, spec(256, 256, dtype=FP8), [3 * SIZE]),
    "f32": (lambda w, _: w.astype(BF16), spec(256, 256, dtype=F32), [6 * SIZE]),
    "joined": (lambda w, _: jnp.concatenate([w[1], w[0]]), spec(2, 128, 256), [4 * SIZE]),
    "padded": (lambda w, _: jnp.pad(w, ((0, 0), (0, 64))), spec(256, 192), [3.5 * SIZE]),
    "columns": (lambda w, n: lax.dynamic_slice_in_dim(w, n, 256, 1), spec(256, 512), [4 * SIZE]),
    "rows": (lambda w, n: lax.dynamic_slice_in_dim(w, n, 256, 0), spec(512, 256), []),
    "static slice": (lambda w, _: w[:, 256:], spec(256, 512), []),
    "gathered": (lambda w, n: w[jnp.arange(256) * n], spec(512, 256), []),
    "gathered int8": (
        lambda w, n: w[jnp.arange(256) * n].astype(BF16),
        spec(512, 256, dtype=I8),
        [SIZE],
    ),
    "normalized": (lambda w, _: rms_norm(w), spec(256, 256), []),
    "rotated": (lambda w, _: rotated(w), spec(256, 256), []),
}


@pytest.mark.parametrize(("make", "stored", "expected"), WEIGHTS.values(), ids=WEIGHTS)
def test_only_what_xla_would_not_write_is_a_copy(make, stored, expected):
    found = copies(lambda x, w, n: layer(x, make(w, n)), spec(128, 256), stored, spec(dtype=I32))
    assert found == expected


def test_an_operand_that_the_program_returns_is_no_copy():
    def fn(x, w):
        wide = w.astype(BF16)
        return layer(x, wide), wide

    assert copies(fn, spec(128, 256), spec(256, 256, dtype=I8)) == []


def test_fusions_that_read_one_copy_pay_for_it_once():
    def twice(x, w):
        return layer(layer(x, w.astype(BF16)), w.astype(BF16))

    def trained(q, k, v):
        k, v = k.astype(BF16), v.astype(BF16)
        return jax.grad(lambda q: jnp.sin(attend(q, k, v)).astype(F32).sum())(q)

    assert copies(twice, spec(128, 256), spec(256, 256, dtype=I8)) == [3 * SIZE]
    forward, backward = choices(
        trained, spec(1, 256, 4, 64), *[spec(1, 256, 4, 64, dtype=I8)] * 2, force=True
    )
    assert [(x.traffic, x.is_shared) for x in forward.fusion.copies] == [(3 * SIZE, False)] * 2
    assert [
        x.is_shared
        for x in backward.fusion.copies
        if x.node.size == SIZE and x.source_bytes == SIZE
    ] == [True] * 2


def test_a_cache_is_updated_in_place_but_a_slice_of_one_is_copied():
    def step(q, cache, position, pick):
        k = lax.dynamic_update_slice_in_dim(pick(cache), q, position, 1)
        return attend(q, k, k)

    q, position = spec(2, 1, 2, 64), spec(dtype=I32)
    whole = functools.partial(step, pick=lambda cache: cache)
    part = functools.partial(step, pick=lambda cache: cache[:, 1])
    assert copies(whole, q, spec(2, 256, 2, 64), position) == []
    assert copies(part, q, spec(2, 2, 256, 2, 64), position) == [4 * SIZE]


def test_a_bias_that_is_gathered_on_the_fly_is_a_copy():
    def fn(q, table, buckets):
        return attend(q, q, q, bias=table[buckets][None, None])

    assert copies(fn, spec(1, 256, 1, 64), spec(32, dtype=F32), spec(256, 256, dtype=I32)) == [
        4 * SIZE + 4 * 32
    ]


def test_a_loss_pays_for_its_table():
    def planned(form):
        function, types = abstract(sweep.loss((64, 65536, 2048), False, form).program)
        return choices(function, *types, force=True)[0]

    plain, quantized = planned(None), planned("int8")
    assert quantized.time > 2 * plain.time and quantized.xla_time < plain.xla_time


def test_the_traffic_saved_counts_the_copies():
    def saved(dtype):
        (choice,) = gate_as_a_matmul(dtype, force=True)
        return choice.bytes_saved

    # Each of the two copies is written and read, at two bytes an element.
    assert saved(BF16) - saved(I8) == 2 * 4 * K * N
    (fusion,) = report(gate, *gate_arguments(64, I8), force=True, kinds="matmul").to_dict()[
        "fusions"
    ]
    assert fusion["bytes_saved"] == 0


@pytest.fixture
def with_entry(tmp_path):
    """Whether the gate is fused under an entry, which has one key for both types of weights."""

    def is_fused(entry, dtype):
        (choice,) = gate_as_a_matmul(dtype, force=True)
        store.check_writable(path := tmp_path / "configs.jsonl")
        store.write(path, {Key.of(choice.fusion, DEFAULT_CARD): entry})
        return bool(gate_as_a_matmul(dtype, configs=path))

    return is_fused


def int8_copies():
    (choice,) = gate_as_a_matmul(I8, force=True)
    return verdict.names_of(choice.fusion.copies)


@pytest.mark.parametrize("basis", ["measured", "estimated"])
def test_an_entry_that_won_without_the_copies_does_not_settle_it(with_entry, basis):
    entry = Entry("kernel", {}, basis, 80e-6, 90e-6)
    assert with_entry(entry, BF16) and not with_entry(entry, I8)


@pytest.mark.parametrize(("dtype", "annotated"), [(BF16, 1), (I8, 0)])
def test_an_entry_that_is_overruled_does_not_become_an_attribute(
    with_entry, tmp_path, dtype, annotated
):
    with_entry(Entry("kernel", {}, "measured", 80e-6, 90e-6), dtype)
    module = inspection.lower(gate, gate_arguments(64, dtype), {})
    lookup = Lookup.in_file(DEFAULT_CARD, tmp_path / "configs.jsonl")
    given = backend.parse_options({"kinds": "matmul"})
    assert annotate(module, given, lookup, KINDS)[0] == annotated


def test_an_entry_that_a_person_wrote_does(with_entry):
    assert with_entry(Entry("kernel"), I8)


def test_an_entry_that_won_with_the_copies_does(with_entry):
    assert with_entry(Entry("kernel", {}, "measured", 200e-6, 210e-6, copies=int8_copies()), I8)


def test_an_entry_that_lost_with_copies_says_nothing_of_a_program_without(with_entry):
    entry = Entry("xla", {}, "measured", 200e-6, 100e-6, copies=int8_copies())
    assert with_entry(entry, BF16) and not with_entry(entry, I8)


def test_half_of_a_gate_is_not_credited_with_a_launch_that_xla_would_not_make():
    def half(x, y, w, u):
        return jax.nn.silu(x @ w) * jnp.dot(y, u, precision="highest", preferred_element_type=F32)

    x, w, u = spec(256, 512), spec(512, 1024), spec(512, 1024, dtype=F32)
    (apart,) = choices(half, x, x, w, u, force=True)
    (merged,) = choices(lambda x, w, u: half(x, x, w, u), x, w, u, force=True)
    assert merged.time == apart.time and merged.xla_time < apart.xla_time


def test_the_time_is_that_of_the_tile_that_fits():
    (choice,) = choices(layer, spec(4096, 4096), spec(4096, 4096), force=True)
    card = dataclasses.replace(DEFAULT_CARD, shared_memory=64 * 1024)
    cramped = Choice(choice.fusion, MatmulParameters(128, 256), card)
    assert cramped.bound.parameters.tile_n < 256
    assert cramped.time == cost.fusion_time(
        choice.family, choice.fusion, cramped.bound.parameters, card
    )
    assert cramped.time > cramped.unfitted_time


def test_an_operand_in_two_parts_takes_more_mmas():
    def seconds(dtype):
        def fn(q, k):
            scores = jnp.einsum("bqd,bkd->bqk", q, k, preferred_element_type=F32)
            return jnp.einsum("bqk,bkd->bqd", jax.nn.softmax(scores).astype(BF16), k)

        (choice,) = choices(fn, spec(8, 8192, 128, dtype=dtype), spec(8, 8192, 128), force=True)
        return choice.time

    assert 1.25 < seconds(F32) / seconds(BF16) < 2


def test_a_mask_that_arrives_at_run_time_costs_launches_and_a_constant_one_none():
    q = spec(2, 512, 2, 64)
    (causal,) = choices(lambda q: attend(q, q, q, is_causal=True), q, force=True)
    (padded,) = choices(
        lambda q, n: attend(q, q, q, key_value_seq_lengths=n), q, spec(2, dtype=I32), force=True
    )
    assert not host_code(causal).block_map_kernels()
    assert host_code(padded).block_map_kernels()


def test_a_cache_with_lengths_is_not_taken_to_be_full():
    def with_lengths(q, k, lengths):
        return attend(q, k, k, key_value_seq_lengths=lengths)

    q, k = spec(1, 1, 32, 128), spec(1, 32768, 8, 128)
    (full,) = choices(lambda q, k: attend(q, k, k), q, k, force=True)
    (masked,) = choices(with_lengths, q, k, spec(1, dtype=I32))
    assert masked.unfitted_time < 0.9 * full.unfitted_time


def test_a_finite_mask_pays_for_the_check_of_its_scores():
    def masked(fill):
        def fn(q, k):
            scores = jnp.einsum("bqd,bkd->bqk", q, k, preferred_element_type=F32)
            scores = jnp.where(jnp.tri(1024, dtype=bool), scores, fill)
            return jnp.einsum("bqk,bkd->bqd", jax.nn.softmax(scores).astype(BF16), k)

        (choice,) = choices(fn, *[spec(4, 1024, 64)] * 2, force=True)
        return sum(host_code(choice).kernels())

    assert (masked(-jnp.inf), masked(-1e9)) == (0, 2 * 2 * 4 * 1024 * 64)


def test_layers_with_one_mask_share_the_cost_of_its_block_map():
    def host_times(layers):
        def fn(q, lengths):
            for _ in range(layers):
                q = attend(q, q, q, key_value_seq_lengths=lengths)
            return q

        found = choices(fn, spec(2, 1024, 8, 64), spec(2, dtype=I32))
        return [x.host_time for x in found]

    (alone,) = host_times(1)
    assert host_times(4) == pytest.approx([alone / 4] * 4)


def test_a_backward_pass_pays_for_zeroing_and_converting_dq():
    function, types = abstract(sweep.attention((1, 1024, 4, 64), False, True).program.args[0])
    _, backward = choices(function, *types, force=True)
    elements = 1024 * 4 * 64
    assert host_code(backward).kernels()[-2:] == [4 * elements, 6 * elements]


def test_each_kind_of_kernel_has_to_win_by_its_own_margin(monkeypatch):
    function, types = abstract(sweep.attention((1, 1024, 12, 64), False, True).program.args[0])
    group = choices(function, *types)
    lead = sum(x.xla_time - x.time for x in group)
    monkeypatch.setattr(FAMILIES["attention"], "margin", Margin(0, 0))
    for share, count in (0.99, 2), (1.01, 0):
        monkeypatch.setattr(FAMILIES["attention_backward"], "margin", Margin(0, share * lead))
        assert len(choices(function, *types, kinds=["attention"])) == count


def on_h200(case, **options):
    function, types = abstract(case.program.args[0])
    planned = xla_ws.inspect(function, *types, target="h200", strict=True, **options)
    return [fused.choice for fused in planned.fusions]


@pytest.mark.parametrize(
    "case",
    [
        sweep.attention((1, 728, 12, 128), causal=True, backward=False),
        sweep.attention((1, 896, 4, 64), causal=True, backward=True),
        sweep.loss((441, 27776, 432), backward=False),
        sweep.loss((128, 22252, 520), backward=True),
        sweep.matmul("scaled residual", (960, 3264, 384)),
        sweep.matmul("gated", (1856, 948, 2304), "sliced"),
    ],
    ids=lambda case: case.name,
)
def test_small_kernels_that_lose_on_an_h200_are_left_to_xla(case):
    assert on_h200(case, force=True) and not on_h200(case)


@pytest.mark.parametrize(
    "case",
    [sweep.decoding((4, 3768, 32, 128)), sweep.loss((8192, 50304, 2048), backward=False)],
    ids=lambda case: case.name,
)
def test_kernels_that_win_on_an_h200_are_fused(case):
    assert on_h200(case)


@pytest.mark.parametrize(
    ("name", "sizes", "pays"),
    [
        ("Adam", (4096, 4096, 2048), False),
        ("Adam", (3072, 6528, 3328), False),
        ("momentum", (6400, 1920, 1792), False),
        ("gradient accumulation", (3328, 3456, 512), True),
    ],
)
def test_an_epilogue_pays_for_streaming_an_optimizers_state(name, sizes, pays):
    """On an H200, such kernels of Adam and momentum run at 0.7 to 0.8 times XLA's speed."""
    function, types = abstract(sweep.update(name, sizes).program)
    assert bool(xla_ws.inspect(function, *types, target="h200").fusions) == pays


@pytest.mark.parametrize(
    "sizes, pays",
    [((3584, 5478, 1984), False), ((3480, 4842, 2688), False), ((8064, 5102, 3880), True)],
)
def test_an_optimizers_step_on_unaligned_rows_needs_a_wide_margin(sizes, pays):
    """On an H100, these kernels run at 0.70, 0.96 and 1.54 times XLA's speed."""
    function, types = abstract(sweep.update("momentum", sizes).program)
    assert bool(xla_ws.inspect(function, *types, target="h100").fusions) == pays


def test_a_large_tile_with_a_long_epilogue_waits_for_its_code():
    def stalls(epilogue, *tile):
        (choice,) = on_h200(sweep.matmul(epilogue, (960, 3264, 384)), force=True)
        return choice.family.seconds(
            choice.fusion.spec, MatmulParameters(*tile), choice.card
        ).stalls

    assert stalls("gelu", 128, 256) > stalls("squared relu", 128, 256) > 0
    assert stalls("gelu", 128, 64) == 0


def test_xla_transposes_a_cache_only_if_it_has_a_batch_and_heads():
    (batched,), (single,) = (
        on_h200(sweep.decoding(sizes), force=True)
        for sizes in ((4, 8192, 32, 128), (1, 32768, 32, 128))
    )
    assert batched.xla_time > 2 * single.xla_time


@pytest.mark.parametrize("target", ["h100", "h200"])
def test_attention_that_xla_would_run_in_tf32_has_the_benefit_of_the_doubt(target):
    def fn(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=F32)
        weights = jax.nn.softmax(jnp.where(jnp.tri(512, dtype=bool), scores, -jnp.inf))
        return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(BF16), v)

    narrow, wide = spec(1, 512, 8, 64), spec(1, 512, 8, 64, dtype=F32)
    assert xla_ws.inspect(fn, wide, narrow, narrow, target=target).fusions
    assert not xla_ws.inspect(fn, narrow, narrow, narrow, target=target).fusions


def test_a_tiny_kernel_pays_only_if_other_work_hides_its_launch():
    def in_a_loop(q, k, v):
        return lax.fori_loop(0, 8, lambda _, q: attend(q, k, v), q)

    def twice(q, k, v):
        return attend(attend(q, k, v), k, v)

    args = spec(1, 1, 8, 128), spec(1, 8192, 1, 128), spec(1, 8192, 1, 128)
    alone = report(attend, *args)
    assert not alone.fusions
    assert "no other work" in alone.skipped[0].reason
    assert len(report(in_a_loop, *args).fusions) == 1
    assert len(report(twice, *args).fusions) == 2
