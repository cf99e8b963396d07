"""The workspace: where a plan, its cache and its trained folds lie."""

import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from autoseg.core.errors import AutosegError, several, unwritable
from autoseg.core.files import digest, file_digest, partial_prefix, read_json, sweep, unused_path
from autoseg.core.progress import warn
from autoseg.core.units import parse_duration
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.model import Curves, Outcome, Parent, RoiRule, TrainingSpec, TrainState
from autoseg.plans.plan import Length, Plan
from autoseg.plans.provenance import History, Provenance, Round

RUNS = Path("runs")


class BusyError(AutosegError):
    pass


@dataclass(frozen=True)
class _Inside:
    """An attribute that gives the path of that name in a run's or a workspace's folder."""

    name: str

    def __get__(self, holder: "Run | Workspace", kind: type) -> Path:
        return (holder.folder if isinstance(holder, Run) else holder.root) / self.name


@dataclass(frozen=True)
class Run:
    """The folder of one fold of one configuration."""

    folder: Path

    model_file = _Inside("model.json")
    outcome_file = _Inside("outcome.json")
    checkpoint_file = _Inside("checkpoint.safetensors")
    weights_file = _Inside("weights.safetensors")
    region_file = _Inside("region.json")
    request_file = _Inside("request.json")  # the model that a cascade is to be, while its coarse stage trains
    curves_file = _Inside("curves.json")
    scores_file = _Inside("validation.json")
    masks = _Inside("validation")
    cases_file = _Inside("cases.json")
    provenance_file = _Inside("provenance.json")
    guides = _Inside("guides")

    @property
    def fold(self) -> str:
        return self.folder.name.removeprefix("fold_")

    @property
    def configuration(self) -> str:
        return self.folder.parent.name

    @property
    def lock_name(self) -> str:
        return f"{self.configuration}-{self.folder.name}"

    @property
    def finished(self) -> bool:
        return self.outcome_file.exists()

    def clear(self) -> None:
        """Removes what a finished fold no longer needs."""
        self.request_file.unlink(missing_ok=True)
        self.checkpoint_file.unlink(missing_ok=True)
        shutil.rmtree(self.guides, ignore_errors=True)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder, and removes it again if the fold was refused."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            yield
        finally:
            with suppress(OSError):
                self.folder.rmdir()

    def model(self) -> TrainingSpec:
        return read_json(self.model_file, TrainingSpec)

    def curves(self) -> Curves:
        return read_json(self.curves_file, Curves) if self.curves_file.exists() else Curves()

    def outcome(self) -> Outcome:
        outcome = read_json(self.outcome_file, Outcome)
        if outcome.dice is None or not self.model().learnt.has_regions:
            return outcome
        # The first release stored the mean over the labels, where the regions are the score.
        known = [
            row["dice"] for row in read_json(self.scores_file, dict)["regions"].values() if row["dice"] is not None
        ]
        return outcome.replace(dice=fmean(known) if known else None)

    def validated(self) -> list[str]:
        """Returns the names of the cases that it was scored on."""
        return list(read_json(self.scores_file, dict)["cases"]) if self.scores_file.exists() else []

    def provenance(self) -> Provenance | None:
        return read_json(self.provenance_file, Provenance) if self.provenance_file.exists() else None

    def history(self) -> History:
        return provenance.history if (provenance := self.provenance()) else History(complete=False)

    def earlier_rounds(self) -> tuple[Round, ...]:
        return provenance.rounds if (provenance := self.provenance()) else ()

    def total_steps(self) -> int:
        """Returns a finished fold's steps, with those of the rounds that it has gone on from."""
        return self.outcome().steps + sum(earlier.steps for earlier in self.earlier_rounds())

    @property
    def has_unknown_start(self) -> bool:
        """Whether it was fine-tuned from a model that does not say what it was trained on."""
        return self.model().init is not None and not self.history().complete

    def train_state(self) -> TrainState:
        if not self.checkpoint_file.exists():
            return TrainState()
        try:
            with safe_open(self.checkpoint_file, "numpy") as file:
                return TrainState.model_validate_json(file.metadata()["position"])
        except (SafetensorError, ValueError, LookupError, TypeError) as error:
            raise self.damaged(error) from error

    def damaged(self, error: Exception) -> AutosegError:
        return AutosegError(
            f"{self.checkpoint_file} is damaged, or from a later autoseg ({str(error).splitlines()[0]}). "
            "Move it away to train this fold from the start."
        )

    def roi_rule(self) -> RoiRule:
        return read_json(self.region_file, RoiRule)

    def as_parent(self) -> Parent:
        return Parent(configuration=digest(self.model().configuration), weights=file_digest(self.weights_file))

    def previous(self) -> "Run | None":
        """Returns this fold of the stage before, which need not exist. One that is set aside finds its own."""
        if not (name := (model := self.model()).configuration.previous_stage):
            return None
        if (aside := self.folder.resolve().parents[1]).name == "set-aside":
            fold = self.folder.resolve().name.rpartition("-")[2]
            for run in map(Run, [*aside.glob(f"*/*-{fold}"), aside.parent / "models" / name / fold]):
                if run.finished and run.as_parent() == model.parent:
                    return run
        return Run(self.folder.parents[1] / name / self.folder.name)

    @property
    def stale(self) -> bool:
        """Whether the stage before is no longer the one that this was trained on."""
        if (previous := self.previous()) is None:
            return False
        return not previous.finished or previous.as_parent() != self.model().parent


@dataclass(frozen=True)
class Workspace:
    root: Path

    plan_file = _Inside("plan.json")
    splits_file = _Inside("splits.json")
    fingerprint_file = _Inside("fingerprint.json")
    selection_file = _Inside("selection.json")
    run_file = _Inside("run.json")
    continuing_file = _Inside("continuing.json")
    scores_file = _Inside("cross-validation.json")
    masks = _Inside("cross-validation")
    test_file = _Inside("test.json")
    test_masks = _Inside("test")
    drafts = _Inside("drafts")
    draft_records = _Inside("draft-records")
    predicted_file = _Inside("predicted.jsonl")
    cache = _Inside("cache")

    @property
    def option(self) -> str:
        """What a suggested command needs to find this workspace."""
        return "" if _workspaces() == [self.root] else f" -w {shlex.quote(str(self.root))}"

    def plan(self) -> Plan:
        return read_json(self.plan_file, Plan)

    def fingerprint(self) -> Fingerprint:
        return read_json(self.fingerprint_file, Fingerprint)

    def run(self, configuration: str, fold: str) -> Run:
        return Run(self.root / "models" / configuration / f"fold_{fold}")

    @property
    def has_begun(self) -> bool:
        return any(self.root.glob("models/*/fold_*"))

    def runs(self) -> list[Run]:
        """Returns every fold that has been started."""
        return [Run(path.parent) for path in sorted(self.root.glob("models/*/fold_*/model.json"))]

    def pending(self) -> list[Run]:
        """Returns the cascades that are waiting for their coarse stage."""
        return [Run(path.parent) for path in sorted(self.root.glob("models/*/fold_*/request.json"))]

    def train_command(self, configuration: str, fold: str, like: Run | None = None, *, continues: bool = False) -> str:
        """Returns the command that trains, resumes or renews a fold, with the settings that it, or `like`, has."""
        plan, run = self.plan(), like or self.run(configuration, fold)
        words = [f"autoseg train{self.option} --fold {fold}"]
        if configuration != plan.default:
            words.append(f"--config {configuration}")
        path = next(filter(Path.exists, (run.request_file, run.model_file)), None)
        if path and (planned := plan.configurations.get(configuration)):
            model = read_json(path, TrainingSpec)
            continues = continues or bool(model.continues)
            if model.length != plan.length.share(planned.time_share):
                words.append(_length_option(model.length))
            if (label := model.configuration.served_label) and label != planned.served_label and not continues:
                words.append(f"--label {shlex.quote(label)}")
            if continues:
                words.append("--continue")
            elif model.init and not plan.init:
                words.append("--init MODEL")
            if model.seed:
                words.append(f"--seed {model.seed}")
        return " ".join(words)

    def check_outside(self, dataset: Path) -> None:
        if self.root.resolve().is_relative_to(dataset.resolve()):
            raise AutosegError(f"{self.root} lies in the dataset, which autoseg never writes to. Choose another -w.")

    def tidy(self) -> None:
        """Removes what a killed process left half written."""
        for pattern in ("", "cache/**/", "models/**/"):
            sweep(self.root, pattern)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yields a folder for results that must be whole before they replace earlier ones."""
        self.cache.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.cache, prefix=partial_prefix()) as folder:
            yield Path(folder)

    def set_aside(self, path: Path, why: str) -> None:
        name = "-".join(path.relative_to(self.root).parts).removeprefix("models-")
        target = path.rename(unused_path(self.root / "set-aside", name))
        warn(f"{path} {why}: it is kept as {target}.")

    @contextmanager
    def lock(self, name: str, *, wait: bool = False) -> Iterator[None]:
        """Holds a lock against other processes. The system frees it if this one dies."""
        lock = FileLock(self.root / ".locks" / name)
        try:
            (self.root / ".locks").mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=-1 if wait else 0.1)
        except Timeout:
            raise BusyError(f"Another process is training {name} in {self.root}. Wait, or stop it.") from None
        except OSError as error:
            raise unwritable(self.root, error) from error
        try:
            yield
        finally:
            lock.release()

    def is_locked(self, name: str) -> bool:
        if (self.root / ".locks" / name).exists():
            try:
                with self.lock(name):
                    return False
            except AutosegError as error:  # any other is of a workspace that cannot be written
                return isinstance(error, BusyError)
        return False


def _length_option(length: Length) -> str:
    if length.steps:
        return f"--steps {length.steps}"
    return f"--time {length}" if parse_duration(str(length)) == length.seconds else f"--time {length.seconds}s"


def _workspaces() -> list[Path]:
    return [path.parent for path in sorted(RUNS.glob("*/plan.json"))]


def workspaces_of(dataset: Path, space: Workspace | None) -> list[Workspace]:
    """Returns `space` if it is planned, and the dataset's other workspaces: those beside it, and those under runs/."""
    mine = space.root.resolve() if space else None
    beside = [path.parent for path in mine.parent.glob("*/plan.json")] if mine else []
    found = []
    for other in map(Workspace, sorted({root.resolve() for root in (*beside, *_workspaces())})):
        with suppress(AutosegError):  # another program's plan.json, or a damaged workspace
            if (other.root == mine or other.plan().dataset == str(dataset.resolve())) and other.fingerprint():
                found.append(other)
    return found


def find_workspace(folder: str | Path | None) -> Workspace:
    """Returns the workspace in `folder`, or else the only one under runs/."""
    if folder is not None:
        workspace = Workspace(Path(folder).expanduser())
        if not workspace.plan_file.is_file():
            raise AutosegError(f"{folder} holds no plan.json. Run `autoseg plan DATASET{workspace.option}`.")
        return workspace
    found = _workspaces()
    if not found:
        raise AutosegError(f"There is no workspace under {RUNS}/. Run `autoseg plan DATASET`, or name one with -w.")
    if len(found) > 1:
        options = [f"-w {shlex.quote(str(path))}" for path in found]
        raise several("There are several workspaces. Choose one with -w:", options)
    return Workspace(found[0])
