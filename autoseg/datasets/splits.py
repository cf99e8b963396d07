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
        for case in filter(together.__contains__, mapping):
            joined = together[case] | together[first.setdefault(mapping[case], case)]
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
    """Returns a file's folds, checked against the cases and their patients."""
    return checked_splits(read_json(path, list[Split]), patients, path)


def extend_splits(splits: Sequence[Split], patients: Sequence[tuple[str, ...]]) -> list[Split] | None:
    """Returns folds for today's cases in which every known case stays where it was.

    A new case joins its patient, and a new patient the smallest fold. It returns None if a patient now lies on both
    sides of a fold, or a fold has nothing left on one.
    """
    known = {case for split in splits for case in (*split.train, *split.val)}
    before = [(set(split.train), set(split.val)) for split in splits]
    trains, vals = ([set[str]() for _ in splits] for _ in range(2))
    crossed = set().union(*(val for _, val in before)) == known  # a single held-out set does not grow
    for patient in sorted(patients, key=lambda patient: (known.isdisjoint(patient), -len(patient))):
        smallest = min(range(len(splits)), key=lambda fold: len(vals[fold]), default=0) if crossed else None
        for fold, (train, val) in enumerate(before):
            sides = not train.isdisjoint(patient), not val.isdisjoint(patient)
            if known.isdisjoint(patient):
                sides = fold != smallest, fold == smallest
            if all(sides):
                return None
            if any(sides):
                (trains if sides[0] else vals)[fold].update(patient)
    if not all(train and (val or not old.val) for train, val, old in zip(trains, vals, splits, strict=True)):
        return None
    return [
        Split(train=_in_order(train, old.train), val=_in_order(val, old.val))
        for train, val, old in zip(trains, vals, splits, strict=True)
    ]


def _in_order(cases: set[str], before: tuple[str, ...]) -> tuple[str, ...]:
    """Keeps an unchanged side as it was, since its order is part of what a fold was trained on."""
    return before if cases == set(before) else tuple(sorted(cases))


def checked_splits(splits: list[Split], patients: Iterable[tuple[str, ...]], path: Path) -> list[Split]:
    """Returns the folds that `path` states, unless one names a stranger or splits a patient."""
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
