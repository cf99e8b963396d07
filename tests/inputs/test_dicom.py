"""DICOM in and out, through the commands."""

import shutil
import subprocess
from pathlib import Path

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from PIL import Image

import autoseg
from autoseg.io.dicom.contours import fill, trace
from tests.dicom_files import item, read_rtstruct, read_seg, series_uid, write_report, write_rtstruct, write_series
from tests.helpers import AFFINE, DATA, MASKS, balls, dice, load, needs_data, ok, read, refused, save, write

IMAGE, TRUTH = balls(100, values=(205, 850))
PREDICT = ("predict", "-i", "scans", "-o", "masks")
TILTED = AFFINE + 0.8 * np.eye(4)[:, [1]] @ np.eye(4)[[2]]


@pytest.fixture
def expected(workspace):
    ok("predict", "-i", save(Path("clean/a.nii"), IMAGE), "-o", "clean/masks")
    mask = load("clean/masks/a.nii")
    assert dice(mask == 850, TRUTH == 850) > 0.9
    return mask


def mask_of(files):
    return nibabel.as_closest_canonical(nibabel.load(f"masks/{series_uid(files)}.nii.gz"))


def compress(path, compressor):
    """By GDCM, which shares no code with what reads it."""
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    writer = sitk.ImageFileWriter()
    writer.SetFileName("packed.dcm")
    writer.SetImageIO("GDCMImageIO")
    writer.UseCompressionOn()
    writer.SetCompressor(compressor)
    dataset = pydicom.dcmread(path)
    writer.Execute(sitk.GetImageFromArray(dataset.pixel_array))
    packed = pydicom.dcmread("packed.dcm")
    dataset.file_meta.TransferSyntaxUID = packed.file_meta.TransferSyntaxUID
    dataset["PixelData"] = packed["PixelData"]
    dataset.save_as(path)
    return dataset.file_meta.TransferSyntaxUID.name


def test_a_series_gives_the_same_mask_however_it_is_stored(expected):
    turned = nibabel.Nifti1Image(IMAGE, AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]])
    descending = nibabel.Nifti1Image(IMAGE, AFFINE).as_reoriented([[0, 1], [1, 1], [2, -1]])
    variants = [
        write_series("scans/bare", IMAGE, name="IM{}"),
        write_series("scans/descending", np.asarray(descending.dataobj), descending.affine),
        write_series("scans/sagittal", np.asarray(turned.dataobj), turned.affine),
        write_series("scans/rescaled", IMAGE, slope=0.25),
        write_series("scans/enhanced", np.asarray(descending.dataobj), descending.affine, multi_frame=True),
        *(write_series(f"scans/{name}", IMAGE) for name in ("jpeg", "jpeg2000", "rle", "twice")),
    ]
    assert all("JPEG Lossless" in compress(path, "JPEG") for path in variants[5])
    assert all("JPEG 2000" in compress(path, "JPEG2000") for path in variants[6])
    for path in variants[7]:
        (dataset := pydicom.dcmread(path)).compress(pydicom.uid.RLELossless)
        dataset.save_as(path)
    shutil.copytree("scans/twice", "scans/twice again")
    ok(*PREDICT)
    for files in variants:
        assert np.allclose(mask_of(files).affine, AFFINE), files[0]
        assert np.array_equal(mask_of(files).dataobj, expected), files[0]
    ok("predict", "-i", variants[4][0], "-o", "one.nii.gz")
    assert load("one.nii.gz").sum() == expected.sum()


def test_a_tree_gives_a_mask_for_each_volume_of_the_models_modality(expected):
    wanted = [
        write_series(f"scans/{place}", IMAGE) for place in ("Müller Erika/study/2", "Müller Erika/study/3", "b/2")
    ]
    both = {"SeriesInstanceUID": "1.2.3"}
    for number in (1, 2):
        write_series("scans/phases", IMAGE, name=f"{number}-{{}}", AcquisitionNumber=number, **both)
    write_series("scans/phases", IMAGE[..., :1], name="scout", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **both)
    write_series("scans/b/mr", IMAGE, Modality="MR")
    write_series("scans/b/bolus", IMAGE[..., :1])
    write_report(Path("scans/b/report"))
    Image.new("L", (9, 9)).save("scans/logo.png")
    Path("scans/loop").symlink_to(".")
    text = ok(*PREDICT)
    names = {f"{name}.nii.gz" for name in (*map(series_uid, wanted), "1.2.3", "1.2.3-2")}
    assert {path.name for path in Path("masks").glob(MASKS)} == names
    assert all(np.array_equal(load(f"masks/{name}"), expected) for name in names)
    for cause in ("it is a scout", "the model is for CT", "a single slice", "SR series", "it is a picture"):
        assert cause in text
    assert "the model is for CT" in refused("predict", "-i", "scans/b/mr", "-o", "masks")


def test_a_faulty_series_is_refused_and_a_tilted_one_is_placed(expected):
    gap, uneven, cut, empty = (write_series(f"scans/{name}", IMAGE) for name in ("gap", "uneven", "cut", "empty"))
    gap[5].unlink()
    for level, path in enumerate(uneven[8:], 1):
        dataset = pydicom.dcmread(path)
        dataset.ImagePositionPatient[0] += level
        dataset.save_as(path)
    cut[3].write_bytes(cut[3].read_bytes()[:-100])
    empty[3].write_bytes(b"")
    tilted = write_series("scans/tilted", IMAGE, TILTED)
    text = refused(*PREDICT)
    for cause in (
        "has a missing slice",
        "to the side of a straight stack",
        f"{cut[3]} is empty, cut short",
        f"{empty[3]} is empty",
    ):
        assert cause in text
    assert len(list(Path("masks").glob(MASKS))) == 1
    assert np.allclose(mask_of(tilted).affine, TILTED)
    assert dice(mask_of(tilted).get_fdata() > 0, expected > 0) > 0.95


def errors_of(path):
    if not shutil.which("dciodvfy"):
        pytest.skip("dciodvfy, from dicom3tools, is not installed")
    report = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace").stderr
    assert "Segmentation" in report or "RTStructureSet" in report
    return [line for line in report.splitlines() if line.startswith("Error")]


@pytest.mark.parametrize("kind", ["dicom-seg", "rtstruct"])
@pytest.mark.parametrize(
    "options", [{}, {"multi_frame": True}, {"affine": TILTED}], ids=["plain", "enhanced", "tilted"]
)
def test_dicom_out_holds_the_mask_and_its_names_and_refers_to_the_series(workspace, kind, options):
    files, affine = write_series("scans", IMAGE, **options), options.get("affine", AFFINE)
    ok(*PREDICT)
    ok("predict", "-i", "scans", "-o", "out", "--format", kind)
    (path,), mask = Path("out").glob("*.dcm"), np.asarray(mask_of(files).dataobj)
    found = (read_seg if kind == "dicom-seg" else read_rtstruct)(path, mask.shape, affine)
    assert list(found) == ["label 205", "label 850"]
    assert all(np.array_equal(found[f"label {value}"], mask == value) for value in (205, 850))
    dataset, source = pydicom.dcmread(path), pydicom.dcmread(files[-1])
    assert (dataset.PatientName, dataset.StudyInstanceUID) == ("Müller^Erika", source.StudyInstanceUID)
    assert {source.SeriesInstanceUID, source.SOPInstanceUID} <= {e.value for e in dataset.iterall() if e.VR == "UI"}
    for sides in (("out", "masks"), ("masks", "out")):
        ok("evaluate", "-p", sides[0], "-r", sides[1], "-w", workspace, "--json", "scores.json")
        assert read("scores.json")["mean"]["dice"] == 1
    assert errors_of(path) == []


@pytest.mark.parametrize("kind", ["dicom-seg", "rtstruct"])
def test_an_empty_mask_is_dicom_too_and_other_scans_have_none(workspace, kind):
    write_series("scans", 0 * IMAGE)
    ok(*PREDICT, "--format", kind)
    (path,) = Path("masks").glob("*.dcm")
    found = (read_seg if kind == "dicom-seg" else read_rtstruct)(path, IMAGE.shape, AFFINE)
    assert not any(mask.any() for mask in found.values())
    assert "is none" in refused("predict", "-i", save(Path("a.nii"), IMAGE), "-o", "masks", "--format", kind)


@pytest.mark.parametrize("seed", range(10))
def test_contours_keep_every_pixel_hole_and_island(seed):
    inside = np.random.default_rng(seed).random((30, 23)) < 0.3 + 0.06 * seed
    assert np.array_equal(fill(trace(inside), inside.shape), inside)


def test_a_hospitals_export_is_a_dataset():
    """Most cases lack the core. Taught as what surrounds it there, it would never be found."""
    uids = []
    for number in range(8):
        image, labels = balls(number)
        files = write_series(f"export/p{number}/ct", image, PatientID=f"P{min(number, 6)}")
        structures = {["Liver", "liver_1", "LIVER"][number % 3]: labels > 0}
        structures |= {"Core": labels == 2} if number in (0, 1) else {"Core": labels > 2} if number == 2 else {}
        write_rtstruct(Path(f"export/p{number}/RS.dcm"), files, structures)
        uids.append(series_uid(files))
    write_series("export/unlabelled", IMAGE)
    text = ok("plan", "export", "--time", "20s", "-w", "w")
    assert "LIVER, Liver, liver_1" in text
    assert "Core: not annotated in 6 of 8 cases" in text
    plan = read("w/plan.json")
    assert plan["labels"]["targets"] == {"Liver": [1], "Core": [2]}
    assert plan["reasons"]["modality"] == "from DICOM"
    assert all((uids[6] in fold["val"]) == (uids[7] in fold["val"]) for fold in read("w/splits.json"))
    write("w/splits.json", [{"train": [uids[0], *uids[3:]], "val": uids[1:3]}])
    ok("train", "--fold", 0, "-w", "w", "--steps", 80)
    scores = read("w/models/3d_fullres/fold_0/validation.json")["cases"]
    assert scores[uids[1]]["labels"]["2"]["dice"] > 0.8
    assert scores[uids[2]]["labels"]["2"]["dice"] is None
    assert "Choose another -o" in refused("predict", "-i", "export/p0", "-o", "export/new", "-w", "w")


@pytest.mark.parametrize("kind", ["BINARY", "LABELMAP", "FRACTIONAL"])
def test_segmentations_by_another_writer_are_labels(kind):
    files = write_series("data/images/a", IMAGE, PatientBirthDate="", PatientSex="", AccessionNumber="")
    tissue = pydicom.sr.coding.Code("85756007", "SCT", "Tissue")
    segments = [highdicom.seg.SegmentDescription(n, name, tissue, tissue, "MANUAL") for n, name in ((1, "b"), (2, "A"))]
    numbers = np.searchsorted((0, 205, 850), TRUTH.T).astype(np.uint8)
    identity = pydicom.uid.generate_uid(), 1, pydicom.uid.generate_uid(), 1, "x", "x", "x", "x"
    Path("data/labels").mkdir()
    highdicom.seg.Segmentation(list(map(pydicom.dcmread, files)), numbers, kind, segments, *identity).save_as(
        "data/labels/a.dcm"
    )
    write("data/dataset.json", {"labels": {"a": 850, "B": 205}})
    assert "1 case of" in ok("check", "data")
    save(Path("truth/a.nii"), TRUTH)
    ok("evaluate", "-p", "truth", "-r", "data/labels", "--json", "scores.json")
    assert [label["dice"] for label in read("scores.json")["labels"].values()] == [1, 1]


def test_labels_of_another_scan_are_refused():
    files = write_series("export/ct", IMAGE)
    write_rtstruct(Path("export/far.dcm"), files, {"liver": TRUTH > 0}, AFFINE + 300 * np.eye(4, k=3))
    write_rtstruct(Path("export/orphan.dcm"), write_series("elsewhere", IMAGE), {"liver": TRUTH > 0})
    text = refused("check", "export")
    assert "far.dcm lies outside" in text
    assert "orphan.dcm refers to 0" in text


@needs_data
def test_a_real_series_gives_the_mask_of_its_nifti_copy(workspace):
    series = DATA / "ct-dicom/series"
    sitk.WriteImage(sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series))), "copy.nii")
    ok("predict", "-i", "copy.nii", "-o", "of-copy.nii", "--fast")
    ok("predict", "-i", series, "-o", "of-series.nii", "--fast")
    first, second = nibabel.load("of-copy.nii"), nibabel.load("of-series.nii")
    assert np.allclose(first.affine, second.affine)
    assert np.array_equal(first.dataobj, second.dataobj)
    assert np.any(first.dataobj)


def test_labels_go_with_the_phase_that_they_refer_to_and_numbered_structures_stay_apart():
    common = {"SeriesInstanceUID": "1.2.3", "FrameOfReferenceUID": "1.2.4"}
    phases = [write_series("export", IMAGE, name=f"{n}-{{}}", AcquisitionNumber=n, **common) for n in (1, 2)]
    for number in range(3):
        write_series("export/bolus", IMAGE[..., :1], name=f"{number}", SeriesInstanceUID="1.2.5", TriggerTime=number)
    path = write_rtstruct(Path("export/rs.dcm"), phases[1], {"Cord": TRUTH == 850, "Cord_5": TRUTH > 0})
    assert "refers to 2" in refused("check", "export")
    dataset = pydicom.dcmread(path)
    image = item(ReferencedSOPInstanceUID=pydicom.dcmread(phases[1][8]).SOPInstanceUID)
    dataset.ROIContourSequence[0].ContourSequence[0].ContourImageSequence = [image]
    dataset.save_as(path)
    write("export/dataset.json", {"labels": {"cord": 1}})
    (case,) = autoseg.check("export").cases
    assert (case.name, case.labelled_mm3) == ("1.2.3-2", 12 * np.sum(TRUTH == 850))


def test_contours_of_thicker_slices_are_refused_rather_than_learnt_as_stripes():
    files = write_series("export", IMAGE)
    write_rtstruct(Path("export/rs.dcm"), files, {"liver": TRUTH[..., ::2] > 0}, AFFINE @ np.diag([1, 1, 2, 1]))
    assert "do not lie in its scan's slices" in refused("check", "export")


def test_a_private_tag_that_cannot_be_parsed_stops_no_output(workspace):
    for path in write_series("scans", IMAGE):
        tag = b"\x10\x00\x10\x00PN"
        path.write_bytes(path.read_bytes().replace(tag, b"\x09\x00\x01\x10UL\x02\x00ab" + tag, 1))
    ok(*PREDICT, "--format", "rtstruct")
    assert read_rtstruct(next(Path("masks").glob("*.dcm")), IMAGE.shape, AFFINE)["label 850"].any()
