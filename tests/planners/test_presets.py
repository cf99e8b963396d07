import pytest

from autoseg.planners.nnunet_fingerprint import read_nnunet_fingerprint
from autoseg.plans.labels import Labels
from tests.benchmarks.plans import decisions_of_autoseg, decisions_of_nnunet
from tests.helpers import DATA, fingerprint, needs_data, ok, plan_for, read

TASKS = ("001_BrainTumour", "003_Liver", "004_Hippocampus", "005_Prostate", "007_Pancreas", "009_Spleen")


@needs_data
@pytest.mark.parametrize("preset", ["nnunet", "resenc-m", "resenc-l"])
@pytest.mark.parametrize("task", TASKS)
def test_presets_give_nnunets_published_plans(task, preset):
    folder = DATA / "nnunet-plans" / f"Dataset{task}"
    ok("plan", "--from-fingerprint", folder, "-w", "plan", "--preset", preset)
    assert decisions_of_autoseg(read("plan/plan.json")) == decisions_of_nnunet(read(folder / f"plans-{preset}.json"))


@needs_data
def test_brain_scans_are_normalised_inside_their_mask_as_nnunet_does():
    plan = plan_for(read_nnunet_fingerprint(DATA / "nnunet-plans" / "Dataset001_BrainTumour"), preset="nnunet")
    assert [channel.normalisation for channel in plan.preparation.channels] == ["masked_zscore"] * 4


def test_a_large_isotropic_scan_gets_nnunets_well_known_patch_and_a_cascade():
    plan = plan_for(fingerprint((500, 512, 512), (1, 1, 1)), preset="nnunet")
    full = plan.configurations["3d_fullres"]
    assert (full.patch_size, full.batch_size) == ((128, 128, 128), 2)
    assert full.network.features_per_stage == (32, 64, 128, 256, 320, 320)
    assert plan.configurations["3d_cascade_fullres"].previous_stage == "3d_lowres"
    assert plan.length.steps == 250_000


def test_sagittal_thick_slices_go_first():
    plan = plan_for(fingerprint((300, 320, 20), (0.5, 0.5, 4)), preset="nnunet")
    assert plan.preparation.axis_order == (2, 0, 1)
    assert plan.configurations["3d_fullres"].spacing == (4, 0.5, 0.5)


@pytest.mark.parametrize("preset", ["auto", "nnunet", "resenc-l"])
@pytest.mark.parametrize(
    ("name", "side"), [("kidney_left", None), ("RightLung", None), ("Parotid_L", None), ("label 1", "left")]
)
def test_labels_with_a_side_are_neither_mirrored_nor_turned_over(preset, name, side):
    facts = fingerprint((20, 256, 256), (8, 1, 1), labels=Labels(targets={name: (1,)}), side=side)
    for configuration in plan_for(facts, 36_000, preset).configurations.values():
        assert configuration.window.mirror_axes == configuration.recipe.augmentation.mirror_axes == ()
        assert configuration.recipe.augmentation.rotation_degrees <= 30


def test_labels_without_a_side_are_mirrored_as_nnunet_does():
    plan = plan_for(fingerprint(labels=Labels(targets={"bright lesion": (1,)})), preset="nnunet")
    assert plan.configurations["3d_fullres"].window.mirror_axes == (0, 1, 2)
