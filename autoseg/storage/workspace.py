"""The workspace: where a plan, its cache and its trained folds lie."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from autoseg.errors import AutosegError, several
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.model import Model, Outcome
from autoseg.plans.plan import Plan
from autoseg.reports.progress import say
from autoseg.storage.files import read_json, unused_path

RUNS = Path("runs")


@dataclass(frozen=True)
class Run:
    """The folder of one fold of one configuration."""

    folder: Path

    @property
    def fold(self) -> str:
        return self.folder.name.removeprefix("fold_")

    @property
    def model_file(self) -> Path:
        return self.folder / "model.json"

    @property
    def outcome_file(self) -> Path:
        return self.folder / "outcome.json"

    @property
    def checkpoint_file(self) -> Path:
        return self.folder / "checkpoint.safetensors"

    @property
    def finished(self) -> bool:
        return self.outcome_file.exists()

    def model(self) -> Model:
        return read_json(self.model_file, Model)

    def outcome(self) -> Outcome:
        return read_json(self.outcome_file, Outcome)


@dataclass(frozen=True)
class Workspace:
    root: Path

    @property
    def plan_file(self) -> Path:
        return self.root / "plan.json"

    @property
    def splits_file(self) -> Path:
        return self.root / "splits.json"

    @property
    def fingerprint_file(self) -> Path:
        return self.root / "fingerprint.json"

    @property
    def cache(self) -> Path:
        return self.root / "cache"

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
        """Every fold that has been started."""
        return [Run(path.parent) for path in sorted(self.root.glob("models/*/fold_*/model.json"))]

    def set_aside(self, path: Path, why: str) -> None:
        name = "-".join(path.relative_to(self.root).parts).removeprefix("models-")
        target = path.rename(unused_path(self.root / "set-aside", name))
        say(f"{path} {why}: it is kept as {target}.")

    @contextmanager
    def lock(self, name: str, *, wait: bool = False) -> Iterator[None]:
        """Held by one process at a time, and freed by the system when that process dies."""
        (self.root / ".locks").mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.root / ".locks" / name)
        try:
            lock.acquire(timeout=-1 if wait else 0)
        except Timeout:
            raise AutosegError(f"Another process is training {name} in {self.root}. Wait, or stop it.") from None
        try:
            yield
        finally:
            lock.release()


def _workspaces() -> list[Path]:
    return [path.parent for path in sorted(RUNS.glob("*/plan.json"))]


def find_workspace(folder: str | Path | None) -> Workspace:
    """The workspace in `folder`, or else the only one under runs/."""
    if folder is not None:
        workspace = Workspace(Path(folder).expanduser())
        if not workspace.plan_file.is_file():
            raise AutosegError(f"{folder} holds no plan.json. Run `autoseg plan DATASET{workspace.option}`.")
        return workspace
    found = _workspaces()
    if not found:
        raise AutosegError(f"There is no workspace under {RUNS}/. Run `autoseg plan DATASET`, or name one with -w.")
    if len(found) > 1:
        raise several(
            "There are several workspaces. Choose one with -w:", [f"-w {shlex.quote(str(path))}" for path in found]
        )
    return Workspace(found[0])
