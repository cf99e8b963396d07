import numpy as np
import pytest

from autoseg.datasets.references import Reference
from autoseg.inference.postprocessing import filters_for, postprocess
from autoseg.inference.selection import best_of, choose_filters, try_filters
from autoseg.planners.label_facts import measure_labels, summarise_labels
from autoseg.plans.labels import Labels
from autoseg.plans.organs import names_single_organ
from autoseg.plans.selection import ComponentFilter

SPACING = (2.0, 1.0, 1.0)
LABELS = Labels(targets={"liver": (1,), "tumour": (2,)})


def cubes(*specs):
    """From (value, corner, side)."""
    mask = np.zeros((60, 60, 60), np.uint8)
    for value, corner, side in specs:
        mask[(slice(corner, corner + side),) * 3] = value
    return mask


def choose(dataset, prediction, reference):
    facts = summarise_labels([measure_labels(mask, SPACING) for mask in dataset])
    rules = [filters_for(label, LABELS) for label in facts]
    return choose_filters({"case": try_filters(prediction, Reference(reference), SPACING, rules)}, rules, LABELS)


def test_an_organs_false_island_goes_though_its_labels_have_strays():
    truth = cubes((1, 5, 20))
    rules = choose([truth, cubes((1, 5, 20), (1, 50, 1))], wrong := cubes((1, 5, 20), (1, 40, 12)), truth)
    assert np.array_equal(postprocess(wrong, SPACING, rules), truth)


def test_a_label_that_ever_has_two_pieces_loses_only_specks():
    truth, two = cubes((2, 5, 12)), cubes((2, 5, 12), (2, 40, 5))
    rules = choose([truth, two], cubes((2, 5, 12), (2, 30, 4), (2, 50, 1)), truth)
    assert np.array_equal(postprocess(two.copy(), SPACING, rules), two)
    assert np.array_equal(postprocess(cubes((2, 5, 12), (2, 50, 1)), SPACING, rules), truth)


def test_a_rule_that_removes_a_true_piece_is_refused_though_dice_gains():
    truth = cubes((1, 5, 25), (1, 40, 3))  # so small beside the first that the fingerprint takes it for a stray
    assert choose([truth], cubes((1, 5, 25), (1, 40, 3), (1, 48, 10)), truth) == []


def test_a_false_tumour_in_an_organ_leaves_no_hole():
    mask = postprocess(
        cubes((1, 5, 20), (2, 10, 2)), SPACING, [ComponentFilter(value=2, below_mm3=17, keep_largest=False)]
    )
    assert np.array_equal(mask, cubes((1, 5, 20)))


def test_a_pair_must_earn_its_time():
    assert best_of({("a",): 0.9, ("b",): 0.8, ("a", "b"): 0.9005}) == ("a",)
    assert best_of({("a",): 0.9, ("b",): 0.8, ("a", "b"): 0.905}) == ("a", "b")


def test_a_dataset_of_large_single_tumours_leaves_a_small_second_one_alone():
    truth = cubes((2, 5, 20))
    rules = choose([truth, cubes((2, 5, 21))], cubes((2, 5, 20), (2, 40, 9), (2, 53, 1), (2, 55, 1), (2, 57, 1)), truth)
    two = cubes((2, 5, 20), (2, 40, 2))
    assert rules
    assert np.array_equal(postprocess(two.copy(), SPACING, rules), two)


@pytest.mark.parametrize("name", ["Liver", "kidney_left", "Right kidney", "gall bladder", "left-ventricle"])
def test_the_name_of_one_organ(name):
    assert names_single_organ(name)


@pytest.mark.parametrize("name", ["liver tumour", "liver_vessels", "kidney", "lung", "cancer", "label 1", "肝"])
def test_a_name_that_may_stand_for_several(name):
    assert not names_single_organ(name)
