"""A workspace's drafts: predictions for the user to correct, and the records that tell whether they have."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.files import atomic, file_digest, read_json, unused_path, write_json
from autoseg.core.record import Record
from autoseg.core.volume import Volume
from autoseg.datasets.names import values_of
from autoseg.datasets.references import read_reference
from autoseg.datasets.scans import by_name
from autoseg.io.editors import encode_segmentation
from autoseg.io.formats import SEGMENTS_SUFFIX, list_images
from autoseg.io.marks import mark_for, mask_digest
from autoseg.io.segments import read_segments
from autoseg.plans.labels import Labels
from autoseg.plans.provenance import ScanIdentity
from autoseg.storage.predicted import remember, remembered
from autoseg.storage.workspace import Workspace


class Draft(Record):
    """What a draft was made from, and what it is ranked by."""

    format_version: Literal[1] = 1
    case: str
    source: str | None  # what -i named, if the scan is not the dataset's
    scan: str  # a digest of its files
    model: str
    labels: Labels
    uncertainty: float
    thumbnail: tuple[float, ...]
    warning: str
    identity: ScanIdentity | None = None
    mask: str = ""  # digests of the voxels and of the file, as they were written
    file: str = ""


class Drafts:
    """An editor may save a draft in any format. Each image in drafts/ that has a case's name counts as its draft."""

    def __init__(self, space: Workspace) -> None:
        self._space = space
        self.files = by_name(list_images(space.drafts)) if space.drafts.is_dir() else {}
        records = (read_json(path, Draft) for path in sorted(space.draft_records.glob("[!.]*.json")))
        self.records = {draft.case: draft for draft in records}

    def path(self, case: str) -> Path:
        return self._space.drafts / f"{case}{SEGMENTS_SUFFIX}"

    def saved(self, case: str) -> list[Path]:
        """Returns the case's files that are not byte for byte what autoseg wrote."""
        draft = self.records.get(case)
        return [path for path in self.files.get(case, ()) if not draft or file_digest(path) != draft.file]

    def corrected(self, case: str, scan: Volume) -> list[Path]:
        """Returns the case's files whose labels are no prediction's. One that cannot be read may hold corrections."""
        return [path for path in self.saved(case) if not self._is_untouched(path, self.records.get(case), scan)]

    @cached_property
    def _predicted(self) -> set[str]:
        return set(remembered(self._space))

    def _is_untouched(self, path: Path, draft: Draft | None, scan: Volume) -> bool:
        try:
            if not draft or stray_segments(path, scan, draft.labels):
                return False
            found = mask_digest(read_reference([path], scan, draft.labels).mask)
        except AutosegError:
            return False
        return found == draft.mask or found in self._predicted  # an editor may have held an earlier draft open

    def write(self, draft: Draft, mask: np.ndarray, scan: Volume) -> None:
        """Writes a draft in place of the case's untouched ones, unless the user has corrected one by now."""
        case, path, found = draft.case, self.path(draft.case), mask_digest(mask)
        remember(self._space, mask)
        with atomic(path) as partial:
            partial.write_bytes(encode_segmentation(mask, scan, draft.labels, mark_for(found)))
            self.files[case] = [file for file in {path, *self.files.get(case, ())} if file.exists()]
            if corrected := self.corrected(case, scan):
                raise AutosegError(f"{corrected[0]} was corrected meanwhile, and is left as it is.")
            self.clear(case, "replaced")
            self.records[case] = draft.replace(mask=found, file=file_digest(partial))
            write_json(self._space.draft_records / f"{case}.json", self.records[case])
        self.files[case] = [path]

    def clear(self, case: str, folder: Literal["accepted", "replaced"]) -> None:
        """Removes the case's draft. Whatever the user has saved moves into that folder."""
        saved = self.saved(case)
        for path in self.files.pop(case, ()):
            if path in saved:
                path.rename(unused_path(self._space.drafts / folder, path.name))
            else:
                path.unlink()


def stray_segments(path: Path, scan: Volume, labels: Labels) -> Sequence[str]:
    """Returns the names of the segments that hold voxels and are no label, which reading the file would drop."""
    segments = read_segments(path) or []
    values = values_of([segment.name for segment in segments], labels, [segment.number for segment in segments])
    return [
        segment.name for segment, value in zip(segments, values, strict=True) if not value and segment.draw(scan).any()
    ]
