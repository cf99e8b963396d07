from math import prod

import pytest

from autoseg.plans.labels import Labels
from tests.helpers import LAPTOP, fingerprint, plan_for

GPU = LAPTOP.replace(kind="cuda", memory_gb=24, precision="bf16", gflops=30_000, layer_seconds=4e-4, file_workers=8)
ALL = {"2d", "3d_fullres", "3d_lowres", "3d_cascade_fullres", "3d_candidate", "3d_refine", "rstn"}


def ct(thickness, volume_mm3=1e5):
    facts = fingerprint((200, 512, 512), (2, 0.8, 0.8), cases=12, thickness=thickness)
    return facts.replace(label_facts=[facts.label_facts[0].replace(volume_mm3=volume_mm3)])


@pytest.mark.parametrize(("device", "seconds"), [(LAPTOP, 300), (LAPTOP, None), (GPU, 600), (GPU, None)])
@pytest.mark.parametrize("facts", [ct(15), fingerprint((36, 50, 35), (1, 1, 1), thickness=6), fingerprint()])
def test_every_3d_dataset_gets_every_cascade_sized_to_its_budget(facts, device, seconds):
    plan = plan_for(facts, seconds, device=device)
    short = plan.configurations["3d_fullres"].recipe.optimiser == "muon"
    assert set(plan.configurations) == (ALL if short else ALL - {"3d_refine"})
    coarse = plan.configurations["3d_lowres"]
    for name in ("3d_cascade_fullres", "3d_candidate", *plan.configurations.keys() & {"3d_refine"}):
        assert prod(coarse.spacing) > 1.9 * prod(plan.configurations[name].spacing)
        if plan.length.seconds:
            total = plan.forecasts[name].total_seconds + plan.forecasts["3d_lowres"].total_seconds
            assert total == pytest.approx(plan.length.seconds, rel=0.02)
    assert min(forecast.steps for forecast in plan.forecasts.values()) > 200


def test_a_cascade_is_the_default_for_small_sparse_labels_given_the_time():
    def default(facts, seconds):
        plan = plan_for(facts, seconds)
        return plan.default, plan.reasons["configuration"]

    assert default(ct(12), 900)[0] == "3d_refine"
    for facts, seconds, reason in (
        (ct(60), 900, "well enough"),
        (ct(12, volume_mm3=5e6), 900, "one stage"),
        (ct(12), 90, "one stage"),
        (fingerprint((36, 50, 35), (1, 1, 1), thickness=4), 900, "hardly be finer"),
    ):
        assert default(facts, seconds)[0] == "3d_fullres"
        assert reason in default(facts, seconds)[1]


def test_tiny_organs_get_one_stage_and_labels_of_a_slice_or_two_get_2d():
    specks = fingerprint((64, 192, 192), (0.6, 0.4, 0.4), thickness=1.5)
    specks = specks.replace(label_facts=[specks.label_facts[0].replace(volume_mm3=15)])
    assert plan_for(specks, 600).default == "3d_fullres"
    thick = {mm: fingerprint((12, 200, 200), (8, 1.5, 1.5), thickness=mm) for mm in (14, 40)}
    assert [plan_for(facts, 1200).default for facts in thick.values()] == ["2d", "3d_fullres"]


def test_fewer_patients_get_more_elastic_deformation():
    recipes = (plan_for(fingerprint(cases=count), 300).configurations["3d_fullres"].recipe for count in (10, 150))
    assert [recipe.augmentation.elastic for recipe in recipes] == [0.7, 0.07]


def test_rstn_serves_the_smallest_label_that_is_common_enough_to_learn():
    facts = fingerprint(labels=Labels(targets={"liver": (1,), "pancreas": (2,), "speck": (3,)}))
    (first,) = facts.label_facts
    sizes = [first, first.replace(value=2, volume_mm3=1e4), first.replace(value=3, volume_mm3=1, cases=1)]
    assert plan_for(facts.replace(label_facts=sizes), 600).configurations["rstn"].saliency.label == "pancreas"
