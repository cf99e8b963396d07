"""Other projects' real DICOM files beside dcm2niix and SimpleITK, with a SEG and an RTSTRUCT for each series.

python -m tests.benchmarks.dicom_sweep --series CLONE... --files CLONE...

Under --series, each folder of DICOM files is a series. Under --files, each file stands alone. It needs dcm2niix and
dciodvfy, and ends with a status of 1 if anything is misread, or is called damaged although a peer reads it.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import SimpleITK as sitk
from scipy import ndimage

from autoseg import AutosegError
from autoseg.core.volume import LPS, Grid, Volume
from autoseg.datasets.references import read_reference
from autoseg.io.dicom import writing
from autoseg.io.dicom.tree import files_under, is_dicom, read_tree
from autoseg.io.formats import read_scan
from autoseg.io.segments import read_segments
from autoseg.plans.labels import Labels

LABELS = Labels(targets={"ball": (1,), "core": (2,)})
LEFT_OUT = re.compile("fuzz|crash|secur|cve-", re.IGNORECASE)
FAULTS = ("MISREAD", "CALLED DAMAGED", "WRITTEN WRONG")


def agrees(volume, values, affine):
    """Whether the volume has these values at their places in the world, within a hundredth of their spread."""
    indices = np.random.default_rng(0).integers(0, values.shape, (4000, 3))
    places = nibabel.affines.apply_affine(np.linalg.solve(volume.grid.affine, affine), indices)
    if not ((places > -0.1) & (places < np.array(volume.grid.shape) - 0.9)).all():
        return False
    on_voxels = np.abs(places - places.round()).max() < 0.1
    found = ndimage.map_coordinates(volume.data[0], places.T, np.float64, order=0 if on_voxels else 1, mode="nearest")
    expected = values[tuple(indices.T)]
    if on_voxels:
        return np.abs(found - expected).max() <= 0.01 * expected.std() + 1e-6
    return np.median(np.abs(found - expected)) <= 0.01 * expected.std()  # between the slices of an even grid


def by_dcm2niix(folder, scratch):
    """Returns each of its volumes, as values and an affine, without those that it has interpolated."""
    subprocess.run(["dcm2niix", "-p", "n", "-b", "n", "-d", "0", "-o", scratch, folder], capture_output=True)
    return volumes_in(path for path in sorted(scratch.glob("*.nii")) if not re.search("_(Tilt|Eq|ADC)", path.name))


def volumes_in(paths):
    images = map(nibabel.load, paths)
    arrays = [(np.asarray(image.dataobj), image.affine) for image in images if image.get_data_dtype().kind != "V"]
    return [(part, affine) for a, affine in arrays for part in np.moveaxis(a.reshape(*(*a.shape, 1)[:3], -1), -1, 0)]


def by_protocol(folder):
    """dcm2niix has to guess at a mosaic that has lost its image header. dicom2nifti ships the voxels that it expects,
    a whole stack's length off: the scanner's protocol in the file says where the lowest slice's centre lies.
    """
    text = next(filter(Path.is_file, folder.iterdir())).read_bytes()
    centre = re.findall(rb"asSlice\[0\]\.sPosition\.d(?:Sag|Cor|Tra)\s*=\s*(\S+)", text)[:3]
    paths = folder.parent.glob(f"{folder.name}_ground_truth.nii.gz") if len(centre) == 3 else ()
    for values, affine in (volumes := volumes_in(paths)):
        affine[:3, 3] = LPS[:3, :3] @ np.array(centre, float) - affine[:3, :2] @ np.array(values.shape[:2]) / 2
    return volumes


def by_simpleitk(path):
    """Returns its values as (column, row, slice, colour) and its affine, or None if it cannot read the file."""
    try:
        image = sitk.ReadImage(str(path), imageIO="GDCMImageIO")
    except RuntimeError:
        return None
    affine = np.eye(4)
    affine[:3] = np.column_stack([np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin()])
    return sitk.GetArrayFromImage(image).reshape(*image.GetSize()[::-1], -1).transpose(2, 1, 0, 3), LPS @ affine


def grey(values):
    return values[..., 0] if values.shape[-1] == 1 else values @ (0.299, 0.587, 0.114)


def judge_series(folder, scratch):
    tree, theirs = read_tree(*filter(Path.is_file, folder.iterdir())), by_dcm2niix(folder, scratch)
    try:
        volumes = [read_scan([series]) for series in tree.volumes]
    except AutosegError as error:
        return "CALLED DAMAGED" if "damaged" in str(error) else "refused", str(error), []
    if not volumes:
        return "no scan", "; ".join(tree.skipped + tree.problems), []
    for peer, others in (("dcm2niix", theirs), ("dicom2nifti and the protocol", by_protocol(folder))):
        matches = np.array([[agrees(volume, *other) for other in others] for volume in volumes], bool)
        if matches.any(axis=1).all() and matches.any(axis=0).all():
            return f"right, by {peer}", "", volumes
    for volume in volumes:  # where dcm2niix would interpolate, or has colours
        for values, affine in map(by_simpleitk, volume.header.files[:: 1 + len(volume.header.files) // 6]):
            if not agrees(volume, grey(values), affine) and not same_pixels(volume, values):
                return "MISREAD", f"{len(volumes)} volumes, and dcm2niix has {len(theirs)}", volumes
    return "right, by SimpleITK", f"{len(volumes)} volumes, and dcm2niix has {len(theirs)}", volumes


def same_pixels(volume, values):
    """For an image without a position. Lossy colour differs a little between decoders."""
    ours = np.stack([volume.grid.to_file(channel) for channel in volume.data], -1).astype(float)
    if volume.header.planes[0].placed and not volume.header.first.is_colour:
        return False
    values = values / 257 if values.max() > 255 >= ours.max() else values  # a palette of 16 bits
    ours, values = (grey(ours), grey(values)) if ours.shape != values.shape else (ours, values)
    return ours.shape == values.shape and np.abs(ours - values).mean() <= 0.02 * values.std() + 1e-6


def by_pydicom(path):
    try:
        return pydicom.dcmread(path, force=True).pixel_array
    except Exception:
        return None


def judge_file(path):
    tree = read_tree(path)
    try:
        if tree.problems:
            raise AutosegError(tree.problems[0])
        if tree.labels:
            return judge_labels(path)
        volumes = [read_scan([series]) for series in tree.volumes]
    except AutosegError as error:
        is_whole = by_pydicom(path) is not None
        return "CALLED DAMAGED" if "damaged" in str(error) and is_whole else "refused", str(error)
    if not volumes:
        return "no scan", "; ".join(tree.skipped)
    theirs, stored = by_simpleitk(path), by_pydicom(path)
    if theirs and (agrees(volumes[0], grey(theirs[0]), theirs[1]) or same_pixels(volumes[0], theirs[0])):
        return "right, by SimpleITK", ""
    if stored is None:
        return ("MISREAD", "SimpleITK differs") if theirs else ("read, by no peer", "")
    ours = np.concatenate([volume.grid.to_file(volume.data[0])[None] for volume in volumes])
    dataset = pydicom.dcmread(path, force=True)
    expected = pydicom.pixels.apply_modality_lut(stored, dataset)
    expected = expected.reshape(-1, dataset.Rows, dataset.Columns, dataset.SamplesPerPixel).transpose(2, 1, 0, 3)
    if same_pixels(volumes[0], expected) or (ours.size == expected.size and np.allclose(ours[0], expected[..., 0])):
        return "right, by pydicom", ""
    return "MISREAD", "pydicom differs too"


def judge_labels(path):
    """Draws a SEG on a grid of its own frames, and counts its voxels beside pydicom."""
    segments, dataset = read_segments(path), pydicom.dcmread(path, force=True)
    if dataset.Modality != "SEG":
        return "read, by no peer", f"{len(segments)} structures"
    frames = dataset.PerFrameFunctionalGroupsSequence
    shared, affine, depth = dataset.SharedFunctionalGroupsSequence[0], np.eye(4), 1
    if "PlanePositionSequence" in frames[0]:
        row, column = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
        places = np.array([frame.PlanePositionSequence[0].ImagePositionPatient for frame in frames], float)
        heights, (down, across) = places @ np.cross(row, column), shared.PixelMeasuresSequence[0].PixelSpacing
        gap = np.diff(np.unique(heights.round(2))).min(initial=np.ptp(heights) or 1)
        affine[:3] = np.transpose([row * across, column * down, np.cross(row, column) * gap, places[heights.argmin()]])
        depth = round(np.ptp(heights) / gap) + 1
    on = Volume(np.empty(0), Grid((dataset.Columns, dataset.Rows, depth), LPS @ affine), path, "frames")
    count, stored = sum(segment.draw(on).sum() for segment in segments), by_pydicom(path)
    if stored is None:
        return "read, by no peer", f"{count} voxels"
    expected = np.sum(stored > dataset.get("MaximumFractionalValue", 0) // 2)
    return ("right, by pydicom", f"{count} voxels") if count == expected else ("MISREAD", f"{count} of {expected}")


def errors_of(path):
    report = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace").stderr
    return {line for line in report.splitlines() if line.startswith("Error")}


def judge_writing(volume, scratch, *, contours):
    """An error of dciodvfy's counts unless the source has it too."""
    axes = np.ogrid[
        tuple(slice(-1, 1, size * 1j) if size > 4 else slice(0, 0.6, size * 1j) for size in volume.grid.shape)
    ]
    radius = np.sqrt(sum((axis * weight - 0.1) ** 2 for axis, weight in zip(axes, (0.5, 1, 1.3), strict=True)))
    mask, path = (radius < 0.7).astype(np.uint8) + (radius < 0.4), scratch / "labels.dcm"
    try:
        path.write_bytes(writing.encode(mask, volume, LABELS, contours=contours))
        found = read_reference([path], volume, LABELS).mask
    except AutosegError as error:
        return "refused" if not volume.header.planes[0].placed else "WRITTEN WRONG", str(error)
    own_slices = volume.header.levels.round().astype(int)
    same = (volume.grid.to_file(found) == volume.grid.to_file(mask))[..., own_slices].mean()
    errors = errors_of(path) - errors_of(volume.header.files[0])
    return ("right", "") if same == 1 and not errors else ("WRITTEN WRONG", f"{same:.4%} equal; {sorted(errors)[:3]}")


def main():
    parser = argparse.ArgumentParser()
    for name in ("--series", "--files"):
        parser.add_argument(name, nargs="+", type=Path, default=[])
    arguments, counts = parser.parse_args(), defaultdict(Counter)
    if not (shutil.which("dcm2niix") and shutil.which("dciodvfy")):
        sys.exit("Install dcm2niix and dicom3tools.")
    sitk.ProcessObject.SetGlobalWarningDisplay(False)

    def record(kind, path, verdict, detail):
        counts[kind][verdict] += 1
        print(f"{kind}\t{verdict}\t{path}\t{detail}", flush=True)

    def dicom_under(roots):
        return [
            path for root in roots for path in files_under(root) if is_dicom(path) and not LEFT_OUT.search(str(path))
        ]

    for folder in dict.fromkeys(path.parent for path in dicom_under(arguments.series)):
        with tempfile.TemporaryDirectory() as scratch:
            verdict, detail, volumes = judge_series(folder, Path(scratch))
            record("series", folder, verdict, detail)
            for kind in ("SEG", "RTSTRUCT") if volumes else ():
                record(kind, folder, *judge_writing(volumes[0], Path(scratch), contours=kind == "RTSTRUCT"))
    for path in dicom_under(arguments.files):
        record("file", path, *judge_file(path))
    for kind, verdicts in counts.items():
        print(f"{kind}: {verdicts.total()} in all; {dict(verdicts.most_common())}")
    sys.exit(any(verdicts[fault] for verdicts in counts.values() for fault in FAULTS))


if __name__ == "__main__":
    main()
