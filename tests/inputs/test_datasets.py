"""Datasets as users bring them, through `check`, `plan` and `train`. The numbers are those of docs/inputs.md."""

import json
from pathlib import Path

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image

from tests.dicom_files import write_series
from tests.helpers import AFFINE, MASKS, ORIENTATIONS, balls, dice, load, ok, plain_dataset, read, refused, save, write

IMAGE, LABELS = balls(0)


def learnt_from(dataset, *options):
    """All that training takes from a dataset's files: its fingerprint, its folds and the cached cases."""
    space = Path(f"w{len(list(Path().glob('w[0-9]*')))}")
    text = ok("plan", dataset, "-w", space, "--time", "20s", *options)
    ok("train", "--fold", "all", "-w", space, "--steps", 1)
    facts = read(space / "fingerprint.json")
    cached = sorted(path.read_bytes() for path in space.glob("cache/*/*.safetensors"))
    return (facts["labels"], facts["label_facts"], read(space / "splits.json"), cached), text


@pytest.mark.parametrize(
    ("label", "note"),
    [
        pytest.param(nibabel.Nifti1Image(LABELS, AFFINE + 1e-4 * np.diag([1, 1, 1], 1)), "", id="nearly the same"),
        pytest.param(nibabel.Nifti1Image(LABELS, np.eye(4)), "without a header", id="lost header"),
        pytest.param(nibabel.Nifti1Image(LABELS, AFFINE).as_reoriented(ORIENTATIONS[21]), "", id="flipped"),
        pytest.param(nibabel.Nifti1Image(LABELS, AFFINE).slicer[2:, 1:-1], "another grid", id="cropped"),
        pytest.param(
            nibabel.Nifti1Image(LABELS.repeat(3, 2), AFFINE @ np.diag([1, 1, 1 / 3, 1]) - np.diag([0, 0, 1], 1)),
            "another grid",
            id="resampled",
        ),
        pytest.param(nibabel.Nifti1Image(LABELS * np.float32(0.9999999), AFFINE), "", id="floats"),
    ],
)
def test_an_odd_label_file_teaches_the_same(dataset, label, note):
    clean, _ = learnt_from(dataset)
    nibabel.save(label, dataset / "labels/case0.nii.gz")
    found, text = learnt_from(dataset)
    assert found == clean
    assert [text.count(words) for words in ("without a header", "another grid")] == [
        note == "without a header",
        note == "another grid",
    ]


@pytest.mark.parametrize("kind", ["nrrd", "mhd", "dicom", "tif", "layers", "old layers", "one layer"])
def test_every_format_teaches_the_same(dataset, kind):
    write(dataset / "dataset.json", {"labels": {"Ball": 1, "Core": 2}})
    clean, _ = learnt_from(dataset)
    for number in range(6):
        (image, labels), name = balls(number), f"case{number}"
        scan, label = dataset / f"images/{name}.nii.gz", dataset / f"labels/{name}.nii.gz"
        if kind == "dicom":
            write_series(dataset / "images" / name, image)
            scan.unlink()
        elif kind == "tif":
            for path, array in ((scan, image), (label, labels)):
                tifffile.imwrite(path.with_name(f"{name}.tif"), array[::-1, ::-1].T)
                path.unlink()
            write(dataset / f"images/{name}.json", {"spacing": [3, 2, 2]})
        elif "layer" in kind:
            header = {"space": "RAS", "space directions": AFFINE[:3, :3], "space origin": AFFINE[:3, 3]}
            header |= {"Segment0_Name": "core", "Segment1_Name": "ball"}
            if kind == "one layer":
                array = np.array([0, 2, 1], np.uint8)[labels]
            else:
                array = np.stack([labels == 2, labels > 0]).astype(np.uint8)
                header |= {"space directions": [[np.nan] * 3, *AFFINE[:3, :3]], "kinds": ["list"] + ["domain"] * 3}
            if kind != "old layers":
                for segment, (layer, value) in enumerate([(0, 1), (1, 1) if array.ndim == 4 else (0, 2)]):
                    header |= {f"Segment{segment}_Layer": layer, f"Segment{segment}_LabelValue": value}
            nrrd.write(str(label.with_name(f"{name}.seg.nrrd")), array, header)
            label.unlink()
        else:
            for path in (scan, label):
                sitk.WriteImage(sitk.ReadImage(path), path.with_name(f"{name}.{kind}"))
                path.unlink()
    assert learnt_from(dataset)[0] == clean
    ok("train", "--fold", 0, "-w", "w1", "--steps", 2)
    ok("select", "-w", "w1")


def channels_of(number):
    image, labels = balls(number)
    return {"flair": image + 200, "t1": 500 - image, "t1ce": np.abs(image), "t2": image // 2 + 300}, labels


def test_channels_in_one_file_by_number_or_by_name():
    for number in range(4):
        (channels, labels), name = channels_of(number), f"BraTS_{number:03d}"
        save(Path(f"one/images/{name}.nii"), np.stack(list(channels.values()), axis=-1))
        for index, (channel, array) in enumerate(channels.items()):
            save(Path(f"numbered/images/{name}_{index:04d}.nii"), array)
            save(Path(f"folders/{'HL'[number % 2]}GG/{name}/{name}_{channel}.nii"), array)
            save(Path(f"2023/{name}/{name}-{['t2f', 't1n', 't1c', 't2w'][index]}.nii"), array)
            save(Path(f"flat/images/{name}_{channel.upper()}.nii"), array)
        for path in ("one/labels/{}", "numbered/labels/{}", "flat/labels/{}_seg", "2023/{0}/{0}-seg"):
            save(Path(f"{path.format(name)}.nii"), labels)
        save(Path(f"folders/{'HL'[number % 2]}GG/{name}/{name}_seg.nii"), labels)
    first, *others = (learnt_from(layout)[0] for layout in ("folders", "one", "numbered", "2023", "flat"))
    assert others == [first] * 4
    # In this order no sorting of the files' names gives the channels.
    write("one/dataset.json", {"modality": {"0": "FLAIR", "1": "T1w", "2": "t1gd", "3": "T2w"}})
    ok("plan", "one", "-w", "w", "--time", "20s")
    ok("train", "--fold", "all", "-w", "w", "--steps", 40)
    sources = ("one/images", "numbered/images", "flat/images", "2023", "2023/BraTS_001", "folders/LGG")
    for number, source in enumerate((*sources, "flat/images/BraTS_001_T2.nii")):
        ok("predict", "-i", source, "-o", f"masks{number}", "-w", "w")
        assert np.array_equal(load(f"masks{number}/BraTS_001.nii"), load("masks0/BraTS_001.nii")), source
    assert dice(load("masks0/BraTS_001.nii") > 0, balls(1)[1] > 0) > 0.8

    Path("2023/BraTS_001/BraTS_001-t1c.nii").rename("2023/BraTS_002/BraTS_002-dwi.nii")
    Path("numbered/images/BraTS_001_0002.nii").unlink()
    for command in (("predict", "-o", "masks", "-w", "w", "-i"), ("check",)):
        text = refused(*command, "2023")
        assert "BraTS_001 lacks the channel t1" in text
        assert "BraTS_002 has the extra channel dwi" in text
        assert "BraTS_001 lacks channel 0002" in refused(*command, "numbered/images" if command[1:] else "numbered")


def test_check_lists_every_problem_at_once_and_plan_the_same(dataset):
    plain_dataset(dataset, cases=9)
    assert "No problems" in ok("check", dataset)
    write(dataset / "dataset.json", {"labels": {"ball": 1, "core": 2}})
    (dataset / "images/case0.nii.gz").write_bytes(b"")
    (dataset / "images/case1.nii.gz").unlink()
    save(dataset / "labels/case2.nii.gz", LABELS * 7)
    save(dataset / "labels/case3.nii.gz", LABELS * 0.5)
    save(dataset / "labels/case4.nii.gz", 0 * LABELS[1:], AFFINE + 900 * np.eye(4, k=3))
    save(dataset / "images/case5.nii.gz", IMAGE, np.diag([900, 900, 900, 1]))
    save(dataset / "images/case6.nii.gz", np.stack([IMAGE] * 2, -1))
    Path("groups.csv").write_text("case7,a\ncase7,b\n")
    causes = (
        *("case0.nii.gz is empty", "case1.nii.gz has no image", "case2.nii.gz holds the label value 7, 14"),
        *("case3.nii.gz holds the value 0.5", "case4.nii.gz lies outside", "spacing of 900x900x900 mm"),
        *("case6 has the extra channel 0001", "case7 in two groups", "has 8 problems"),
    )
    for command in ("check", "plan"):
        text = refused(command, dataset, "--groups", "groups.csv")
        assert [cause for cause in causes if cause not in text] == []
    assert not Path("runs").exists()


def test_a_rare_region_is_warned_of_by_its_name(dataset):
    save(dataset / "labels/case1.nii.gz", np.where((labels := balls(1)[1]) == 2, 3, labels))
    labels = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "rim": [1, 3]}
    write(dataset / "dataset.json", {"labels": labels, "regions_class_order": [1, 2, 3]})
    assert "One patient alone has 'rim' (3)" in ok("plan", dataset, "--time", "20s")


def test_empty_cases_train_and_rare_labels_are_spread(dataset):
    plain_dataset(dataset, cases=10)
    save(dataset / "labels/case0.nii.gz", 0 * LABELS)
    for number, value in ((1, 3), (2, 4), (3, 4), (7, 4)):
        save(dataset / f"labels/case{number}.nii.gz", np.where((labels := balls(number)[1]) == 2, value, labels))
    text = ok("plan", dataset, "--time", "20s")
    assert "One patient alone has 'label 3' (3), so it cannot be validated" in text
    assert "Without foreground, and learnt as such: case0" in text
    assert max(len({"case2", "case3", "case7"} & set(fold["val"])) for fold in read("runs/data/splits.json")) == 1
    ok("train", "--fold", 0, "--steps", 3)


def test_foreground_on_zeros_is_learnt_and_predicted(dataset):
    for number in range(6):
        image, labels = balls(number)
        inside = np.indices(image.shape)[0] <= np.argwhere(labels == 2)[:, 0].mean()
        save(dataset / f"images/case{number}.nii.gz", image * inside)
    ok("plan", dataset, "--time", "20s")
    ok("train", "--fold", 0, "--steps", 60)
    for path in Path("runs/data/models/3d_fullres/fold_0/validation").iterdir():
        assert (load(path) > 0)[load(dataset / "images" / path.name) == 0].sum() > 100


def pictures(root, image=Image.fromarray, mask=Image.fromarray, suffix="png"):
    for folder in ("images", "labels"):
        Path(root, folder).mkdir(parents=True)
    for number in range(3):
        values, labels = balls(number, (24, 22))
        image(((values + 200) // 3).astype(np.uint8)).save(f"{root}/images/{number}.{suffix}")
        mask((labels > 0).astype(np.uint8) * 255).save(f"{root}/labels/{number}.png")
    return learnt_from(root)[0][1:]


@pytest.mark.parametrize("mode", ["1", "P", "RGB", "RGBA", "0 and 1"])
def test_png_masks_teach_the_same(mode):
    def mask(pixels):
        return Image.fromarray(pixels // 255) if mode == "0 and 1" else Image.fromarray(pixels).convert(mode)

    assert pictures("odd", mask=mask)[1:] == pictures("clean")[1:]


def test_pictures_give_the_same_mask_in_every_mode():
    pictures("data")
    ok("train", "--fold", "all", "--steps", 40, "-w", "w0")
    grey = Image.open("data/images/0.png")
    Path("scans").mkdir()
    for mode, name in (("L", "a.png"), ("RGB", "b.png"), ("RGBA", "c.png"), ("L", "d.bmp"), ("L", "e.tif")):
        grey.convert(mode).save(f"scans/{name}")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 256).save("scans/f.png")
    exif = Image.Exif()
    exif[274] = 6
    grey.rotate(90, expand=True).save("scans/g.jpg", exif=exif, quality=100)
    ok("predict", "-i", "scans", "-o", "masks", "-w", "w0")
    first, *others, photograph = (np.asarray(Image.open(path)) for path in sorted(Path("masks").glob(MASKS)))
    assert dice(first > 0, balls(0, (24, 22))[1] > 0) > 0.9
    assert [np.array_equal(mask, first) for mask in others] == [True] * 5
    assert dice(photograph > 0, first > 0) > 0.97


DESCRIPTION = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "ball": 1, "coré": 2}, "numTraining": 6}


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + json.dumps(DESCRIPTION, indent=2, ensure_ascii=False).replace("\n", "\r\n\r\n").encode(),
        json.dumps(DESCRIPTION, ensure_ascii=False).encode("utf-16"),
        json.dumps({"modality": {"0": "CT"}, "labels": {"0": "background", "2": "coré", "1": "ball"}}).encode(),
        json.dumps({"Channel_Names": ["CT"], "LABELS": {"Background": "0", "ball": "1", "coré": 2.0}}).encode(),
        json.dumps(DESCRIPTION | {"numTraining": 99, "test": None, "training": []}).encode(),
    ],
    ids=["BOM and CRLF", "UTF-16", "by value", "other case", "wrong count"],
)
def test_dataset_json_as_people_save_it(dataset, content):
    write(dataset / "dataset.json", DESCRIPTION)
    ok("plan", dataset, "-w", "clean")
    (dataset / "dataset.json").unlink()
    (dataset / "Dataset.JSON").write_bytes(content)
    ok("plan", dataset, "-w", "odd")
    assert read("odd/plan.json") == read("clean/plan.json")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffcase,patient\r\ncase0,a\r\ncase1,a\r\ncase2,b\r\ncase3,b\r\n",
        "Case;Patient;Age\n;;\nCASE0;A;70\n\ncase1;a;70\ncase2.nii.gz; b ;1\ncase3;b;1\n;;\n",
        "My study\n\npatient\tcase\na\tcase0\na\tcase1\nb\tcase2\nb\tcase3",
        'sep=;\r"case0";"a"\r"case1";"a"\r"case2";"b"\r"case3";"b"\r',
    ],
)
def test_the_groups_as_people_save_them(dataset, text):
    Path("groups.csv").write_bytes(text.encode())
    ok("plan", dataset, "--groups", "groups.csv")
    assert [case["patient"] for case in read("runs/data/fingerprint.json")["cases"]] == [0, 0, 1, 1, 2, 3]


@pytest.mark.parametrize("name", ["ct", "CT.", " C T", "\uff23\uff34"])
def test_ct_is_ct_however_it_is_typed(dataset, name):
    ok("plan", dataset, "--modality", name)
    assert read("runs/data/plan.json")["preparation"]["channels"][0]["normalisation"] == "ct"


def test_plan_json_as_people_save_it(workspace):
    plan = workspace / "plan.json"
    text = plan.read_text()
    plan.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n\r\n").encode())
    assert "already trained" in ok("train", "--fold", 0, "--steps", 80)
    plan.write_text(text.replace('"patch_size"', '"Patch_Size"'))
    assert "Patch_Size" in refused("train", "--fold", 0)
    plan.write_text(text.replace(",", ";", 1))
    assert "line 2" in refused("train", "--fold", 0)


def test_a_folder_as_slicer_saves_it_is_a_case_and_no_folder_is_passed_over_in_silence(workspace):
    for number in range(3):
        save(Path(f"cases/p{number}/vol.nii"), balls(number)[0])
        save(Path(f"cases/p{number}/vol-label.nii"), balls(number)[1])
        Image.new("L", (5, 5)).save(f"cases/p{number}/Scene.png")
    assert "3 cases" in ok("check", "cases")
    save(Path("cases/p2/other.nii"), IMAGE)
    assert "Skipped cases/p2" in ok("predict", "-i", "cases", "-o", "masks")
    assert sorted(path.name for path in Path("masks").glob("*.nii")) == ["p0.nii", "p1.nii"]
