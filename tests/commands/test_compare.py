import csv
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image
from scipy import stats

import autoseg
from autoseg.storage.outputs import Output, Source
from tests.helpers import balls, dice, load, ok, plain_dataset, read, refused, save, write

CASES = [f"case{number}" for number in range(8)]
NAMES = ("=SUM(A1)_x_ & <b>|$a$", "50%")


@pytest.fixture
def folders():
    """References, and two folders of masks of which `new` has lost less. Returns Dice by folder, case and label."""
    rng, dices = np.random.default_rng(0), {"old": [], "new": []}
    for number, case in enumerate(CASES):
        save(Path(f"truth/{case}.nii.gz"), truth := balls(number)[1])
        for name, lost in (("old", (0.3, 0.1)), ("new", (0.1, 0.1))):
            mask = truth * (rng.random(truth.shape) > np.array((0, *lost))[truth]).astype(truth.dtype)
            save(Path(f"{name}/{case}.nii.gz"), mask)
            dices[name].append([dice(mask == value, truth == value) for value in (1, 2)])
    return np.array(dices["old"]), np.array(dices["new"])


def test_folders_give_scipys_p_over_patients(folders):
    old, new = folders
    assert "Each case counts as a patient" in ok("compare", "old", "new", "-r", "truth", "--json", "c.json")
    (found,) = read("c.json")["comparisons"]
    assert (found["a"], found["b"]) == ("old", "new")
    assert found["mean"]["difference"] == pytest.approx((new - old).mean())
    assert found["mean"]["interval"][0] < found["mean"]["difference"] < found["mean"]["interval"][1]
    assert found["mean"]["p"] == pytest.approx(stats.wilcoxon((new - old).mean(1)).pvalue)
    raw = stats.wilcoxon(new, old).pvalue
    assert [row["p"] for row in found["labels"].values()] == pytest.approx([2 * raw[0], raw[1]])

    Path("patients.csv").write_text("".join(f"{case},{number // 2}\n" for number, case in enumerate(CASES)))
    text = ok("compare", "old", "new", "-r", "truth", "--groups", "patients.csv", "--json", "c.json")
    assert read("c.json")["comparisons"][0]["mean"]["p"] == 2 / 2**4
    assert "Too few patients" in text and "another seed" in text


def test_every_pair_is_compared_on_the_cases_of_all(folders):
    shutil.copytree("new", "third")
    Path("third/case0.nii.gz").unlink()
    found = autoseg.compare(["old", "new"], "third", references="truth")
    assert [(pair.a, pair.b, pair.mean.cases) for pair in found] == [
        ("old", "new", 7),
        ("old", "third", 7),
        ("new", "third", 7),
    ]
    assert (found[2].mean.difference, found[2].mean.p) == (0, 1)
    assert "not every model has them: case0" in ok("compare", "old", "third", "-r", "truth")


def test_names_stay_text_in_every_table(folders):
    write("names.json", {"labels": dict(zip(NAMES, (1, 2), strict=True))})
    models = [Path("old").rename("=a_1"), Path("new").rename("[b]%")]
    files = "--csv", "c.csv", "--markdown", "c.md", "--latex", "c.tex", "--plot", "c.svg"
    text = ok("compare", *models, "-r", "truth", "--dataset-json", "names.json", *files)
    names = [*NAMES, *map(str, models)]
    assert all(name in text for name in names)

    rows = list(csv.DictReader(Path("c.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["a"], row["label"]) for row in rows] == [("'=a_1", name) for name in (f"'{NAMES[0]}", "'50%", "mean")]
    assert float(rows[2]["difference"]) == pytest.approx((folders[1] - folders[0]).mean())

    page = ElementTree.fromstring(f"<p>{MarkdownIt().enable('table').render(Path('c.md').read_text())}</p>")
    assert set(names) <= {cell.text for cell in (*page.iter("td"), *page.iter("th"))}

    latex = Path("c.tex").read_text()
    assert r"=SUM(A1)\_x\_ \& \textless{}b\textgreater{}\textbar{}\$a\$ & 8 &" in latex
    assert not re.search(r"(?<!\\)[%_]", latex)
    assert {len(re.findall(r"(?<!\\)&", line)) for line in latex.splitlines() if line.endswith(r"\\")} == {6}

    plot = ElementTree.parse("c.svg")
    assert set(NAMES) <= {element.text for element in plot.iter()}
    assert sum(element.get("stroke") in ("#0072b2", "#d55e00", "#999999") for element in plot.iter()) == 3 * len(CASES)


def test_masks_are_matched_to_the_references_by_their_labels_names(folders):
    for name, labels in (("old", {"shell": (1,), "core": (2,)}), ("swapped", {"shell": (2,), "core": (1,)})):
        for case in CASES:
            values = np.array([0, *labels["shell"], *labels["core"]], np.uint8)
            content = save(Path("mask.nii.gz"), values[load(f"new/{case}.nii.gz")]).read_bytes()
            source = Source(scan="", place="", model="", labels=labels)
            Output(Path(f"named/{name}/{case}.nii.gz"), "", source).write(content)
    assert "--dataset-json" in refused("compare", "named/old", "named/swapped", "-r", "truth")
    write("names.json", {"labels": {"shell": 1, "core": 2}})
    (found,) = autoseg.compare("named/old", "named/swapped", references="truth", dataset_json="names.json")
    assert (found.labels["shell"].b, found.mean.difference) == (pytest.approx(folders[1][:, 0].mean()), 0)


def test_bad_input_is_refused_and_only_its_own_files_are_replaced(folders):
    command = "compare", "old", "new", "-r", "truth"
    for _ in range(2):
        ok(*command, "--plot", "c.png")
    assert Image.open("c.png").width > 1000
    Path("paper.tex").write_text("mine")
    assert "Choose another name" in refused(*command, "--latex", "paper.tex")
    assert "same file" in refused(*command, "--csv", "c", "--json", "c")
    assert ".png or .svg" in refused(*command, "--plot", "c.pdf")
    assert "two or more" in refused("compare", "old", "-r", "truth")
    assert "with -r" in refused("compare", "old", "new")
    assert "is no folder" in refused("compare", "old", "nwe", "-r", "truth")
    Path("new/case3.nii.gz").write_bytes(b"broken")
    assert "new/case3.nii.gz" in refused(*command)


def test_labels_that_a_case_was_not_annotated_for_count_for_neither_model(folders):
    for case in CASES[:3]:
        save(path := Path(f"truth/{case}.nii.gz"), load(path) % 2)
    annotated = {case: ["shell"] for case in CASES[:3]}
    write("dataset.json", {"labels": {"shell": 1, "core": 2}, "annotated_labels": annotated})
    (found,) = autoseg.compare("old", "new", references="truth")
    assert (found.labels["shell"].cases, found.labels["core"].cases, found.spared) == (8, 5, 0)
    assert found.labels["core"].b == pytest.approx(folders[1][3:, 1].mean())


def trained_on(dataset, name, fold=0):
    ok("plan", dataset, "-w", name, "--time", "20s")
    ok("train", "-w", name, "--fold", fold, "--steps", 2)


def test_workspaces_give_their_headline_scores_whatever_their_labels_values(trained):
    first = shutil.copytree(trained, "first")
    dataset = plain_dataset(Path("data"), values=(7, 3))
    write(dataset / "dataset.json", {"labels": {"label 205": 7, "label 850": 3}})
    trained_on(dataset, "second")
    ok("compare", "-w", first, "-w", "second", "--json", "c.json")
    (found,) = read("c.json")["comparisons"]
    scores = [autoseg.status(workspace=name).cross_validation for name in (first, "second")]
    assert [found["mean"]["a"], found["mean"]["b"]] == pytest.approx([side.mean["dice"] for side in scores])
    assert found["labels"]["label 205"]["b"] == pytest.approx(scores[1].label_means["7"]["dice"])
    assert autoseg.compare(first, first, references=trained.parent / "balls")[0].mean.a == found["mean"]["a"]


def test_workspaces_whose_scores_do_not_compare_are_refused(trained):
    first, dataset = shutil.copytree(trained, "first"), plain_dataset(Path("data"), values=(205, 850))
    path = dataset / "labels" / f"{read(trained / 'splits.json')[0]['val'][0]}.nii.gz"
    save(path, np.roll(load(path), 1, 0))  # with the same volumes
    trained_on(dataset, "second")
    assert f"different labels of {path.name.split('.')[0]}. " in refused("compare", first, "second")
    assert autoseg.compare(first, "second", references=dataset)[0].mean.a < 0.9
    save(path, np.roll(load(path), -1, 0))
    assert "its cases have changed" in refused("compare", first, "second")
    ok("train", "-w", "second", "--fold", 1, "--steps", 2)
    assert "share no case" in refused("compare", first, "second")
