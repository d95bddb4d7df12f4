"""Finding a block's operations by name."""

import jax
import jax.numpy as jnp
from jax import lax

from xla_ws.hlo import walk


def test_a_block_has_its_own_operations_and_lies_around_the_nested_ones():
    def function(x):
        def body(y):
            return lax.cond(y[0, 0] > 0, lambda: lax.dot(y, y), lambda: y)

        looped = lax.while_loop(lambda y: y[0, 0] < 1, body, lax.sin(x))
        return lax.dot(lax.cos(looped), x)

    module = jax.jit(function).lower(jax.ShapeDtypeStruct((8, 8), jnp.float32)).compiler_ir()
    (block,) = walk.blocks(walk.functions(module)[0])
    names = "stablehlo.dot_general", "stablehlo.cosine", "stablehlo.sine"
    assert tuple(op.name for op in walk.named(block, *names)) == names[::-1]
    (loop,) = walk.around(block, *names)
    condition, body = walk.blocks(loop)
    assert walk.around(condition, *names) == walk.named(body, *names) == []
    assert [op.name for op in walk.around(body, *names)] == ["stablehlo.case"]
    assert walk.around(body, loop.name) == []
