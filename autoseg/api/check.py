"""`autoseg check`."""

from collections.abc import Sequence

from autoseg.core.units import counted
from autoseg.plans.fingerprint import Fingerprint
from autoseg.reports.tables import show
from autoseg.workflows.arguments import PathLike, to_path
from autoseg.workflows.checking import check_dataset, to_patterns


def check(
    dataset: PathLike,
    *,
    groups: PathLike | None = None,
    images: str | Sequence[str] | None = None,
    label: str | None = None,
) -> Fingerprint:
    """Reads every case, and raises one error that lists all problems, each with its cause and remedy."""
    fingerprint = check_dataset(to_path(dataset), groups, patterns=to_patterns(images, label)).fingerprint
    size = f"{counted(len(fingerprint.cases), 'case')} of {counted(len(fingerprint.patients), 'patient')}"
    show(f"No problems in {dataset}: {size}, with {counted(len(fingerprint.labels.targets), 'label')}.")
    return fingerprint
