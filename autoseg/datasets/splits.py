"""Cross-validation folds."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from autoseg.core.errors import AutosegError
from autoseg.core.files import read_json


class Split(BaseModel, frozen=True):
    train: tuple[str, ...]
    val: tuple[str, ...]


def join_patients(cases: Sequence[str], *keys: Mapping[str, Hashable]) -> list[tuple[str, ...]]:
    """Sorted sets of cases, where cases that share a key in any of the mappings stand together."""
    together = {case: {case} for case in cases}
    for mapping in keys:
        first: dict[Hashable, str] = {}
        for case, key in mapping.items():
            joined = together[case] | together[first.setdefault(key, case)]
            together.update(dict.fromkeys(joined, joined))
    return sorted({tuple(sorted(patient)) for patient in together.values()})


def make_splits(
    patients: Sequence[tuple[str, ...]], labels: Mapping[str, Collection[int]], folds: int
) -> tuple[list[Split], str]:
    """The folds, and the reason for them. There are fewer than `folds` where there are fewer patients."""
    cases = sorted(case for patient in patients for case in patient)
    if len(cases) < 3 or len(patients) < 2:
        return [], "folds need three cases of at least two patients, so only `--fold all` can be trained"
    count = min(folds, len(patients))
    fewer = f"; only {count}, as there are {count} patients" if count < folds else ""
    held = [{value for case in patient for value in labels[case]} for patient in patients]
    order = np.random.RandomState(12345).permutation(len(patients))
    members = [part.tolist() for part in np.array_split(order, count)]
    if len(patients) < len(cases):
        reason = f"{len(patients)} patients, each on one side of every fold"
        members = _balance(order.tolist(), patients, held, count)
    elif _crowds_a_label(members, held):
        reason = "rare labels are spread over the folds"
        members = _balance(order.tolist(), patients, held, count)
    else:
        reason = "the same folds as nnU-Net's"
    vals = [{case for index in fold for case in patients[index]} for fold in members]
    splits = [Split(train=tuple(c for c in cases if c not in val), val=tuple(sorted(val))) for val in vals]
    return splits, reason + fewer


def _crowds_a_label(members: list[list[int]], held: list[set[int]]) -> bool:
    """Whether a fold validates two patients with a label that few have, while another validates none."""
    for value, total in Counter(value for values in held for value in values).items():
        counts = [sum(value in held[index] for index in fold) for fold in members]
        if total <= len(held) / 2 and min(counts) == 0 and max(counts) > 1:
            return True
    return False


def _balance(
    order: list[int], patients: Sequence[tuple[str, ...]], held: list[set[int]], count: int
) -> list[list[int]]:
    """Deals out patients with rare labels first and large ones next, each to the fold that needs it most."""
    totals = Counter(value for values in held for value in values)
    rare = [sorted((v for v in values if totals[v] <= len(held) / 2), key=totals.__getitem__) for values in held]
    members: list[list[int]] = [[] for _ in range(count)]
    sizes = [0] * count
    seen: list[Counter[int]] = [Counter() for _ in range(count)]
    for index in sorted(order, key=lambda i: (totals[rare[i][0]] if rare[i] else np.inf, -len(patients[i]))):
        _, _, fold = min(([seen[f][v] for v in rare[index]], sizes[f], f) for f in range(count))
        members[fold].append(index)
        sizes[fold] += len(patients[index])
        seen[fold].update(rare[index])
    # Fold 0 is the one that most people train, so it should not be the one that gives up the most cases.
    usual = sum(sizes) / count
    return [members[f] for f in sorted(range(count), key=lambda f: abs(sizes[f] - usual))]


def read_splits(path: Path, patients: Iterable[tuple[str, ...]]) -> list[Split]:
    """A file of folds, checked against the cases and their patients."""
    splits = read_json(path, list[Split])
    patient_of = {case: patient for patient in patients for case in patient}
    for number, split in enumerate(splits):
        if strangers := [case for case in (*split.train, *split.val) if case not in patient_of]:
            raise AutosegError(f"{path}: fold {number} names {strangers[0]}, which is not a planned case.")
        if not split.train:
            raise AutosegError(f"{path}: fold {number} has no training case. Add some.")
        trained = {patient_of[case]: case for case in split.train}
        if leak := next((case for case in split.val if patient_of[case] in trained), None):
            twin = leak if leak in split.train else f"{trained[patient_of[leak]]}, the same patient or scan"
            raise AutosegError(
                f"{path}: fold {number} validates on {leak} and trains on {twin}. Move them to one side."
            )
    return splits


def validated_share(splits: Sequence[Split]) -> float:
    return max((len(split.val) / (len(split.val) + len(split.train)) for split in splits), default=0.0)
