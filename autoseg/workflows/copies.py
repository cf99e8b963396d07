"""Finding a dataset's scans again by their voxels, whole or cropped, so that no test scan is trained on unnoticed."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.files import digest, read_json, write_json
from autoseg.core.parallel import sort_out
from autoseg.core.progress import warn
from autoseg.core.volume import Volume
from autoseg.datasets.cases import Case, Dataset
from autoseg.datasets.patients import held_out_scans, patients_in
from autoseg.datasets.scans import Scan, load_scan
from autoseg.datasets.splits import join_patients
from autoseg.images.landmarks import landmarks_of, overlapping
from autoseg.planners.case_statistics import content_digest
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.provenance import ScanIdentity
from autoseg.storage.contents import Contents

Identities = Mapping[str, ScanIdentity]  # by name


class Copies(NamedTuple):
    """The names of the scans that one is a copy or a crop of."""

    training: list[str]
    test: list[str]


def identity_of(scan: Volume) -> ScanIdentity:
    return ScanIdentity(content=content_digest(scan.data), landmarks=landmarks_of(scan.data[0]))


def planned_identities(fingerprint: Fingerprint) -> dict[str, ScanIdentity]:
    return {case.name: case.record.identity for case in fingerprint.cases if case.record}


def read_identities(scans: Sequence[Scan], channels: Sequence[str] | None, cache: Path | None) -> Identities:
    """Reads the test scans that the `cache` does not know. A fault in one is left for `report --test` to name."""
    keys: dict[str, str] = {}
    with suppress(AutosegError):
        keys = Contents(cache).of(Case(scan, ()) for scan in scans) if cache else {}

    def read(scan: Scan) -> ScanIdentity:
        if not cache or scan.name not in keys:
            return identity_of(load_scan(scan, channels))
        path = cache / "identities" / f"{digest(keys[scan.name], channels)}.json"
        with suppress(AutosegError):
            return read_json(path, ScanIdentity)
        write_json(path, identity := identity_of(load_scan(scan, channels)))
        return identity

    found = sort_out("Reading the test set", read, scans)[0] if scans else {}
    return {scan.name: identity for scan, identity in found.items()}


@dataclass(frozen=True)
class KnownScans:
    training: Identities
    test: Identities

    def copied_by(self, scan: ScanIdentity) -> Copies:
        if scan.content not in self._digests and self._digests.isdisjoint(scan.landmarks.split()):
            return Copies([], [])
        return _by_part(next(keys for keys in _same_scans(self._by_key | {"new/": scan}) if "new/" in keys))

    def leaks(self) -> dict[str, str]:
        """Returns a training case for each test scan that shares its voxels with one."""
        groups = map(_by_part, _same_scans(self._by_key))
        return {name: group.training[0] for group in groups if group.training for name in group.test}

    @cached_property
    def _by_key(self) -> dict[str, ScanIdentity]:
        """The part goes before the name, since a test scan may have that of a training case."""
        parts = {"training": self.training, "test": self.test}
        return {f"{part}/{name}": scan for part, scans in parts.items() for name, scan in scans.items()}

    @cached_property
    def _digests(self) -> set[str]:
        return {text for scan in self._by_key.values() for text in (scan.content, *scan.landmarks.split()) if text}


def _same_scans(scans: Identities) -> list[tuple[str, ...]]:
    copies = {key: scan.content for key, scan in scans.items() if scan.content}
    crops = map(dict.fromkeys, overlapping({key: scan.landmarks for key, scan in scans.items()}))
    return join_patients(list(scans), copies, *crops)


def _by_part(keys: Sequence[str]) -> Copies:
    split = [key.partition("/") for key in keys]
    return Copies(*([name for part, _, name in split if part == wanted] for wanted in Copies._fields))


def warn_of_leaks(dataset: Dataset, fingerprint: Fingerprint, groups: Mapping[str, str], cache: Path | None) -> None:
    """Names the test scans that are a training case's scan or patient. No command scores those."""
    if not (scans := held_out_scans(dataset)):
        return
    patient_of, names = patients_in(dataset, scans, groups), fingerprint.patient_of
    trained = {patient_of[name]: name for name in names}
    leaks = {
        s.name: trained[patient_of[s.name]] for s in scans if s.name not in names and patient_of[s.name] in trained
    }
    leaks |= KnownScans(planned_identities(fingerprint), read_identities(scans, dataset.channels, cache)).leaks()
    if leaks:
        pairs = first_few([f"{name} ({case})" for name, case in sorted(leaks.items())], most=20)
        warn(
            f"These test scans are the scan or the patient of a training case, so they will not be scored: {pairs}. "
            "To test on them, remove those training cases."
        )
