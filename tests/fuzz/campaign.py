"""Runs seeds in worker processes, which may crash or hang, and sums up what came of them."""

import collections
import multiprocessing
import multiprocessing.connection
import os
import shutil
import time
import traceback
from dataclasses import dataclass

BLUNT = 0.1
"""A bound above this share of an output's norm would let much through."""
STARTUP_SECONDS = 120
PROGRAMS_PER_WORKER = 250
"""JAX keeps what it has compiled."""
_WITHOUT_YNNPACK = "--xla_cpu_experimental_ynn_fusion_type="
"""On some processors, its maximum passes over a NaN, and its transposed dots sum in bf16."""
CPU_FLAGS = (
    "--xla_backend_optimization_level=0 "
    f"--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters {_WITHOUT_YNNPACK}"
)
_UNTUNED = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
"""XLA's own GEMM doubles a sum of int8 unless it is tuned."""
_WITHOUT_FMAS = "--xla_cpu_max_isa=AVX"
"""On a GPU, XLA rounds the product in `exp(s * c - max(s * c))`. An FMA overflows it from 1e9."""


@dataclass(frozen=True)
class Outcome:
    seed: int
    failure: str | None = None
    kinds: frozenset = frozenset()
    remarks: frozenset = frozenset()
    outputs: int = 0
    blunt: int = 0


def attempt(seed, build_only=False, target="h100", **style):
    from .generator import generate
    from .oracle import NoYardstick, Trial, Violation, lowered

    kinds = frozenset()
    try:
        program = generate(seed, **style)
        if build_only:
            _, built = lowered(program, program.function(), "cuda", target)
            return Outcome(seed, None, frozenset(built))
        trial = Trial(program, target)
        kinds = frozenset(trial.kinds)
        errors = trial.judge()
    except NoYardstick:
        return Outcome(seed, remarks=frozenset({"were not judged, since XLA cannot run them"}))
    except Violation as violation:
        return Outcome(seed, f"wrong: {violation}", kinds)
    except Exception as error:
        return Outcome(seed, f"error: {error!r:.200}\n{traceback.format_exc(-6)}", kinds)
    blunt = sum(x.bound > BLUNT * x.size**0.5 for x in errors)
    return Outcome(seed, None, kinds, frozenset(map(str, trial.allowances)), len(errors), blunt)


def _configure():
    """Before JAX is imported. Workers share one card, and run a program too seldom to tune it."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    on_gpu = shutil.which("nvidia-smi")
    flags = _UNTUNED if on_gpu else f"{CPU_FLAGS} {_WITHOUT_FMAS}"
    os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"


def _serve(connection, task):
    _configure()
    connection.send(None)
    while True:
        connection.send(task(connection.recv()))


class _Worker:
    def __init__(self, task):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, task), daemon=True)
        self._process.start()
        theirs.close()
        self.seed, self.count = None, 0
        self.deadline = time.monotonic() + STARTUP_SECONDS

    def give(self, seed, limit):
        self.seed, self.count, self.deadline = seed, self.count + 1, time.monotonic() + limit
        self.connection.send(seed)

    def outcome(self):
        """None if it has only started."""
        if not self.connection.poll():
            failure = "hang: no result within the time limit"
        else:
            try:
                return self.connection.recv()
            except (EOFError, ConnectionError):
                self._process.join()
                failure = f"crash: the worker ended with status {self._process.exitcode}"
        if self.seed is None:
            raise RuntimeError(f"a worker did not start ({failure})")
        return Outcome(self.seed, failure)

    def stop(self):
        self._process.kill()
        self._process.join()
        self.connection.close()


def outcomes(seeds, workers, limit, task=attempt):
    """Yields them as they come. A failure may have spoiled a worker's GPU, so it gets a new one."""
    pending = collections.deque(seeds)
    pool = [_Worker(task) for _ in range(min(workers, len(pending)))]
    try:
        while pool:
            patience = max(min(x.deadline for x in pool) - time.monotonic(), 0)
            ready = multiprocessing.connection.wait([x.connection for x in pool], patience)
            now = time.monotonic()
            for worker in [x for x in pool if x.connection in ready or x.deadline <= now]:
                if outcome := worker.outcome():
                    yield outcome
                is_spoiled = outcome and outcome.failure and not outcome.failure.startswith("wrong")
                if pending and not is_spoiled and worker.count < PROGRAMS_PER_WORKER:
                    worker.give(pending.popleft(), limit)
                    continue
                worker.stop()
                pool.remove(worker)
                pool += [_Worker(task)] if pending else []
    finally:
        for worker in pool:
            worker.stop()


def summary(done):
    kinds = collections.Counter(kind for x in done for kind in x.kinds)
    remarks = collections.Counter(remark for x in done for remark in x.remarks)
    failed = sorted(x.seed for x in done if x.failure)
    return "\n".join(
        [
            f"{len(done)} programs, of which {sum(bool(x.kinds) for x in done)} fused something",
            *(f"  {count} {kind}" for kind, count in kinds.most_common()),
            *(f"{count} {remark}" for remark, count in remarks.most_common()),
            f"{sum(x.blunt for x in done)} of {sum(x.outputs for x in done)} outputs judged had "
            f"a bound above {BLUNT:.0%} of their norm",
            f"{len(failed)} failed: {' '.join(map(str, failed))}" if failed else "0 failed",
        ]
    )
