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
_CGROUPS, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _limits(*names: str) -> list[list[int]]:
    """Returns the numbers in those files of each cgroup above this process: how containers and SLURM confine it.

    Version 2 has one tree of groups. Version 1 has one for each controller, in a folder of that name.
    """
    limits = []
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for group in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents):
                files = [_CGROUPS / controllers / group / name for name in names]
                if all(map(os.path.exists, files)):
                    limits.append([word for file in files for word in file.read_text().split()])
    return [list(map(int, words)) for words in limits if not {"max", "-1"} & set(words)]


def cores() -> int:
    """Returns the cores that this process may use, which may be fewer than the machine's."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _limits("cpu.max") + _limits("cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([count, *(math.ceil(quota / period) for quota, period in quotas)])


def memory_bytes() -> int:
    limits = _limits("memory.max") + _limits("memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(size for (size,) in limits)])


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
