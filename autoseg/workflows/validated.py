"""A workspace's model with its out-of-fold scores, and whether two such were scored against the same references."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.parallel import map_cases
from autoseg.core.progress import say, warn
from autoseg.datasets.layouts import Case, open_planned
from autoseg.datasets.names import values_of
from autoseg.datasets.references import load_case
from autoseg.evaluation.overlap import Evaluation, count_pairs
from autoseg.io.segments import is_unnamed
from autoseg.plans.labels import Labels
from autoseg.plans.model import TrainingSpec
from autoseg.storage.runs import Chosen, choose_model, current_selection
from autoseg.storage.scores import known_scores, mask_files
from autoseg.storage.validity import NO_RECORD, Validity
from autoseg.storage.workspace import Workspace

_ONE_SET = "Name one set of references with -r, and both are scored against it."


@dataclass(frozen=True)
class ValidatedModel:
    """The model that `predict` uses in a workspace."""

    validity: Validity
    chosen: Chosen
    scores: Evaluation

    @property
    def root(self) -> Path:
        return self.validity.space.root

    @cached_property
    def spec(self) -> TrainingSpec:
        return self.chosen.members[0][0].model()

    @property
    def labels(self) -> Labels:
        return self.spec.learnt

    @property
    def patients(self) -> dict[str, int]:
        return self.validity.fingerprint.patient_of

    @cached_property
    def digests(self) -> dict[str, str]:
        """The digests of the files that each case was scored on, where the folds have a record of them."""
        records = filter(None, map(self.validity.cases_of, self.validity.valid(self.chosen.members[0])))
        return {name: files for record in records for name, files in record.scored.items()}

    def masks(self) -> dict[str, Path]:
        masks = mask_files(self.validity, self.chosen)
        if gone := sorted(self.scores.labels.keys() - masks):
            raise AutosegError(f"The validation masks of {first_few(gone)} have gone from {self.root}.")
        return masks


def open_validated(space: Workspace) -> ValidatedModel:
    """Returns a workspace's model, with the scores of the folds that still hold, or refuses one without any."""
    validity = Validity(space)
    chosen = choose_model(validity, current_selection(validity))
    say(f"{space.root}: {chosen}.")
    if not (scores := known_scores(validity, chosen)):
        from autoseg.workflows.cross_validation import cross_validate  # with torch

        scores = cross_validate(validity, chosen)
    if not scores:
        run = chosen.members[0][0]
        raise AutosegError(
            f"{space.root} has no validation scores of {chosen}: {validity.objection(run) or 'no case was left out'}. "
            "Train a numbered fold, or predict a test set and compare the folders of masks with -r."
        )
    if any(run.has_unknown_start for runs in chosen.members for run in runs):
        warn(f"{space.root} started from a model that has no record of its cases. {NO_RECORD}")
    return ValidatedModel(validity, chosen, scores)


def matching_targets(first: ValidatedModel, second: ValidatedModel) -> dict[str, str]:
    """Returns the second model's name for each label or region of the first that it has, in any spelling or value."""
    names, others = list(first.labels.targets), list(second.labels.targets)
    numbered = Labels(targets={name: (number,) for number, name in enumerate(names, 1)})
    found = zip(values_of(others, numbered, [0] * len(others)), others, strict=True)
    by_value = {values: name for name, values in second.labels.targets.items()}
    matches = {names[number - 1]: other for number, other in found if number}
    matches |= {name: name for name in names if name in others}
    for name, values in first.labels.targets.items():
        other = by_value.get(values)
        if other and name not in matches and other not in matches.values() and any(map(is_unnamed, (name, other))):
            matches[name] = other
    return matches


def check_same_references(
    first: ValidatedModel, second: ValidatedModel, cases: Sequence[str], matches: Mapping[str, str]
) -> None:
    """Refuses two models whose scores of those labels are against other references, and so do not compare.

    Other files may hold the same references: in another format, under other values, or beside other channels.
    """
    values = [(first.labels.targets[name], second.labels.targets[other]) for name, other in matches.items()]
    alike = first.spec.labels == second.spec.labels and all(name == other for name, other in matches.items())
    same_files = {name for name, _ in first.digests.items() & second.digests.items()}
    doubtful = [name for name in cases if not (alike and name in same_files)]
    if not doubtful:
        return
    ignored = first.labels.ignore, second.labels.ignore
    sides = [(model, _cases_of(model, doubtful)) for model in (first, second)]

    def differs(name: str) -> bool:
        one, other = (load_case(known[name], model.spec)[1] for model, known in sides)
        if one.mask.shape != other.mask.shape:
            return True
        everywhere = np.ones(one.mask.shape, bool)
        if not np.array_equal(one.on_slices(everywhere), other.on_slices(everywhere)):
            return True
        if any(bool({*a} & {*one.unknown}) != bool({*b} & {*other.unknown}) for a, b in values):
            return True
        return any(
            (x == ignored[0]) != (y == ignored[1]) or any((x in a) != (y in b) for a, b in values)
            for x, y in count_pairs(one.mask, other.mask)
        )

    verdicts = map_cases("Comparing the references", differs, doubtful)
    if different := [name for name, verdict in zip(doubtful, verdicts, strict=True) if verdict]:
        raise AutosegError(
            f"{first.root} and {second.root} were scored against different labels of {first_few(different)}. {_ONE_SET}"
        )


def _cases_of(model: ValidatedModel, names: Sequence[str]) -> dict[str, Case]:
    """Returns those cases of a model's dataset, which its valid folds were scored on as they are now."""
    try:
        cases = {case.name: case for case in open_planned(model.validity.plan).cases}
        return {name: cases[name] for name in names}
    except (AutosegError, KeyError) as error:
        raise AutosegError(
            f"The workspaces were scored on different files, and the dataset of {model.root} is out of reach, so their "
            f"references may differ. {_ONE_SET}"
        ) from error
