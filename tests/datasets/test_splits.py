import numpy as np
import pytest

from autoseg import AutosegError
from autoseg.datasets.groups import read_groups
from autoseg.datasets.splits import join_patients, make_splits

CASES = [f"case{number:02d}" for number in range(23)]


def test_folds_equal_those_of_scikit_learn_which_nnunet_uses():
    selection = pytest.importorskip("sklearn.model_selection")
    splits, _ = make_splits(join_patients(CASES), dict.fromkeys(CASES, (1,)), 5)
    expected = selection.KFold(5, shuffle=True, random_state=12345).split(CASES)
    assert [split.val for split in splits] == [tuple(CASES[i] for i in val) for _, val in expected]


@pytest.mark.parametrize("seed", range(20))
def test_a_patient_never_stands_on_both_sides(seed):
    rng = np.random.default_rng(seed)
    patients = {case: rng.integers(12) for case in CASES}
    copies = dict.fromkeys(rng.choice(CASES, 2, replace=False), "scan")
    labels = {case: [1, *np.flatnonzero(rng.random(5) < 0.15)] for case in CASES}
    splits, _ = make_splits(join_patients(CASES, patients, copies), labels, 5)
    assert sorted(case for split in splits for case in split.val) == CASES
    for split in splits:
        assert split.val
        assert not {patients[case] for case in split.train} & {patients[case] for case in split.val}
        assert len(copies.keys() & split.val) in (0, 2)


def test_a_rare_label_is_spread_over_the_folds():
    plain, _ = make_splits(join_patients(CASES), dict.fromkeys(CASES, (1,)), 5)
    rare = set(plain[0].val[:3])
    splits, _ = make_splits(join_patients(CASES), {case: (1, 2) if case in rare else (1,) for case in CASES}, 5)
    assert sorted(len(rare & set(split.val)) for split in splits) == [0, 0, 1, 1, 1]
    assert sorted(len(split.val) for split in splits) == [4, 4, 5, 5, 5]


@pytest.mark.parametrize(
    "text",
    [
        "case,patient\na,1\nb,1\nc,2\n",
        "a,1\nb,1\nc,2",
        "a,1.\nb,\uff11\nc,2",
        "\ufeffCase;Patient\r\na;1\r\n;\r\n\r\nb;1\r\nc;2\r\n",
        "patient\tcase\n1\ta\n1\tb\n2\tc\n",
        'Our study, 2024\n\n"case", "patient"\n "a", "1"\nb , 1\nc,2,\n',
        "site,Patient ID,file\nx,1,images/a_0000.nii.gz\ny,1,B.nii.gz\nx,2,c.nii\nx,3,gone.nii\n",
    ],
)
def test_groups_as_people_save_them(tmp_path, text):
    (tmp_path / "groups.csv").write_bytes(text.encode())
    assert read_groups(tmp_path / "groups.csv", ["a", "b", "c"]) == {"a": "1", "b": "1", "c": "2"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a,1\nbb,1\nc,2", "bb, which is not a case"),
        (b"case,patient\naa,1\nb,1\nc,2", "aa, which is not a case"),
        (b"a,1\na,2\nb,1\nc,1", "two groups"),
        (b"x,1\ny,2", "names no case"),
        (b"", "names no case"),
        (b"a,1,x\nb,1,y\nc,2,x", "which column"),
        ("a,1".encode("utf-16"), "UTF-8"),
    ],
)
def test_groups_that_are_unclear_are_refused(tmp_path, content, cause):
    (tmp_path / "groups.csv").write_bytes(content)
    with pytest.raises(AutosegError, match=cause):
        read_groups(tmp_path / "groups.csv", ["a", "b", "c"])
