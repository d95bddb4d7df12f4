"""A progress bar on standard error. It shows only on a terminal, and goes when it is done."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn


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
        yield Bar(progress, progress.add_task("", total=total))
