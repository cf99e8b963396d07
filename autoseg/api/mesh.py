"""`autoseg mesh`."""

import glob
import re
from dataclasses import replace
from pathlib import Path

from autoseg.core.colours import colour_of
from autoseg.core.errors import AutosegError, several
from autoseg.core.parallel import sort_out
from autoseg.core.progress import say, warn
from autoseg.core.volume import Volume
from autoseg.datasets.references import read_reference
from autoseg.evaluation.pairs import find_masks
from autoseg.io import nifti
from autoseg.io.formats import format_of, open_grid
from autoseg.meshes.surface import MeshFormat, surface_of
from autoseg.meshes.thick import isotropic, rebuild, thick_axis
from autoseg.plans.labels import Labels, boxes_of, default_name
from autoseg.storage.outputs import Output, save_result
from autoseg.workflows.arguments import PathLike, one_of, to_path
from autoseg.workflows.naming import known_labels, labels_of_mask


def mesh(
    masks: PathLike,
    output: PathLike,
    *,
    format: str = "stl",
    save_volume: bool = False,
    workspace: PathLike | None = None,
    dataset_json: PathLike | None = None,
) -> dict[str, list[Path]]:
    """Writes a closed surface for each label of each mask, and returns the files by case.

    `save_volume` also writes each mask with cubic voxels, under volumes/. Labels are named as for `evaluate`.
    """
    source, target, kind = to_path(masks), to_path(output), one_of("format", format, MeshFormat)
    cases = find_masks(source)
    given = known_labels(workspace, dataset_json, source)

    def one(name: str) -> list[Path]:
        if twins := cases[name][1:]:
            raise AutosegError(f"{cases[name][0]} and {twins[0].name} are both case {name}. Remove one.")
        if format_of(path := cases[name][0]) == "dicom":
            raise AutosegError(f"{path} is DICOM, which has no grid of its own here. Give the mask as NIfTI.")
        on, labels = open_grid(path), labels_of_mask(path, given)
        volume = replace(on, data=read_reference([path], on, labels).mask[None])
        return _mesh_one(name, volume, target, kind, labels, save_volume)

    files, failed = sort_out("Meshing", one, list(cases))
    say(f"Wrote {sum(map(len, files.values()))} files to {target}.")
    if problems := list(failed.values()):
        raise several(f"{len(problems)} of {len(cases)} masks have no surfaces:", problems)
    return files


def _mesh_one(
    name: str, volume: Volume, target: Path, kind: MeshFormat, labels: Labels | None, save_volume: bool
) -> list[Path]:
    if volume.is_picture:
        raise AutosegError(f"{volume.path} is a picture. A surface needs a volume.")
    mask, grid, paths = volume.data[0], volume.grid, []
    fine = grid if (axis := thick_axis(grid)) is None else isotropic(grid, axis, volume.path)
    boxes = {value: box for value, box in boxes_of(mask).items() if not labels or value != labels.ignore}
    if not boxes:
        warn(f"{volume.path} is empty, and has no surface.")
    for value, box in boxes.items():
        label = labels.name_of(value) if labels and labels.name_of(value) != default_name(value) else ""
        title = "_".join([str(value), *re.findall(r"\w+", label)])[:60]
        colour = colour_of(labels.values.index(value) if labels and value in labels.values else value - 1)
        content = surface_of(mask, [value], box, grid).encode(kind, colour)
        paths.append(save_result(target / f"{name}_{title}.{kind}", content, name))
    for path in set(target.glob(f"{glob.escape(name)}_*.{kind}")) - set(paths):  # of labels that it has lost
        Output(path, name).discard("current")
    if save_volume:
        rebuilt = mask if fine is grid else rebuild(mask, grid, fine)
        content = nifti.encode(rebuilt, volume if fine is grid else Volume(rebuilt, fine, volume.path), ".nii.gz")
        paths.append(save_result(target / "volumes" / f"{name}.nii.gz", content))
    return paths
