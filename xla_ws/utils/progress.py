"""A progress bar on standard error. It shows only on a terminal, and goes when it is done."""

import contextlib
from collections.abc import Collection, Iterator
from concurrent import futures
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

PATIENCE = 3.0
"""The seconds for which `wait` shows nothing."""

_open_bars: list[Progress] = []


@dataclass(frozen=True)
class Bar:
    _progress: Progress
    _task: TaskID

    def describe(self, text: str, completed: float | None = None) -> None:
        self._progress.update(self._task, description=text, completed=completed)

    def advance(self, steps: float) -> None:
        self._progress.advance(self._task, steps)


@contextlib.contextmanager
def bar(total: int) -> Iterator[Bar]:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as progress:
        _open_bars.append(progress)
        try:
            yield Bar(progress, progress.add_task("", total=total))
        finally:
            _open_bars.remove(progress)


def wait(jobs: Collection[futures.Future[Any]], text: str) -> None:
    """Waits for the jobs, under a bar if they are slow and no other bar has the terminal's line."""
    done, pending = futures.wait(jobs, PATIENCE)
    if not pending or _open_bars:
        futures.wait(pending)
        return
    with bar(len(jobs)) as shown:
        finishing = futures.as_completed(pending)
        for count in range(len(done), len(jobs)):
            shown.describe(f"{text}: {count} of {len(jobs)}", count)
            next(finishing)
