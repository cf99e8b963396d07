"""A model that is loaded once, for images in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.spatialimages import SpatialImage
from numpy.typing import ArrayLike

from autoseg.core.errors import AutosegError
from autoseg.core.volume import Grid, Volume, checked_grid
from autoseg.inference.predictor import CERTAIN
from autoseg.io import nifti
from autoseg.io.formats import made_finite
from autoseg.reports.volumes import measure_mask
from autoseg.runtime.devices import memory_guard
from autoseg.workflows.arguments import Folds, PathLike
from autoseg.workflows.models import load_pipeline

_WHAT = Path("The image")


@dataclass(frozen=True)
class Result:
    mask: Any  # of the image's kind and geometry
    volumes: dict[str, float]  # by label: ml, or pixels in a picture
    confidence: float  # as in volumes.csv
    probabilities: np.ndarray | None  # (output, *the mask's axes), if asked for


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
        skip_intensity_check: bool = False,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "skip_intensity_check")}
        self._pipeline, self._checks = load_pipeline(**options), not skip_intensity_check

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
        """`image` is nibabel's, SimpleITK's, or an array with any channels last.

        An array comes with nibabel's `affine`; or with its axes' `spacing` if it lies as SimpleITK gives an axial scan,
        (z, y, x) in LPS. A picture, (row, column), needs neither.
        """
        is_array, model = isinstance(image, np.ndarray), self._pipeline.model
        geometries = [given for given in (affine, spacing) if given is not None]
        if len(geometries) != (1 if is_array and not model.preparation.pictures else 0):
            raise AutosegError("Give the array of a volume with affine= or spacing=, and anything else with neither.")
        data, grid, header = _open(image, affine, spacing)
        if len(data) == 1 and model.preparation.pictures and len(model.preparation.channels) == 3:
            data = data.repeat(3, axis=0)
        if len(data) != len(names := model.preparation.channel_names):
            raise AutosegError(f"{_WHAT} has {len(data)} channels, but the model takes {', '.join(names)}.")
        if model.preparation.pictures and not is_array:
            raise AutosegError("The model takes pictures. Give an array of (row, column), with any colours last.")
        model.admit(grid, _WHAT)
        data = data if data.dtype.kind in "iu" else made_finite(data.astype(np.float32))  # on a copy
        scan = Volume(grid.to_canonical(data), grid, _WHAT, header)
        if self._checks:
            self._pipeline.predictors[0].check_intensities(scan)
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
        return Result(mask, measure_mask("", found.mask, scan, model.learnt, 0).amounts, found.confidence, maps)


def _open(image: Any, affine: ArrayLike | None, spacing: Sequence[float] | None) -> tuple[np.ndarray, Grid, Any]:
    """The values as (channel, *file axes), their grid, and a header unless it is a picture."""
    if isinstance(image, SpatialImage):
        image = image if isinstance(image, nibabel.Nifti1Image) else nibabel.Nifti1Image.from_image(image)
        grid, _ = nifti.geometry_of(image.header, _WHAT)
        return np.moveaxis(np.asarray(image.dataobj).reshape(*grid.file_shape, -1), -1, 0), grid, image.header
    if not isinstance(image, np.ndarray):
        from autoseg.io import itk

        if not isinstance(image, itk.sitk.Image):
            raise AutosegError(f"A {type(image).__name__} is no image. Give an array, or nibabel's or SimpleITK's.")
        grid, _ = itk.grid_of(image, _WHAT)
        return itk.values_of(image, grid), grid, itk.Header(min(image.GetDimension(), 3))
    picture = affine is None and spacing is None
    array = image[None] if picture else image
    if array.ndim not in (3, 4) or array.dtype.kind not in "biuf":
        raise AutosegError(
            f"{_WHAT} has the shape {image.shape} and type {image.dtype}. Give real numbers, with any channels last."
        )
    array = np.moveaxis(array.reshape(*array.shape[:3], -1), -1, 0)
    if affine is None:
        array = array.transpose(0, 3, 2, 1)
        affine = np.eye(4) if spacing is None else np.diag([-1, -1, *[1] * (len(spacing) - 1)]) * [*spacing[::-1], 1]
    if (matrix := np.array(affine, float)).shape != (4, 4):
        raise AutosegError("affine= must be a matrix of 4x4, and spacing= three numbers.")
    return array, checked_grid(array.shape[1:], matrix, len(array), _WHAT), None if picture else "an array"
