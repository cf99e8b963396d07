"""Comparing a workspace's configurations, their pairs and postprocessings on the validation folds."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.files import digest, file_digest, partial_prefix, write_bytes
from autoseg.core.parallel import map_cases
from autoseg.core.progress import Progress, warn
from autoseg.core.volume import Volume
from autoseg.datasets.references import Reference, load_case, load_reference
from autoseg.evaluation.overlap import Confusion, count_pairs
from autoseg.inference.loading import load_predictor
from autoseg.inference.postprocessing import filters_for, postprocess
from autoseg.inference.predictor import mask_of
from autoseg.inference.selection import Trial, best_of, choose_filters, loses_nothing, mean_dice, try_filters
from autoseg.io.formats import encode_mask, mask_suffix, read_mask
from autoseg.plans.budget import DeviceKind
from autoseg.plans.model import TrainingSpec
from autoseg.plans.selection import ComponentFilter, Member, Selection
from autoseg.runtime.devices import Runtime, memory_guard
from autoseg.runtime.machine import describe
from autoseg.storage.contents import data_digest
from autoseg.storage.runs import best_family
from autoseg.storage.workspace import Run
from autoseg.workflows.project import Project

Folds = dict[str, Run]


Members = tuple[str, ...]
Paths = dict[tuple[str, str], Path]  # of masks, by fold and case
T = TypeVar("T")


def make_selection(project: Project, kind: DeviceKind, among: Sequence[str]) -> Selection:
    space = project.space
    finished = [run for run in space.runs() if run.finished and (not among or run.configuration in among)]
    seen = tuple(file_digest(run.weights_file) for run in finished)
    trained = _comparable(project, _trained(project, finished))
    shared = sorted(set.intersection(*map(set, trained.values())), key=int)
    model = next(iter(trained.values()))[shared[0]].model()
    space.cache.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=space.cache, prefix=partial_prefix()) as scratch,
        memory_guard("Use --device cpu."),
    ):
        masks = _Masks(project, model, trained, Runtime.of(describe(kind)), Path(scratch))
        counts = masks.of_pairs(shared) | {(name,): masks.count(masks.paths((name,), shared)) for name in trained}
        scores = {members: mean_dice(counts[members], model.learnt) for members in sorted(counts, key=len)}
        members = best_of(scores)
        folds = shared if len(members) > 1 else list(trained[members[0]])
        postprocessing, final = masks.choose_postprocessing(masks.paths(members, folds))
        hurried = masks.count_fast(members, folds, postprocessing)
        fast = loses_nothing(final, hurried, model.learnt)
    return Selection(
        members={name: _member([trained[name][fold] for fold in folds]) for name in members},
        postprocessing=tuple(postprocessing),
        fast=fast,
        folds=tuple(shared),
        candidates={" + ".join(names): round(score, 6) for names, score in scores.items()},
        dice=round(mean_dice(hurried if fast else final, model.learnt), 6),
        seen=seen,
    )


def _member(runs: Sequence[Run]) -> Member:
    return Member(family=runs[0].model().family, weights={run.fold: file_digest(run.weights_file) for run in runs})


def _trained(project: Project, finished: Sequence[Run]) -> dict[str, Folds]:
    """Returns, by configuration, the folds that are validated on today's cases, not stale, and of one family."""
    space, usable = project.space, dict[str, list[Run]]()
    for run in finished:
        title = f"Fold {run.fold} of {run.configuration} is left out"
        if run.fold == "all":
            warn(f"{title}: it has no validation cases.")
        elif run.stale:
            warn(f"{title}: it is stale, since its coarse stage has changed.")
        elif int(run.fold) >= len(project.splits) or not _is_of_today(project, run):
            warn(f"{title}: the fold's cases have changed since it was trained.")
        else:
            usable.setdefault(run.configuration, []).append(run)
    if not usable:
        raise AutosegError(
            f"{space.root} has no validated fold to choose by. Run `{space.train_command(project.plan.default, '0')}`."
            if project.splits
            else f"{space.root} has too few cases for folds, so there is nothing to choose by."
        )
    trained = {name: {run.fold: run for run in best_family(space, runs)} for name, runs in usable.items()}
    for run in itertools.chain(*usable.values()):
        if run.fold not in trained[run.configuration]:
            warn(f"Fold {run.fold} of {run.configuration} is left out: its plan or budget differs from the others'.")
    return trained


def _is_of_today(project: Project, run: Run) -> bool:
    split = project.split(run.fold)
    return bool(split.val) and run.model().data == data_digest(split, project.keys(split))


def _comparable(project: Project, trained: Mapping[str, Folds]) -> dict[str, Folds]:
    """Returns the configurations that learn the same labels from the same preparation, and have a fold in common."""
    models = {name: next(iter(folds.values())).model() for name, folds in trained.items()}
    kinds = {name: digest(model.learnt, model.preparation) for name, model in models.items()}
    planned = digest(project.plan.labels, project.plan.preparation)
    kind = kinds[max(kinds, key=lambda name: (kinds[name] == planned, len(models[name].learnt.targets)))]
    for name, model in models.items():
        if kinds[name] != kind:
            label = model.configuration.served_label
            cause = f"it serves '{label}' alone" if label else "an earlier plan prepared its scans or labels"
            warn(f"{name} is left out: {cause}.")
    alike = {name: folds for name, folds in trained.items() if kinds[name] == kind}
    if not set.intersection(*map(set, alike.values())):
        fold = min(itertools.chain(*alike.values()), key=lambda fold: sum(fold not in runs for runs in alike.values()))
        lacking = next(name for name, folds in alike.items() if fold not in folds)
        raise AutosegError(
            f"{' and '.join(alike)} have no fold in common to be compared on. "
            f"Run `{project.space.train_command(lacking, fold)}`."
        )
    return alike


class _Masks:
    """The candidates' validation masks. A configuration's lie in its folds; a pair's are made in `scratch`."""

    def __init__(
        self, project: Project, model: TrainingSpec, trained: Mapping[str, Folds], runtime: Runtime, scratch: Path
    ) -> None:
        self._project, self._model, self._trained = project, model, trained
        self._runtime, self._scratch = runtime, scratch

    def paths(self, members: Members, folds: Sequence[str]) -> Paths:
        paths = {}
        for fold in folds:
            folder = self._scratch.joinpath(*members, fold) if members[1:] else self._trained[members[0]][fold].masks
            for name in self._project.split(fold).val:
                suffix = mask_suffix(self._project.cases[name].scan.sources[0], self._model.learnt.mask_values.max())
                paths[fold, name] = folder / f"{name}{suffix}"
        return paths

    def of_pairs(self, folds: Sequence[str]) -> dict[Members, dict[str, Confusion]]:
        """Runs each configuration once on each case, and writes and counts every pair's mask."""
        counts: dict[Members, dict[str, Confusion]] = {pair: {} for pair in itertools.combinations(self._trained, 2)}
        paths = {pair: self.paths(pair, folds) for pair in counts}
        for fold in folds if counts else ():
            predictors = {name: load_predictor([runs[fold]], self._runtime) for name, runs in self._trained.items()}
            for name, scan, reference in self._cases("Ensembles", fold):
                predictions = {member: predictor(scan).held() for member, predictor in predictors.items()}
                for pair in counts:
                    mask, path = mask_of([predictions[member] for member in pair]), paths[pair][fold, name]
                    write_bytes(path, encode_mask(mask, scan, path.name.removeprefix(name)))
                    counts[pair][f"{fold}/{name}"] = count_pairs(*reference.beside(mask))
        return counts

    def count_fast(
        self, members: Members, folds: Sequence[str], rules: Sequence[ComponentFilter]
    ) -> dict[str, Confusion]:
        counts = {}
        for fold in folds:
            runs = [self._trained[name][fold] for name in members]
            predictors = [load_predictor([run], self._runtime).with_speed(fast=True) for run in runs]
            for name, scan, reference in self._cases("Fewer tiles", fold):
                mask = postprocess(mask_of([predictor(scan) for predictor in predictors]), scan.grid.spacing, rules)
                counts[f"{fold}/{name}"] = count_pairs(*reference.beside(mask))
        return counts

    def _cases(self, title: str, fold: str) -> Iterator[tuple[str, Volume, Reference]]:
        names = self._project.split(fold).val
        with Progress(f"{title} on fold {fold}") as progress:
            for number, name in enumerate(names):
                progress.update(number / len(names), name)
                yield name, *load_case(self._project.cases[name], self._model)

    def _map(
        self, title: str, paths: Paths, measure: Callable[[np.ndarray, Sequence[float], Reference], T]
    ) -> dict[str, T]:
        def one(key: tuple[str, str]) -> T:
            mask = read_mask(paths[key])
            reference = load_reference(self._project.cases[key[1]], mask, self._model)
            return measure(mask.data[0].copy(), mask.grid.spacing, reference)

        return dict(zip(map("/".join, paths), map_cases(title, one, list(paths)), strict=True))

    def count(self, paths: Paths, rules: Sequence[ComponentFilter] = ()) -> dict[str, Confusion]:
        def count_one(mask: np.ndarray, spacing: Sequence[float], reference: Reference) -> Confusion:
            return count_pairs(*reference.beside(postprocess(mask, spacing, rules)))

        return self._map("Scoring", paths, count_one)

    def choose_postprocessing(self, paths: Paths) -> tuple[list[ComponentFilter], dict[str, Confusion]]:
        """Returns the rules that help, and the cases' counts with them."""
        labels, declared = self._model.learnt, self._model.labels
        # What a region paints is not the label that the fingerprint measured, unless it is that label alone.
        served = self._model.configuration.served_label
        measured = () if served and declared.targets[served] != labels.values else self._project.fingerprint.label_facts
        rules = list(filter(None, (filters_for(facts) for facts in measured if facts.value in labels.mask_values)))

        def try_on(mask: np.ndarray, spacing: Sequence[float], reference: Reference) -> Trial:
            truth, judged = reference.beside(mask)
            return try_filters(judged, truth, spacing, rules)

        trials = self._map("Trying postprocessing", paths, try_on)
        before = {case: trial.before for case, trial in trials.items()}
        chosen = choose_filters(trials, rules, labels)
        # Each rule helped alone. Together they are measured again.
        after = self.count(paths, chosen) if chosen else before
        return (chosen, after) if mean_dice(after, labels) > mean_dice(before, labels) else ([], before)
