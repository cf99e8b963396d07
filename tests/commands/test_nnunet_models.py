import json
import pathlib
import shutil
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import balls, load, ok, read, refused, save, write
from tests.nnunet_models import (
    PEER,
    configuration,
    edit_pickle,
    in_peer,
    network_of,
    reoriented,
    write_checkpoint,
    write_model,
)

VOLUME = configuration((2.5, 1.6, 1.8), (12, 16, 16))
REGIONS = {"labels": {"background": 0, "whole": [1, 2], "core": 2}, "order": [1, 2]}
EVERY_SCHEME = [f"{name}Normalization" for name in ("CT", "ZScore", "ZScore", "RescaleTo01", "No")]
BY_TORCH = {
    f"resampling_fn_{name}{ending}": {"is_seg": name == "seg"} if ending else "resample_torch_fornnunet"
    for name in ("data", "seg", "probabilities")
    for ending in ("", "_kwargs")
}
LINEAR_SLICES = {
    f"resampling_fn_{name}_kwargs": {"order": order, "order_z": 1, "force_separate_z": True}
    for name, order in (("data", 3), ("probabilities", 1))
}
# By name: the configuration, what else `write_model` takes, and the coarse stage's configuration.
MODELS = {
    "folds and mirroring": (VOLUME, {"folds": (0, 3), "mirror": (0, 2)}, None),
    "older plans": (VOLUME, {"older": True, "plans": {"transpose_forward": [1, 2, 0]}}, None),
    "residual regions": (configuration((5.5, 1.7, 1.7), (8, 16, 16), residual=True), REGIONS, None),
    "2d": (
        configuration((1.7, 1.5), (16, 20)),
        {"mirror": (0, 1), "plans": {"image_reader_writer": "NibabelIO"}},
        None,
    ),
    "nibabel's reorienting": (VOLUME, {"plans": {"image_reader_writer": "NibabelIOWithReorient"}}, None),
    "itk's reorienting": (VOLUME, {"plans": {"image_reader_writer": "SimpleITKIOWithReorient"}}, None),
    "every normalisation": (
        configuration((2, 2, 2), (12, 16, 16), schemes=EVERY_SCHEME, use_mask_for_norm=[False, True] + [False] * 3),
        {},
        None,
    ),
    "resampling by torch": (VOLUME | BY_TORCH, {}, None),
    "linear slices": (VOLUME | LINEAR_SLICES, {}, None),
    "cascade of regions": (VOLUME | {"previous_stage": "3d_lowres"}, REGIONS, configuration((4, 3, 3), (12, 12, 12))),
    "pictures": (
        configuration((1, 1), (16, 16), schemes=["RGBTo01Normalization"] * 3),
        {"plans": {"image_reader_writer": "NaturalImage2DIO"}},
        None,
    ),
}


def write_scans(folder, channels):
    """With a margin of zeros and a hole of them, as isotropic, thick and turned scans."""
    image = balls(0, shape=(27, 25, 21))[0]
    image[:2] = image[:, -3:] = image[2:6, :5] = image[12:15, 10:13, 9:11] = 0
    turned = np.array([[0, 0, -2.4, 3], [-0.8, 0, 0, 4], [0, 1.4, 0, 5], [0, 0, 0, 1]])
    for name, affine in (
        ("even", np.diag([2, 2, 2, 1])),
        ("bare", None),
        ("thick", np.diag([-1.4, -1.4, 6, 1])),
        ("turned", turned),
    ):
        for number in range(channels):
            save(
                folder / f"{name}_{number:04d}.nii.gz",
                (image // (1 + 20 * number)).astype(np.int16),
                None if affine is None else affine.astype(float),
            )


@pytest.fixture(scope="module")
def peers_masks(tmp_path_factory):
    """For each model a folder with it, its scans, and nnU-Net's masks of them."""
    if not PEER.is_dir():
        pytest.skip("nnU-Net is absent: `make peer` installs it")
    folders, jobs = {}, []
    for title, (settings, options, coarse) in MODELS.items():
        root = folders[title] = tmp_path_factory.mktemp("model")
        if title == "pictures":
            (root / "scans").mkdir()
            pixels = np.random.default_rng(0).integers(256, size=(37, 29, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(root / "scans/photo_0000.png")
        else:
            write_scans(root / "scans", len(settings["normalization_schemes"]))
        if coarse:
            jobs.append([write_model(root, "3d_lowres", coarse, **options), root / "scans", root / "coarse", None])
        jobs.append(
            [write_model(root, "own", settings, **options), root / "scans", root / "theirs", coarse and root / "coarse"]
        )
    in_peer("predict", json.dumps(jobs, default=str))
    return folders


@pytest.mark.parametrize("title", MODELS)
@pytest.mark.parametrize("in_slabs", [False, True])
def test_the_masks_are_nnunets(peers_masks, title, in_slabs, monkeypatch):
    monkeypatch.setattr("autoseg.runtime.engines._SLAB_VALUES", 0 if in_slabs else 1e20)
    monkeypatch.setattr("autoseg.runtime.slabs._SLAB_BYTES", 20_000)
    root = peers_masks[title]
    ok(
        "predict",
        "-m",
        root / "nnUNetTrainer__nnUNetPlans__own",
        "-i",
        root / "scans",
        "-o",
        "ours",
        *([] if "reorienting" in title or title == "pictures" else ["--orientation", "stored"]),
        "--precision",
        "fp32",
    )
    masks = [path for path in (root / "theirs").iterdir() if path.suffix in (".gz", ".png")]
    assert masks
    for path in masks:
        theirs, ours = (
            load(p) if p.suffix == ".gz" else np.asarray(Image.open(p)) for p in (path, Path("ours", path.name))
        )
        assert np.bincount(theirs.ravel()).max() < 0.98 * theirs.size
        # Random weights put a boundary everywhere, and nnU-Net sums in half precision. A cascade has that twice.
        assert np.mean(ours == theirs) > (0.99 if "cascade" in title else 0.995), path.name


@pytest.fixture
def model(tmp_path):
    save(Path("scan.nii.gz"), balls(0)[0])
    return write_model(tmp_path / "Dataset001_Test", "3d_fullres", VOLUME, folds=(0, 1, "all"))


def predicted(model, *options):
    text = ok("predict", "-m", model, "-i", "scan.nii.gz", "-o", "masks", *options)
    return load("masks/scan.nii.gz"), text


def refusal(model, *options):
    return refused("predict", "-m", model, "-i", "scan.nii.gz", "-o", "masks", *options)


def test_numbered_folds_come_before_all_and_final_checkpoints_before_the_best(model):
    both, text = predicted(model)
    assert "folds 0, 1 (checkpoint_final.pth)" in text
    assert nibabel.load("masks/scan.nii.gz").affine.tolist() == nibabel.load("scan.nii.gz").affine.tolist()
    one = predicted(model, "--folds", 1)[0]
    assert not np.array_equal(one, both)
    assert "kept 1" in predicted(model / "fold_1")[1]
    assert "folds 0, 4" in refusal(model, "--folds", "0,4")
    for fold in (0, 1):
        shutil.rmtree(model / f"fold_{fold}")
    (model / "fold_all/checkpoint_final.pth").rename(model / "fold_all/checkpoint_best.pth")
    assert "fold all (checkpoint_best.pth)" in predicted(model)[1]


@pytest.mark.parametrize(("old", "new"), [(b"numpy._core.", b"numpy.core."), (b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:1")])
def test_a_checkpoint_of_the_other_numpy_or_of_a_gpu_loads(model, old, new):
    old, new = (new, old) if b"numpy" in old and np.__version__.startswith("1.") else (old, new)
    expected = predicted(model / "fold_0")[0]
    edit_pickle(model / "fold_0/checkpoint_final.pth", old, new)
    assert np.array_equal(predicted(model / "fold_0")[0], expected)


def test_a_checkpoint_runs_no_code(model):
    class Trap:
        def __reduce__(self):
            return pathlib.PosixPath.touch, (Path("sprung"),)

    write_checkpoint(model / "fold_0/checkpoint_final.pth", network_of(VOLUME, 1, 3), "3d_fullres", logging=Trap())
    assert "could run code" in refusal(model)
    assert not Path("sprung").exists()


@pytest.mark.parametrize("size", [0, 100, 5000])
def test_a_checkpoint_that_is_cut_short_is_named(model, size):
    path = model / "fold_1/checkpoint_final.pth"
    path.write_bytes(path.read_bytes()[:size])
    assert f"{path} is cut short" in refusal(model)


def test_an_unknown_trainer_runs_only_if_it_is_trusted_and_its_weights_fit(model):
    path, network = model / "fold_1/checkpoint_final.pth", network_of(VOLUME, 1, 3, conv_bias=False)
    for known in ("nnUNetTrainer_4000epochs_NoMirroring", "nnUNetTrainer_2000_epochs_DA5NoMirroring"):
        write_checkpoint(path, network, "3d_fullres", trainer_name=known)
        assert predicted(model)[0].any()
    write_checkpoint(path, network, "3d_fullres", trainer_name="nnUNetTrainerGELU")
    assert "trainer nnUNetTrainerGELU" in refusal(model)
    assert predicted(model, "--trust-trainer")[0].any()
    write_checkpoint(path, network_of(VOLUME, 1, 3, norm_op=torch.nn.BatchNorm3d), "3d_fullres", trainer_name="MyBN")
    assert "trainer MyBN" in refusal(model, "--trust-trainer")


def test_a_fold_with_only_its_best_checkpoint_is_used_and_one_without_any_is_named(model):
    expected = predicted(model)[0]
    (model / "fold_1/checkpoint_final.pth").rename(model / "fold_1/checkpoint_best.pth")
    (model / "fold_2").mkdir()
    mask, text = predicted(model, "--overwrite", "--quiet")
    assert np.array_equal(mask, expected)
    assert "fold_1 may be unfinished" in text
    assert "fold_2 has neither" in text


def test_a_zip_runs_as_its_folder_does(model):
    def zipped(folder):
        return shutil.make_archive("model", "zip", folder)

    expected = predicted(model)[0]
    for folder in (model, model.parent):
        assert np.array_equal(predicted(zipped(folder), "--overwrite")[0], expected)
    root = Path("results/Dataset002")
    write_model(root, "3d_lowres", VOLUME)
    expected = predicted(write_model(root, "3d_cascade_fullres", VOLUME | {"previous_stage": "3d_lowres"}))[0]
    assert np.array_equal(predicted(zipped("results"), "--overwrite")[0], expected)
    write_model(root, "2d", configuration((2, 2), (16, 16)))
    path = zipped("results")
    assert "--config 2d" in refusal(path)
    assert "__2d, fold 0" in predicted(path, "--config", "2d")[1]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("../plans.json", "{}")
    assert "leaves its folder" in refusal(path)


def test_scans_of_several_orientations_need_the_models_orientation(model):
    scan, command = nibabel.load("scan.nii.gz"), ("predict", "-m", model, "-i", "scans", "-o", "masks", "--folds", 0)
    Path("scans").mkdir()
    for code in ("RAS", "LPS", "SLA"):
        nibabel.save(reoriented(scan, code), f"scans/{code}.nii.gz")
    assert "SLA: SLA" in refused(*command)
    assert "no orientation" in refused(*command, "--orientation", "LRS")
    ok(*command, "--orientation", "stored")
    as_stored = {code: reoriented(nibabel.load(f"masks/{code}.nii.gz"), "RAS").get_fdata() for code in ("RAS", "SLA")}
    assert not np.array_equal(*as_stored.values())
    ok(*command, "--orientation", "sla")
    for code in ("RAS", "LPS", "SLA"):
        assert np.array_equal(reoriented(nibabel.load(f"masks/{code}.nii.gz"), "RAS").get_fdata(), as_stored["SLA"])


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("dynamic_network_architectures.architectures.unet.PlainConvUNet", "mine.SwinUNETR", "mine.SwinUNETR"),
        ("torch.nn.LeakyReLU", "torch.nn.GELU", "GELU"),
        ("instancenorm.InstanceNorm3d", "normalization.GroupNorm", "GroupNorm"),
        ('"conv_bias"', '"nonlin_first"', "nonlin_first"),
        ("CTNormalization", "MyNormalization", "MyNormalization"),
        ("SimpleITKIO", "MyIO", "MyIO"),
        ("DefaultPreprocessor", "MyPreprocessor", "MyPreprocessor"),
        ('"order": 3', '"order": 5', "with 5"),
        ('"base"}', '"3d_fullres"}', "inheriting"),
        ('"n_stages": 3', '"n_stages": "many"', "n_stages"),
    ],
)
def test_what_the_plans_ask_for_and_autoseg_lacks_is_named(model, old, new, named):
    path = model / "plans.json"
    path.write_text(path.read_text().replace(old, new))
    assert named in refusal(model)


def test_a_folder_that_is_no_model_says_what_would_be(model, workspace):
    assert f"-m {model}" in refusal(model.parent)
    assert "with -w" in refusal(workspace)
    assert "no model folder" in refusal("nothing")
    assert "Leave out -w" in refusal(model, "-w", workspace)
    plans = read(model / "plans.json")
    plans["configurations"]["base"]["spacing"][0] = 0
    write(model / "plans.json", plans)
    assert "spacing" in refusal(model)


def test_a_cascade_needs_its_coarse_stage_beside_it(model):
    cascade = write_model(model.parent, "3d_cascade_fullres", VOLUME | {"previous_stage": "3d_lowres"})
    assert "__3d_lowres is missing" in refusal(cascade)
    write_model(model.parent, "3d_lowres", VOLUME, folds=(2,))
    assert "after nnUNetTrainer__nnUNetPlans__3d_lowres, fold 2" in predicted(cascade)[1]


def test_the_default_skips_passes_and_gives_the_mask_of_exact(model, monkeypatch):
    image, passes = np.full((48, 48, 36), -100, np.int16), []
    image[30:34, 5:9, 20:23] = 300
    save(Path("scan.nii.gz"), image, np.diag([1.8, 1.6, 2.5, 1]))

    def threshold(self, network, batch):
        passes.append(len(batch))
        return torch.cat([0 * batch, 5 * batch, 0 * batch - 9], 1)

    monkeypatch.setattr("autoseg.runtime.devices.Runtime.infer", threshold)
    assert np.array_equal(predicted(model)[0], image > 0)
    quick = sum(passes)
    assert np.array_equal(predicted(model, "--exact")[0], image > 0)
    assert sum(passes) - quick == 2 * 5**3 > 4 * quick


def test_int8_is_tried_unless_a_precision_is_named_or_it_is_exact(model, monkeypatch):
    tried = []
    monkeypatch.setattr("autoseg.runtime.engines._SLAB_VALUES", 0)
    monkeypatch.setattr("autoseg.runtime.engines.int8_pays", tried.append)
    for options in (["--exact"], ["--precision", "fp32"], []):
        assert not tried
        predicted(model, "--device", "cpu", *options)
    assert tried
