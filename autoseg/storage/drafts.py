"""A workspace's drafts: predictions for the user to correct, and the records that tell whether they have."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field

from autoseg.core.errors import AutosegError
from autoseg.core.files import atomic, file_digest, read_json, unused_path, write_json
from autoseg.core.record import Record
from autoseg.core.volume import Volume
from autoseg.datasets.names import values_of
from autoseg.datasets.references import read_reference
from autoseg.datasets.scans import by_name
from autoseg.io.editors import encode_segmentation
from autoseg.io.formats import SEGMENTS_SUFFIX, list_images, open_grid, read_mask
from autoseg.io.marks import mark_for, mark_in, mask_digest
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
    segments: dict[int, str] = Field(default={})  # a digest of each label's voxels, by its value
    untouched: tuple[str, ...] = ()  # digests of the saved files in which `accept` has found no correction
    accepted: str = ""  # a digest of the voxels that became the case's labels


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

    def is_edited(self, case: str) -> bool:
        """Returns whether the case has a saved file that may hold corrections. It reads no scan."""
        return any(file_digest(path) not in self.records[case].untouched for path in self.saved(case))

    def corrected(self, case: str, scan: Volume) -> list[Path]:
        """Returns the case's files whose labels are no prediction's. One that cannot be read may hold corrections."""
        return [path for path in self.saved(case) if not self.is_untouched(path, case, scan)]

    @cached_property
    def _predicted(self) -> set[str]:
        return set(remembered(self._space))

    def is_untouched(self, path: Path, case: str, scan: Volume) -> bool:
        """Returns whether a file holds a prediction and no more. To delete a whole segment corrects no other."""
        try:
            if not (draft := self.records.get(case)) or stray_segments(path, scan, draft.labels):
                return False
            reference = read_reference([path], scan, draft.labels)
        except AutosegError:
            return False
        found = mask_digest(reference.mask)
        # An editor may have held an earlier draft open, and the mark shows the mask of any other model.
        if found == draft.mask or found in self._predicted or mark_in(path) == mark_for(found):
            return True
        kept = {value: voxels for value, voxels in draft.segments.items() if value not in reference.unknown}
        return len(kept) < len(draft.segments) and kept == _label_digests(reference.mask)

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
            self._store(draft.replace(mask=found, segments=_label_digests(mask), file=file_digest(partial)))
        self.files[case] = [path]

    def adopt(self, draft: Draft, mask: np.ndarray) -> None:
        """Records a prediction for a case whose files were there before any draft, and writes no file beside them."""
        self._store(draft.replace(mask=mask_digest(mask), segments=_label_digests(mask)))

    def note_untouched(self, case: str) -> None:
        self._store(self.records[case].replace(untouched=tuple(map(file_digest, self.saved(case)))))

    def note_accepted(self, case: str, mask: np.ndarray) -> None:
        self._store(self.records[case].replace(accepted=mask_digest(mask)))
        self.clear(case, "accepted")

    def _store(self, draft: Draft) -> None:
        self.records[draft.case] = draft
        write_json(self._space.draft_records / f"{draft.case}.json", draft)

    def clear(self, case: str, folder: Literal["accepted", "replaced"]) -> None:
        """Removes the case's draft. Whatever the user has saved moves into that folder."""
        saved = self.saved(case)
        for path in self.files.pop(case, ()):
            if path in saved:
                path.rename(unused_path(self._space.drafts / folder, path.name))
            else:
                path.unlink()


def _label_digests(mask: np.ndarray) -> dict[int, str]:
    """Returns a digest of where each value lies. It sorts the voxels once, so that many labels cost no more."""
    places = np.flatnonzero(mask)
    values = mask.ravel()[places]
    order = np.argsort(values, kind="stable")
    found, starts = np.unique(values[order], return_index=True)
    parts = np.split(places[order].astype("<i8"), starts)[1:]
    return {
        value: hashlib.sha256(part.data).hexdigest()[:20] for value, part in zip(found.tolist(), parts, strict=True)
    }


def digest_as_saved(path: Path, labels: Labels) -> str | None:
    """Returns a digest of a file's labels on its own grid, which needs no scan."""
    with suppress(AutosegError):
        if read_segments(path) is None:
            return mask_digest(read_mask(path).data[0])
        return mask_digest(read_reference([path], open_grid(path), labels).mask)
    return None


def stray_segments(path: Path, scan: Volume, labels: Labels) -> Sequence[str]:
    """Returns the names of the segments that hold voxels and are no label, which reading the file would drop."""
    segments = read_segments(path) or []
    values = values_of([segment.name for segment in segments], labels, [segment.number for segment in segments])
    return [
        segment.name for segment, value in zip(segments, values, strict=True) if not value and segment.draw(scan).any()
    ]
