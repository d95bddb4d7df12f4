import os
import shutil

import pytest

from tests.fuzz.campaign import CPU_FLAGS

# Test processes share one GPU. Meshes are made of CPU devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
if not shutil.which("nvidia-smi"):
    # Each program runs once, so on a CPU the time goes into compiling it.
    os.environ.setdefault("XLA_FLAGS", CPU_FLAGS)

pytest.register_assert_rewrite("tests.support.harness")


def pytest_runtest_setup(item):
    from tests.support.harness import ON_GPU

    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_WS_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield
