"""A model that is loaded once, for images in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.spatialimages import SpatialImage
from numpy.typing import ArrayLike

from autoseg.core.errors import AutosegError, several
from autoseg.core.progress import warn
from autoseg.core.volume import Volume
from autoseg.datasets.channels import modality_of
from autoseg.datasets.inputs import find_scans
from autoseg.datasets.scans import load_scan
from autoseg.inference.predictor import CERTAIN
from autoseg.io import nifti
from autoseg.io.formats import made_finite
from autoseg.io.memory import open_image
from autoseg.reports.volumes import measure_mask
from autoseg.runtime.devices import memory_guard
from autoseg.workflows.arguments import Folds, PathLike, to_path
from autoseg.workflows.models import ModelRequest

_WHAT = Path("The image")


@dataclass(frozen=True)
class Result:
    mask: Any  # of the image's kind and geometry
    volumes: dict[str, float]  # by label: ml, or pixels in a picture
    confidence: float  # as in volumes.csv
    probabilities: np.ndarray | None  # (output, *the mask's axes), if asked for
    warning: str = ""  # why the scan or the mask is unlike those that the model was trained on, if it is


class Predictor:
    """Loads a model once, and gives the masks that `predict` would. Its options mean what they do there."""

    def __init__(
        self,
        model: PathLike | None = None,
        *,
        workspace: PathLike | None = None,
        config: str | None = None,
        folds: Folds | None = None,
        device: str = "auto",
        tta: bool = True,
        fast: bool | None = None,
        precision: str = "auto",
        exact: bool = False,
        orientation: str | None = None,
        labels: str | Sequence[str] | None = None,
        trust_trainer: bool = False,
        skip_intensity_check: bool = False,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "skip_intensity_check")}
        self._pipeline, self._checks = ModelRequest(**options).load(), not skip_intensity_check

    @property
    def labels(self) -> dict[str, tuple[int, ...]]:
        return dict(self._pipeline.model.learnt.targets)

    def __call__(self, image: Any, *, affine: ArrayLike | None = None, spacing: Sequence[float] | None = None) -> Any:
        """Returns the mask alone."""
        return self.segment(image, affine=affine, spacing=spacing).mask

    def segment(
        self,
        image: Any,
        *,
        affine: ArrayLike | None = None,
        spacing: Sequence[float] | None = None,
        probabilities: bool = False,
    ) -> Result:
        """`image` is a path, nibabel's or SimpleITK's image, or an array with any channels last.

        An array comes with nibabel's `affine`; or with its axes' `spacing` if it lies as SimpleITK gives an axial scan,
        (z, y, x) in LPS. A picture, (row, column), needs neither. A path is a file or a DICOM series' folder,
        and its mask is nibabel's image, or an array for a picture.
        """
        is_array, model = isinstance(image, np.ndarray), self._pipeline.model
        geometries = [given for given in (affine, spacing) if given is not None]
        if len(geometries) != (1 if is_array and not model.preparation.pictures else 0):
            raise AutosegError("Give the array of a volume with affine= or spacing=, and anything else with neither.")
        if isinstance(image, PathLike):
            scan = self._read(to_path(image))
            # Its mask is nibabel's image, or an array for a picture.
            image, is_array = (None, True) if scan.is_picture else (_empty_image(scan), False)
        else:
            scan = self._from_memory(image, affine, spacing)
        grid, header = scan.grid, image.header if isinstance(image, nibabel.Nifti1Image) else scan.header
        traits = self._pipeline.screen(scan, refuse=self._checks)
        with memory_guard("Crop the image, or use a larger machine."):
            found = self._pipeline.finish(self._pipeline.start(scan), grid.spacing, probabilities=probabilities)

        def in_file_axes(values: np.ndarray) -> np.ndarray:
            array = grid.to_file(values)
            array = array if isinstance(image, SpatialImage) or affine is not None else array.T
            return np.ascontiguousarray(array[0] if scan.is_picture else array)

        mask: Any = in_file_axes(found.mask)
        if isinstance(image, SpatialImage):
            kind = nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else nibabel.Nifti1Image
            mask = kind(mask.reshape(image.shape[:3]), image.affine, header, dtype=mask.dtype)
        elif not is_array:
            from autoseg.io import itk

            mask = itk.image_of(found.mask, scan)
        maps = found.probabilities
        maps = None if maps is None else np.stack([in_file_axes(output) / np.float32(CERTAIN) for output in maps])
        volumes = measure_mask("", found.mask, scan, model.learnt, 0).amounts
        if warning := self._pipeline.warning(traits, volumes):
            warn(f"{scan.path}: {warning}")
        return Result(mask, volumes, found.confidence, maps, warning)

    def _read(self, path: Path) -> Volume:
        preparation, channels = self._pipeline.model.preparation, self._pipeline.model.preparation.channel_names
        if not path.exists():
            raise AutosegError(f"{path} does not exist. Give a scan's file, or the folder of a DICOM series.")
        modality = modality_of(channels[0]) if self._checks else None
        found = find_scans(path, channels, modality, pictures=preparation.pictures)
        if found.problems or len(found.scans) > 1:
            names = found.problems or [scan.name for scan in found.scans]
            raise several(f"{path} is not one whole scan. Give one, or use `autoseg.predict`. It holds:", names)
        return load_scan(found.scans[0], channels, self._pipeline.model.admit)

    def _from_memory(self, image: Any, affine: ArrayLike | None, spacing: Sequence[float] | None) -> Volume:
        model = self._pipeline.model
        data, grid, header = open_image(image, affine, spacing, _WHAT)
        if len(data) == 1 and model.preparation.pictures and len(model.preparation.channels) == 3:
            data = data.repeat(3, axis=0)
        if len(data) != len(names := model.preparation.channel_names):
            raise AutosegError(f"{_WHAT} has {len(data)} channels, but the model takes {', '.join(names)}.")
        if model.preparation.pictures and not isinstance(image, np.ndarray):
            raise AutosegError("The model takes pictures. Give an array of (row, column), with any colours last.")
        model.admit(grid, _WHAT)
        data = data if data.dtype.kind in "iu" else made_finite(data.astype(np.float32))  # on a copy
        return Volume(grid.to_canonical(data), grid, _WHAT, header)


def _empty_image(scan: Volume) -> Any:
    """Returns nibabel's image with the scan's geometry, and no memory for its voxels."""
    header = nifti.header_of(scan)
    kind = nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else nibabel.Nifti1Image
    return kind(np.broadcast_to(np.uint8(0), scan.grid.file_shape), header.get_best_affine(), header)
