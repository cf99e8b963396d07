"""One fold of one configuration: which of its stages are due, and how they share the time."""

import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from time import monotonic

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.files import digest, write_json
from autoseg.core.progress import say, warn
from autoseg.core.units import GB, format_bytes, format_duration
from autoseg.datasets.splits import Split, validated_share
from autoseg.evaluation.overlap import Evaluation
from autoseg.planners.forecast import Forecaster, divide, least_seconds, too_short
from autoseg.plans.budget import Device
from autoseg.plans.configuration import Configuration
from autoseg.plans.model import Outcome, TrainingSpec
from autoseg.plans.plan import Forecast, Length
from autoseg.plans.provenance import FoldCases, History
from autoseg.reports.tables import print_scores
from autoseg.runtime.devices import Runtime
from autoseg.storage.contents import data_digest
from autoseg.storage.scores import validation_of
from autoseg.storage.validity import known_to
from autoseg.storage.workspace import Run
from autoseg.trainers.cache import cached_cases
from autoseg.trainers.distributed import DistributedContext
from autoseg.trainers.fold import Job, train_fold
from autoseg.trainers.patch_validation import PatchSchedule, covering_cases, schedule_patches
from autoseg.workflows.pretrained import Start
from autoseg.workflows.project import Project
from autoseg.workflows.provenance import provenance_of, with_validation

_TRIAL = 0.25  # a coarse stage that another run gave under this share of the steps that are due now was only a trial


@dataclass(frozen=True)
class FoldTraining:
    project: Project
    fold: str
    machine: Device
    seed: int
    dist: DistributedContext
    pretrained: Start | None = None
    coarse_pretrained: Start | None = None

    def train(self, name: str, configuration: Configuration, length: Length, started: float) -> Outcome:
        """Trains the stages that are due, within `length` for them all, and returns the last one's outcome."""
        run, model = self.project.space.run(name, self.fold), self._model(configuration, length)
        with self.project.space.lock(run.lock_name):
            if configuration.previous_stage is None:
                return self._train_stage(run, model, started)
            coarse = self.project.space.run(configuration.previous_stage, self.fold)
            key, first = digest(name, model), replace(self, pretrained=self.coarse_pretrained)
            with self.project.space.lock(coarse.lock_name):
                planned = self.project.plan.configurations[coarse.configuration]
                wanted = first._model(planned, length.share(planned.time_share))
                if first._can_serve(coarse, wanted, key):
                    steps = coarse.outcome().steps
                    say(f"Fold {self.fold} of {coarse.configuration} serves as it is, after {steps:,} steps.")
                else:
                    if length.seconds:
                        forecasts = self._forecast(wanted), self._forecast(model)
                        seconds = divide(length.seconds, planned.time_share, *forecasts)
                        wanted = wanted.replace(length=Length(seconds=seconds))
                    self._check_room(self._forecast(model), model)
                    write_json(run.request_file, model)
                    first._train_stage(coarse, wanted, started, trained_for=key)
                    started = monotonic()
                model, outcome = model.replace(parent=coarse.as_parent()), coarse.outcome()
            # Its seconds are this run's if this run trained it, however often the command was stopped since.
            return self._train_stage(run, model, started, spent=outcome.seconds if outcome.trained_for == key else 0)

    @property
    def _split(self) -> Split:
        return self.project.split(self.fold)

    @cached_property
    def _keys(self) -> dict[str, str]:
        return self.project.keys(self._split)

    @cached_property
    def _history(self) -> History:
        return self.pretrained.history if self.pretrained else History()

    @cached_property
    def _scored(self) -> list[str]:
        """The validation cases, less the patients that the starting model has seen."""
        seen = known_to(self._history, self.project.fingerprint)
        return [name for name in self._split.val if name not in seen]

    @property
    def _device(self) -> Device:
        return self.machine.or_as_planned(self.project.plan.budget.device)

    def _model(self, configuration: Configuration, length: Length) -> TrainingSpec:
        start = self.pretrained
        init = start.digest if start and start.model.configuration.network == configuration.network else None
        model = self.project.spec(configuration, length)
        return model.replace(
            seed=self.seed, data=data_digest(self._split, self._keys), init=init, continues=start and start.continues
        )

    def _forecaster(self, model: TrainingSpec) -> Forecaster:
        project, previous = self.project, model.configuration.previous_stage
        validated = validated_share([self._split])
        forecaster = Forecaster(project.fingerprint, model.preparation, self._device, validated)
        return forecaster.after(project.plan.configurations[previous] if previous else None)

    def _forecast(self, model: TrainingSpec) -> Forecast:
        return self._forecaster(model).forecast(model.configuration, model.length)

    def _can_serve(self, coarse: Run, wanted: TrainingSpec, key: str) -> bool:
        """A finished coarse stage of this plan and data serves, whatever its length and seed, unless a trial."""
        if not coarse.finished or set(self._changes(coarse, wanted)) - {"length", "seed"}:
            return False
        outcome = coarse.outcome()
        if outcome.trained_for in (None, key) or coarse.model().length == wanted.length:
            return True
        return outcome.steps >= _TRIAL * self._forecast(wanted).steps

    def _train_stage(
        self, run: Run, model: TrainingSpec, started: float, *, spent: float = 0, trained_for: str | None = None
    ) -> Outcome:
        """Trains one stage, unless it is finished. `spent` is what earlier stages took of the model's length."""
        space, split, title = self.project.space, self._split, f"Fold {self.fold} of {run.configuration}"
        changes = self._changes(run, model)
        if run.finished and not changes:
            run.clear()
            if not run.provenance_file.exists():
                self._record(run, model, validation_of([run]) if run.validated() else None)
            say(f"{title} is already trained with these settings.")
            return run.outcome()
        forecaster, forecast = self._forecaster(model), self._forecast(model)
        resumes = run.checkpoint_file.exists() and not changes
        budget, least = model.length.seconds, least_seconds(forecast, self._uncached(model))
        if not resumes and budget and budget < least:
            raise too_short(budget, least)
        self._check_room(forecast, model)
        if changes:
            self._set_aside(run, changes)

        left = f"{format_duration(max(budget - spent, 0))} of " if budget and spent else ""
        where = self._device.kind + (f" in {self.dist.world_size} processes" if self.dist.world_size > 1 else "")
        say(
            f"{title}: {left}{model.length} on {where}, with {len(split.train)} cases to train on and "
            f"{len(self._scored)} to validate."
        )
        if withheld := [name for name in split.val if name not in self._scored]:
            warn(f"Not scored, as the starting model was trained on their patients: {first_few(withheld)}.")
        self._record(run, model, None)
        cases, facts = self.project.cases, {case.name: case for case in self.project.fingerprint.cases}
        taught = {value for name in split.train for value in facts[name].labels}
        scored = {value for name in self._scored for value in facts[name].labels}
        if absent := [model.labels.called(value) for value in model.labels.values if value in scored - taught]:
            warn(f"No training case of this fold has {first_few(absent)}, so its model cannot learn that.")
        job = Job(
            run=run,
            model=model,
            runtime=Runtime.of(self._device),
            cache=space.cache,
            training={cases[name]: self._keys[name] for name in split.train},
            validation={cases[name]: forecaster.shape_of(facts[name], model.configuration) for name in self._scored},
            patches=self._patches(model, spent if budget else 0),
            held_out=self._held_out(model),
            effort=forecaster.effort(model.configuration),
            started=started if resumes else started - spent,  # a checkpoint's seconds include the earlier stages
            trained_for=trained_for,
            dist=self.dist,
            pretrained=self.pretrained if model.init else None,
        )
        outcome, evaluation = train_fold(job)
        if evaluation:
            self._record(run, model, evaluation)
            print_scores(evaluation, cases=False)
        _report(outcome)
        say(f"{title} took {outcome.steps:,} steps and {format_duration(outcome.seconds)}. It is in {run.folder}.")
        return outcome

    def _record(self, run: Run, model: TrainingSpec, evaluation: Evaluation | None) -> None:
        """Writes what the fold is made from."""
        facts, training = {case.name: case for case in self.project.fingerprint.cases}, self._split.train
        provenance = provenance_of(model, [facts[name] for name in training], self._history)
        if self.pretrained:
            provenance = provenance.replace(rounds=self.pretrained.rounds)
        if evaluation:
            provenance = with_validation(provenance, model, [facts[name] for name in evaluation.labels], evaluation)
        train, scored = ({name: self._keys[name] for name in names} for names in (training, self._scored))
        write_json(run.cases_file, FoldCases(train=train, scored=scored))
        write_json(run.provenance_file, provenance)

    def _changes(self, run: Run, model: TrainingSpec) -> list[str]:
        """Returns the settings in which the run on disk, if there is one, differs from `model`."""
        if not run.model_file.exists():
            return ["having no model.json"] if run.finished or run.checkpoint_file.exists() else []
        changes = [name for name, value in run.model() if digest(value) != digest(getattr(model, name))]
        rescored = run.finished and set(run.validated()) != set(self._scored)
        return changes or (["the cases that may be scored"] if rescored else [])

    def _patches(self, model: TrainingSpec, spent: float) -> PatchSchedule | None:
        """Returns what the validation Dice along the run is taken from, and how often."""
        project, forecast = self.project, self._forecast(model)
        # Files are read side by side, but a coarse stage runs on one case after the other.
        files = self._forecaster(model).after(None).forecast(model.configuration, model.length).preprocessing_seconds
        serial = forecast.preprocessing_seconds + files * (self._device.file_workers - 1)
        names = covering_cases([case for case in project.fingerprint.cases if case.name in self._scored], model)
        candidates = {project.cases[name]: self._keys[name] for name in names}
        return schedule_patches(candidates, forecast, spent, serial / len(self._split.train))

    def _held_out(self, model: TrainingSpec) -> list[str]:
        """Returns the training cases, as whole patients, that early stopping is judged on in place of validation's."""
        if not (stopping := model.configuration.recipe.early_stopping):
            return []
        training = set(self._split.train)
        patients = [names for patient in self.project.fingerprint.patients if (names := set(patient) & training)]
        if len(patients) < 2:
            raise AutosegError("Early stopping needs two patients to train on. Plan without --early-stopping.")
        patients.sort(key=lambda names: digest(self.seed, min(names)))
        return sorted(set().union(*patients[: max(1, round(stopping.held_out * len(patients)))]))

    def _set_aside(self, run: Run, changes: list[str]) -> None:
        space = self.project.space
        later = [other.configuration for other in space.runs() if other.previous() == run and not other.stale]
        later = [name for name in later if not space.run(name, self.fold).request_file.exists()]  # is trained next
        settings = " and ".join(name for name in changes if name != "parent")
        why = [f"differs in {settings}"] if settings else []
        if "parent" in changes:
            why.append("is stale, as its coarse stage has changed")
        continues = self.pretrained and self.pretrained.continues
        space.set_aside(run.folder, "is continued" if continues else " and ".join(why))
        if later:
            warn(f"That leaves fold {self.fold} of {' and '.join(later)} stale, until it is trained again.")

    def _uncached(self, model: TrainingSpec) -> float:
        entries = cached_cases(self.project.space.cache, model, (self._keys[name] for name in self._split.train))
        return sum(not entry.path.exists() for entry in entries) / len(entries)

    def _check_room(self, forecast: Forecast, model: TrainingSpec) -> None:
        root = self.project.space.root
        needed, free = self._uncached(model) * forecast.cache_bytes, shutil.disk_usage(root).free
        if needed > free:
            raise AutosegError(
                f"The cache in {root} needs {format_bytes(needed)} more, but the disk has "
                f"{format_bytes(free)} free. Free some, or plan into another place with -w."
            )
        # A GPU reports that it is full. On a CPU the system would end the process without a word.
        if self.machine.kind == "cpu" and forecast.memory_bytes > self.machine.memory_gb * GB:
            raise AutosegError(
                f"Training needs about {format_bytes(forecast.memory_bytes)} of memory, but this machine "
                f"has {self.machine.memory_gb:g} GB. Plan with --preset auto, or lower batch_size in plan.json."
            )


def _report(outcome: Outcome) -> None:
    if searched := outcome.searched:
        recall = "" if searched.recall is None else f"hold {searched.recall:.2%} of the labelled voxels, and "
        say(
            f"The validation cases' regions {recall}need {searched.tiles:,} of a full sweep's "
            f"{searched.sweep_tiles:,} tiles: {1 - searched.tiles / searched.sweep_tiles:.0%} are saved."
        )
    if (iterated := outcome.iterated) and iterated.coarse_dice is not None and outcome.dice is not None:
        say(
            f"The coarse round has a Dice of {iterated.coarse_dice:.4f}, and {iterated.rounds:.1f} rounds "
            f"of iteration take it to {outcome.dice:.4f}."
        )
