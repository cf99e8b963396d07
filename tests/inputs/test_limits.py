"""Input past a limit is refused from its header. The files here hold next to no voxels to read."""

import struct
import zipfile
import zlib
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import tifffile

from tests.dicom_files import write_rtstruct, write_series
from tests.helpers import balls, plain_dataset, refused, save, write

IMAGE, LABELS = balls(0)


def nifti(path, shape, spacing=2):
    """Whole, but sparse on the disk."""
    header = nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(np.int16)
    header.set_zooms([spacing] * len(shape))
    header["vox_offset"] = 352
    with Path(path).open("wb") as file:
        file.write(header.binaryblock)
        file.truncate(352 + 2 * int(np.prod(shape)))


def huge_scans(folder):
    """Each past a limit in its own way. Returns what each refusal must name."""
    folder.mkdir()
    nifti(folder / "a.nii", (2000, 2000, 600))
    nifti(folder / "b.nii", (1200, 1200, 1000), spacing=5)
    (folder / "c.nrrd").write_text(
        "NRRD0004\ntype: short\ndimension: 3\nsizes: 3000 3000 3001\nendian: little\nencoding: gzip\n\n"
    )
    (folder / "d.mha").write_text(
        "NDims = 3\nDimSize = 3000 3000 3002\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    tifffile.imwrite(folder / "e.tif", shape=(5, 30000, 30000), dtype="uint8", bigtiff=True)
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", 20000, 20000, 8, 0, 0, 0, 0), b"IDAT")
    body = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    (folder / "f.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(body))
    (path,) = write_series(folder / "g", IMAGE, multi_frame=True)
    dataset = pydicom.dcmread(path)
    dataset.Rows = dataset.Columns = 60000
    dataset.save_as(path)
    return [
        *("2000x2000x600 voxels", "spacing of 5x5x5 mm, which resamples", "3000x3000x3001", "3000x3000x3002"),
        *("30000x30000x5", "too large a picture", "60000x60000x16"),
    ]


def huge_datasets():
    """By folder, what its refusal must name."""
    write(plain_dataset(Path("declared")) / "dataset.json", {"labels": {f"l{n}": n for n in range(1002)}})
    save(plain_dataset(Path("values")) / "labels/case0.nii.gz", np.arange(IMAGE.size, dtype="i4").reshape(IMAGE.shape))
    (plain_dataset(Path("spacing")) / "images/case0.nii.gz").unlink()
    nifti("spacing/images/case0.nii", (1200, 1200, 1000), spacing=5)
    with (plain_dataset(Path("text")) / "dataset.json").open("wb") as file:
        file.truncate(2**32)
    dot = np.pad(np.ones((1, 1, 1), bool), 1)
    write_rtstruct(Path("names/rs.dcm"), write_series("names", IMAGE), {f"s{n}": dot for n in range(1001)})
    return {
        "declared": "1 to 1000 labels",
        "values": "labels may have 1000",
        "spacing": "which resamples to",
        "text": "takes 256 MB of text",
        "names": "1,001 segments",
    }


def huge_archive(path):
    """Its index says that it unpacks to 20 GB."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.json", b"{}")
        archive.filelist[0].file_size = 20 * 2**30
    return path


def test_scans_past_a_limit(workspace):
    causes = huge_scans(Path("scans"))
    text = refused("predict", "-i", "scans", "-o", "masks")
    assert [cause for cause in causes if cause not in text] == []


def test_datasets_past_a_limit():
    for folder, cause in huge_datasets().items():
        assert cause in refused("plan", folder)


def test_a_checkpoint_past_the_limit():
    Path("model/fold_0").mkdir(parents=True)
    write("model/plans.json", {})
    huge_archive("model/fold_0/checkpoint_final.pth")
    assert "unpacks to 20.0 GB" in refused("predict", "-i", ".", "-o", "masks", "-m", "model")
