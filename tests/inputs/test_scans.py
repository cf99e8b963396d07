"""Scans as users bring them, through `predict`. The numbers are those of the table in docs/inputs.md."""

import shutil
from pathlib import Path

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from scipy import ndimage
from scipy.spatial.transform import Rotation

from tests.dicom_files import LPS, series_uid, write_series
from tests.helpers import AFFINE, MASKS, ORIENTATIONS, balls, dice, load, ok, refused, save

IMAGE, TRUTH = balls(100, values=(205, 850))
PREDICT = ("predict", "-i", "scans", "-o", "masks")
GEOMETRY = (
    *("qform_code", "sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


@pytest.fixture
def expected(workspace):
    save(Path("scans/clean.nii"), IMAGE)
    ok(*PREDICT)
    mask = load("masks/clean.nii")
    assert dice(mask == 850, TRUTH == 850) > 0.9
    return mask


def same_header(name):
    scan, mask = (nibabel.load(f"{folder}/{name}") for folder in ("scans", "masks"))
    return mask.shape == scan.shape[:3] and all(np.array_equal(scan.header[f], mask.header[f]) for f in GEOMETRY)


def with_forms(qform, sform):
    image = nibabel.Nifti1Image(IMAGE, None)
    image.header.set_qform(qform, 1)
    image.header.set_sform(sform, 4)
    return image


def in_units(unit, factor):
    image = nibabel.Nifti1Image(IMAGE, np.diag([factor] * 3 + [1]) @ AFFINE)
    image.header.set_xyzt_units(unit)
    return image


def scaled():
    image = nibabel.Nifti1Image(((IMAGE + 1000) * 4).astype(np.uint16), AFFINE)
    image.header.set_slope_inter(0.25, -1000)
    return image


def big_endian():
    image = nibabel.Nifti1Image(IMAGE, AFFINE, nibabel.Nifti1Header(endianness=">"))
    image.set_data_dtype(np.int16)
    return image


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: with_forms(AFFINE, np.eye(4)), id="identity sform"),
        pytest.param(lambda: with_forms(AFFINE, AFFINE + 9 * np.eye(4, k=3)), id="two forms"),
        pytest.param(lambda: nibabel.Nifti1Image(IMAGE, AFFINE + 1e-3 * np.diag([1, 1, 0], 1)), id="not orthonormal"),
        pytest.param(lambda: nibabel.Nifti1Image(IMAGE, AFFINE + 0.5 * np.diag([0, 1, 0], 1)), id="tilt"),
        pytest.param(lambda: in_units("meter", 1e-3), id="metres"),
        pytest.param(lambda: in_units("micron", 1e3), id="microns"),
        pytest.param(lambda: nibabel.Nifti1Image(IMAGE[..., None], AFFINE), id="a fourth axis"),
        pytest.param(scaled, id="scaled uint16"),
        pytest.param(big_endian, id="big-endian"),
        pytest.param(lambda: nibabel.Nifti1Image(IMAGE.astype(np.float64), AFFINE), id="float64"),
    ],
)
def test_the_same_mask_under_the_files_own_header(expected, make):
    nibabel.save(make(), "scans/odd.nii")
    ok(*PREDICT)
    assert np.array_equal(load("masks/odd.nii"), expected)
    assert same_header("odd.nii")
    assert nibabel.load("masks/odd.nii").dataobj.slope == 1


@pytest.mark.parametrize("spacing", [0, np.nan, 1000])
def test_an_impossible_spacing_is_named_in_every_format(expected, spacing):
    image = nibabel.Nifti1Image(IMAGE, None)
    image.header["pixdim"][3] = spacing
    nibabel.save(image, "scans/a.nii")
    Path("scans/b.mha").write_bytes(
        f"NDims = 3\nDimSize = 24 22 16\nElementSpacing = 1 1 {spacing}\nElementType = MET_SHORT\n".encode()
        + b"ElementDataFile = LOCAL\n"
        + IMAGE.T.tobytes()
    )
    nrrd.write("scans/c.nrrd", IMAGE, {"spacings": [1, 1, spacing]})
    lines = refused(*PREDICT).splitlines()
    assert [f"{spacing}" in line and "spacing" in line for line in lines[-3:]] == [True] * 3


def test_small_constant_and_undefined_scans(expected):
    for name, array in {"small": IMAGE[6:18, 5:17, 2:14], "flat": 0 * IMAGE + 7, "nan": IMAGE * np.nan}.items():
        save(Path(f"scans/{name}.nii"), array)
    ok(*PREDICT)
    assert dice(load("masks/small.nii") > 0, TRUTH[6:18, 5:17, 2:14] > 0) > 0.8
    assert not load("masks/flat.nii").any()
    assert not load("masks/nan.nii").any()


def test_a_windowed_ct_is_refused_unless_the_user_insists(expected):
    save(Path("scans/windowed.nii"), np.clip((IMAGE + 150) * 0.5, 0, 255).astype(np.uint8))
    assert "Hounsfield" in refused(*PREDICT)
    ok(*PREDICT, "--skip-intensity-check")


def test_strays_are_ignored(expected):
    for name in ("._clean.nii", ".DS_Store", "Thumbs.db", "README", "README.md", "notes.txt"):
        Path("scans", name).write_bytes(b"\0\5\x16\7 stray")
    assert "kept 1" in ok(*PREDICT)
    assert len(list(Path("masks").glob(MASKS))) == 1


@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".tif"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_file_that_is_cut_short_is_named_in_every_format(expected, suffix, packed):
    sitk.WriteImage(sitk.ReadImage("scans/clean.nii"), f"whole{suffix}", packed)
    content = Path(f"whole{suffix}").read_bytes()
    for name, share in (("empty", 0), ("head", 0.01), ("most", 0.8)):
        Path(f"scans/{name}{suffix}").write_bytes(content[: int(share * len(content))])
    text = refused(*PREDICT)
    assert text.count("is empty, cut short or damaged") == 3, text


@pytest.mark.parametrize(
    ("name", "mask"), [("a.nrrd", "a.nrrd"), ("a.nhdr", "a.nrrd"), ("a.mha", "a.mha"), ("a.mhd", "a.mha")]
)
def test_nrrd_and_metaimage(expected, name, mask):
    scan = sitk.DICOMOrient(sitk.ReadImage("scans/clean.nii"), "PIL")
    sitk.WriteImage(scan, f"scans/{name}")
    ok(*PREDICT)
    found = sitk.ReadImage(f"masks/{mask}")
    for part in ("GetSize", "GetSpacing", "GetOrigin", "GetDirection"):
        assert getattr(found, part)() == pytest.approx(getattr(scan, part)())
    assert np.array_equal(sitk.GetArrayFromImage(sitk.DICOMOrient(found, "RAS")).T, expected)
    for raw in Path("scans").glob("*.raw"):  # an edit to the voxels alone is another scan
        raw.write_bytes(bytes(raw.stat().st_size))
        ok(*PREDICT)
        assert not sitk.GetArrayFromImage(sitk.ReadImage(f"masks/{mask}")).any()


def test_nrrd_in_microns_and_capitals(expected):
    header = {"space": "RAS", "space directions": 1e3 * AFFINE[:3, :3], "space origin": 1e3 * AFFINE[:3, 3]}
    nrrd.write("a.nrrd", IMAGE, header | {"space units": ["microns"] * 3})
    shutil.move("a.nrrd", "scans/é.NRRD")
    ok(*PREDICT)
    mask, found = nrrd.read("masks/é.NRRD")
    assert np.array_equal(mask, expected)
    assert found["space units"] == ["microns"] * 3
    assert np.allclose(found["space directions"], 1e3 * (LPS @ AFFINE)[:3, :3])


@pytest.mark.parametrize("kind", ["imagej", "imagej without axes", "ome", "sidecar", "pages", "lzw"])
def test_a_tiff_stack_with_its_spacing(expected, kind):
    pages, path = IMAGE[::-1, ::-1].T.astype(np.float32), "scans/a.tif"
    if kind.startswith("imagej"):
        metadata = {"spacing": 3000, "unit": "micron"} | ({"axes": "ZYX"} if kind == "imagej" else {})
        tifffile.imwrite(path, pages, imagej=True, resolution=(1 / 2000, 1 / 2000), metadata=metadata)
    elif kind == "ome":
        sizes = {f"PhysicalSize{axis}": size for axis, size in zip("XYZ", (2000, 2000, 3000), strict=True)}
        tifffile.imwrite(path, pages, ome=True, metadata={"axes": "ZYX", **sizes})
    else:
        Path("scans/a.json").write_text('{"spacing": [3, 2, 2]}')
        for part in pages if kind == "pages" else [pages]:
            tifffile.imwrite(path, part, append=True, compression="lzw" if kind == "lzw" else None)
    ok(*PREDICT)
    with tifffile.TiffFile("masks/a.tif") as file:
        assert np.array_equal(file.asarray(), expected[::-1, ::-1].T)
        assert (file.imagej_metadata["spacing"], file.pages.first.resolution) == (3, pytest.approx((0.5, 0.5)))


@pytest.mark.parametrize("seed", range(24))
def test_a_marker_comes_back_where_it_lies_in_the_world(workspace, seed):
    """Over orientations, rotations, spacings, shears, shapes, types and formats."""
    rng, kind = np.random.default_rng(seed), ("nii", "nii.gz", "nrrd", "mha", "dicom", "nii")[seed % 6]
    spacing, affine = AFFINE.diagonal()[:3] * rng.uniform(0.5, 1.3, 3), np.eye(4)
    shape = np.ceil(rng.uniform(1, 1.3, 3) * (24, 22, 16) * AFFINE.diagonal()[:3] / spacing).astype(int)
    shear = np.eye(3) + rng.uniform(-0.15, 0.15) * np.diag([0, kind != "dicom"], 1)
    affine[:3, :3] = Rotation.from_rotvec(rng.uniform(-0.3, 0.3, 3)).as_matrix() @ shear * spacing
    affine[:3, 3] = rng.uniform(-500, 500, 3)
    marker = affine[:3] @ (*((shape - 1) / 2 + rng.uniform(-6, 6, 3) / spacing), 1)
    world = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    distance = np.linalg.norm((world - marker) / AFFINE.diagonal()[:3], axis=-1)
    values = np.array([-100, 300, 100])[(distance < 6).astype(int) + (distance < 3.5)] + rng.normal(0, 10, shape)
    dtype = rng.choice(["int16", "int32", "float32", "float64"])
    scan = nibabel.Nifti1Image(values.astype(dtype), affine).as_reoriented(ORIENTATIONS[rng.integers(48)])
    array, affine, name = np.asarray(scan.dataobj), scan.affine, f"a.{kind}"
    Path("scans").mkdir()
    if kind == "dicom":
        name = f"{series_uid(write_series('scans', array, affine))}.nii.gz"
    elif kind.startswith("nii"):
        nibabel.save(scan, f"scans/{name}")
    else:
        image, sizes = sitk.GetImageFromArray(array.T), np.linalg.norm(affine[:3, :3], axis=0)
        image.SetSpacing(sizes)
        image.SetOrigin((LPS @ affine)[:3, 3])
        image.SetDirection(((LPS @ affine)[:3, :3] / sizes).ravel())
        sitk.WriteImage(image, f"scans/{name}")
    ok(*PREDICT)
    if "nii" in name:
        mask = nibabel.load(f"masks/{name}")
        found = mask.affine[:3] @ (*ndimage.center_of_mass(mask.get_fdata() > 0), 1)
        assert kind == "dicom" or same_header(name)
    else:
        mask = sitk.ReadImage(f"masks/{name}")
        centre = ndimage.center_of_mass(sitk.GetArrayFromImage(mask).T > 0)
        found = LPS[:3, :3] @ mask.TransformContinuousIndexToPhysicalPoint(centre)
        for part in ("GetSize", "GetSpacing", "GetOrigin", "GetDirection"):
            assert getattr(mask, part)() == pytest.approx(getattr(image, part)(), abs=1e-9)
    assert np.linalg.norm(found - marker) < 0.6  # millimetres, of voxels of 1 to 4
