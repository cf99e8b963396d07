"""A workspace together with its dataset: what `train` and `select` start from."""

from dataclasses import dataclass
from pathlib import Path

from autoseg.core.errors import AutosegError
from autoseg.core.progress import warn
from autoseg.datasets.layouts import Case, open_dataset
from autoseg.datasets.splits import Split, read_splits
from autoseg.plans.configuration import Configuration
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.model import TrainingSpec
from autoseg.plans.plan import Length, Plan
from autoseg.storage.contents import Contents
from autoseg.storage.workspace import Workspace


@dataclass(frozen=True)
class Project:
    space: Workspace
    plan: Plan
    fingerprint: Fingerprint
    cases: dict[str, Case]
    splits: list[Split]

    def split(self, fold: str) -> Split:
        if fold == "all":
            return Split(train=tuple(self.cases), val=())
        if not self.splits:
            raise AutosegError(
                f"There are too few cases or patients for folds ({len(self.cases)} cases). Use --fold all."
            )
        if int(fold) >= len(self.splits):
            raise AutosegError(f"There is no fold {fold}: the folds are 0 to {len(self.splits) - 1}, and `all`.")
        return self.splits[int(fold)]

    def spec(self, configuration: Configuration, length: Length) -> TrainingSpec:
        """Returns the plan's spec of a configuration, as yet without a seed and data."""
        planned = {"labels": self.plan.labels, "preparation": self.plan.preparation, "seed": 0, "data": ""}
        return TrainingSpec.model_validate(planned | {"configuration": configuration, "length": length})

    def keys(self, split: Split) -> dict[str, str]:
        """Returns the digests of a fold's cases."""
        return Contents(self.space.cache).of(self.cases[name] for name in (*split.train, *split.val))


def open_project(space: Workspace) -> Project:
    plan, fingerprint = space.plan(), space.fingerprint()
    space.tidy()
    if plan.dataset is None:
        raise AutosegError(f"{space.plan_file} was made from a fingerprint alone. Run `autoseg plan DATASET`.")
    again = f"Run `autoseg plan DATASET{space.option}` again: trained folds are kept."
    if not Path(plan.dataset).is_dir():
        raise AutosegError(f"The dataset is no longer at {plan.dataset}. {again}")
    found = {case.name: case for case in open_dataset(Path(plan.dataset)).cases}
    if gone := [case.name for case in fingerprint.cases if case.name not in found]:
        raise AutosegError(f"The case {gone[0]} is no longer in {plan.dataset}. {again}")
    if added := len(found) - len(fingerprint.cases):
        warn(f"{plan.dataset} has {added} cases that are newer than the plan, and are not used. {again}")
    cases = {case.name: found[case.name] for case in fingerprint.cases}
    return Project(space, plan, fingerprint, cases, read_splits(space.splits_file, fingerprint.patients))
