import contextlib
import threading
from concurrent.futures import Future

import pytest

from xla_ws.utils import progress


def shown(capsys, seconds):
    """What is written while one of two jobs takes so long, and then fails."""
    quick, slow = Future(), Future()
    quick.set_result(None)
    threading.Timer(seconds, slow.set_exception, [ValueError()]).start()
    progress.wait([quick, slow], "building")
    assert slow.done()
    return capsys.readouterr().err


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")


def test_quick_jobs_show_nothing(terminal, capsys):
    assert shown(capsys, 0) == ""


@pytest.mark.parametrize("is_nested", [False, True])
def test_slow_jobs_show_a_bar_unless_one_is_open(terminal, capsys, monkeypatch, is_nested):
    monkeypatch.setattr(progress, "PATIENCE", 0)
    with progress.bar(1) if is_nested else contextlib.nullcontext():
        assert ("building: 1 of 2" in shown(capsys, 0.5)) != is_nested


def test_nothing_is_written_to_a_file(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    monkeypatch.setattr(progress, "PATIENCE", 0)
    assert shown(capsys, 0.2) == ""
