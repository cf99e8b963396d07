"""Work on many files at once."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import psutil

from autoseg.errors import AutosegError, several
from autoseg.reports.progress import Progress

T = TypeVar("T")
R = TypeVar("R")

# Each worker holds a whole scan and its copies, which for a large CT is about this much.
_WORKER_BYTES = 3 * 2**30


def cores() -> int:
    """The cores that this process may use, which under a scheduler are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workers() -> int:
    return max(1, min(cores(), 16, psutil.virtual_memory().total // _WORKER_BYTES))


def attempt_each(title: str, work: Callable[[T], R], items: Sequence[T]) -> Iterator[R | AutosegError]:
    """Each item's result or error, in order.

    Threads are enough, since decompression and array arithmetic release the interpreter. Unlike processes
    they start at once, need no `__main__` guard in the user's script, and cannot die unnoticed.
    """

    def attempt(item: T) -> R | AutosegError:
        try:
            return work(item)
        except AutosegError as error:
            return error

    pool = ThreadPoolExecutor(workers())
    try:
        with Progress(title) as progress:
            for done, result in enumerate(pool.map(attempt, items), 1):
                progress.update(done / len(items), f"{done}/{len(items)}")
                yield result
    finally:
        pool.shutdown(cancel_futures=True)


def map_cases(title: str, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Every item's result, or one error that lists every item that failed."""
    results = list(attempt_each(title, work, items))
    if problems := [str(result) for result in results if isinstance(result, AutosegError)]:
        raise several(f"{len(problems)} of {len(items)} cases cannot be used:", problems)
    return [result for result in results if not isinstance(result, AutosegError)]
