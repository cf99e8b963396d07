"""Preprocessed cases on disk, each under a digest of all that it was made from."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import safetensors.numpy
import safetensors.torch
from safetensors import SafetensorError

from autoseg.datasets.labels import Labels
from autoseg.datasets.layouts import Case
from autoseg.datasets.scans import load_scan
from autoseg.errors import AutosegError, unreadable
from autoseg.images.formats import read_mask
from autoseg.images.placement import place
from autoseg.images.preprocessing import preprocess
from autoseg.plans.model import Model
from autoseg.plans.record import Record
from autoseg.storage.files import digest, file_digest, read_json, write_bytes, write_json

_FORMAT_VERSION = 1
_LOCATIONS_PER_LABEL = 2000


class _Digests(Record):
    format_version: Literal[1] = 1
    by_status: dict[str, str]


class Contents:
    """Digests of cases' files. A file is read again only when its size or one of its times has changed."""

    def __init__(self, cache: Path) -> None:
        self._path = cache / "digests.json"
        self._known: dict[str, str] = {}
        with contextlib.suppress(AutosegError):
            self._known = read_json(self._path, _Digests).by_status

    def of(self, case: Case) -> str:
        return digest(*map(self._of_file, (*case.scan.files, case.label)))

    def _of_file(self, path: Path) -> str:
        try:
            status = path.stat()
        except OSError as error:
            raise unreadable(path, error) from error
        key = digest(ascii(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if key not in self._known:
            self._known[key] = file_digest(path)
        return self._known[key]

    def save(self) -> None:
        write_json(self._path, _Digests(by_status=self._known))


class Arrays(NamedTuple):
    image: np.ndarray  # (channel, *axes)
    labels: np.ndarray  # as `resample_labels` gives them; without the runner-up unless the recipe has soft labels
    locations: np.ndarray  # rows of (label index, *voxel), sorted by label


@dataclass(frozen=True)
class CachedCase:
    """One safetensors file. It is mapped for each use and then let go, so a dataset may exceed memory."""

    path: Path

    def save(self, arrays: Arrays) -> None:
        write_bytes(self.path, safetensors.numpy.save(arrays._asdict()))

    def open(self) -> Arrays:
        return Arrays(**{name: tensor.numpy() for name, tensor in safetensors.torch.load_file(self.path).items()})

    @property
    def is_whole(self) -> bool:
        try:
            return bool(self.open())
        except (OSError, SafetensorError):
            return False


def cache_folder(cache: Path, model: Model) -> Path:
    configuration = model.configuration
    resampling = (configuration.spacing, configuration.interpolation, configuration.recipe.soft_labels)
    return cache / digest(_FORMAT_VERSION, model.labels, model.preparation, resampling)


def fill(entry: CachedCase, case: Case, model: Model) -> None:
    scan = load_scan(case.scan, model.preparation.channel_names)
    indices = model.labels.to_indices(place(read_mask(case.label), scan)[0], case.label)
    image, frame = preprocess(scan, model.preparation, model.configuration, model.labels.outputs)
    labels = frame.labels_in(indices)[: 3 if model.configuration.recipe.soft_labels else 1]
    entry.save(Arrays(image.numpy(), labels, _locations(labels, model.labels)))


def _locations(maps: np.ndarray, labels: Labels) -> np.ndarray:
    """Voxels to aim patches at. With an ignore label, index 0 lists the background that is annotated."""
    first = maps[0].ravel()
    voxels = np.flatnonzero(first if labels.ignore is None else first <= len(labels.values))
    voxels = voxels[np.argsort(first[voxels], kind="stable")]
    rng = np.random.default_rng(0)
    groups = np.split(voxels, np.flatnonzero(np.diff(first[voxels])) + 1)
    kept = np.concatenate([rng.choice(g, min(len(g), _LOCATIONS_PER_LABEL), replace=False) for g in groups])
    return np.stack([first[kept], *np.unravel_index(kept, maps.shape[1:])], axis=1).astype(np.int32)
