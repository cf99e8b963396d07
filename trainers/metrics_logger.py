"""A run's learning curves, for the report and for TensorBoard."""

import time
import uuid
from collections import defaultdict
from contextlib import suppress
from statistics import fmean
from typing import Any

from autoseg.core.errors import unwritable
from autoseg.core.files import write_json
from autoseg.plans.model import Curves
from autoseg.storage.workspace import Run

_POINTS = 250  # over a whole run. Each is the mean since the one before.


class MetricsLogger:
    def __init__(self, run: Run, step: int) -> None:
        """Goes on from that step, and forgets what a stopped run had noted after it."""
        self._run, self._start, self._points = run, step, dict[str, int]()
        self._series = {name: [p for p in points if p[0] <= step] for name, points in run.curves().series.items()}
        self._pending = defaultdict[str, list[float]](list)
        self._events: list[tuple[float, str, int, float]] = []
        self._writer: Any = None
        self._file = run.folder / "tensorboard" / f"events.out.tfevents.{time.time_ns()}.{uuid.uuid4().hex[:6]}"

    def note(self, step: int, done: float, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._pending[name].append(value)
            if (point := int(done * _POINTS)) > self._points.get(name, -1):
                self._points[name] = point
                self._series.setdefault(name, []).append((step, mean := float(f"{fmean(self._pending.pop(name)):.5g}")))
                self._events.append((time.time(), name, step, mean))

    def save(self) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import RecordWriter

        write_json(self._run.curves_file, Curves(series=self._series))
        events = [
            Event(wall_time=moment, step=step, summary={"value": [{"tag": name, "simple_value": value}]})
            for moment, name, step, value in self._events
        ]
        try:
            if self._writer is None:
                self._file.parent.mkdir(exist_ok=True)
                self._writer = RecordWriter(str(self._file.absolute()))
                # A start tells TensorBoard to forget the later steps too.
                start = Event(step=self._start + 1, session_log=SessionLog(status=SessionLog.START))
                events = [Event(file_version="brain.Event:2"), start, *events]
            for event in events:
                self._writer.write(event.SerializeToString())
            self._writer.flush()
        except OSError as error:
            raise unwritable(self._file, error) from error
        self._events.clear()

    def close(self) -> None:
        if self._writer is not None:
            with suppress(OSError):
                self._writer.close()
