"""Each pass on small programs, and all of them together."""

import ast
import dataclasses
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.support import tile_programs as examples
from tests.support.harness import ON_GPU
from tests.support.tile_programs import ACC, COUNT, ONE, PLAIN, ROW, TWO, ZERO, J, S, matrix, window
from xla_ws import emitters
from xla_ws.dtypes import F32
from xla_ws.emitters.hopper.barriers import insert_barriers
from xla_ws.emitters.hopper.driver import lower
from xla_ws.emitters.hopper.partition import partition, without_dead_code
from xla_ws.emitters.hopper.pipelines import find_pipelines
from xla_ws.emitters.hopper.prefetch import prefetch
from xla_ws.emitters.hopper.staging import stage_stores
from xla_ws.emitters.ir.program import (
    Copy,
    If,
    Let,
    Loop,
    Mma,
    MmaWait,
    Role,
    Store,
    Write,
    find,
    statements,
)
from xla_ws.emitters.ir.synchronized import (
    CONSUMER_INDEX,
    Arrive,
    CopyIn,
    CopyOut,
    Expect,
    Partition,
    Wait,
)
from xla_ws.emitters.ir.terms import Buffer, Fragment, Var, call
from xla_ws.emitters.kernel import Kernel
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.emitters.passes import shared_memory
from xla_ws.emitters.passes.roles import assign_roles
from xla_ws.errors import BuildError
from xla_ws.launch.cuda import compiler
from xla_ws.launch.host import dispatch

A = matrix("a", 128, 64)
LHS = window("lhs")
LOAD, MULTIPLY = Copy(A, (0, 0), LHS), Mma(ACC, LHS, LHS, ZERO)
FILL = Write(LHS, ZERO)
CARRYING = Loop(J, 0, 4, 1, (MULTIPLY, FILL, MmaWait(0, (ACC,))))


def with_barriers(body, parameters=TWO):
    return insert_barriers(assign_roles(body), parameters)


def pipelines(build):
    found = find_pipelines(assign_roles(build().body), TWO)
    return {" ".join(sorted(buffer.name for buffer in c.buffers)): c for c in found}


def inner_loop(body):
    return next(s for s in statements(body) if isinstance(s, Loop) and s.variable == J)


def outline(block):
    """The synchronization in a block, in order."""
    words = {Wait: "wait", Arrive: "arrive", Expect: "expect"}
    return [
        f"{words[type(s)]} {s.barrier.name}" if type(s) in words else type(s).__name__
        for s in block
        if not isinstance(s, Let)
    ]


class TestRoles:
    def test_copies_are_the_producers_and_the_scalars_that_place_them_are_shared(self):
        body = list(statements(assign_roles(examples.attention().body)))
        assert {s.role for s in body if isinstance(s, Copy)} == {Role.PRODUCER}
        assert {s.role for s in body if isinstance(s, Mma | MmaWait | Store)} == {Role.CONSUMER}
        assert {s.target for s in body if isinstance(s, Let) and s.role == Role.BOTH} == {
            ROW,
            COUNT,
        }

    def test_it_follows_a_scalar_around_a_loop(self):
        early, late, unrelated = map(Var, ("early", "late", "unrelated"))
        step = (Copy(A, (early, 0), LHS), Let(early, late), Let(late, J), Let(unrelated, J))
        (loop,) = assign_roles((Loop(J, 0, 4, 1, step),))
        assert [s.role for s in loop.body] == [Role.PRODUCER, Role.BOTH, Role.BOTH, Role.CONSUMER]

    def test_a_condition_is_shared_only_if_a_copy_depends_on_it(self):
        body = assign_roles((Let(ROW, 1), Let(COUNT, 1), If(ROW, (LOAD,)), If(COUNT, (MULTIPLY,))))
        assert [s.role for s in body] == [Role.BOTH, Role.CONSUMER] * 2


class TestPipelines:
    def test_buffers_written_side_by_side_share_their_barriers(self):
        assert list(pipelines(examples.matmul)) == ["lhs rhs"]
        (expect,) = find(Expect, with_barriers(examples.matmul().body))
        assert expect.bytes == (128 + 64) * 64 * 2

    def test_a_ring_is_as_deep_as_its_loop_needs(self):
        slots = {name: c.full.slots for name, c in pipelines(examples.attention).items()}
        assert slots == {"queries": 1, "keys": 3, "values": 3}

    def test_arrive_counts_follow_who_writes_and_who_reads(self):
        counts = {
            name: (c.full.count, c.empty.count) for name, c in pipelines(examples.exchange).items()
        }
        assert counts == {"lhs": (1, 8), "rhs": (1, 8), "shared": (8, 8)}

    def test_each_slot_is_released_by_the_wait_that_retires_its_mma(self):
        assert outline(inner_loop(with_barriers(examples.attention().body)).body) == [
            *("wait keys_empty", "expect keys_full", "CopyIn", "wait keys_full", "Mma"),
            *("wait values_empty", "expect values_full", "CopyIn", "wait values_full", "Mma"),
            *("MmaWait", "arrive keys_empty", "MmaWait", "arrive values_empty"),
        ]

    def test_a_carried_buffer_is_written_while_its_last_slot_is_still_read(self):
        assert pipelines(examples.late_exchange)["shared"].full.slots == 2
        assert outline(inner_loop(with_barriers(examples.late_exchange().body)).body)[-8:] == [
            *("wait shared_full", "Mma", "wait shared_empty", "Write", "Fence"),
            *("arrive shared_full", "MmaWait", "arrive shared_empty"),
        ]

    def test_an_mma_left_in_flight_is_released_an_iteration_late_and_after_the_loop(self):
        late, last = find(Arrive, with_barriers(examples.matmul().body))
        state = Var("lhs_state")
        assert (late.slot, late.when) == ((state - 2) % 3, call("{0} > {1}", J, 0))
        assert (last.slot, last.when) == ((state - 1) % 3, None)

    @pytest.mark.parametrize(
        "body, message",
        [
            ((MULTIPLY, LOAD, MULTIPLY, MmaWait(0, (ACC,))), "lhs is read with no write"),
            ((LOAD,), "nothing reads"),
            ((CARRYING,), "do not alternate"),
            ((FILL, CARRYING), "nothing reads the last"),
            ((LOAD, MULTIPLY), "ends with an MMA in flight"),
            ((Loop(J, 0, COUNT, 1, (LOAD, MULTIPLY, MmaWait(1, (ACC,)))),), "may never run"),
            ((If(ROW, (LOAD, MULTIPLY)), MmaWait(0, (ACC,))), "a branch must leave"),
        ],
    )
    def test_a_program_that_cannot_be_synchronized_is_refused(self, body, message):
        with pytest.raises(BuildError, match=message):
            with_barriers(body)


class TestPartition:
    def test_each_role_keeps_only_its_own_statements(self):
        consumer, producer = partition(with_barriers(examples.matmul().body), TWO)
        assert outline(inner_loop(producer.body).body) == [
            *("wait lhs_empty", "expect lhs_full", "CopyIn", "CopyIn")
        ]
        assert outline(inner_loop(consumer.body).body) == [
            *("wait lhs_full", "Mma", "MmaWait", "arrive lhs_empty")
        ]
        assert ACC not in find(Var, producer.body)

    def test_consumers_split_the_rows(self):
        consumer, _ = partition(with_barriers(examples.matmul().body), TWO)
        (mma,), (store,) = find(Mma, consumer.body), find(Store, consumer.body)
        assert find(Fragment, consumer.body) == [Fragment(64, 64)]
        assert (mma.lhs.start, mma.lhs.shape) == ((CONSUMER_INDEX * 64, 0), (64, 64))
        assert (store.at, store.shape) == ((ROW + CONSUMER_INDEX * 64, 0), (64, 64))

    @pytest.mark.parametrize("consumers, registers", [(1, 256), (2, 240), (4, 120)])
    def test_the_consumers_get_the_registers_that_the_producer_leaves(self, consumers, registers):
        parameters = BlockLevelParameters(256, 64, consumers=consumers)
        consumer, producer = partition(with_barriers(examples.matmul().body), parameters)
        assert (consumer.copies, consumer.registers, producer.registers) == (
            consumers,
            registers,
            24,
        )

    def test_a_value_that_only_feeds_itself_is_erased_with_its_loop(self):
        store = Store(A, (ROW, 0), ZERO, (128, 64))
        body = (Let(COUNT, 0), Let(ROW, 0), Loop(J, 0, 4, 1, (Let(COUNT, COUNT + J),)), store)
        assert without_dead_code(body) == (Let(ROW, 0), store)

    def test_no_register_tile_may_reach_the_producer(self):
        body = (
            Let(S, ZERO),
            Copy(A, (call("gl.max({0})", S), 0), LHS),
            MULTIPLY,
            MmaWait(0, (ACC,)),
        )
        with pytest.raises(BuildError, match="a copy depends on s in the consumer's registers"):
            partition(with_barriers(body), TWO)

    def test_without_specialization_the_program_stays_whole(self):
        body = with_barriers(examples.attention().body, PLAIN)
        assert partition(body, PLAIN) == (Partition("compute", body, 8, None),)


class TestPrefetch:
    def test_copies_run_ahead_by_all_but_two_stages(self):
        body = prefetch(with_barriers(examples.matmul().body, dataclasses.replace(PLAIN, stages=5)))
        early = next(
            s for s in statements(body) if isinstance(s, Loop) and s.variable.name == "early"
        )
        ahead, *_ = inner_loop(body).body
        assert early.trips == 3
        assert find(CopyIn, ahead)[0].at == (ROW, (J + 3) * 64)

    def test_a_loop_of_unknown_length_is_left_alone(self):
        body = with_barriers(examples.attention().body, PLAIN)
        assert prefetch(body) == body


class TestSharedMemory:
    def test_stores_of_any_type_reuse_one_ring(self):
        stores = tuple(Store(t, (0, 0), ACC, (64, 64)) for t in (A, matrix("b", 64, 64, F32), A))
        staged = stage_stores(Partition("consumer", stores, 4, None, copies=2))
        assert find(Buffer, staged.body) == [Buffer("staging", F32, (64, 64), slots=4)]
        assert sum(isinstance(s, CopyOut) for s in staged.body) == 3

    def test_it_counts_every_slot(self):
        tiles = 3 * (128 + 64) * 64 * 2 + 2 * 128 * 64 * 4
        assert tiles < examples.kernel(examples.matmul).shared_memory < tiles + 512

    @pytest.mark.parametrize(
        "limit, expected",
        [(224, (256, 4, 64)), (223, (256, 4, 32)), (207, (256, 3, 64)), (100, (128, 2, 64))],
    )
    def test_it_gives_up_subtiles_then_stages_then_the_tile(self, limit, expected):
        def kib(p):
            return (p.stages * (p.tile_m + p.tile_n) * 128 + 2 * p.tile_m * p.piece * 2) // 1024

        p = shared_memory.fit(BlockLevelParameters(128, 256, consumers=2), limit, kib)
        assert (p.tile_n, p.stages, p.piece) == expected

    def test_it_says_so_when_nothing_fits(self):
        with pytest.raises(BuildError, match="even the smallest tile needs more than 10 bytes"):
            shared_memory.fit(TWO, 10, lambda p: 11)


class TestPrinter:
    def test_each_partition_is_a_function_and_only_the_helpers_in_use_are_there(self):
        def functions(parameters):
            tree = ast.parse(examples.kernel(examples.attention, parameters).source)
            return [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]

        assert functions(TWO) == [
            *("warp_wait", "warp_arrive", "maximum"),
            *("consumer", "producer", "attention"),
        ]
        assert functions(PLAIN) == ["maximum", "attention"]

    def test_a_note_cannot_escape_from_its_comment(self):
        def tree(note):
            program = examples.matmul()
            noted = dataclasses.replace(program.body[0], note=note)
            program = dataclasses.replace(program, body=(noted,))
            return ast.dump(ast.parse(Kernel(program, lower(program, TWO)).source))

        assert tree("a.py\nraise SystemExit\rx = 1\x0c\0\u2028{0}\\") == tree("")


@pytest.mark.parametrize("parameters", [TWO, ONE, PLAIN], ids=["two", "one", "unspecialized"])
@pytest.mark.parametrize("build", examples.MEANINGS)
def test_the_passes_keep_a_programs_meaning_and_the_result_compiles(build, parameters):
    kernel = examples.kernel(build, parameters)
    binary = compiler.compile_kernel(kernel)
    assert (binary.spilled_bytes, binary.warnings) == (0, [])
    launcher = dispatch.on_gpu(kernel, binary) if ON_GPU else dispatch.on_simulator(kernel)
    launch = lambda inputs, types: launcher(inputs, (), types)
    inputs, expected = examples.example(build)
    (result,) = jax.jit(lambda *xs: launch(xs, [jax.ShapeDtypeStruct((384, 64), F32)]))(*inputs)
    np.testing.assert_array_equal(result, expected)


def test_no_emitter_writes_a_barrier():
    infrastructure = {"synchronized.py", "kernel.py", "prelude.py"}
    for file in Path(emitters.__file__).parent.rglob("*.py"):
        if file.name not in infrastructure and file.parent.name not in (
            "passes",
            "hopper",
            "portable",
        ):
            assert "synchronized" not in file.read_text()
            assert not re.search("mbarrier|warp_wait|warp_arrive", file.read_text())
