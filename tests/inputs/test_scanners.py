"""DICOM as real scanners, archives and anonymisers leave it."""

import zlib
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import encaps, uid

import autoseg
from autoseg.datasets.inputs import find_scans
from autoseg.datasets.references import read_reference
from autoseg.datasets.scans import load_scan
from autoseg.io.dicom import headers, tree, writing
from autoseg.io.formats import encode_mask, read_scan
from autoseg.plans.labels import Labels
from tests.dicom_files import item, read_seg, series_uid, write_rtstruct, write_series
from tests.helpers import AFFINE, MASKS, balls, load, ok, refused, save, write
from tests.inputs.test_dicom import errors_of

IMAGE, TRUTH = (array[:, :, 2:14] for array in balls(100))
LABELS = Labels(targets={"ball": (1,), "core": (2,)})
ONE_SERIES = {"SeriesInstanceUID": "1.2.3", "FrameOfReferenceUID": "1.2.4", "StudyInstanceUID": "1.2.5"}


def edit(files, change=lambda dataset, level: None, remove=(), **tags):
    for level, path in enumerate(files):
        dataset = pydicom.dcmread(path)
        dataset.update(tags)
        change(dataset, level)
        for keyword in remove:
            delattr(dataset, keyword)
        dataset.save_as(path)
    return files


def volumes(folder="scans"):
    return [load_scan(scan, None) for scan in find_scans(Path(folder), ["any"]).scans]


def holds(volume, image, affine=AFFINE):
    return np.array_equal(volume.data[0], image.T) and np.allclose(volume.grid.affine, affine[:, [2, 1, 0, 3]])


def written(volume, mask, *, contours):
    """Returns the mask as it reads back from a SEG or an RTSTRUCT."""
    Path("labels.dcm").write_bytes(writing.encode(mask, volume, LABELS, contours=contours))
    return read_reference([Path("labels.dcm")], volume, LABELS).mask


@pytest.mark.parametrize("header", ["count", "protocol", "none"])
def test_a_mosaic_is_one_volume(header):
    descending = header == "protocol"
    tiles = np.concatenate([IMAGE[..., ::-1] if descending else IMAGE, np.zeros((24, 22, 4))], -1)
    picture = tiles.T.reshape(4, 4, 22, 24).transpose(0, 2, 1, 3).reshape(88, 96).T[..., None]
    corner = AFFINE.copy()
    corner[:, 3] = AFFINE @ (-36, -33, 11 if descending else 0, 1)
    files = write_series("scans", picture, corner, Modality="MR", ImageType=["ORIGINAL", "PRIMARY", "MOSAIC"])
    stated = {
        "count": (0x0019100A, "US", 12),
        "protocol": (0x00291020, "OB", b"sSliceArray.lSize = 12\nsSliceArray.ucImageNumbTra = 0x1\n"),
        "none": (0x00191008, "CS", "IMAGE"),
    }
    edit(files, lambda dataset, _: dataset.add_new(*stated[header]), SpacingBetweenSlices=3)
    if header == "none":
        with pytest.raises(autoseg.AutosegError, match="mosaic that does not say how many"):
            volumes()
    else:
        (volume,) = volumes()
        assert holds(volume, IMAGE)
        assert np.array_equal(written(volume, TRUTH.T, contours=False), TRUTH.T)


def test_a_position_is_found_wherever_it_is_kept():
    def retire(dataset, _):
        dataset.ImagePosition, dataset.ImageOrientation = dataset.ImagePositionPatient, dataset.ImageOrientationPatient

    def as_spect(dataset, _):
        shared = dataset.SharedFunctionalGroupsSequence[0]
        detector = item(
            ImagePositionPatient=[20, -31, 7 + 3 * 11],
            **{e.keyword: e.value for e in shared.PlaneOrientationSequence[0]},
        )
        dataset.update({"DetectorInformationSequence": [detector], "SliceVector": list(range(1, 13))})

    edit(write_series("scans/retired", IMAGE), retire, ["ImagePositionPatient", "ImageOrientationPatient"])
    groups = ["SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"]
    spect = write_series("scans/spect", IMAGE[..., ::-1], multi_frame=True, Modality="NM", RescaleIntercept=-1024)
    edit(spect, as_spect, groups, PixelSpacing=[2, 2], SpacingBetweenSlices=-3)
    assert [holds(volume, IMAGE) for volume in volumes()] == [True, True]


@pytest.mark.parametrize("tag", ["NominalPercentageOfCardiacPhase", "InversionTime", "private", "InstanceNumber"])
def test_volumes_of_one_series_are_told_apart_by_any_attribute_or_by_their_order(tag):
    for number in range(2):

        def mark(dataset, level, number=number):
            # Where a tag tells them apart, their order says the opposite at every other slice.
            dataset.InstanceNumber = (
                12 * number + level if tag == "InstanceNumber" else 2 * level + (number + level) % 2
            )
            if tag != "InstanceNumber":
                dataset.add_new(0x00431039 if tag == "private" else tag, "FL" if tag[0] == "N" else "DS", 40 + number)

        edit(write_series("scans", IMAGE + number, name=f"{number}-{{}}", **ONE_SERIES), mark)
    assert [holds(volume, IMAGE + number) for number, volume in enumerate(volumes())] == [True, True]


def test_volumes_of_one_file_are_told_apart_and_their_measures_may_be_per_frame():
    def per_frame(dataset, _):
        measures = dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence
        del dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence
        frames = dataset.PerFrameFunctionalGroupsSequence
        for index, frame in enumerate(frames):
            frame.PlanePositionSequence[0].ImagePositionPatient[2] = 7 + 3 * (index % 12)
            frame.PixelMeasuresSequence = measures
            frame.MRImageFrameTypeSequence = [item(ComplexImageComponent="PHASE" if index // 12 else "MAGNITUDE")]

    (path,) = edit(write_series("scans", np.concatenate([IMAGE, IMAGE + 1], -1), multi_frame=True), per_frame)
    first, second = volumes()
    assert holds(first, IMAGE)
    assert holds(second, IMAGE + 1)
    assert np.array_equal(written(second, TRUTH.T, contours=False), TRUTH.T)
    assert np.array_equal(read_seg("labels.dcm", IMAGE.shape, AFFINE)["core"], TRUTH == 2)
    frames = pydicom.dcmread("labels.dcm").PerFrameFunctionalGroupsSequence
    sources = [frame.DerivationImageSequence[0].SourceImageSequence[0] for frame in frames]
    assert {source.ReferencedSOPInstanceUID for source in sources} == {pydicom.dcmread(path).SOPInstanceUID}
    assert min(source.ReferencedFrameNumber for source in sources) > 12
    assert errors_of("labels.dcm") == []


def test_series_are_grouped_by_folder_where_an_anonymiser_has_spoilt_the_uids():
    for number in range(2):
        edit(write_series(f"scans/{number}", IMAGE + number), SeriesInstanceUID="", StudyInstanceUID="")
    edit(write_series("scans/2", IMAGE + 2), lambda dataset, level: setattr(dataset, "SeriesInstanceUID", f"1.{level}"))
    for number in (3, 4):
        write_series(f"scans/{number}", IMAGE + number, PatientID=f"P{number}", **ONE_SERIES)
    scans = find_scans(Path("scans"), ["any"]).scans
    assert len({scan.name for scan in scans}) == 5
    assert all(holds(load_scan(scan, None), IMAGE + int(scan.path.name)) for scan in scans)


def test_acquisitions_are_joined_where_they_continue_and_kept_apart_where_they_repeat(caplog):
    whole = nibabel.Nifti1Image(IMAGE, AFFINE)
    for folder, parts in (("joined", (slice(0, 7), slice(6, 12))), ("apart", (slice(0, 12), slice(2, 9)))):
        for number, part in enumerate(whole.slicer[:, :, part] for part in parts):
            write_series(
                folder, part.get_fdata(), part.affine, name=f"{number}-{{}}", AcquisitionNumber=number, **ONE_SERIES
            )
    (joined,) = volumes("joined")
    assert holds(joined, IMAGE)
    assert "1 slice where others lie" in caplog.text
    assert [volume.grid.shape[0] for volume in volumes("apart")] == [12, 7]


@pytest.mark.parametrize(
    "heights", [[0, 4, 8, 12, 16, 20, 25.5, 32.5, 39.5, 46.5, 53.5, 60.5], [*range(0, 15, 3), *range(18, 60, 6)]]
)
def test_a_protocol_of_two_spacings_gets_an_even_grid_and_labels_on_its_own_slices(heights, caplog):
    def place(dataset, level):
        dataset.ImagePositionPatient[2], dataset.SliceThickness = heights[level], 4 if level < 6 else 7

    files = edit(write_series("scans", np.broadcast_to(2 * np.array(heights), IMAGE.shape)), place)
    (volume,) = volumes()
    assert "uneven distances" in caplog.text
    grid_heights = volume.grid.affine[2, 3] + volume.grid.spacing[0] * np.arange(volume.grid.shape[0])
    assert np.allclose(volume.data[0, :, 0, 0], 2 * grid_heights, atol=0.01)
    assert np.allclose(grid_heights[[0, -1]], (0, heights[-1]), atol=0.01)
    mask = np.ones(volume.grid.shape, np.uint8) * (TRUTH[..., 6].T > 0)
    assert np.array_equal(written(volume, mask, contours=True), mask)
    contours = pydicom.dcmread("labels.dcm").ROIContourSequence[0].ContourSequence
    assert sorted(float(contour.ContourData[2]) for contour in contours) == heights
    assert np.array_equal(written(volume, mask, contours=False), mask)
    written(volume, mask, contours=True)
    edit([Path("labels.dcm").rename("scans/labels.dcm")], Manufacturer="a planning system")
    Path(f"{series_uid(files)}.nii").write_bytes(encode_mask(mask, volume, ".nii"))
    write("scans/dataset.json", {"labels": {"ball": 1}})
    assert autoseg.evaluate(f"{series_uid(files)}.nii", "scans").mean["dice"] == 1
    files[8].unlink()
    with pytest.raises(autoseg.AutosegError, match="missing slice"):
        volumes()


def test_radiographs_and_ultrasound_are_cases_with_their_own_spacing():
    geometry = ["ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SliceThickness"]
    region = item(PhysicalUnitsXDirection=3, PhysicalUnitsYDirection=3, PhysicalDeltaX=0.04, PhysicalDeltaY=0.03)
    for modality, tags in (
        ("DX", {"ImagerPixelSpacing": [0.3, 0.4]}),
        ("US", {"SequenceOfUltrasoundRegions": [region]}),
    ):
        for number in range(3):
            files = write_series(f"{modality}/images", IMAGE[..., number + 4, None], name=f"c{number}.dcm")
            edit(files, remove=geometry, Modality=modality, **tags)
            Path(modality, "labels").mkdir(exist_ok=True)
            Image.fromarray(TRUTH[..., number + 4].T.astype(np.uint8)).save(f"{modality}/labels/c{number}.png")
        facts = autoseg.check(modality)
        assert [(case.spacing[1:], case.shape) for case in facts.cases] == [((0.3, 0.4), (1, 22, 24))] * 3
        assert facts.channels[0].name == modality
    mask = (volume := read_scan(files)).grid.to_canonical(TRUTH[None, ..., 6:7])[0]
    assert np.array_equal(written(volume, mask, contours=False), mask)
    assert errors_of("labels.dcm") == []


def encapsulate(dataset, syntax, frames):
    dataset.PixelData, dataset.file_meta.TransferSyntaxUID = encaps.encapsulate(frames), uid.UID(syntax)
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True


def save_as_it_is(dataset, path):
    """pydicom writes no transfer syntax that it does not know, so a known one of that length stands in."""
    syntax = dataset.file_meta.TransferSyntaxUID
    stand_in = {21: uid.JPEGBaseline8Bit, 22: uid.JPEGBaseline8Bit, 23: uid.HTJ2K}[len(syntax)]
    dataset.file_meta.TransferSyntaxUID = stand_in
    dataset.save_as(path)
    path.write_bytes(path.read_bytes().replace(stand_in.encode(), syntax.encode().ljust(len(stand_in), b"\0")))


def deflate(content):
    return zlib.compress(content, wbits=-15)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEG2000Lossless, lambda bits: imagecodecs.jpeg2k_encode(bits, codecformat="j2k", bitspersample=13)),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEGLosslessSV1, lambda bits: imagecodecs.jpeg8_encode(bits, lossless=True, bitspersample=13)),
        ("1.2.840.10008.1.2.4.110", imagecodecs.jpegxl_encode),
        ("1.2.840.10008.1.2.8.1", lambda bits: deflate(bits.tobytes())),
    ],
    ids=["jpeg 2000", "jpeg-ls", "lossless jpeg", "jpeg xl", "deflate"],
)
def test_signed_values_of_13_bits_survive_every_codec(syntax, encode):
    for level, path in enumerate(write_series("scans", IMAGE, BitsStored=13, HighBit=12, PixelRepresentation=1)):
        (dataset := pydicom.dcmread(path)).RescaleIntercept = 0
        encapsulate(dataset, syntax, [encode(np.ascontiguousarray(IMAGE[..., level].T).view(np.uint16) & 0x1FFF)])
        save_as_it_is(dataset, path)
    assert holds(volumes()[0], IMAGE)


def test_video_is_refused_by_its_name_and_not_called_damaged():
    (path,) = write_series("scans", IMAGE[..., :1])
    encapsulate(dataset := pydicom.dcmread(path), uid.MPEG4HP41, [b"film"])
    dataset.save_as(path)
    with pytest.raises(autoseg.AutosegError, match="compressed as MPEG-4"):
        volumes()


def test_monochrome1_and_lookup_tables_give_the_real_values():
    bright = IMAGE + 200
    inverted = {"Modality": "MR", "PhotometricInterpretation": "MONOCHROME1", "BitsStored": 10, "HighBit": 9}
    write_series("scans/inverted", 1023 - bright - 1024, RescaleIntercept=0, **inverted)

    def look_up(dataset, _):
        dataset.ModalityLUTSequence = [table := item()]
        table.add_new("LUTDescriptor", "US", [1000, 0, 16])
        table.add_new("LUTData", "OW", np.arange(1000, dtype="<u2")[::-1].tobytes())

    edit(write_series("scans/table", 999 - bright - 1024), look_up, ["RescaleSlope", "RescaleIntercept"])
    assert [holds(volume, bright) for volume in volumes()] == [True, True]


@pytest.mark.parametrize("kind", ["frames within a byte", "deflated frames", "label map"])
def test_a_seg_is_read_whatever_its_packing_and_its_background(kind):
    truth, files = TRUTH[:23, :21], write_series("data/images/a", IMAGE[:23, :21])
    written(volume := read_scan([files[0].parent]), truth.T, contours=False)
    dataset, path = pydicom.dcmread("labels.dcm"), Path("labels.dcm")
    if kind == "deflated frames":
        frames = [deflate(np.packbits(frame, bitorder="little").tobytes()) for frame in dataset.pixel_array]
        encapsulate(dataset, "1.2.840.10008.1.2.8.1", frames)
        save_as_it_is(dataset, path)
    elif kind == "label map":  # the ball is 0, the core 2, and the background 7
        frames = [
            f
            for f in dataset.PerFrameFunctionalGroupsSequence
            if f.SegmentIdentificationSequence[0].ReferencedSegmentNumber == 1
        ]
        levels = [round((frame.PlanePositionSequence[0].ImagePositionPatient[2] - 7) / 3) for frame in frames]
        dataset.update({"SegmentationType": "LABELMAP", "BitsAllocated": 8, "BitsStored": 8, "HighBit": 7})
        dataset.update({"PerFrameFunctionalGroupsSequence": frames, "NumberOfFrames": len(frames)})
        dataset.add_new("PixelPaddingValue", "US", 7)
        dataset.SegmentSequence[0].SegmentNumber = 0
        dataset.SegmentSequence.append(item(SegmentNumber=7, SegmentLabel="Air"))
        dataset.PixelData = np.array([7, 0, 2], np.uint8)[truth.T[levels]].tobytes()
        dataset.save_as(path)
    assert np.array_equal(read_reference([path], volume, LABELS).mask, truth.T)


def test_a_couch_beyond_the_scan_is_clipped_and_a_new_frame_of_reference_is_noted():
    files, couch, organ = write_series("export", IMAGE), np.zeros((24, 22, 60), bool), np.zeros((24, 22, 60), bool)
    couch[2:20, 1:3], organ[..., :12] = True, TRUTH > 0
    path = write_rtstruct(Path("export/rs.dcm"), files, {"organ": organ, "couch": couch})
    edit(
        [path], lambda dataset, _: dataset.ReferencedFrameOfReferenceSequence[0].update({"FrameOfReferenceUID": "1.9"})
    )
    assert "another frame of reference" in ok("check", "export")
    volumes_mm3 = [facts.volume_mm3 for facts in autoseg.check("export").label_facts]
    assert volumes_mm3 == pytest.approx([12 * organ.sum(), 12 * (couch[..., :12] & ~organ[..., :12]).sum()], rel=0.01)


def test_pet_is_placed_on_its_ct_in_an_export_and_in_a_tree():
    coarse = AFFINE @ np.array([[2, 0, 0, 0.5], [0, 2, 0, 0.5], [0, 0, 1, 0], [0, 0, 0, 1]])
    files = write_series("export/ct", IMAGE, FrameOfReferenceUID="1.2")
    write_series("export/pet", np.indices((12, 11, 12))[0] * 20 + 5, coarse, Modality="PT", FrameOfReferenceUID="1.2")
    write_rtstruct(Path("export/rs.dcm"), files, {"tumour": TRUTH > 0})
    write("export/dataset.json", {"channel_names": ["CT", "PET"]})
    assert [channel.name for channel in autoseg.check("export").channels] == ["CT", "PET"]
    (scan,) = find_scans(Path("export"), ["CT", "PET"], "CT").scans
    assert np.allclose(load_scan(scan, ["CT", "PET"]).data[1, 5, 5, 1:-1], 10 * np.arange(1, 23))


@pytest.mark.parametrize("kind", ["dicom-seg", "rtstruct"])
def test_our_own_dicom_is_no_label_until_it_is_corrected_or_allowed(workspace, kind):
    files = write_series("export/ct", IMAGE)
    ok("predict", "-i", "export", "-o", "out", "--format", kind)
    path = next(Path("out").glob("*.dcm")).rename("export/ours.dcm")
    assert "own unedited predictions" in refused("check", "export")
    theirs = write_rtstruct(Path("export/theirs.dcm"), files, {"label 205": TRUTH > 0})
    assert "Left out, as they are autoseg's own" in ok("check", "export")
    theirs.unlink()
    write("export/dataset.json", {"predictions_as_labels": True})
    ok("check", "export")
    write("export/dataset.json", {})
    dataset = pydicom.dcmread(path)
    if kind == "rtstruct":
        del dataset.ROIContourSequence[0].ContourSequence[0]
    else:
        dataset.PixelData = b"\1" + dataset.PixelData[1:]
    dataset.save_as(path)
    ok("check", "export")


def test_headers_are_read_once_and_again_when_a_file_changes(monkeypatch):
    files, opened = write_series("scans/a", IMAGE, name="IM{}"), []
    write_series("scans/b", IMAGE, PatientID="Erika's number")
    monkeypatch.setattr(tree, "read_instance", lambda path: opened.append(path) or headers.read_instance(path))
    first, second = (tree.read_tree(Path(root)).volumes for root in ("scans", "scans"))
    assert len(opened) == 24
    assert [(v.first, v.planes) for v in first] == [(v.first, v.planes) for v in second]
    edit(files, Modality="MR")
    assert [volume.first.modality for volume in tree.read_tree(Path("scans").absolute()).volumes] == ["MR", "CT"]
    assert len(opened) == 36


def test_a_mask_says_whose_it_is(workspace):
    files = write_series("scans/p1", IMAGE, SeriesDescription="Abdomen 3.0")
    ok("predict", "-i", "scans", "-o", "masks", "--preview")
    (path,) = Path("masks").glob(MASKS)
    assert all(words in Path("masks/volumes.csv").read_text() for words in ("scans/p1", "Abdomen 3.0"))
    preview = Image.open(next(Path("masks/previews").glob("*.png")))
    assert (preview.text["Title"], preview.text["Description"]) == (series_uid(files), "label 205, label 850")
    predictor = autoseg.Predictor(workspace=workspace)
    for source in ("scans/p1", save(Path("a.nii"), IMAGE)):
        assert np.array_equal((mask := predictor(source)).dataobj, load(path))
        assert np.allclose(mask.affine, AFFINE)
