"""Crops loaded ahead of the steps: in a thread beside a CPU's, and in worker processes to keep a GPU fed."""

import itertools
import logging
import multiprocessing
import os
import shutil
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from autoseg.core.errors import AutosegError
from autoseg.core.parallel import cores
from autoseg.trainers.sampling import Crops, Sampler
from autoseg.trainers.tensors import tensors_of, with_each_tensor

_MOST_WORKERS = 8
_SHARED_MEMORY = "/dev/shm"
_BATCHES_PER_WORKER = 8  # in shared memory: a few are on their way, and a turned patch needs a larger block


def load_ahead(sampler: Sampler, first_step: int, device: str) -> Generator[Crops]:
    """Yields the crops of each step from that one on. They are the same whatever loads them."""
    spare = cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
    threads = 1 if device == "cpu" else max(1, min(spare, _MOST_WORKERS))
    load: Callable[[int], Crops] = partial(_load, sampler)
    with ExitStack() as stack:
        if device == "cuda":
            if processes := _processes_for(load(first_step), threads):
                stream = stack.enter_context(in_processes(sampler, first_step, processes))
                load, threads = lambda step: next(stream), 1
            load = partial(_pinned, load, torch.cuda.current_device())
        pool, steps = stack.enter_context(ThreadPoolExecutor(threads)), itertools.count(first_step)
        pending = deque(pool.submit(load, next(steps)) for _ in range(threads))
        for step in steps:
            crops = pending.popleft().result()
            pending.append(pool.submit(load, step))
            yield crops


def _died(cause: str) -> AutosegError:
    return AutosegError(f"The worker that loads patches died of {cause}. The same command resumes.")


def _load(sampler: Sampler, step: int) -> Crops:
    try:
        return sampler.crops(step)
    except (AutosegError, MemoryError):
        raise
    except Exception as error:
        raise _died(repr(error)) from error


def _pinned(load: Callable[[int], Crops], gpu: int, step: int) -> Crops:
    crops = load(step)
    with torch.cuda.device(gpu):  # pinned memory is copied while the GPU works
        return with_each_tensor(crops, Tensor.pin_memory)


def _processes_for(crops: Crops, wanted: int) -> int:
    """Returns how many processes can serve. A container may have too little shared memory for any.

    Only forked ones do: any other kind imports the user's script again, which would then need a `__main__` guard.
    """
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method != "fork" or not os.path.isdir(_SHARED_MEMORY):
        return 0
    room = shutil.disk_usage(_SHARED_MEMORY).free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return wanted if room >= wanted * _BATCHES_PER_WORKER * sum(t.nbytes for t in tensors_of(crops).values()) else 0


@dataclass
class _Loader:
    """The data loader that batchgenerators runs in each process. They take the steps in turn."""

    sampler: Sampler
    step: int
    processes: int

    def set_thread_id(self, number: int) -> None:
        self.step += number
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        for stop in (signal.SIGINT, signal.SIGTERM):  # the main process finishes its step, and then ends this one
            signal.signal(stop, signal.SIG_IGN)
        threading.Thread(target=_end_with_parent, daemon=True).start()

    def __next__(self) -> Crops | AutosegError:
        """Returns an error as an item, since the library would print it and report only that a worker has ended."""
        step, self.step = self.step, self.step + self.processes
        try:
            crops = self.sampler.crops(step)
            for tensor in tensors_of(crops).values():
                tensor.share_memory_()
        except Exception as error:
            return AutosegError(str(error)) if isinstance(error, AutosegError) else _died(repr(error))
        return crops


def _end_with_parent() -> None:
    """Ends this worker if the training is killed, so that it does not keep the fold's lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@contextmanager
def in_processes(sampler: Sampler, first_step: int, processes: int) -> Iterator[Iterator[Crops]]:
    """Gives the crops of each step from that one on, loaded by so many processes."""
    from batchgenerators.dataloading import multi_threaded_augmenter as library

    # It logs through the root logger, which that would give a handler, and every later note would be printed twice.
    library.logging = logging.getLogger(library.__name__)
    augmenter = library.MultiThreadedAugmenter(_Loader(sampler, first_step, processes), None, processes, 1)
    usual_hook = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        """The library's collecting thread fails when a worker is killed, which `stream` must learn of and report."""
        if failure.thread is augmenter.pin_memory_thread:
            augmenter.abort_event.set()
        else:
            usual_hook(failure)

    def stream() -> Iterator[Crops]:
        try:
            for item in augmenter:
                if isinstance(item, AutosegError):
                    raise item
                yield item
        except RuntimeError as error:
            codes = [worker.exitcode for worker in workers if worker.exitcode]
            killed = -signal.SIGKILL in codes
            raise _died("SIGKILL, as when memory runs out" if killed else f"exit status {codes}") from error

    workers = []
    threading.excepthook = hook
    try:
        augmenter.restart()
        workers += augmenter._processes
        yield stream()
    finally:
        augmenter._finish(timeout=2)
        for worker in workers:
            worker.kill()
            worker.join()
        threading.excepthook = usual_hook
