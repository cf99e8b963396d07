"""Work on many files at once."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import psutil

from autoseg.core.errors import AutosegError, several
from autoseg.core.progress import Progress

T = TypeVar("T")
R = TypeVar("R")

# Each worker holds a whole scan and its copies, which for a large CT is about this much.
_WORKER_BYTES = 3 * 2**30
_CGROUPS = Path("/sys/fs/cgroup")


def _limits(name: str) -> list[list[int]]:
    """Returns the numbers in that file of each cgroup above this process: how containers and SLURM confine it."""
    limits = []
    with contextlib.suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip().lstrip("/"))
        files = (_CGROUPS / folder / name for folder in (group, *group.parents))
        limits = [file.read_text().split() for file in files if file.exists()]
    return [list(map(int, words)) for words in limits if "max" not in words]


def cores() -> int:
    """Returns the cores that this process may use, which may be fewer than the machine's."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([count, *(math.ceil(quota / period) for quota, period in _limits("cpu.max"))])


def memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *(size for (size,) in _limits("memory.max"))])


def workers() -> int:
    return max(1, min(cores(), 16, memory_bytes() // _WORKER_BYTES))


def attempt_each(title: str, work: Callable[[T], R], items: Sequence[T]) -> Iterator[R | AutosegError]:
    """Yields each item's result or error, in order.

    Threads are enough, since decompression and array arithmetic release the interpreter. Unlike processes
    they start at once, need no `__main__` guard in the user's script, and cannot die unnoticed.
    """

    def attempt(item: T) -> R | AutosegError:
        try:
            return work(item)
        except AutosegError as error:
            return error
        except MemoryError:
            return AutosegError(
                f"{getattr(item, 'name', item)} does not fit in memory. Crop it, or use a larger machine."
            )

    pool = ThreadPoolExecutor(workers())
    try:
        with Progress(title) as progress:
            for done, result in enumerate(pool.map(attempt, items), 1):
                progress.update(done / len(items), f"{done}/{len(items)}")
                yield result
    finally:
        pool.shutdown(cancel_futures=True)


def sort_out(title: str, work: Callable[[T], R], items: Sequence[T]) -> tuple[dict[T, R], dict[T, str]]:
    """Returns the results of the items that succeed, and why each other one failed."""
    results = dict(zip(items, attempt_each(title, work, items), strict=True))
    return (
        {item: result for item, result in results.items() if not isinstance(result, AutosegError)},
        {item: str(result) for item, result in results.items() if isinstance(result, AutosegError)},
    )


def map_cases(title: str, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Returns every item's result, or raises one error that lists every item that failed."""
    results = list(attempt_each(title, work, items))
    if problems := [str(result) for result in results if isinstance(result, AutosegError)]:
        raise several(f"{len(problems)} of {len(items)} cases cannot be used:", problems)
    return [result for result in results if not isinstance(result, AutosegError)]
