"""Masks for many scans. The next scan is read, and the last mask written, while the networks run."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.files import digest, file_digest
from autoseg.core.progress import Progress, say, warn
from autoseg.core.volume import Volume
from autoseg.datasets.scans import Scan, load_scan
from autoseg.inference.predictor import CERTAIN
from autoseg.inference.segmenting import Pipeline, Segmented
from autoseg.io import nifti
from autoseg.io.formats import DICOM_SUFFIXES, encode_mask, format_of, open_source, stem_of, suffix_of
from autoseg.reports.overlay import View, draw_overlay
from autoseg.reports.volumes import measure_mask
from autoseg.runtime.devices import memory_guard
from autoseg.storage.outputs import Output, save_result

_OVERLAP_BYTES = 2**29  # a larger scan has the memory to itself


@dataclass(frozen=True)
class Cohort:
    pipeline: Pipeline
    overwrite: bool
    check_intensities: bool
    format: str | None
    probabilities: bool
    preview: bool

    def predict(self, paths: dict[Scan, Path]) -> dict[Scan, bool | str]:
        """Returns for each scan whether its mask was made rather than kept, or why there is none."""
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
                    if overlaps and number + 1 < len(scans):
                        following = scans[number + 1]
                        reading[following] = pool.submit(self._read, following, paths[following])
                    with _guard(volume.path):
                        predictions = self.pipeline.start(volume, progress.part(number, len(scans), scan.name))
                        for search in filter(None, (prediction.search for prediction in predictions)):
                            say(f"{scan.name}: {search}")
                        volume = volume if self.preview else replace(volume, data=np.empty(0))
                        spacing = volume.grid.spacing
                        segmented = self.pipeline.finish(predictions, spacing, probabilities=self.probabilities)
                    finish_writing()
                    writing[scan] = pool.submit(self._write, scan.name, output, segmented, volume)
                    del predictions, segmented
                    if not overlaps:
                        finish_writing()
                except AutosegError as error:
                    results[scan] = str(error)  # its traceback would hold on to the arrays
            finish_writing()
        return results

    def _extras(self, mask: Output, *, every: bool = False) -> dict[str, Output]:
        """Returns the files that go with a mask. In folders of their own, nothing takes them for masks."""
        kinds = ("probabilities", ".nii.gz", self.probabilities), ("previews", ".png", self.preview)
        folder, stem, origin = mask.path.parent, stem_of(mask.path), mask.origin.split()[0]  # of any format
        return {name: Output(folder / name / f"{stem}{suffix}", origin) for name, suffix, on in kinds if on or every}

    def _read(self, scan: Scan, path: Path) -> tuple[Output, Volume | None]:
        """Returns the output, and the scan's volume if a mask is due."""
        model = self.pipeline.model
        for source in scan.sources:  # from the header, before a file that may be huge is read for its digest
            if format_of(source) != "pictures":
                model.admit(open_source(source).grid, scan.path)
        output = Output(path, f"{digest(self.pipeline.maker, list(map(file_digest, scan.files)))} {self.format}")
        if not (self.overwrite or self._is_due(output)):
            return output, None
        with _guard(scan.path):
            volume = load_scan(scan, model.preparation.channel_names)
        if self.check_intensities:
            self.pipeline.predictors[0].check_intensities(volume)
        return output, volume

    def _is_due(self, output: Output) -> bool:
        state = output.state()
        if state == "foreign":
            raise AutosegError(
                f"{output.path} exists and autoseg did not make it. Choose another -o, or use --overwrite, "
                "which moves it into replaced/."
            )
        if state == "corrected":
            warn(f"{output.path} has been changed since autoseg made it, so it is left as it is.")
            return False
        outputs = (output, *self._extras(output).values())
        return any(file.state() in ("absent", "outdated") for file in outputs)

    def _write(self, case: str, output: Output, segmented: Segmented, scan: Volume) -> None:
        labels, mask, extras = self.pipeline.model.learnt, segmented.mask, self._extras(output)
        with _guard(scan.path):
            if self.format in DICOM_SUFFIXES:
                from autoseg.io.dicom import writing

                content = writing.encode(mask, scan, labels, contours=self.format == "rtstruct")
            else:
                content = encode_mask(mask, scan, suffix_of(output.path))
            output.write(content, measure_mask(case, mask, scan, labels, segmented.confidence))
            for extra in self._extras(output, every=True).values():
                extra.discard("outdated")
            if segmented.probabilities is not None:
                content = nifti.encode(segmented.probabilities, scan, ".nii.gz", 1 / CERTAIN)
                save_result(extras["probabilities"].path, content, extras["probabilities"].origin)
            if self.preview:
                content = draw_overlay(View.of(scan, mask), labels.values)
                save_result(extras["previews"].path, content, extras["previews"].origin)


def _guard(path: Path) -> AbstractContextManager[None]:
    return memory_guard(f"Crop {path}, or predict it on a larger machine.")
