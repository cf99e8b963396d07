"""What lets a training be stopped at any moment."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

CHECKPOINT_SECONDS = (5, 50)


def next_save_after(cost: float) -> float:
    """Returns the seconds until the next checkpoint. Within its limits, saving takes a hundredth of the time."""
    return min(max(100 * cost, CHECKPOINT_SECONDS[0]), CHECKPOINT_SECONDS[1])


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
