import gzip
import zlib

import nibabel
import numpy as np
import pytest
import SimpleITK
from PIL import Image
from scipy.spatial.transform import Rotation

from autoseg import AutosegError
from autoseg.io import checksums
from autoseg.io.formats import encode_mask, read_mask, read_scan
from autoseg.io.placement import place
from tests.helpers import AFFINE, ORIENTATIONS, balls, save

IMAGE, LABELS = balls(0)


def test_every_orientation_reads_as_the_same_volume_and_writes_back_in_its_own(tmp_path):
    affine = AFFINE.copy()
    affine[:3, :3] = Rotation.from_euler("xyz", (10, -20, 30), degrees=True).as_matrix() @ affine[:3, :3]
    affine[1, 2] += 0.4  # gantry tilt
    for orientation in ORIENTATIONS:
        nibabel.save(nibabel.Nifti1Image(IMAGE, affine).as_reoriented(orientation), tmp_path / "scan.nii")
        scan = read_scan([tmp_path / "scan.nii"])
        assert np.array_equal(scan.data[0], IMAGE.T)
        assert np.allclose(scan.grid.affine @ (5, 4, 3, 1), affine @ (3, 4, 5, 1), atol=1e-4)
        mask = nibabel.Nifti1Image.from_bytes(encode_mask((scan.data[0] > 0).astype(np.uint8), scan, ".nii"))
        original = nibabel.load(tmp_path / "scan.nii")
        assert np.array_equal(mask.dataobj, np.asarray(original.dataobj) > 0)
        assert np.array_equal(mask.affine, original.affine)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_a_mask_keeps_both_forms_and_drops_the_scaling(tmp_path, kind):
    image = kind(IMAGE, None, kind.header_class(endianness=">"))
    image.set_data_dtype(np.int16)
    image.set_qform(AFFINE, 1)
    image.set_sform(AFFINE + np.eye(4, k=3) * 9, 4)
    image.header.set_slope_inter(2, -1000)
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"note"))
    nibabel.save(image, tmp_path / "scan.nii.gz")
    scan = read_scan([tmp_path / "scan.nii.gz"])
    assert np.array_equal(scan.data[0], 2 * IMAGE.T - 1000)
    (tmp_path / "mask.nii.gz").write_bytes(encode_mask(LABELS.T.astype(np.uint16), scan, ".nii.gz"))
    mask = nibabel.load(tmp_path / "mask.nii.gz")
    assert np.array_equal(mask.get_fdata(), LABELS)
    for field in ("qform_code", "sform_code", "srow_x", "quatern_b", "qoffset_x", "pixdim", "dim", "xyzt_units"):
        assert np.array_equal(mask.header[field], image.header[field]), field


def test_an_identity_sform_gives_way_to_the_form_that_agrees_with_pixdim(tmp_path):
    image = nibabel.Nifti1Image(IMAGE, None)
    image.header.set_qform(np.diag([0.7, 0.7, 5, 1]), 1)
    image.header.set_sform(np.eye(4), 1)
    nibabel.save(image, tmp_path / "scan.nii")
    assert read_scan([tmp_path / "scan.nii"]).grid.spacing == (5, 0.7, 0.7)


@pytest.mark.parametrize(("unit", "factor"), [("meter", 1e-3), ("micron", 1e3)])
def test_units_become_millimetres(tmp_path, unit, factor):
    image = nibabel.Nifti1Image(IMAGE, np.diag([factor] * 3 + [1]) @ AFFINE)
    image.header.set_xyzt_units(unit, "sec")
    nibabel.save(image, tmp_path / "scan.nii")
    assert read_scan([tmp_path / "scan.nii"]).grid.spacing == (3, 2, 2)


@pytest.mark.parametrize("spacing", [0, np.nan, 1000])
def test_an_impossible_spacing_is_refused(tmp_path, spacing):
    image = nibabel.Nifti1Image(IMAGE, None)
    image.header["pixdim"][3] = spacing
    nibabel.save(image, tmp_path / "scan.nii")
    with pytest.raises(AutosegError, match=f"spacing of 1x1x{spacing} mm"):
        read_scan([tmp_path / "scan.nii"])


def test_a_huge_header_is_refused_before_any_voxel_is_read(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000,) * 3)
    (tmp_path / "scan.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(AutosegError, match="30000x30000x30000"):
        read_scan([tmp_path / "scan.nii"])


@pytest.mark.parametrize("name", ["scan.nii", "scan.nii.gz", "scan.png"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.6])
def test_a_file_that_is_cut_short_is_named(tmp_path, name, kept):
    path = tmp_path / name
    Image.fromarray(IMAGE[..., 8].astype(np.uint8)).save(path) if name.endswith("png") else save(path, IMAGE)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(AutosegError, match=f"{name} is empty, cut short or damaged"):
        read_scan([path])


def test_a_flipped_bit_fails_the_checksum(tmp_path):
    content = bytearray(gzip.compress(nibabel.Nifti1Image(IMAGE, AFFINE).to_bytes(), compresslevel=0))
    content[2000] ^= 1
    (tmp_path / "scan.nii.gz").write_bytes(content)
    with pytest.raises(AutosegError, match="damaged"):
        read_scan([tmp_path / "scan.nii.gz"])


def test_float_labels_are_rounded_but_fractions_are_refused(tmp_path):
    assert np.array_equal(read_mask(save(tmp_path / "a.nii", LABELS * 0.9999999)).data[0], LABELS.T)
    with pytest.raises(AutosegError, match=r"value 0\.5"):
        read_mask(save(tmp_path / "b.nii", LABELS * 0.5))


def test_labels_are_placed_by_world_position(tmp_path):
    scan = read_scan([save(tmp_path / "scan.nii", IMAGE)])
    labels = nibabel.Nifti1Image(LABELS, AFFINE)
    for variant, how in [
        (nibabel.Nifti1Image(LABELS, AFFINE + 1e-4 * np.eye(4, k=1)), "same"),
        (labels.as_reoriented(ORIENTATIONS[29]), "same"),
        (labels.slicer[2:, 1:-1], "resampled"),
    ]:
        nibabel.save(variant, tmp_path / "labels.nii")
        placed, placement = place(read_mask(tmp_path / "labels.nii"), scan)
        assert placement == how
        assert np.array_equal(placed, LABELS.T)
    for shift in (500, 20):
        with pytest.raises(AutosegError, match="lies outside"):
            place(read_mask(save(tmp_path / "far.nii", LABELS, AFFINE + shift * np.eye(4, k=3))), scan)


@pytest.mark.parametrize("spacing", [(1, 1, 1), (-1, -1, 1), (2, 2, 3)])
def test_a_label_without_a_header_follows_its_image_voxel_for_voxel(tmp_path, spacing):
    scan = read_scan([save(tmp_path / "scan.nii", IMAGE, AFFINE @ np.diag([-1, 1, -1, 1]))])
    placed, placement = place(read_mask(save(tmp_path / "labels.nii", LABELS, np.diag([*spacing, 1]))), scan)
    assert placement == "lost header"
    assert np.array_equal(placed > 0, scan.data[0] > 0)


@pytest.mark.parametrize("mode", ["L", "1", "P", "RGB", "RGBA", "inverted palette"])
def test_a_binary_picture_reads_alike_in_every_mode(tmp_path, mode):
    inside = LABELS[..., 8] > 0
    if mode == "inverted palette":
        picture = Image.fromarray((~inside).astype(np.uint8))
        picture.putpalette([255, 255, 255, 0, 0, 0])
    else:
        picture = Image.fromarray(inside.astype(np.uint8) * 255).convert(mode)
    picture.save(tmp_path / "mask.png")
    mask = read_mask(tmp_path / "mask.png").data[0, 0]
    assert mask.max() in (1, 255)
    assert np.array_equal(mask > 0, inside)


def test_a_mask_in_colours_is_written_back_in_them(tmp_path):
    pixels = np.array([(0, 0, 0), (255, 0, 0), (0, 0, 255), (255, 255, 255)], np.uint8)[np.arange(12).reshape(3, 4) % 4]
    Image.fromarray(pixels).save(tmp_path / "mask.png")
    mask = read_mask(tmp_path / "mask.png")
    assert len(np.unique(mask.data)) == 4
    (tmp_path / "copy.png").write_bytes(encode_mask(mask.data[0], mask, ".png"))
    assert np.array_equal(Image.open(tmp_path / "copy.png"), pixels)


def test_a_photograph_is_read_upright(tmp_path):
    pixels = np.zeros((16, 32), np.uint8)
    pixels[:8, :8] = 255
    exif = Image.Exif()
    exif[274] = 6  # show it turned clockwise
    Image.fromarray(pixels).save(tmp_path / "photo.jpg", exif=exif)
    assert np.array_equal(read_scan([tmp_path / "photo.jpg"]).data[0, 0] > 128, np.rot90(pixels, -1) > 128)


@pytest.mark.parametrize(
    "names",
    ["a.nii.gz", "a.mgz", "a.hdr.gz a.img.gz", "a.nrrd", "a.mha", "a.gipl.gz", "a.nhdr a.raw.gz", "a.mhd a.zraw"],
)
def test_damage_to_compressed_voxels_is_never_read_as_other_values(tmp_path, names):
    path, voxels, labels = tmp_path / names.split()[0], tmp_path / names.split()[-1], balls(0)[1].astype(np.uint8)
    if path.name in ("a.nii.gz", "a.mgz", "a.hdr.gz"):
        nibabel.save(nibabel.Nifti1Image(labels, AFFINE), path)
    else:
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(labels), str(path), useCompression=True)
    content, expected, refusals = voxels.read_bytes(), read_scan([path]).data, 0
    for at in range(len(content) - 150, len(content)):
        voxels.write_bytes(content[:at] + bytes([content[at] ^ 255]) + content[at + 1 :])
        try:
            assert np.array_equal(read_scan([path]).data, expected)
        except AutosegError:
            refusals += 1
    assert refusals > 100


@pytest.mark.parametrize("seed", range(4))
def test_whole_streams_of_any_length_pass_the_check(tmp_path, monkeypatch, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "voxels"
    monkeypatch.setattr(checksums, "_PIECE", int(rng.integers(50, 3000)))
    for size in rng.integers(1, 40_000, 20):
        data = (rng.random(size) < rng.choice([0, 0.01, 0.5])).tobytes()
        for stream in (zlib.compress(data), zlib.compress(data, wbits=10), gzip.compress(data) * 3):
            path.write_bytes(b"header" + stream + b"\n")
            checksums.verify(path, 6)
            path.write_bytes(b"header" + stream[:-3])
            with pytest.raises(EOFError):
                checksums.verify(path, 6)
