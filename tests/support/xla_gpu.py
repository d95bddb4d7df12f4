"""XLA's real GPU compiler, for H100s that need not be there."""

import contextlib
import functools
import importlib.metadata
import math
import re

import jax
import jaxlib
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import xla_ws
from xla_ws import backend

KERNEL = 'custom_call_target="triton_kernel_call_ffi"'

H100 = """
platform_name: "CUDA"
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  shared_memory_per_core: 233472
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  driver_version: "13.0.0"  runtime_version: "13.0.0"  dnn_version: "9.12.0"
}
"""


def _is_installed():
    names = "jax-cuda13-pjrt", "jax-cuda12-pjrt"
    found = (x for name in names for x in importlib.metadata.distributions(name=name))
    return any(x.version == jaxlib.__version__ for x in found)


needs_the_compiler = pytest.mark.skipif(
    not _is_installed(), reason="needs XLA's GPU compiler, which `make test-newest` installs"
)


@functools.cache
def mesh(count=1):
    """Its one axis is `d`."""
    topology = topologies.get_topology_desc("", "cuda", target_config=H100, topology=f"1x1x{count}")
    return Mesh(np.array(topology.devices), ("d",))


def compiled(fn, *args, devices=1, specs=None, plain=False, donated=(), **options):
    """The optimized program, and the backend's report unless it is `plain`."""

    def placed(tree, spec):
        sharding = NamedSharding(mesh(devices), spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    args = map(placed, args, specs or [P()] * len(args))
    options = {"target": "h100", "strict": True, **options}
    switch = contextlib.nullcontext() if plain else xla_ws.enabled(**options)
    with switch, backend.recording() as reports:
        lowered = jax.jit(lambda *xs: fn(*xs), donate_argnums=donated).lower(*args)
    program = lowered.compile({"xla_gpu_autotune_level": 0})
    return program, None if plain else reports[-1].to_dict()


def offsets(program):
    """In bytes: where each slice starts that a kernel gets in place, and how far it steps."""
    found = []
    for computation in program.as_text().split("\n\n"):
        if computation.lstrip().startswith("%dynamic-slice-fusion") and KERNEL in computation:
            found += map(int, re.findall(r'"byte_(?:offset|stride)":"(-?\d+)"', computation))
            found += _static_offsets(computation)
    return found


def _static_offsets(computation):
    for operand, spans in re.findall(r" slice\((%[\w.]+)\), slice=\{(.*?)\}", computation):
        declared = rf"{operand} = [a-z]+(\d*)\w*\[([\d,]+)\]\{{([\d,]+)"
        bits, *lists = re.search(declared, computation).groups()
        shape, minor_first = ([int(n) for n in text.split(",")] for text in lists)
        starts = [int(n) for n in re.findall(r"\[(\d+):", spans)]
        strides = {
            d: math.prod(shape[e] for e in minor_first[:n]) for n, d in enumerate(minor_first)
        }
        yield sum(start * strides[d] for d, start in enumerate(starts)) * int(bits or 8) // 8
