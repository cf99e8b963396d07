"""A dataset's cases: each a scan with its files of labels."""

from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from pathlib import Path

from autoseg.core.errors import AutosegError, several
from autoseg.core.files import digest
from autoseg.core.units import counted
from autoseg.datasets.annotation import Annotation
from autoseg.datasets.description import Description
from autoseg.datasets.scans import Scan
from autoseg.datasets.splits import Split
from autoseg.io.formats import LabelFile, files_of, path_of
from autoseg.plans.labels import Labels


@dataclass(frozen=True)
class Case:
    scan: Scan
    labels: tuple[LabelFile, ...]  # several only where they hold their segments by name
    patient: str | None = None  # where the layout shows it
    annotation: Annotation = field(default_factory=Annotation)

    @property
    def name(self) -> str:
        return self.scan.name

    @property
    def label(self) -> Path:
        return path_of(self.labels[0])

    @property
    def files(self) -> list[Path]:
        return [*self.scan.files, *(file for label in self.labels for file in files_of(label))]

    def digest(self, of_file: Callable[[Path], str]) -> str:
        """Returns a digest of the case's files, and of what it was annotated for if it says so."""
        return digest(*map(of_file, self.files), *(astuple(self.annotation) if self.annotation else ()))


@dataclass(frozen=True)
class Patterns:
    """The values of --images and --label, which pick files within a case's folder."""

    images: tuple[str, ...] = ()
    label: str | None = None


@dataclass
class Dataset:
    """`channels` and `labels` are what dataset.json or the files' names declare. `cases` are those that pair up."""

    root: Path  # a folder, or a manifest
    patterns: Patterns = field(default_factory=Patterns)
    description: Description = field(default_factory=lambda: Description.model_validate({}))
    cases: list[Case] = field(default_factory=list)
    held_out: list[Case] = field(default_factory=list)  # its test set, which is never trained on
    unlabelled: list[Scan] = field(default_factory=list)
    unlabelled_patients: dict[str, str | None] = field(default_factory=dict)  # by name, where the layout shows them
    unlabelled_test: set[str] = field(default_factory=set)  # the names of those in the test set
    splits: list[Split] | None = None  # where the layout states the folds
    channels: tuple[str, ...] | None = None
    channels_are_chosen: bool = False  # by the user or a plan, rather than by what lies in the folders
    is_listed: bool = False  # by a manifest
    needs_labels: bool = True  # whether folders without any labels are no dataset
    has_case_folders: bool = False  # in which the patterns pick files
    labels: Labels | None = None
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def scans(self) -> list[Scan]:
        return [*(case.scan for case in (*self.cases, *self.held_out)), *self.unlabelled]

    @property
    def single_organs(self) -> tuple[int, ...]:
        """The values of the labels that dataset.json declares to be one connected component."""
        names, labels = self.description.single_organs, self.labels
        return tuple(labels.only(labels.find(name)).values[0] for name in names) if labels else ()

    def add_unlabelled(self, scan: Scan, patient: str | None, *, is_test: bool = False) -> None:
        self.unlabelled.append(scan)
        self.unlabelled_patients[scan.name] = patient
        if is_test:
            self.unlabelled_test.add(scan.name)

    def refusal(self, problems: list[str]) -> AutosegError:
        return several(f"{self.root} has {counted(len(problems), 'problem')}:", problems, most=len(problems))
