"""Notes and progress. They go to the logger `autoseg`, which the commands print on stderr."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Self

from rich import progress as bars
from rich.console import Console

from autoseg.core.units import format_duration

# Markup is off, so that a case called `[red]` is printed as it is.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_logger = logging.getLogger("autoseg")


def say(message: str) -> None:
    """Logs what is being done, or what to do next."""
    _logger.info(message)


def warn(message: str) -> None:
    """Logs what the user must know to trust the result, such as a file that was left out. --quiet keeps these."""
    _logger.warning(message)


class _ConsoleHandler(logging.Handler):
    """Prints through the progress bars' console, so that a note does not tear a bar."""

    def emit(self, record: logging.LogRecord) -> None:
        _console.print(record.getMessage())


@contextmanager
def _at_level(level: int) -> Iterator[None]:
    before = _logger.level
    _logger.setLevel(level)
    try:
        yield
    finally:
        _logger.setLevel(before)


@contextmanager
def printing_notes(*, quiet: bool) -> Iterator[None]:
    """Prints the notes on stderr while a command runs."""
    _logger.addHandler(handler := _ConsoleHandler())
    try:
        with _at_level(logging.WARNING if quiet else logging.INFO):
            yield
    finally:
        _logger.removeHandler(handler)


def without_notes() -> AbstractContextManager[None]:
    """Silences work that is not on the user's data."""
    return _at_level(logging.ERROR)


class Progress:
    """Shows the share of a job that is done, and the time left at the pace so far."""

    def __init__(self, title: str, done: float = 0.0, *, silent: bool = False) -> None:
        self._title = title
        self._first = done
        self._started = self._printed = time.monotonic()
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=20),
            bars.TextColumn("{task.fields[status]}", markup=False),
            console=_console,
            transient=True,
            refresh_per_second=2,
            disable=silent or _logger.level > logging.INFO or not _console.is_terminal,
        )
        self._task = self._bar.add_task(title, total=1.0, status="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, done: float, detail: str = "") -> None:
        now = time.monotonic()
        done = min(done, 1.0)
        spent = now - self._started
        left = f"{format_duration(spent * (1 - done) / (done - self._first))} left, " if done > self._first else ""
        status = f"{done:.0%}, {left}{detail}"
        if _console.is_terminal:
            self._bar.update(self._task, completed=done, status=status)
        elif now - self._printed >= min(max(5, spent / 5), 60):
            self._printed = now
            say(f"{self._title}: {status}")

    def part(self, number: int, count: int, detail: str) -> Callable[[float], None]:
        """Reports the progress within one of `count` equal parts."""
        return lambda done: self.update((number + done) / count, detail)
