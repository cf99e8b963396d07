import re
from math import prod

import numpy as np
import pytest

from autoseg import AutosegError
from autoseg.core.units import GB, parse_duration
from autoseg.plans.labels import Labels
from autoseg.plans.plan import Plan
from tests.helpers import LAPTOP, fingerprint, plan_for

GPU = LAPTOP.replace(kind="cuda", memory_gb=24, precision="bf16", gflops=30_000, layer_seconds=4e-4, file_workers=8)
CT = fingerprint((300, 512, 512), (1.5, 0.8, 0.8), cases=20)


def chosen(*arguments, **options):
    plan = plan_for(*arguments, **options)
    return plan.configurations[plan.default]


def test_more_time_buys_a_finer_spacing_and_a_wider_network():
    short, medium, long = (chosen(CT, seconds) for seconds in (300, 3600, 200_000))
    assert short.spacing[2] > medium.spacing[2] > long.spacing[2] >= 0.8
    assert short.network.features_per_stage[0] < long.network.features_per_stage[0]


def test_a_thin_label_keeps_a_finer_spacing():
    thin = chosen(fingerprint((300, 512, 512), (1.5, 0.8, 0.8), cases=20, thickness=5), 1800)
    assert thin.spacing[2] < 0.7 * chosen(CT, 1800).spacing[2]


def test_small_scans_keep_their_spacing_even_in_a_minute():
    assert chosen(fingerprint((36, 50, 35), (1, 1, 1), cases=200, thickness=6), 60).spacing == (1, 1, 1)


def test_the_default_is_half_an_hour_and_grows_with_the_dataset():
    assert plan_for(CT).length.seconds == 1800
    plan = plan_for(fingerprint((500, 512, 512), (1, 0.8, 0.8), cases=1000))
    forecast = plan.forecasts[plan.default]
    assert plan.length.seconds > 2 * (forecast.preprocessing_seconds + forecast.validation_seconds) > 1800


@pytest.mark.parametrize("preset", ["auto", "nnunet"])
@pytest.mark.parametrize("facts", [CT, fingerprint((30, 40, 40), (1, 1, 1), cases=8), fingerprint(cases=500)])
def test_a_budget_that_cannot_be_met_is_refused_with_one_that_can(facts, preset):
    with pytest.raises(AutosegError, match="cannot be met") as error:
        plan_for(facts, 2, preset)
    least = parse_duration(re.search(r"would do is --time (\w+)", str(error.value))[1])
    plan = plan_for(facts, least, preset)
    assert plan.forecasts[plan.default].steps >= 20


def test_a_gpu_gets_the_full_recipe_sized_to_the_card():
    small, large = (plan_for(CT, device=GPU.replace(memory_gb=size)) for size in (8, 24))
    assert small.length.steps == large.length.steps == 250_000
    first, second = (plan.configurations[plan.default] for plan in (small, large))
    assert (first.network.name, second.network.name) == ("unet", "resenc")
    assert first.recipe.optimiser == second.recipe.optimiser == "sgd"
    assert prod(first.patch_size) < prod(second.patch_size)
    assert chosen(CT, 600, device=GPU).recipe.optimiser == "muon"
    assert chosen(CT, 6 * 3600, device=GPU).recipe.optimiser == "sgd"


@pytest.mark.parametrize("seed", range(30))
def test_any_dataset_gets_a_plan_within_its_time_and_memory(seed):
    rng = np.random.default_rng(seed)
    shape = np.exp(rng.uniform(0, 6.3, 3)).round().astype(int).tolist()
    spacing = (np.exp(rng.uniform(-1, 1.7, 3)) * rng.choice([0.001, 1, 1])).tolist()
    facts = fingerprint(shape, spacing, int(rng.integers(1, 60)), max(spacing) * np.exp(rng.uniform(0, 4)))
    device, seconds = (LAPTOP, GPU.replace(memory_gb=4))[seed % 2], float(rng.choice([300, 1800, 3600]))
    plan = plan_for(facts, seconds, device=device, network=("unet", "resenc")[seed % 3 == 0])
    forecast = plan.forecasts[plan.default]
    assert forecast.steps > 300
    assert forecast.validation_seconds < 0.25 * seconds
    assert forecast.memory_bytes < device.memory_gb * GB
    assert not Plan.model_validate_json(plan.model_dump_json()).edited


@pytest.mark.parametrize("memory_gb", [8, 24, 80])
def test_the_full_recipe_fits_the_card_with_many_labels_too(memory_gb):
    facts = fingerprint((400, 300, 300), (1.5, 1.5, 1.5), labels=Labels.from_values(range(105)))
    plan = plan_for(facts, device=GPU.replace(memory_gb=memory_gb))
    assert plan.length.steps == 250_000
    assert plan.forecasts[plan.default].memory_bytes <= memory_gb * GB


def test_a_patch_sees_the_large_pictures_whole_if_the_labels_stay_resolved():
    small, large = (fingerprint((1, side, side), (1, 1, 1), cases=20, thickness=60) for side in (100, 400))
    mixed = small.replace(cases=small.cases[:14] + large.cases[14:])
    configuration = chosen(mixed, 240)
    assert min(configuration.patch_size) * configuration.spacing[0] >= 320
    assert chosen(fingerprint((1, 400, 400), (1, 1, 1), thickness=4), 240).spacing == (1, 1)


def test_specks_get_one_stage():
    specks = fingerprint((64, 192, 192), (0.6, 0.4, 0.4), cases=20, thickness=2)
    plan = plan_for(
        specks.replace(label_facts=[specks.label_facts[0].replace(extent_mm=(5, 5, 5), volume_mm3=24)]), 300
    )
    assert plan.default == "3d_fullres"
    assert "coarse stage would miss them" in plan.reasons["configuration"]


@pytest.mark.parametrize("network", ["unet", "resenc"])
@pytest.mark.parametrize("seconds", [120, 600])
def test_a_gpu_that_outruns_its_host_gets_a_larger_patch_than_a_laptop(network, seconds):
    quick = GPU.replace(gflops=80_000, layer_seconds=3e-4)
    facts = fingerprint((200, 256, 256), (1.5, 1.5, 1.5), cases=20)
    small, large = (plan_for(facts, seconds, device=device, network=network) for device in (LAPTOP, quick))
    for name in ("2d", "3d_fullres"):
        assert np.prod(large.configurations[name].patch_size) >= 2 * np.prod(small.configurations[name].patch_size)


def test_the_reasons_call_a_value_by_the_region_that_paints_it():
    labels = Labels(targets={"lesion": (1, 2), "core": (2,)}, regions_class_order=(1, 2))
    reasons = " ".join(plan_for(fingerprint(labels=labels), 600).reasons.values())
    assert "the label 'lesion' is" in reasons
    assert "label 1" not in reasons
