"""Small tile programs for the passes' tests, shaped like the kernels that emitters write."""

import dataclasses

import numpy as np

from xla_ws.dtypes import BF16, F32
from xla_ws.emitters.hopper.driver import lower
from xla_ws.emitters.ir.program import Copy, If, Let, Loop, Mma, MmaWait, Program, Store, Write
from xla_ws.emitters.ir.terms import Buffer, Fragment, Tensor, Var, Zeros, call
from xla_ws.emitters.kernel import Kernel
from xla_ws.emitters.parameters import BlockLevelParameters

TILE, J, ROW, COUNT, ACC, S, P = map(Var, ("tile", "j", "row", "count", "acc", "s", "p"))
TWO = BlockLevelParameters(128, 64, stages=3, consumers=2)
ONE = dataclasses.replace(TWO, consumers=1)
PLAIN = TWO.unspecialized()
ZERO = Zeros(Fragment(128, 64))


def matrix(name, rows, columns, dtype=BF16):
    return Tensor(name, dtype, (rows, columns), (columns, 1))


def window(name, rows=64, columns=64):
    return Buffer(name, BF16, (rows, columns)).whole


def over_tiles(name, arguments, *body):
    """Three tiles of 128 rows on two CTAs, so that one CTA's pipeline states run on."""
    tiles = Loop(TILE, call("gl.program_id(0)"), 3, 2, (Let(ROW, TILE * 128), *body))
    return Program(name, arguments, (tiles,), grid=2)


def matmul():
    a, b, out = matrix("a", 384, 320), matrix("b", 320, 64), matrix("out", 384, 64, F32)
    lhs, rhs = window("lhs", 128), window("rhs")
    step = (
        Copy(a, (ROW, J * 64), lhs),
        Copy(b, (J * 64, 0), rhs),
        Mma(ACC, lhs, rhs, ACC),
        MmaWait(1, (ACC,)),
    )
    return over_tiles(
        "matmul",
        (a, b, out),
        Let(ACC, ZERO),
        Loop(J, 0, 5, 1, step),
        MmaWait(0, (ACC,)),
        Store(out, (ROW, 0), ACC, (128, 64)),
    )


def attention():
    """`relu(q @ k.T) @ v` over the first 2 * tile + 1 blocks of keys.

    The next block's first MMA is issued before this block's second, as in FlashAttention-3.
    """
    q, k, v = (matrix(name, 384, 64) for name in "qkv")
    out = matrix("out", 384, 64, F32)
    queries, keys, values = window("queries", 128), window("keys"), window("values")
    operand = "gl.DotOperandLayout(0, {1}, 2)"
    relu = Let(
        P,
        call(
            f"gl.convert_layout(maximum({{0}}, 0.0).to(gl.bfloat16), {operand})", S, ZERO.fragment
        ),
    )

    def scores(block):
        return Copy(k, (block * 64, 0), keys), Mma(S, queries, keys.T, ZERO, accumulate=False)

    def times_values(block):
        return Copy(v, (block * 64, 0), values), Mma(ACC, P, values, ACC)

    step = (*scores(J), *times_values(J - 1), MmaWait(1, (S,)), MmaWait(0, (ACC, P)), relu)
    return over_tiles(
        "attention",
        (q, k, v, out),
        Let(COUNT, TILE * 2 + 1),
        Copy(q, (ROW, 0), queries),
        Let(ACC, ZERO),
        *scores(0),
        MmaWait(0, (S,)),
        relu,
        Loop(J, 1, COUNT, 1, step),
        *times_values(COUNT - 1),
        MmaWait(0, (ACC,)),
        Store(out, (ROW, 0), ACC, (128, 64)),
    )


def exchange():
    """Sums `(a @ b).T @ a` over the even blocks of `b`.

    Each consumer needs the other's rows of `a @ b`, as in attention's backward.
    """
    a, b, out = matrix("a", 384, 64), matrix("b", 64, 640), matrix("out", 384, 64, F32)
    lhs, rhs, shared = window("lhs", 128), window("rhs", 64, 128), window("shared", 128, 128)
    step = (
        Copy(b, (0, J * 128), rhs),
        Mma(S, lhs, rhs, Zeros(Fragment(128, 128)), accumulate=False),
        MmaWait(0, (S,)),
        Write(shared, call("{0}.to(gl.bfloat16)", S)),
        Mma(ACC, shared.T, lhs, ACC),
        MmaWait(0, (ACC,)),
    )
    return over_tiles(
        "exchange",
        (a, b, out),
        Copy(a, (ROW, 0), lhs),
        Let(ACC, ZERO),
        Loop(J, 0, 5, 1, (If(call("{0} == 0", J % 2), step),)),
        Store(out, (ROW, 0), ACC, (128, 64)),
    )


def late_exchange():
    """The same sum, with each `a @ b` exchanged in one iteration and used in the next."""
    (tiles,), arguments = exchange().body, exchange().arguments
    _, load, clear, loop, store = tiles.body
    *first_dot, write, use, wait = loop.body[0].body
    blank = Write(write.window, call("{0}.to(gl.bfloat16)", Zeros(Fragment(128, 128))))
    steps = Loop(J, 0, 5, 2, (*first_dot, use, write, wait))
    return over_tiles("late_exchange", arguments, load, clear, blank, steps, use, wait, store)


def _rounded(x):
    return x.astype(BF16).astype(np.float32)


def _attention(q, k, v):
    visible = np.arange(384) < 64 * (2 * (np.arange(384)[:, None] // 128) + 1)
    return _rounded(np.maximum(q @ k.T, 0) * visible) @ v


def _exchange(a, b):
    blocks = np.split(b, 5, axis=1)[::2]
    return np.concatenate([sum(_rounded(x @ y).T @ x for y in blocks) for x in np.split(a, 3)])


MEANINGS = {matmul: np.matmul, attention: _attention, exchange: _exchange, late_exchange: _exchange}


def kernel(build, parameters=TWO):
    program = build()
    return Kernel(program, lower(program, parameters))


def example(build):
    """Small integers, so that the result is exact: the inputs, and what they must give."""
    random = np.random.default_rng(0)
    inputs = [random.integers(-3, 4, x.shape).astype(np.float32) for x in build().arguments[:-1]]
    return [x.astype(BF16) for x in inputs], MEANINGS[build](*inputs)
