"""One mesh across two processes of two CPU devices. Run as a script, this is one of them."""

import hashlib
import json
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
from jax.experimental.multihost_utils import process_allgather

HOSTS = 2


def step(x, qkv, head, labels):
    def loss(qkv, head):
        q, k, v = jnp.einsum("bsd,dnhe->nbshe", x, qkv)
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        scores = jax.nn.log_softmax((y @ head).astype(jnp.float32))
        return -jnp.take_along_axis(scores, labels[..., None], -1).mean()

    return jax.grad(loss, (0, 1))(qkv, head)


def host(address, number):
    jax.distributed.initialize(address, HOSTS, number, coordinator_bind_address=address)
    # These use a device, which must wait until the hosts have met.
    from tests.support import meshes
    from tests.support.harness import assert_close, lowered_for_h100, normal
    from tests.support.reference import exact

    args = normal(0, 2, 64, 64), normal(1, 64, 3, 2, 32, scale=0.125), normal(2, 64, 544, scale=0.5)
    args += (jnp.arange(128).reshape(2, 64) * 4,)
    over, specs = meshes.mesh(d=2, m=2), "m -.-.d -.d m"
    report, *programs = meshes.compiled(over, specs, step, *args)
    sharded = meshes.placed(over, specs, args)
    assert_close(*(process_allgather(run(*sharded), True) for run in programs), exact(step, *args))
    with jax.set_mesh(over):
        text = lowered_for_h100(step, *sharded, force=True).as_text()
    kinds = sorted({fusion["kind"] for fusion in report["fusions"]})
    print(json.dumps([kinds, hashlib.sha256(text.encode()).hexdigest()]))


def test_each_host_meets_the_contract_and_lowers_the_same_module(tmp_path):
    from tests.support.harness import skip_if_the_plugin_is_foreign

    skip_if_the_plugin_is_foreign()
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def start(number):
        environment = {
            **os.environ,
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": "2",
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "PYTHONHASHSEED": number,
            "XLA_WS_CACHE_DIR": str(tmp_path / number),
        }
        command = sys.executable, __file__, address, number
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    hosts = [start(str(number)) for number in range(HOSTS)]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in hosts]
    finally:
        for process in hosts:
            process.kill()
    assert [process.returncode for process in hosts] == [0] * HOSTS
    (kinds, module), (_, other) = (json.loads(text.splitlines()[-1]) for text in outputs)
    assert kinds == ["attention", "attention_backward", "cross_entropy", "matmul"]
    assert module == other


if __name__ == "__main__":
    host(sys.argv[1], int(sys.argv[2]))
