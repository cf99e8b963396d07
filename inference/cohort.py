"""Masks for many scans. The next scan is read, and the last mask written, while the networks run."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.files import digest, file_digest
from autoseg.core.progress import Progress, say, warn
from autoseg.core.volume import Volume
from autoseg.datasets.scans import Scan, load_scan
from autoseg.inference.predictor import CERTAIN
from autoseg.inference.segmenting import Pipeline, Segmented
from autoseg.io import nifti
from autoseg.io.formats import DICOM_SUFFIXES, encode_mask, format_of, open_source, stem_of, suffix_of
from autoseg.plans.fingerprint import ScanTraits
from autoseg.plans.labels import Labels
from autoseg.reports.overlay import View, draw_overlay
from autoseg.reports.volumes import measure_mask
from autoseg.runtime.devices import memory_guard
from autoseg.storage.outputs import Output, Source, save_result
from autoseg.storage.predicted import remember

_OVERLAP_BYTES = 2**29  # a larger scan has the memory to itself


class _InTheWayError(AutosegError):
    """A scan's mask would replace a file that must stay."""


@dataclass(frozen=True)
class Cohort:
    pipeline: Pipeline
    overwrite: bool
    check_intensities: bool
    format: str | None
    probabilities: bool
    preview: bool
    was_trained_on: Callable[[Scan, Volume], bool]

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
                    results[scan] = self._fail(scan, paths[scan], error)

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
                        traits = self.pipeline.screen(volume, refuse=self.check_intensities)
                        predictions = self.pipeline.start(volume, progress.part(number, len(scans), scan.name))
                        for search in filter(None, (prediction.search for prediction in predictions)):
                            say(f"{scan.name}: {search}")
                        volume = volume if self.preview else replace(volume, data=np.empty(0))
                        spacing = volume.grid.spacing
                        segmented = self.pipeline.finish(predictions, spacing, probabilities=self.probabilities)
                    finish_writing()
                    writing[scan] = pool.submit(self._write, scan, output, segmented, volume, traits)
                    del predictions, segmented
                    if not overlaps:
                        finish_writing()
                except AutosegError as error:
                    results[scan] = self._fail(scan, paths[scan], error)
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
        output = self._output(scan, path)
        if not (self.overwrite or self._is_due(scan, output)):
            return output, None
        with _guard(scan.path):
            volume = load_scan(scan, model.preparation.channel_names)
            if output.source and self.was_trained_on(scan, volume):
                output = replace(output, source=output.source.replace(trained_on=True))
        return output, volume

    def _output(self, scan: Scan, path: Path) -> Output:
        maker, files = self.pipeline.maker, list(map(file_digest, scan.files))
        source = _source(scan, files, maker, self.pipeline.model.learnt)
        return Output(path, f"{digest(maker, files)} {self.format}", source)

    def _is_due(self, scan: Scan, output: Output) -> bool:
        state, earlier = output.state(), output.made_from()
        obstacle = None
        if state == "foreign":
            obstacle = "exists and autoseg did not make it"
        elif state == "corrected" and not output.is_of_same_scan():
            obstacle = f"is a mask that you have corrected, and is not known to be of {scan.path} as that is now"
        elif state == "outdated" and earlier and earlier.place != _place(scan) and not output.is_of_same_scan():
            obstacle = f"is the mask of another scan than {scan.path}"
        elif state == "outdated" and (lost := output.lost_labels()):
            obstacle = f"holds labels that this model does not have ({first_few(lost)})"
        if obstacle:
            raise _InTheWayError(
                f"{output.path} {obstacle}. Choose another -o, or use --overwrite, which moves it into replaced/."
            )
        if state in ("current", "corrected"):
            output.note_source()
        if state == "corrected":
            warn(f"{output.path} has been changed since autoseg made it, so it is left as it is.")
            return False
        return any(file.state() in ("absent", "outdated") for file in (output, *self._extras(output).values()))

    def _fail(self, scan: Scan, path: Path, error: AutosegError) -> str:
        """Moves away the mask of what the scan was before, and returns the error as text, which holds no arrays."""
        if not isinstance(error, _InTheWayError) and Output(path, "").state() == "outdated":
            output = Output(path, "unreadable")
            with suppress(AutosegError):
                output = self._output(scan, path)
            earlier = output.made_from()
            if not output.is_of_same_scan() and (not earlier or earlier.place == _place(scan)):
                output.set_aside(f"is not of {scan.path} as that is now")
                for extra in self._extras(output, every=True).values():
                    extra.discard("outdated")
        return str(error)

    def _write(self, case: Scan, output: Output, segmented: Segmented, scan: Volume, traits: ScanTraits) -> None:
        labels, mask, extras = self.pipeline.model.learnt, segmented.mask, self._extras(output)
        with _guard(scan.path):
            if self.format in DICOM_SUFFIXES:
                from autoseg.io.dicom import writing

                content = writing.encode(mask, scan, labels, contours=self.format == "rtstruct")
            else:
                content = encode_mask(mask, scan, suffix_of(output.path))
            measures = measure_mask(case.name, mask, scan, labels, segmented.confidence)
            warning = self.pipeline.warning(traits, measures.amounts)
            if self.pipeline.space:
                remember(self.pipeline.space, mask)
            output.write(content, measures.replace(warning=warning, series=case.origin))
            for extra in self._extras(output, every=True).values():
                extra.discard("outdated")
            if segmented.probabilities is not None:
                content = nifti.encode(segmented.probabilities, scan, ".nii.gz", 1 / CERTAIN)
                save_result(extras["probabilities"].path, content, extras["probabilities"].origin)
            if self.preview:
                names = {value: labels.called(value) for value in labels.values}
                content = draw_overlay(View.of(scan, mask), labels.values, title=case.name, names=names)
                save_result(extras["previews"].path, content, extras["previews"].origin)


def write_scored_mask(path: Path, mask: np.ndarray, on: Volume, scan: Scan, labels: Labels, maker: str) -> None:
    """Writes a validation or test mask with a receipt like `predict`'s, so that it is known wherever it is copied."""
    source = _source(scan, list(map(file_digest, scan.files)), maker, labels)
    content = encode_mask(mask, on, path.name.removeprefix(scan.name))
    Output(path, "", source).write(content, measure_mask(scan.name, mask, on, labels, None))


def _source(scan: Scan, file_digests: list[str], maker: str, labels: Labels) -> Source:
    return Source(scan=digest(file_digests), place=_place(scan), model=maker, labels=labels.targets)


def _place(scan: Scan) -> str:
    return digest(ascii(scan.path.resolve()))


def _guard(path: Path) -> AbstractContextManager[None]:
    return memory_guard(f"Crop {path}, or predict it on a larger machine.")
