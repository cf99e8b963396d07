"""Smooth, closed surfaces of a mask's labels, in LPS millimetres."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import ndimage
from skimage import measure

from autoseg.core.volume import LPS, Box, Grid
from autoseg.meshes.thick import field_of, isotropic, thick_axis
from autoseg.plans.labels import boxes_of

MeshFormat = Literal["stl", "obj", "glb"]
_SIGMA, _MARGIN = 1.2, 6  # voxels
_LOST = 0.2  # how far to the other side smoothing may take a voxel, of a range of 1
_LEAST = 1e-3  # of a level: a vertex on a voxel's centre would make faces of no area
_SLOPE = 0.516  # of the smoothed level across a flat boundary, per sigma
_COARSE_FACES = 40_000
_GLTF = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]]) / 1000  # metres, with y up and z forward


@dataclass(frozen=True)
class Surface:
    """Faces run anticlockwise, seen from outside."""

    vertices: np.ndarray
    faces: np.ndarray

    def encode(self, format: MeshFormat, colour: Sequence[int]) -> bytes:
        import trimesh

        mesh = trimesh.Trimesh(self.vertices @ _GLTF.T if format == "glb" else self.vertices, self.faces, process=False)
        if format == "glb":
            mesh.visual = trimesh.visual.TextureVisuals(
                material=trimesh.visual.material.PBRMaterial(baseColorFactor=[*colour, 255], metallicFactor=0)
            )
            return mesh.export(file_type="glb", include_normals=True)
        # 3D Slicer looks for this in the header.
        if format == "obj":
            return mesh.export(file_type="obj", header="autoseg SPACE=LPS").encode()
        return b"autoseg SPACE=LPS".ljust(80) + mesh.export(file_type="stl")[80:]


def surface_of(mask: np.ndarray, values: Sequence[int], box: Box, grid: Grid, step: int = 1) -> Surface:
    """Returns the surface of the labels in `box`, with vertices about `step` of the finest voxels apart."""
    inside = np.isin(mask[box], values)
    volume_ml = np.count_nonzero(inside) * grid.voxel_ml
    if (axis := thick_axis(grid)) is not None:
        field, place = field_of(mask, values, box, grid, fine := isotropic(grid, axis, "The mask"))
        if (field > 0).any():
            inside, box, grid = field > 0, place, fine
    level = _smoothed(np.pad(inside, _MARGIN), sigma := _SIGMA * max(1, step / 2))
    step = step if level[::step, ::step, ::step].max() > _LEAST else 1
    level = np.pad(level[::step, ::step, ::step], 1, constant_values=-0.5)
    # Flat faces cut off what is round. So the level is moved by as much as gives back the mask's volume.
    vertices, faces = _contour(level)
    volume = abs(np.linalg.det(vertices[faces]).sum()) / 6
    deficit = (volume_ml / grid.voxel_ml / step**3 - volume) / measure.mesh_surface_area(vertices, faces)
    vertices, faces = _contour(level + np.clip(deficit * step * _SLOPE / sigma, -level.max() / 3, 0.25))
    affine = LPS @ grid.affine
    indices = (vertices - 1) * step - _MARGIN + [side.start for side in box]
    return Surface(indices @ affine[:3, :3].T + affine[:3, 3], faces[:, ::-1] if np.linalg.det(affine) > 0 else faces)


def _smoothed(inside: np.ndarray, sigma: float) -> np.ndarray:
    """Returns a level that is positive inside. Smoothing twice and adding the difference back keeps the volume."""
    signs = inside.astype(np.float32) - 0.5
    once = ndimage.gaussian_filter(signs, sigma, mode="nearest")
    level = 2 * once - ndimage.gaussian_filter(once, sigma, mode="nearest")
    # A vessel or a gap that is too thin to survive that stays as it is.
    lost = np.where(inside, ndimage.maximum_filter(level, 3) <= 0, ndimage.minimum_filter(level, 3) >= 0)
    if (lost := lost | (level * signs < -_LOST / 2)).any():
        kept = ndimage.maximum_filter(lost, 3)
        level[kept] = signs[kept]
    return level if level.max() > 0 else signs


def _contour(level: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    vertices, faces, *_ = measure.marching_cubes(np.where(np.abs(level) < _LEAST, _LEAST, level), 0)
    return vertices.astype(float), faces


def coarse_surfaces(mask: np.ndarray, grid: Grid) -> dict[int, Surface]:
    """Returns each label's surface, with few enough faces in all for a web page to turn them."""
    sides = math.prod(grid.spacing) / np.array(grid.spacing) / min(grid.spacing) ** 2
    faces = 2 * sum(np.count_nonzero(np.diff(mask, axis=axis)) * sides[axis] for axis in range(3))
    step = max(1, math.ceil((faces / _COARSE_FACES) ** 0.5))
    return {value: surface_of(mask, [value], box, grid, step) for value, box in boxes_of(mask).items()}
