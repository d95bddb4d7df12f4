import gc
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

# Tracing makes many objects that live long, and collecting as often as usual costs 5% of the time.
gc.set_threshold(100_000)

pytest.register_assert_rewrite("tests.support.harness")


def pytest_runtest_setup(item):
    from tests.support.harness import IS_PORTABLE, ON_GPU

    if item.get_closest_marker("hopper") and IS_PORTABLE:
        pytest.skip("is about Hopper's kernels")
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def target_of_gpu_tests(request, monkeypatch):
    """They turn the backend on for themselves, and not through the harness."""
    from tests.support.harness import TARGET
    from xla_ws.targets import cards

    if TARGET and request.node.get_closest_marker("gpu"):
        targeted = cards.targeted
        monkeypatch.setattr(cards, "targeted", lambda given, gpu: targeted(given or TARGET, gpu))


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache. The workers of one run share theirs."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_WS_CACHE_DIR", str(shared / "kernels"))
        yield


@pytest.fixture(scope="session")
def malformed_expressions():
    """Has every rewrite verify its source and its result, and lists the faults that they find."""
    from xla_ws.fusion.ir.expression import Rewriter
    from xla_ws.fusion.ir.verify import MalformedExpression, verify

    faults, run = [], Rewriter.run

    def check(expression, when):
        try:
            verify(expression)
        except MalformedExpression as fault:
            faults.append(f"{when}: {fault}")
            raise MalformedExpression(faults[-1]) from None

    def verified_run(rewriter, rule):
        name = getattr(rule, "__qualname__", rule)
        check(rewriter.source, f"before {name}")
        result = run(rewriter, rule)
        check(result, f"after {name}")
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rewriter, "run", verified_run)
        yield faults


@pytest.fixture(autouse=True)
def verified_rewrites(malformed_expressions):
    """Fails the test even if the backend caught the error, and left the program to XLA."""
    yield
    faults = list(malformed_expressions)
    malformed_expressions.clear()
    if faults:
        pytest.fail(faults[0], pytrace=False)
