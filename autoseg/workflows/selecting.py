"""Comparing a workspace's configurations, their pairs and postprocessings on the validation folds."""

import itertools
from collections.abc import Mapping, Sequence

from autoseg.core.errors import AutosegError
from autoseg.core.files import digest, file_digest
from autoseg.core.progress import warn
from autoseg.core.volume import Volume
from autoseg.datasets.references import Reference
from autoseg.evaluation.overlap import Confusion
from autoseg.inference.postprocessing import filters_for
from autoseg.inference.selection import Trial, best_of, choose_filters, loses_nothing, mean_dice, try_filters
from autoseg.plans.labels import Labels
from autoseg.plans.model import TrainingSpec
from autoseg.plans.selection import ComponentFilter, Member, Selection
from autoseg.storage.runs import Chosen, best_family, warn_of_other_families
from autoseg.storage.scores import shared_cases
from autoseg.storage.validity import Validity
from autoseg.storage.workspace import Run
from autoseg.workflows.cross_validation import Cases, Members, Rules, ValidationMasks, validation_masks
from autoseg.workflows.project import Project

Folds = dict[str, Run]


def make_selection(project: Project, device: str, among: Sequence[str]) -> Selection:
    """Returns the best choice, and writes its validation masks and scores."""
    validity = Validity(project.space, project.dataset)
    finished = [run for run in project.space.runs() if run.finished and (not among or run.configuration in among)]
    seen = tuple(file_digest(run.weights_file) for run in finished)
    trained = {name: list(folds.values()) for name, folds in _comparable(project, _trained(validity, finished)).items()}
    shared, model = shared_cases(list(trained.values())), next(iter(trained.values()))[0].model()
    with validation_masks(project, list(trained.values()), device) as masks:
        counts = {(name,): masks.count((name,), shared) for name in trained} | masks.predict(
            list(itertools.combinations(trained, 2)), shared
        )
        scores = {members: mean_dice(confusions, model.learnt) for members, confusions in counts.items()}
        members = best_of(scores)
        runs = [trained[name] for name in members]
        cases = shared if len(members) > 1 else shared_cases(runs)
        rules, final = _choose_postprocessing(masks, members, cases, _filters(project, model), model.learnt)
        fast = loses_nothing(final, masks.predict([members], cases, rules, fast=True)[members], model.learnt)
        dice = masks.publish(validity, Chosen(runs, rules, fast), distances=False).mean["dice"]
    return Selection(
        members={name: _member(trained[name]) for name in members},
        postprocessing=tuple(rules),
        fast=fast,
        folds=tuple(dict.fromkeys(shared.values())),
        candidates={" + ".join(names): round(score, 6) for names, score in scores.items()},
        dice=round(dice or 0, 6),
        seen=seen,
    )


def _member(runs: Sequence[Run]) -> Member:
    return Member(family=runs[0].model().family, weights={run.fold: file_digest(run.weights_file) for run in runs})


def _trained(validity: Validity, finished: Sequence[Run]) -> dict[str, Folds]:
    """Returns, by configuration, the folds that are validated, still valid, and of one family."""
    space, usable = validity.space, dict[str, list[Run]]()
    for run in finished:
        if cause := validity.objection(run) if run.validated() else "it has no validation cases":
            warn(f"Fold {run.fold} of {run.configuration} is left out: {cause}.")
        else:
            usable.setdefault(run.configuration, []).append(run)
    if not usable:
        raise AutosegError(
            f"{space.root} has no validated fold to choose by. Run `{space.train_command(validity.plan.default, '0')}`."
            if validity.splits
            else f"{space.root} has too few cases for folds, so there is nothing to choose by."
        )
    families = {name: best_family(space, runs) for name, runs in usable.items()}
    for name, family in families.items():
        warn_of_other_families(space, family, usable[name])
    return {name: {run.fold: run for run in family} for name, family in families.items()}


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
    if not shared_cases([list(folds.values()) for folds in alike.values()]):
        fold = min(itertools.chain(*alike.values()), key=lambda fold: sum(fold not in runs for runs in alike.values()))
        lacking = next((name for name, folds in alike.items() if fold not in folds), next(iter(alike)))
        raise AutosegError(
            f"{' and '.join(alike)} have no fold in common to be compared on. "
            f"Run `{project.space.train_command(lacking, fold)}`."
        )
    return alike


def _filters(project: Project, model: TrainingSpec) -> list[list[ComponentFilter]]:
    """Returns the rules that may be tried, by label."""
    labels, served = model.learnt, model.configuration.served_label
    # What a region paints is not the label that the fingerprint measured, unless it is that label alone.
    if served and model.labels.targets[served] != labels.values:
        return []
    painted, single = set(labels.mask_values.tolist()), project.dataset.single_organs
    rules = (
        filters_for(facts, labels, declared=facts.value in single)
        for facts in project.fingerprint.label_facts
        if facts.value in painted
    )
    return list(filter(None, rules))


def _choose_postprocessing(
    masks: ValidationMasks, members: Members, cases: Cases, rules: Sequence[Rules], labels: Labels
) -> tuple[list[ComponentFilter], dict[str, Confusion]]:
    """Returns the rules that help, and the cases' counts with them."""

    def try_on(mask: Volume, reference: Reference) -> Trial:
        return try_filters(mask.data[0], reference, mask.grid.spacing, rules)

    trials = masks.map("Trying postprocessing", members, cases, try_on)
    before = {case: trial.before for case, trial in trials.items()}
    chosen = choose_filters(trials, rules, labels)
    # Each rule helped alone. Together they are measured again.
    after = masks.count(members, cases, chosen) if chosen else before
    return (chosen, after) if mean_dice(after, labels) > mean_dice(before, labels) else ([], before)
