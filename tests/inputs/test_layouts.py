"""Datasets as they are distributed, and the files in them that are no scans."""

import gzip
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy import ndimage

import autoseg
from autoseg.datasets.inputs import find_scans
from autoseg.datasets.layouts import open_dataset
from autoseg.datasets.references import read_reference
from autoseg.datasets.scans import load_scan
from autoseg.io import nifti
from autoseg.io.formats import read_scan
from tests.helpers import AFFINE, MASKS, balls, load, ok, read, refused, save, write

IMAGE, TRUTH = balls(0)
# Each file of a case, by what it holds. In a name, {p} is the patient and {v} the visit.
LAYOUTS = {
    "totalsegmentator": {
        "s{p}{v}/ct": "image",
        "s{p}{v}/segmentations/liver": "rim",
        "s{p}{v}/segmentations/tumour": "core",
    },
    "a folder of organs": {"images/c{p}{v}": "image", "labels/c{p}{v}/liver": "rim", "labels/c{p}{v}/tumour": "core"},
    "bids": {
        "sub-{p}/ses-{v}/anat/sub-{p}_ses-{v}_T1w": "image",
        "sub-{p}/ses-{v}/anat/sub-{p}_ses-{v}_FLAIR": "coarse",
        "derivatives/manual/sub-{p}/ses-{v}/anat/sub-{p}_ses-{v}_dseg": "labels",
        "derivatives/fmriprep/sub-{p}/ses-{v}/anat/sub-{p}_ses-{v}_desc-brain_mask": "body",
    },
    "acdc": {
        "training/patient{p}/patient{p}_frame0{v}": "image",
        "training/patient{p}/patient{p}_frame0{v}_gt": "labels",
        "training/patient{p}/patient{p}_4d": "film",
    },
    "deepmedic": {
        "p{p}{v}/Flair_subtrMeanDivStd": "image",
        "p{p}{v}/T1c_subtrMeanDivStd": "negative",
        "p{p}{v}/brainmask": "body",
        "p{p}{v}/OTMultiClass": "labels",
    },
    "patterns": {
        "p{p}/visit{v}/x{p}_art": "image",
        "p{p}/visit{v}/x{p}_ven": "negative",
        "p{p}/visit{v}/gold": "labels",
    },
    "manifest": {"scans/{p}/{v}/image": "image", "drawn/{p}-{v}": "labels"},
}
OPTIONS = {"deepmedic": ("--label", "OT*"), "patterns": ("--images", "*_ART.nii.gz", "--label", "gold")}


def build(layout, root=Path("data")):
    for patient in range(3):
        for visit in (1, 2):
            image, labels = balls(2 * patient + visit)
            arrays = {"image": image, "negative": -image, "labels": labels, "rim": labels == 1, "core": labels == 2}
            arrays |= {"body": image < 1000, "film": np.stack([image] * 3, -1), "coarse": image[::2, ::2]}
            for name, kind in LAYOUTS[layout].items():
                affine = AFFINE @ np.diag([2, 2, 1, 1]) if kind == "coarse" else AFFINE
                save(root / f"{name.format(p=patient, v=visit)}.nii.gz", arrays[kind].astype(np.int16), affine)
    if layout != "manifest":
        return root
    rows = [f"{p}-{v},scans/{p}/{v}/image.nii.gz,drawn/{p}-{v}.nii.gz,P{p}" for p in range(3) for v in (1, 2)]
    (root / "list.csv").write_text("\n".join(["case,image,label,patient", *rows]))
    return root / "list.csv"


@pytest.mark.parametrize(
    ("layout", "channels", "patients"),
    [
        ("totalsegmentator", ["ct"], 6),
        ("a folder of organs", ["CT"], 6),
        ("bids", ["T1w", "FLAIR"], 3),
        ("acdc", ["CT"], 3),
        ("deepmedic", ["Flair_subtrMeanDivStd", "T1c_subtrMeanDivStd"], 6),
        ("patterns", ["CT"], 3),
        ("manifest", ["CT"], 3),
    ],
)
def test_a_layout_goes_through_every_command_as_it_is(layout, channels, patients):
    root, options = build(layout), OPTIONS.get(layout, ())
    assert f"6 cases of {patients} patients, with 2 labels" in ok("check", root, *options)
    ok("plan", root, *options, "--time", "20s")
    (workspace,) = Path("runs").iterdir()
    assert [channel["name"] for channel in read(workspace / "fingerprint.json")["channels"]] == channels
    ok("train", "--fold", 0, "--steps", 1)
    ok("predict", "-i", root, "-o", "masks", "--no-tta")
    names = sorted(case["name"] for case in read(workspace / "fingerprint.json")["cases"])
    assert sorted(path.name.removesuffix(".nii.gz") for path in Path("masks").glob(MASKS)) == names
    for number, name in enumerate(names, 1):
        save(Path(f"masks/{name}.nii.gz"), balls(number)[1])
    ok("evaluate", "-p", "masks", "-r", root, "--json", "scores.json")
    assert (sorted(read("scores.json")["cases"]), read("scores.json")["mean"]["dice"]) == (names, 1)


def test_an_organ_without_a_file_is_unknown_and_one_with_an_empty_file_is_absent():
    root = build("totalsegmentator")
    (root / "s01/segmentations/tumour.nii.gz").unlink()
    save(root / "s02/segmentations/tumour.nii.gz", 0 * IMAGE)
    labels = autoseg.check(root).labels
    assert labels.targets == {"liver": (1,), "tumour": (2,)}
    references = [read_reference(case.labels, load_scan(case.scan, None), labels) for case in open_dataset(root).cases]
    assert [reference.unknown for reference in references[:3]] == [(2,), (), ()]
    save(root / "s11/segmentations/liver.nii.gz", TRUTH)
    assert "a file for one organ holds one" in refused("check", root)


def test_no_mask_becomes_a_channel_and_the_wanted_channels_can_be_named():
    root = build("deepmedic")
    for folder in root.iterdir():
        shutil.copy(folder / "OTMultiClass.nii.gz", folder / "seg.nii.gz")
    text = refused("check", root)
    assert "The files named OTMultiClass hold masks" in text
    assert "brainmask.nii.gz" in text
    write(root / "dataset.json", {"channel_names": ["T1c_subtrMeanDivStd"]})
    assert [case.scan.path.name for case in open_dataset(root).cases] == ["T1c_subtrMeanDivStd.nii.gz"] * 6
    ok("check", root)


def test_a_test_set_is_predicted_but_not_trained_on():
    root = build("acdc")
    (root / "testing").mkdir()
    (root / "training/patient2").rename(root / "testing/patient2")
    assert "4 cases of 2 patients" in ok("check", root)
    for path in root.glob("testing/*/*_gt.nii.gz"):
        path.unlink()
    found = find_scans(root / "testing", ["MR"])
    assert [scan.name for scan in found.scans] == ["patient2_frame01", "patient2_frame02"]
    assert "patient2_4d.nii.gz" in found.skipped[0]


@pytest.mark.parametrize(
    "save_as",
    [
        lambda text: "\ufeff" + text.replace(",", ";").replace("\n", "\r\n"),
        lambda text: (
            "Liver study, 2024\n\n"
            + text.replace("case,image,label,patient", "ID,Image Path,Mask,Patient ID")
            + "\nTotal,,,3"
        ),
        lambda text: "sep=\t\n" + text.replace(",", "\t").replace("/", "\\"),
        lambda text: text.replace("scans/", "D:\\My study\\data\\scans\\").replace(
            "drawn/", "D:\\My study\\data\\drawn\\"
        ),
        lambda text: "\n".join(
            f'{n}," {line.replace(",", chr(34) + ", " + chr(34))}",' for n, line in enumerate(text.split("\n"))
        ),
        lambda text: text.replace("patient\n", "patient\n-,NIfTI,NIfTI,text\n").replace("P1\n", "p 1.\n", 1),
    ],
    ids=[
        "bom and semicolons",
        "title and footer",
        "tabs and backslashes",
        "another machine's paths",
        "quotes and numbers",
        "units and typing",
    ],
)
def test_the_manifest_as_people_save_it(save_as):
    path = build("manifest")
    expected = open_dataset(path).cases
    path.write_text(save_as(path.read_text()), newline="")
    assert open_dataset(path).cases == expected


def test_the_manifests_splits_are_the_folds_and_its_faults_are_named():
    path = build("manifest")
    lines = path.read_text().split("\n")

    def with_splits(*splits):
        path.write_text("\n".join(map(",".join, zip(lines, ("split", *splits), strict=True))))

    with_splits("train", "Train", "val", "validation", "test", "test")
    ok("plan", path, "-w", "w", "--time", "20s")
    assert read("w/splits.json") == [{"train": ["0-1", "0-2"], "val": ["1-1", "1-2"]}]
    with_splits("train", "val", "train", "train", "train", "test")
    assert all(
        words in refused("check", path) for words in ("validates on 0-2 and trains on 0-1", "2-2, the same patient")
    )
    with_splits("train", "trian", *["train"] * 4)
    assert "gives 0-2 the split 'trian'" in refused("check", path)
    for text, cause in (
        ("\n".join(lines[1:]), "no headings"),
        ("\n".join(lines).replace("n/1-1", "n/1_1"), "names drawn/1_1"),
    ):
        path.write_text(text)
        assert cause in refused("check", path)
    path.write_text("\n".join(lines), "utf-16")
    assert "not UTF-8" in refused("check", path)


def test_planning_again_with_more_cases_moves_none_to_another_fold(dataset):
    ok("plan", dataset, "-w", "w", "--time", "20s")
    before = read("w/splits.json")
    for folder, array in zip(("images", "labels"), balls(50), strict=True):
        save(dataset / folder / "another.nii.gz", array)
    ok("plan", dataset, "-w", "w", "--time", "20s")
    after = [split["val"] for split in read("w/splits.json")]
    assert [[case for case in val if case != "another"] for val in after] == [split["val"] for split in before]
    assert sorted(map(len, after)) == [1, 1, 1, 2, 2]


def test_a_channel_on_another_grid_is_placed_where_it_overlaps():
    ramp = nibabel.Nifti1Image(np.indices((12, 11, 16), np.float32)[0] + 5, AFFINE @ np.diag([2, 2, 1, 1]))
    part = ramp.slicer[:6].as_reoriented([[1, -1], [0, 1], [2, 1]])
    paths = [save(Path("ct.nii"), IMAGE), save(Path("pet.nii"), np.asarray(part.dataobj), part.affine)]
    assert np.allclose(read_scan(paths).data[1, 3, 4], [*np.arange(5, 10.1, 0.5), *[5] * 13])
    save(paths[1], IMAGE, AFFINE + 500 * np.eye(4, k=3))
    with pytest.raises(autoseg.AutosegError, match=r"lies outside ct\.nii"):
        read_scan(paths)


def test_numbered_files_of_every_case_are_channels_even_for_a_model_of_one(workspace):
    for name in ("p_0000", "p_0001", "q_0000", "q_0001"):
        save(Path(f"scans/{name}.nii"), IMAGE)
    assert "p has 2 channels" in refused("predict", "-i", "scans", "-o", "masks")
    assert not list(Path("masks").glob(MASKS))


def test_other_formats_are_read_or_named(workspace):
    image = nibabel.load(save(Path("scans/a.nii.gz"), IMAGE))
    for kind, name in ((nibabel.Nifti1Pair, "b.img"), (nibabel.Spm2AnalyzeImage, "c.img"), (nibabel.MGHImage, "d.mgz")):
        nibabel.save(kind(IMAGE, AFFINE), f"scans/{name}")
    sitk.WriteImage(sitk.GetImageFromArray(IMAGE.T[:, ::-1, ::-1].copy()), "scans/e.gipl")
    Path("scans/f.nii.gz").write_bytes(image.to_bytes())
    Path("scans/g.nii").write_bytes(gzip.compress(image.to_bytes()))
    np.save("scans/h.npy", IMAGE)
    Image.new("L", (30, 30)).save("scans/i.nrrd", "PNG")
    text = refused("predict", "-i", "scans", "-o", "masks")
    assert "h.npy: it is in another format" in text
    assert "i.nrrd holds a PNG" in text
    assert "damaged" not in text
    for name in ("b.nii.gz", "c.nii.gz", "d.nii.gz", "f.nii.gz", "g.nii"):
        assert np.array_equal(load(f"masks/{name}"), load("masks/a.nii.gz"))
        assert np.allclose(nibabel.load(f"masks/{name}").affine, AFFINE)
    assert np.array_equal(read_scan([Path("scans/e.gipl")]).data[0], IMAGE.T)


def test_a_bug_is_not_blamed_on_the_file(monkeypatch):
    monkeypatch.setattr(nifti, "_affine", None)
    with pytest.raises(TypeError):
        read_scan([save(Path("a.nii"), IMAGE)])


@pytest.mark.parametrize("values", [(255, 255), (100, 200)])
def test_masks_that_were_resized_with_interpolation_do_not_become_many_labels(values):
    for number in range(3):
        for folder, array in zip(("images", "labels"), balls(number, (24, 22), values), strict=True):
            Path("data", folder).mkdir(parents=True, exist_ok=True)
            pixels = ndimage.zoom(array.clip(0, 255).astype(np.uint8), 4, order=1)
            Image.fromarray(pixels).save(f"data/{folder}/{number}.png")
    if values[0] == 255:
        assert "with 1 label" in ok("check", "data")
    else:
        assert "resized with interpolation" in refused("check", "data")


def test_slicers_default_names_go_by_their_values():
    segments = sitk.ReadImage(save(Path("a.nii"), TRUTH.astype(np.uint8)))
    for number, name in enumerate(("Segment", "Segment_1")):
        for key, value in (("Name", name), ("LabelValue", number + 1), ("Layer", 0)):
            segments.SetMetaData(f"Segment{number}_{key}", str(value))
    save(Path("data/images/a.nii"), IMAGE).parent.with_name("labels").mkdir()
    sitk.WriteImage(segments, "data/labels/a.seg.nrrd")
    write("data/dataset.json", {"labels": {"liver": 1, "spleen": 2}})
    found = [facts.volume_mm3 for facts in autoseg.check("data").label_facts]
    assert found == [12 * np.sum(value == TRUTH) for value in (1, 2)]


def test_a_ct_without_its_intercept_is_refused_although_its_padding_is_negative(workspace, dataset):
    for name, offset in (("hu", 0), ("stored", 1024)):
        save(Path(f"scans/{name}.nii"), np.pad(IMAGE, ((3, 3), (3, 3), (0, 0)), constant_values=-3024) + offset)
    assert "intercept" in refused("predict", "-i", "scans", "-o", "masks")
    assert [path.name for path in Path("masks").glob(MASKS)] == ["hu.nii"]
    save(dataset / "images/case0.nii.gz", IMAGE + 1024)
    assert "case0 lie about 1000 above" in refused("check", dataset)


def test_our_own_masks_are_no_labels_until_they_are_corrected_or_allowed(workspace):
    save(Path("scans/a.nii"), IMAGE)
    ok("predict", "-i", "scans", "-o", "masks")
    Path("data").mkdir()
    Path("scans").rename("data/images")
    Path("masks").rename("data/labels")
    assert "own unedited predictions" in refused("plan", "data")
    write("data/dataset.json", {"predictions_as_labels": True})
    ok("check", "data")
    write("data/dataset.json", {})
    save(Path("data/labels/a.nii"), TRUTH)
    ok("check", "data")


def test_single_organs_must_be_labels(dataset):
    write(dataset / "dataset.json", {"labels": {"liver": 1, "tumour": 2}, "single_organs": ["Liver"]})
    assert open_dataset(dataset).single_organs == (1,)
    write(dataset / "dataset.json", {"labels": {"liver": 1, "tumour": 2}, "single_organs": ["livre"]})
    assert "Did you mean 'liver'" in refused("check", dataset)


def test_patterns_are_refused_where_they_would_pick_nothing(dataset):
    assert "Leave them out" in refused("check", dataset, "--images", "case1*")
    assert "--label gold picks no file" in refused("check", build("deepmedic", Path("other")), "--label", "gold")


def test_public_sets_with_their_oddities():
    for number in range(3):
        image, labels = balls(number)
        atlas, brats = f"atlas/R1/sub-{number}/ses-1/anat/sub-{number}_ses-1", f"brats/B_{number}/B_{number}"
        images = (f"hecktor/imagesTr/C-{number}__CT", f"hecktor/imagesTr/C-{number}__PT", f"{atlas}_T1w")
        odd = f"{brats}_seg" if number else "brats/B_0/W39_1998.09.19_Segm"
        for name in (*images, f"{brats}_t1", f"{brats}_flair"):
            save(Path(f"{name}.nii"), image)
        for name in (f"hecktor/labelsTr/C-{number}", f"{atlas}_label-L_desc-T1lesion_mask", odd):
            save(Path(f"{name}.nii"), labels.clip(0, 1))
    for arguments in (["hecktor"], ["atlas"], ["brats"], ["brats", "--label", "*seg*"]):
        assert "3 cases of 3 patients, with 1 label" in ok("check", *arguments)
    root = build("totalsegmentator")
    (root / "meta.csv").write_text("\ufeffimage_id;age;split\ns01;50;train\ns22;60;test\n")
    assert [case.name for case in open_dataset(root).held_out] == ["s22"]


def test_one_cases_folder_and_a_tree_without_labels_are_scans():
    def names(path):
        return [scan.name for scan in find_scans(Path(path), ["CT"]).scans]

    assert names(build("totalsegmentator") / "s01") == ["s01"]
    assert names(build("acdc", Path("acdc")) / "training/patient1") == ["patient1_frame01", "patient1_frame02"]
    save(Path("kits/dataset/case_1/imaging.nii"), IMAGE)
    assert names("kits") == ["case_1"]
    write("names.json", {"labels": {"liver": 1, "tumour": 2}})
    mask = save(Path("masks/s01.nii"), balls(1)[1])
    assert autoseg.evaluate(mask, "data/s01", dataset_json="names.json").mean["dice"] == 1
    save(Path("masks/p01.nii"), TRUTH)
    with pytest.raises(autoseg.AutosegError, match="Pick the labels with --label"):
        autoseg.evaluate("masks/p01.nii", build("deepmedic", Path("dm")), dataset_json="names.json")


def test_a_manifest_cannot_give_labels_twice_or_as_a_channel():
    path = build("manifest")
    heading, *rows = path.read_text().split("\n")
    path.write_text("\n".join([heading, *rows]).replace("drawn/1-1", "drawn/0-1"))
    assert "to both 0-1 and 1-1" in refused("check", path)
    path.write_text("\n".join([f"{heading},rater2", *(f"{row},{row.split(',')[2]}" for row in rows)]))
    assert "rater2 hold masks" in refused("check", path)


def test_a_dseg_tsv_names_the_labels_of_bids():
    root = build("bids")
    (root / "derivatives/manual/dseg.tsv").write_text("index\tname\n0\tBackground\n2\tcore, necrotic\n1\trim\n")
    (root / "derivatives/manual/desc-aseg_dseg.tsv").write_text("index\tname\n1\tcortex\n")
    assert autoseg.check(root).labels.targets == {"rim": (1,), "core, necrotic": (2,)}
    save(Path("masks/sub-0_ses-1.nii.gz"), balls(1)[1])
    assert autoseg.evaluate("masks", root, subset=True).names == {"1": "rim", "2": "core, necrotic"}
    (root / "derivatives/manual/sub-1/sub-1_dseg.tsv").write_text("index\tname\n2\trim\n")
    assert "sub-1_dseg.tsv gives 'rim' the value 2" in refused("check", root)
    write(root / "dataset.json", {"labels": {"a": 1, "b": 2}})
    assert list(autoseg.check(root).labels.targets) == ["a", "b"]


def test_a_ct_is_normalised_as_one_whatever_its_column_is_called():
    air = np.where(np.indices(IMAGE.shape)[0] < 3, -1000, IMAGE).astype(np.int16)
    columns = {"image": IMAGE, "PET": IMAGE, "arterial": air, "subtraction": IMAGE, "scan 2": IMAGE + 200}
    paths = [save(Path(f"{number}.nii.gz"), array).name for number, array in enumerate([*columns.values(), TRUTH])]
    Path("list.csv").write_text(f"{','.join(columns)},label\n{','.join(paths)}")
    channels = autoseg.plan("list.csv", time="20s").preparation.channels
    assert [channel.name for channel in channels if channel.normalisation == "ct"] == ["image", "arterial"]


@pytest.mark.parametrize(("heading", "count"), [("PatientName", 3), ("subject code", 3), ("patient age", 0)])
def test_the_column_of_patients_is_known_by_its_usual_headings(heading, count):
    path = build("manifest")
    path.write_text(path.read_text().replace("patient", heading))
    assert len({case.patient for case in open_dataset(path).cases} - {None}) == count
