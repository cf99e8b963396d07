"""A dataset's cases: each a scan with its files of labels."""

from dataclasses import dataclass, field
from pathlib import Path

from autoseg.core.errors import AutosegError, several
from autoseg.core.units import counted
from autoseg.datasets.description import Description
from autoseg.datasets.scans import Scan
from autoseg.io.formats import files_of
from autoseg.plans.labels import Labels


@dataclass(frozen=True)
class Case:
    scan: Scan
    labels: tuple[Path, ...]  # several only where they hold their segments by name

    @property
    def name(self) -> str:
        return self.scan.name

    @property
    def label(self) -> Path:
        return self.labels[0]

    @property
    def files(self) -> list[Path]:
        return [*self.scan.files, *(file for label in self.labels for file in files_of(label))]


@dataclass
class Dataset:
    """`channels` and `labels` are what dataset.json or the files' names declare. `cases` are those that pair up."""

    root: Path
    description: Description = field(default_factory=lambda: Description.model_validate({}))
    cases: list[Case] = field(default_factory=list)
    unlabelled: list[Scan] = field(default_factory=list)
    channels: tuple[str, ...] | None = None
    labels: Labels | None = None
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def refusal(self, problems: list[str]) -> AutosegError:
        return several(f"{self.root} has {counted(len(problems), 'problem')}:", problems, most=len(problems))
