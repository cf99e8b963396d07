"""Generated CT-like scans with known labels, for the demo."""

from pathlib import Path

import nibabel
import numpy as np

from autoseg.core.files import atomic

LABELS = {"background": 0, "organ": 1, "lesion": 2}


def draw_phantom(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Image, labels and affine: a body with a spine, a decoy, and an organ that holds a lesion."""
    spacing = np.array([2.0, 2.0, 3.0]) * rng.uniform(0.9, 1.1)
    shape = np.array([64, 56, 32]) + rng.integers(-3, 4, 3)
    origin = -(shape - 1) / 2 * spacing
    points = np.moveaxis(np.indices(tuple(shape)), 0, -1) * spacing + origin

    def ellipsoid(centre: np.ndarray | tuple[float, ...], radii: np.ndarray | tuple[float, ...]) -> np.ndarray:
        return (((points - centre) / radii) ** 2).sum(axis=-1) < 1

    centre = rng.uniform(-5, 5, 3) + np.array([18, 5, 0])
    organ = ellipsoid(centre, rng.uniform(20, 27, 3))
    lesion = organ & ellipsoid(centre + rng.uniform(-7, 7, 3), rng.uniform(8, 12, 3))
    image = np.full(shape, -1000.0)
    image[ellipsoid((0, 0, 0), (56, 47, 1000))] = 20
    image[ellipsoid((0, -33, 0), (9, 9, 1000))] = 500
    image[ellipsoid(rng.uniform(-4, 4, 3) + np.array([-32, 0, 0]), rng.uniform(9, 13, 3))] = 110
    image[organ] = 110
    image[lesion] = 50
    image += rng.normal(0, 18, shape)
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = origin
    return image.astype(np.int16), organ.astype(np.uint8) + lesion, affine


def write_phantoms(images: Path, labels: Path, numbers: range) -> None:
    for number in numbers:
        image, mask, affine = draw_phantom(np.random.default_rng(number))
        for folder, array in ((images, image), (labels, mask)):
            with atomic(folder / f"phantom_{number:02d}.nii.gz") as partial:
                nibabel.save(nibabel.Nifti1Image(array, affine), partial)
