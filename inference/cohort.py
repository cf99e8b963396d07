"""Masks for many scans. The next scan is read, and the last mask written, while the networks run."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from autoseg.datasets.scans import Scan, load_scan
from autoseg.errors import AutosegError
from autoseg.images.formats import DICOM_SUFFIXES, encode_mask, format_of, open_source, suffix_of
from autoseg.images.volume import Volume
from autoseg.inference.outputs import Output
from autoseg.inference.postprocessing import postprocess
from autoseg.inference.predictor import Prediction, Predictor, mask_of
from autoseg.inference.stage import OnProgress
from autoseg.networks.devices import memory_guard
from autoseg.plans.model import Segmenter
from autoseg.plans.selection import Pruning
from autoseg.reports.progress import Progress, say
from autoseg.storage.files import digest, file_digest

_OVERLAP_BYTES = 2**29  # a larger scan has the memory to itself


@dataclass(frozen=True)
class Cohort:
    """The predictors are averaged. `maker` is a digest of all but the scan that decides a mask."""

    predictors: Sequence[Predictor]
    postprocessing: Sequence[Pruning]
    maker: str
    overwrite: bool
    check_intensities: bool
    format: str | None = None

    def predict(self, paths: dict[Scan, Path]) -> dict[Scan, bool | str]:
        """For each scan, whether its mask was made rather than kept, or why there is none."""
        scans = list(paths)
        results: dict[Scan, bool | str] = {}
        reading: dict[Scan, Future[tuple[Output, Volume | None]]] = {}
        writing: dict[Scan, Future[None]] = {}

        def finish_writing() -> None:
            for scan in list(writing):
                try:
                    writing.pop(scan).result()
                except AutosegError as error:
                    results[scan] = str(error)  # its traceback would hold on to the arrays

        with Progress("Predicting") as progress, ThreadPoolExecutor(2) as pool:
            for number, scan in enumerate(scans):
                try:
                    output, volume = reading.pop(scan).result() if scan in reading else self._read(scan, paths[scan])
                    results[scan] = volume is not None
                    if volume is None:
                        continue
                    overlaps = volume.data.nbytes < _OVERLAP_BYTES
                    for following in scans[number + 1 : number + 1 + overlaps]:
                        reading[following] = pool.submit(self._read, following, paths[following])
                    predictions = self._start(scan, volume, progress.part(number, len(scans), scan.name))
                    volume = replace(volume, data=np.empty(0))  # from here only its header is needed
                    with _guard(volume.path):
                        mask = mask_of(predictions)
                    finish_writing()
                    writing[scan] = pool.submit(self._write, output, mask, volume)
                    del predictions, mask
                    if not overlaps:
                        finish_writing()
                except AutosegError as error:
                    results[scan] = str(error)  # its traceback would hold on to the arrays
            finish_writing()
        return results

    @property
    def _model(self) -> Segmenter:
        return self.predictors[0].stage.model

    def _read(self, scan: Scan, path: Path) -> tuple[Output, Volume | None]:
        """No volume if no mask is due."""
        for source in scan.sources:  # from the header, before a file that may be huge is read for its digest
            if format_of(source) != "pictures":
                self._model.admit(open_source(source).grid, scan.path)
        output = Output(path, digest(self.maker, [file_digest(file) for file in scan.files]))
        if not (self.overwrite or _is_due(output)):
            return output, None
        with _guard(scan.path):
            volume = load_scan(scan, self._model.preparation.channel_names)
        if self.check_intensities:
            self.predictors[0].check_intensities(volume)
        return output, volume

    def _start(self, scan: Scan, volume: Volume, on_progress: OnProgress) -> list[Prediction]:
        with _guard(volume.path):
            # They advance together, so the first tells the progress of all.
            predictions = [each(volume, None if n else on_progress) for n, each in enumerate(self.predictors)]
        for search in filter(None, (prediction.search for prediction in predictions)):
            where = "the candidate region" if search.found else "the coarse stage found nothing, so the whole body"
            say(f"{scan.name}: {where} took {search.tiles:,} of a full sweep's {search.sweep_tiles:,} tiles.")
        return predictions

    def _write(self, output: Output, mask: np.ndarray, scan: Volume) -> None:
        with _guard(scan.path):
            mask, suffix = postprocess(mask, scan.grid.spacing, self.postprocessing), suffix_of(output.path)
            if self.format in DICOM_SUFFIXES:
                from autoseg.dicom import writing

                content = writing.encode(mask, scan, self._model.learnt, contours=self.format == "rtstruct")
            else:
                content = encode_mask(mask, scan, suffix)
        if moved := output.write(content):
            say(f"{output.path} was yours: it is kept as {moved}.")


def _guard(path: Path) -> AbstractContextManager[None]:
    return memory_guard(f"Crop {path}, or predict it on a larger machine.")


def _is_due(output: Output) -> bool:
    state = output.state()
    if state == "foreign":
        raise AutosegError(
            f"{output.path} exists and autoseg did not make it. Choose another -o, or use --overwrite, "
            "which moves it into replaced/."
        )
    if state == "corrected":
        say(f"{output.path} has been changed since autoseg made it, so it is left as it is.")
    return state in ("absent", "outdated")
