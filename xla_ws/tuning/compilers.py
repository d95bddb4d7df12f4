"""Compiles kernels in other processes, since Triton's front end holds the GIL.

`multiprocessing` would run the user's script again in each, or fork a process that holds a GPU.
"""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor

from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.errors import BuildError
from xla_ws.launch import build
from xla_ws.launch.choice import Choice
from xla_ws.launch.cuda.compiler import Binary

type Compiled = tuple[BlockLevelParameters, Binary]

_MAX_PROCESSES = 32


class Compilers:
    """One core is left free for the thread that times."""

    def __init__(self) -> None:
        count = min(max(len(os.sched_getaffinity(0)) - 1, 1), _MAX_PROCESSES)
        self._threads = ThreadPoolExecutor(count, "xla_ws")
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._all: list[subprocess.Popen[bytes]] = []

    def submit(self, choice: Choice) -> Future[Compiled]:
        job = pickle.dumps((choice.launched.spec, choice.parameters, choice.card))
        return self._threads.submit(self._compile, job)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._all:
            process.kill()
        self._threads.shutdown()
        for process in self._all:
            with contextlib.suppress(OSError), process:
                process.kill()

    def _compile(self, job: bytes) -> Compiled:
        try:
            process = self._idle.get_nowait()
        except queue.Empty:
            self._all.append(process := _start())
        assert process.stdin and process.stdout
        try:
            process.stdin.write(job)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise BuildError("the compiler's process died") from None
        self._idle.put(process)
        if isinstance(answer, str):
            raise BuildError(answer)
        return answer


def _start() -> subprocess.Popen[bytes]:
    """In a session of its own, where Ctrl-C does not reach it. It ends when its input does."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as compilers; compilers._serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    )


def _serve() -> None:
    os.nice(10)  # XLA's autotuning and the races must not wait for a core.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        job = pickle.load(sys.stdin.buffer)
        try:
            bound, binary = build.compiled(*job)
            pickle.dump((bound.parameters, binary), answers)
        except Exception as error:
            pickle.dump(f"{type(error).__name__}: {error}", answers)
        answers.flush()
