"""The validation masks of a model as `predict` runs it: as an ensemble, with fewer tiles, and postprocessed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from autoseg.core.errors import AutosegError, explain
from autoseg.core.files import digest, file_digest, write_bytes
from autoseg.core.parallel import map_cases
from autoseg.core.progress import Progress, warn
from autoseg.core.volume import Volume
from autoseg.datasets.references import Reference, load_case, load_reference
from autoseg.evaluation.overlap import GEOMETRIC, Confusion, Evaluation, Scores, count_case, evaluate_counts
from autoseg.evaluation.scoring import measure_judged
from autoseg.inference.cohort import write_scored_mask
from autoseg.inference.loading import load_predictor
from autoseg.inference.postprocessing import postprocess
from autoseg.inference.predictor import mask_of
from autoseg.io.formats import encode_mask, list_images, mask_suffix, read_mask
from autoseg.plans.labels import Labels
from autoseg.plans.selection import ComponentFilter
from autoseg.runtime.devices import Runtime, memory_guard
from autoseg.runtime.machine import available_kind, describe
from autoseg.storage.outputs import Output
from autoseg.storage.runs import Chosen
from autoseg.storage.scores import known_scores, scored_cases, store_scores, stored_scores
from autoseg.storage.validity import Validity
from autoseg.storage.workspace import Run
from autoseg.workflows.project import Project, open_project

Members = tuple[str, ...]  # a configuration, or a pair of them
Cases = Mapping[str, str]  # the fold of each case
Rules = Sequence[ComponentFilter]
CaseScores = tuple[Confusion, Sequence[dict[str, Scores]]]  # with the distances by label and by region, if measured
T = TypeVar("T")
_TOLERANCE_MM = 2.0  # of the surface Dice, as `evaluate` has it by default


def score_case(mask: np.ndarray, on: Volume, reference: Reference, labels: Labels, *, distances: bool) -> CaseScores:
    return count_case(reference, mask), measure_judged(reference, mask, on, labels, _TOLERANCE_MM) if distances else ()


def join_scores(cases: Mapping[str, CaseScores], labels: Labels) -> Evaluation:
    evaluation = evaluate_counts({name: counts for name, (counts, _) in cases.items()}, labels)
    for name, (_, measured) in cases.items():
        for table, more in zip((evaluation.labels[name], evaluation.regions[name]), measured, strict=False):
            for key, scores in table.items():
                scores |= more.get(key) or dict.fromkeys(GEOMETRIC)
    return replace(evaluation, tolerance_mm=_TOLERANCE_MM if any(more for _, more in cases.values()) else None)


class ValidationMasks:
    """A configuration's masks lie in its folds. Those of a pair, and those with fewer tiles, are made in `scratch`."""

    def __init__(self, project: Project, members: Sequence[Sequence[Run]], device: str, scratch: Path) -> None:
        self._project, self._device, self._scratch = project, device, scratch
        self._runs = {(run.configuration, run.fold): run for runs in members for run in runs}
        self._model = members[0][0].model()

    @cached_property
    def _runtime(self) -> Runtime:
        return Runtime.of(describe(available_kind(self._device)))

    def _path(self, members: Members, name: str, fold: str, fast: bool) -> Path:
        made = self._scratch.joinpath(str(fast), *members, f"fold_{fold}")
        folder = made if fast or len(members) > 1 else self._runs[members[0], fold].masks
        suffix = mask_suffix(self._project.cases[name].scan.sources[0], self._model.learnt.mask_values.max())
        return folder / f"{name}{suffix}"

    def predict(
        self, groups: Sequence[Members], cases: Cases, rules: Rules = (), *, fast: bool = False
    ) -> dict[Members, dict[str, Confusion]]:
        """Runs each configuration once on each case, writes every group's mask, and counts it after the rules."""
        counts: dict[Members, dict[str, Confusion]] = {group: {} for group in groups}
        for fold in dict.fromkeys(cases.values()) if groups else ():
            predictors = {
                member: load_predictor([self._runs[member, fold]], self._runtime).with_speed(fast=fast)
                for member in dict.fromkeys(member for group in groups for member in group)
            }
            names = [name for name in cases if cases[name] == fold]
            with Progress(f"{'Fewer tiles' if fast else 'Ensembles'} on fold {fold}") as progress:
                for number, name in enumerate(names):
                    progress.update(number / len(names), name)
                    scan, reference = load_case(self._project.cases[name], self._model)
                    predictions = {member: predictor(scan) for member, predictor in predictors.items()}
                    if len(groups) > 1:
                        predictions = {member: prediction.held() for member, prediction in predictions.items()}
                    for group in groups:
                        mask = mask_of([predictions[member] for member in group])
                        path = self._path(group, name, fold, fast)
                        write_bytes(path, encode_mask(mask, scan, path.name.removeprefix(name)))
                        mask = postprocess(mask, scan.grid.spacing, rules)
                        counts[group][name] = count_case(reference, mask)
        return counts

    def map(
        self,
        title: str,
        members: Members,
        cases: Cases,
        measure: Callable[[Volume, Reference], T],
        rules: Rules = (),
        *,
        fast: bool = False,
    ) -> dict[str, T]:
        """Returns what `measure` makes of each case's mask, after the rules, and its reference."""

        def one(name: str) -> T:
            mask = read_mask(self._path(members, name, cases[name], fast))
            reference = load_reference(self._project.cases[name], mask, self._model)
            data = postprocess(mask.data[0].copy(), mask.grid.spacing, rules)
            return measure(replace(mask, data=data[None]), reference)

        return dict(zip(cases, map_cases(title, one, list(cases)), strict=True))

    def count(self, members: Members, cases: Cases, rules: Rules = ()) -> dict[str, Confusion]:
        return self.map("Scoring", members, cases, lambda mask, truth: count_case(truth, mask.data[0]), rules)

    def publish(self, validity: Validity, chosen: Chosen, *, distances: bool) -> Evaluation:
        """Writes a model's masks into cross-validation/ and its scores beside that, and returns them."""
        space, labels, cases = validity.space, self._model.learnt, scored_cases(validity, chosen)
        members, fast = tuple(runs[0].configuration for runs in chosen.members), chosen.fast
        paths = {name: self._path(members, name, fold, fast) for name, fold in cases.items()}
        if fast or len(members) > 1:
            self.predict([members], {name: cases[name] for name in cases if not paths[name].exists()}, fast=fast)
        names = {path: name for name, path in paths.items()}
        weights = [file_digest(run.weights_file) for runs in chosen.members for run in runs]
        maker = digest(weights, chosen.postprocessing, fast)

        def finish(mask: Volume, reference: Reference) -> CaseScores:
            scan = self._project.cases[names[mask.path]].scan
            write_scored_mask(self._scratch / mask.path.name, mask.data[0], mask, scan, labels, maker)
            return score_case(mask.data[0], mask, reference, labels, distances=distances)

        results = self.map("Scoring the model", members, cases, finish, chosen.postprocessing, fast=fast)
        with space.lock("cross-validation", wait=True):
            space.scores_file.unlink(missing_ok=True)
            for path in list_images(space.masks) if space.masks.is_dir() else ():
                Output(path, "").discard("current")
            for path in names:
                Output(self._scratch / path.name, "").copy_into(space.masks)
            store_scores(validity, chosen, evaluation := join_scores(results, labels))
        return evaluation


@contextmanager
def validation_masks(project: Project, members: Sequence[Sequence[Run]], device: str) -> Iterator[ValidationMasks]:
    with project.space.scratch() as scratch, memory_guard("Run `autoseg select --device cpu`."):
        yield ValidationMasks(project, members, device, scratch)


def cross_validate(validity: Validity, chosen: Chosen, *, complete: bool = False) -> Evaluation | None:
    """Returns a model's out-of-fold scores, if any count, and makes its masks if that takes them.

    With `complete`, the masks lie in cross-validation/ in any case, and the scores include distances.
    """
    known, stored = known_scores(validity, chosen), stored_scores(validity, chosen)
    if not scored_cases(validity, chosen) or (stored and stored.tolerance_mm) or (known and not complete):
        return known
    try:
        with validation_masks(open_project(validity.space), chosen.members, "auto") as masks:
            return masks.publish(validity, chosen, distances=complete)
    except (AutosegError, OSError) as error:
        warn(f"The validation masks of {chosen} cannot be scored now: {explain(error)}")
        return known
