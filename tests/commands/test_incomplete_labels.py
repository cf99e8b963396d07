"""Cases that are annotated for some of the labels, or on some of the slices."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch

import autoseg
from autoseg.core.files import digest, file_digest
from autoseg.datasets.layouts import open_dataset
from autoseg.datasets.references import Reference
from autoseg.datasets.slices import Slices
from autoseg.inference.selection import choose_filters, try_filters
from autoseg.plans.labels import Labels
from autoseg.plans.selection import ComponentFilter
from autoseg.trainers.batches import augment
from autoseg.trainers.cache import CachedCase, fill
from autoseg.trainers.loss import supervised_loss
from autoseg.trainers.sampling import Sampler
from tests.dicom_files import series_uid, write_rtstruct, write_series
from tests.helpers import AFFINE, balls, dice, load, model_for, ok, plan_for, read, refused, save, write
from tests.trainers.test_gpu import gpu, waits  # noqa: F401

ORGANS = {"liver": 1, "spleen": 2}
REGIONS = {"labels": {"liver": [1, 2], "tumour": 2}, "regions_class_order": [1, 2]}
HALVES = {"a*": ["liver"], "b*": ["spleen"]}
DRAWN = [4, 7, 10]


def organs(seed):
    """A bright ball beside a darker one."""
    centre = np.array([7, 11, 8]) + np.random.default_rng(seed).uniform(-1, 1, 3)
    places = np.moveaxis(np.indices((26, 22, 16)), 0, -1)
    liver, spleen = (np.linalg.norm(places - centre - (shift, 0, 0), axis=-1) < 5.2 for shift in (0, 12))
    mask = (liver + 2 * spleen).astype(np.uint8)
    return (np.array([-100, 300, 100])[mask] + np.random.default_rng(seed).normal(0, 10, mask.shape)).astype("i2"), mask


def on_slices(mask, numbers=DRAWN, axis=2):
    return mask * np.isin(np.indices(mask.shape)[axis], numbers)


def build(description, cases=2, sparse=()):
    """The cases a0, a1, ... have the liver alone, and b0, b1, ... the spleen. truth/ has both."""
    for number in range(cases):
        for value, prefix in enumerate("ab", 1):
            name, (image, mask) = f"{prefix}{number}", organs(2 * number + value)
            save(Path(f"data/images/{name}.nii.gz"), image)
            save(Path(f"truth/{name}.nii.gz"), mask)
            save(Path(f"data/labels/{name}.nii.gz"), (on_slices(mask) if name in sparse else mask) * (mask == value))
    write("data/dataset.json", description)
    return Path("data")


def unknown_by_case(root="data"):
    return {case.name: case.unknown for case in autoseg.check(root).cases}


def dice_by_case(path, kind="labels"):
    return {name: [row["dice"] for row in case[kind].values()] for name, case in read(path)["cases"].items()}


def test_halves_and_slices_train_one_cascade_and_only_they_are_scored():
    sparse = ["a1", "a2", "b1", "b2"]
    description = {"labels": ORGANS, "annotated_labels": HALVES, "annotated_slices": {"?[12]": "drawn, 0-1, 15"}}
    build(description, cases=3, sparse=sparse)
    write("data/splits_final.json", [{"train": ["a0", "a1", "b1", "b2"], "val": ["a2", "b0"]}])
    text = ok("plan", "data", "--time", "20s")
    assert "liver, spleen: not annotated in 3 of 6 cases" in text
    assert "4 cases: annotated on 24 of 64 axial slices" in text
    ok("train", "--fold", 0, "--config", "3d_refine", "--steps", 70)
    fold = Path("runs/data/models/3d_refine/fold_0")
    for name in ("a2", "b0"):
        mask, truth = load(fold / f"validation/{name}.nii.gz"), load(f"truth/{name}.nii.gz")
        assert min(dice(mask == value, truth == value) for value in (1, 2)) > 0.8
    mask, truth = load(fold / "validation/a2.nii.gz"), load("truth/a2.nii.gz")
    looked_at = [*DRAWN, 0, 1, 15]
    scores = dice_by_case(fold / "validation.json")
    assert scores["a2"] == [pytest.approx(dice(on_slices(mask, looked_at) == 1, on_slices(truth) == 1)), None]
    assert scores["b0"][0] is None
    low, _ = read(fold / "provenance.json")["envelope"]["volumes_mm3"]["liver"]
    assert low > 5000  # neither a case without it nor three slices of it is a small liver

    ok("select")
    ok("report")
    pooled = read("runs/data/cross-validation.json")["cases"]
    assert [[row["dice"] is None for row in case["labels"].values()] for case in pooled.values()] == [[0, 1], [1, 0]]
    assert [[row["hd95"] is None for row in case["labels"].values()] for case in pooled.values()] == [[1, 1], [1, 0]]

    write("data/dataset.json", description | {"annotated_labels": HALVES | {"a0": "all"}})
    assert "its cases have changed since it was trained (a0)" in " ".join(ok("status").split())


@pytest.mark.parametrize(
    "description",
    [
        {"labels": ORGANS, "annotated_labels": {"*": "Spleen", "A0.nii.gz": "liver", "labels/a1*": [1]}},
        {"annotated_labels": {"a?": 1, "b0": "2", "b1": ["label 2"]}},
    ],
)
def test_cases_by_name_pattern_or_path_and_labels_by_name_or_value(description):
    build(description)
    facts = autoseg.check("data")
    assert {case.name: case.unknown for case in facts.cases} == {"a0": (2,), "a1": (2,), "b0": (1,), "b1": (1,)}
    assert [label.one_organ for label in facts.label_facts] == [True, True]


def test_a_manifest_says_it_in_two_columns():
    build({"labels": ORGANS, "annotated_labels": ["spleen"], "annotated_slices": {"b0": 3}}, sparse=["a1"])
    Path("data/liver").mkdir()
    cells = {"a0": '"liver, spleen",', "a1": "liver,4; 7; 10-10", "b0": ",all", "b1": "1 2,"}
    rows = [f"images/{name}.nii.gz,labels/{name}.nii.gz,16,{stated}" for name, stated in cells.items()]
    Path("data/manifest.csv").write_text("\n".join(["image,label,slices,Annotated labels,annotated_slices", *rows]))
    found = [(case.unknown, case.sparse) for case in autoseg.check("data").cases]
    assert found == [((), False), ((2,), True), ((1,), False), ((), False)]
    Path("data/manifest.csv").write_text(Path("data/manifest.csv").read_text().replace("1 2,", "splen,"))
    assert "The annotated labels of b1: There is no label 'splen'. Did you mean 'spleen'?" in refused("check", "data")


def test_a_stated_label_without_a_segment_is_absent_and_not_unknown():
    for site, name, organ in (("north", "p100", "liver"), ("north", "p101", "spleen"), ("south", "p102", "liver")):
        image, mask = organs(int(name[1:]))
        save(Path("data", site, name, "ct.nii.gz"), image)
        save(Path("data", site, name, f"segmentations/{organ}.nii.gz"), (mask == ORGANS[organ]).astype("u1"))
    assert unknown_by_case() == {"p100": (2,), "p101": (1,), "p102": (2,)}
    write("data/dataset.json", {"annotated_labels": {"north/": "all"}})
    assert unknown_by_case() == {"p100": (), "p101": (), "p102": (2,)}


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"annotated_labels": {"a*": ["livr"]}}, "for a*: There is no label 'livr'. Did you mean 'liver'?"),
        ({"annotated_labels": {"a*": []}}, "names no label"),
        ({"annotated_labels": {"l*": ["liver"]}}, "names l*, which is no case's name"),
        ({"annotated_labels": HALVES | {"?0": "all"}}, "has both a* and ?0 for a0"),
        ({"annotated_labels": HALVES | {"a1": "spleen"}}, "a1.nii.gz holds 'liver' (1), but its case is said"),
        ({"annotated_labels": HALVES, "labels": ORGANS | {"aorta": 3}}, "No case is annotated for 'aorta'"),
        ({"annotated": HALVES}, '"annotated" means nothing to autoseg. Write "annotated_labels" or'),
        ({"annotated_slices": {"a1": "every third"}}, "'every third' names no slices"),
        ({"annotated_slices": {"a1": [5, 8, 11]}}, "not said to be annotated on: 4, 7, 10. Slices count from 0"),
        ({"annotated_slices": {"a1": "drawn 16"}}, "its axial slices are 0 to 15"),
        ({"annotated_slices": {"a0": "drawn"}}, "does not show the plane"),
    ],
)
def test_slips_and_contradictions_are_named(description, message):
    assert message in refused("check", build({"labels": ORGANS} | description, sparse=["a1"]))


def test_the_digest_follows_what_a_case_says_and_not_its_spelling():
    def digests(**stated):
        write("data/dataset.json", {"labels": ORGANS} | stated)
        return [case.digest(file_digest) for case in open_dataset(Path("data")).cases]

    build({}, cases=1)
    plain = [
        digest(*(file_digest(Path(f"data/{kind}/{n}.nii.gz")) for kind in ("images", "labels"))) for n in ("a0", "b0")
    ]
    assert digests() == plain
    liver = digests(annotated_labels={"a0": "liver"})
    assert (liver[0] != plain[0], liver[1]) == (True, plain[1])
    assert digests(annotated_labels={"a*": [1]}) == liver
    assert len({digests(annotated_slices={"a0": text})[0] for text in ("1-3", "3, 2, 1", "1-4", "all")}) == 3


def test_evaluate_scores_what_was_annotated_wherever_it_is_pointed():
    build({"labels": ORGANS, "annotated_labels": HALVES, "annotated_slices": {"b1": DRAWN}}, sparse=["b1"])
    expected = {"a0": [1, None], "a1": [1, None], "b0": [None, 1], "b1": [None, 1]}
    for references in ("data", "data/labels"):
        ok("evaluate", "-p", "truth", "-r", references, "--json", "scores.json", "--html", "page.html")
        assert dice_by_case("scores.json") == expected
    assert [row["nsd"] for row in read("scores.json")["cases"]["a0"]["labels"].values()] == [1, None]
    # A mask in another axis order has the same slices.
    nibabel.save(nibabel.load("truth/b1.nii.gz").as_reoriented([[2, 1], [1, 1], [0, -1]]), "b1.nii.gz")
    assert autoseg.evaluate("b1.nii.gz", "data/labels/b1.nii.gz").mean["dice"] == 1
    for kind, folder in (("images", "imagesTs"), ("labels", "labelsTs")):
        Path("data", folder).mkdir()
        Path("data", kind, "b1.nii.gz").rename(Path("data", folder, "b1.nii.gz"))
    assert "b1" not in unknown_by_case()
    assert autoseg.evaluate("truth", "data/labelsTs").mean["dice"] == 1
    write("data/dataset.json", {"annotated_labels": {"a*": 1, "b*": 2}})
    assert autoseg.evaluate("truth", "data/labels").mean["dice"] == 1
    write("data/dataset.json", {"labels": {"liver": 1}, "annotated_labels": "all"})
    assert autoseg.evaluate("truth/a0.nii.gz", "data/labels/a0.nii.gz").mean["dice"] == 1


def test_a_label_that_the_references_dataset_lacks_is_not_scored():
    released = Path(__file__).parents[1] / "released/0bef061"
    mask, values = nibabel.load(released / "masks/new.nii.gz"), read(released / "workspace/plan.json")["labels"]
    liver = np.asarray(mask.dataobj) == values["targets"]["liver"][0]
    save(Path("data/labels/new.nii.gz"), 7 * liver.astype("u1"), mask.affine)
    write("data/dataset.json", {"labels": {"Liver": 7}})
    for options in ((), ("-w", released / "workspace")):
        text = ok("evaluate", "-p", released / "masks", "-r", "data/labels", "--json", "scores.json", *options)
        assert "the references' dataset has no such label: tumour" in text
        assert read("scores.json")["mean"]["dice"] == 1


def test_a_region_is_scored_without_the_one_inside_or_around_it():
    for name, keep in (("organ", lambda mask: mask > 0), ("lesion", lambda mask: 2 * (mask == 2))):
        image, mask = balls(len(name))
        save(Path(f"data/images/{name}.nii.gz"), image)
        save(Path(f"data/labels/{name}.nii.gz"), keep(mask).astype("u1"))
        save(Path(f"masks/{name}.nii.gz"), mask)
    write("data/dataset.json", REGIONS | {"annotated_labels": {"organ": "liver", "lesion": "tumour"}})
    ok("evaluate", "-p", "masks", "-r", "data", "--json", "scores.json")
    assert dice_by_case("scores.json", "regions") == {"lesion": [None, 1], "organ": [1, None]}
    assert [row["hd95"] for row in read("scores.json")["cases"]["lesion"]["regions"].values()] == [None, 0]


def cached(root, **changes):
    """Returns a model for the dataset, and its cases in the cache."""
    model = model_for(plan_for(autoseg.check(root), 20), "3d_fullres", **changes)
    cases = {case: CachedCase(Path(f"{case.name}.safetensors")) for case in open_dataset(root).cases}
    for case, entry in cases.items():
        fill(entry, case, model)
    return model, list(cases.values())


@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("soft", [False, True])
def test_no_level_of_the_loss_teaches_what_was_not_annotated(regions, soft):
    stated = {"annotated_labels": {"a*": 1, "b*": 2}, "annotated_slices": {"a0": "drawn"}}
    model, (liver, _) = cached(build((REGIONS if regions else {}) | stated, cases=1, sparse=["a0"]))
    recipe = model.configuration.recipe
    recipe = recipe.replace(soft_labels=soft, augmentation=recipe.augmentation.none())
    model = model.replace(configuration=model.configuration.replace(recipe=recipe))
    batch = augment(Sampler([liver], model.configuration, 0).crops(0), model, "cpu")
    shapes = np.array(batch.targets.shape[2:]) // np.cumprod(model.configuration.network.strides[:2], axis=0)
    logits = [torch.zeros(*batch.targets.shape[:2], *shape, requires_grad=True) for shape in shapes]
    supervised_loss(batch.judged(logits), batch.targets, batch.loss_mask, model).backward()
    assert [(level.grad[:, -2].any(), level.grad[:, -1].any()) for level in logits] == [(True, False)] * 2
    taught = logits[0].grad[:, -2] != 0
    assert torch.equal(taught, batch.loss_mask[:, 0] > 0)
    assert taught.float().mean() < 0.5
    # Where no training case is annotated for a label, it is taught as absent.
    assert not Sampler([liver], model.configuration, 0, teaches=model).crops(0).unknown.any()


@pytest.mark.parametrize(("axis", "stated"), [(2, [9]), (1, "drawn"), (2, "all")])
@pytest.mark.parametrize("factor", [0.5, 4])
def test_a_thin_slice_outlives_resampling(axis, stated, factor):
    image, mask = organs(0)
    affine = AFFINE @ np.diag([1, -1, -1, 1])
    save(Path("data/images/a.nii.gz"), image, affine)
    elsewhere = 3 if stated == "all" else 0
    save(Path("data/labels/a.nii.gz"), np.where(np.indices(mask.shape)[axis] == 9, mask, elsewhere), affine)
    write("data/dataset.json", {"labels": ORGANS | ({"ignore": 3} if elsewhere else {}), "annotated_slices": stated})
    spacing = np.array([3.0, 2, 2])
    spacing[2 - axis] *= factor
    _, (case,) = cached(Path("data"), spacing=tuple(spacing))
    slices = np.moveaxis(case.open().labels[0], 2 - axis, 0)
    kept = np.flatnonzero((slices != 3).any(axis=(1, 2)))
    middle = (mask.shape[axis] - 9.5) * len(slices) / mask.shape[axis]
    assert kept.tolist() == ([middle - 1, middle] if factor < 1 else [int(middle)])
    assert np.bincount(slices[kept[0]].ravel()).tolist() == np.bincount(mask.take(9, axis).ravel()).tolist()


def test_whole_cases_beside_sparse_ones_give_background_too():
    model, cases = cached(build({"annotated_slices": {"a0": "drawn"}}, cases=1, sparse=["a0"]))
    recipe = model.configuration.recipe.replace(foreground_share=0)
    sampler = Sampler(cases, model.configuration.replace(recipe=recipe), 0)
    sparse = [bool((block[0] == 3).any()) for step in range(20) for block in sampler.crops(step).labels]
    assert 0.25 < np.mean(sparse) < 0.75


def test_postprocessing_is_not_chosen_for_removing_what_nobody_looked_at():
    labels, rules = (
        Labels(targets={"a": (1,), "b": (2,)}),
        [[ComponentFilter(value=1, below_mm3=5, keep_largest=False)]],
    )
    truth = np.zeros((6, 8, 8), np.uint8)
    truth[:2, :4, :4] = 1
    mask = truth.copy()
    mask[4, 6, 6] = 1

    def chosen(reference):
        trials = {"clean": try_filters(truth, Reference(truth), (1, 1, 1), rules)}
        return choose_filters(trials | {"case": try_filters(mask, reference, (1, 1, 1), rules)}, rules, labels)

    assert chosen(Reference(truth)) == rules[0]
    assert not chosen(Reference(truth, slices=Slices(0, np.arange(6) < 3)))
    assert not chosen(Reference(0 * truth, unknown=(1,)))


def test_contours_on_a_few_slices_of_a_series():
    image, mask = organs(0)
    for name, structures in (("north", {"Liver": on_slices(mask) == 1}), ("south", {"Spleen": mask == 2})):
        files = write_series(f"export/{name}/ct", image + ord(name[0]), PatientID=name)
        write_rtstruct(Path(f"export/{name}/RS.dcm"), files, structures)
        save(Path(f"masks/{series_uid(files)}.nii.gz"), mask * (mask == 1) if name == "north" else mask)
    stated = {"annotated_labels": {"north": "all"}, "annotated_slices": {"north": DRAWN}}
    write("export/dataset.json", {"labels": ORGANS} | stated)
    assert {(case.unknown, case.sparse) for case in autoseg.check("export").cases} == {((), True), ((1,), False)}
    assert [scores["dice"] for scores in autoseg.evaluate("masks", "export").label_means.values()] == [1, 1]


def test_a_step_does_not_wait_for_the_device(waits):  # noqa: F811
    build({"labels": ORGANS, "annotated_labels": HALVES, "annotated_slices": {"a0": "drawn"}}, cases=1, sparse=["a0"])
    ok("plan", "data", "--time", "20s")
    ok("train", "--fold", "all", "--steps", 2, "--device", "cuda")
    assert waits == [[], []]
