"""Images in memory: nibabel's, SimpleITK's, and arrays."""

from collections.abc import Sequence
from typing import Any

import nibabel
import numpy as np
from nibabel.spatialimages import SpatialImage
from numpy.typing import ArrayLike

from autoseg.core.errors import AutosegError
from autoseg.core.volume import Grid, checked_grid
from autoseg.io import nifti


def open_image(
    image: Any, affine: ArrayLike | None, spacing: Sequence[float] | None, what: object
) -> tuple[np.ndarray, Grid, Any]:
    """Returns the values as (channel, *file axes), their grid, and a header unless it is a picture."""
    if isinstance(image, SpatialImage):
        image = image if isinstance(image, nibabel.Nifti1Image) else nibabel.Nifti1Image.from_image(image)
        grid, _ = nifti.geometry_of(image.header, what)
        return np.moveaxis(np.asarray(image.dataobj).reshape(*grid.file_shape, -1), -1, 0), grid, image.header
    if not isinstance(image, np.ndarray):
        from autoseg.io import itk

        if not isinstance(image, itk.sitk.Image):
            raise AutosegError(f"A {type(image).__name__} is no image. Give an array, or nibabel's or SimpleITK's.")
        grid, _ = itk.grid_of(image, what)
        return itk.values_of(image, grid), grid, itk.Header(min(image.GetDimension(), 3))
    picture = affine is None and spacing is None
    array = image[None] if picture else image
    if array.ndim not in (3, 4) or array.dtype.kind not in "biuf":
        raise AutosegError(
            f"{what} has the shape {image.shape} and type {image.dtype}. Give real numbers, with any channels last."
        )
    array = np.moveaxis(array.reshape(*array.shape[:3], -1), -1, 0)
    if affine is None:
        array = array.transpose(0, 3, 2, 1)
        affine = np.eye(4) if spacing is None else np.diag([-1, -1, *[1] * (len(spacing) - 1)]) * [*spacing[::-1], 1]
    if (matrix := np.array(affine, float)).shape != (4, 4):
        raise AutosegError("affine= must be a matrix of 4x4, and spacing= three numbers.")
    return array, checked_grid(array.shape[1:], matrix, len(array), what), None if picture else "an array"
