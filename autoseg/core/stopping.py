"""What lets a training be stopped at any moment."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

CHECKPOINT_SECONDS = (5, 50)


def next_save_after(cost: float, run_seconds: float = 0.0) -> float:
    """Returns the seconds until the next checkpoint, given how long one takes and how long the whole run does.

    Within its limits, saving takes a hundredth of the time. A long run saves 50 times, to spare the disk.
    """
    return max(min(max(100 * cost, CHECKPOINT_SECONDS[0]), CHECKPOINT_SECONDS[1]), run_seconds / 50)


@contextmanager
def deferred_stop() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM set an event, so that the step can finish and be saved."""
    stop = threading.Event()
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda *_: stop.set()) for number in signals}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
