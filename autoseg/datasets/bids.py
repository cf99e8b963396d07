"""The Brain Imaging Data Structure, with its labels under derivatives/."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from autoseg.core.errors import AutosegError, first_few
from autoseg.datasets.bids_names import labels_from_tables
from autoseg.datasets.cases import Case, Dataset
from autoseg.datasets.channels import channel_key
from autoseg.datasets.folders import scan_by_patterns
from autoseg.datasets.scans import name_of, named_scan
from autoseg.io.dicom.tree import files_under
from autoseg.io.formats import LabelFile, OrganFile, format_of

_CASE_ENTITY = re.compile(r"(sub|ses|run)-[^_]+")
_LABEL_SUFFIX = re.compile(r"(d?seg|mask|msk|labels?|roi|lesion|segmentation|gt)(-\w+)?", re.IGNORECASE)
_SIGNS = (
    "derivatives/",
    "rawdata/sub-*/",
    *(f"{'*/' * n}sub-*/{inner}/" for n in range(3) for inner in ("anat", "ses-*")),
)
_BRAIN = re.compile(r"(desc|label)-brain_mask")
_SERIES_IN_TIME = ("func", "fmap", "perf")


def add_cases(dataset: Dataset) -> None:
    """Adds a case for each session of each subject, and for each run. The subject is its patient."""
    root = dataset.root
    if not any(next(root.glob(pattern), None) for pattern in _SIGNS) and not root.absolute().name.startswith("sub-"):
        return
    images, derived, labels = (defaultdict[str, list[Path]](list) for _ in range(3))
    for path in files_under(root):
        folders = path.relative_to(root).parts[:-1]
        if path.name.startswith("sub-") and format_of(path) == "nifti" and path.parent.name not in _SERIES_IN_TIME:
            is_label = bool(_LABEL_SUFFIX.fullmatch(_role(path).rpartition("_")[2]))
            is_label = _is_picked(path, dataset.patterns.label) if dataset.patterns.label else is_label
            case = "_".join(word for word in name_of(path).split("_") if _CASE_ENTITY.fullmatch(word))
            if "sourcedata" not in folders:
                (labels if is_label else derived if "derivatives" in folders else images)[case].append(path)
    dataset.has_case_folders = bool(labels)
    images = images or derived  # as where a dataset is shared in a template's space
    drawn = {case: rest for case, paths in labels.items() if (rest := [p for p in paths if not _BRAIN.search(p.name)])}
    labels = defaultdict(list, drawn or labels)  # a pipeline's brain masks are the labels only where nothing else is
    kinds = {_role(paths[0]).rpartition("_")[2]: str(paths[0]) for paths in labels.values() if len(paths) == 1}
    if len(kinds) > 1 and not dataset.patterns.label:
        dataset.problems.append(f"{first_few([*kinds.values()])} are different kinds of labels. Pick one with --label.")
    for case, paths in labels.items():
        if case not in images:
            dataset.problems.append(f"{paths[0]} has no image named {case}_*. Add it.")
    channels = {case: _channels(paths, labels.get(case, [])) for case, paths in images.items()}
    counts = Counter(channel_key(role) for case, files in channels.items() if case in labels for role in files)
    common = {key for key, count in counts.items() if count == max(counts.values())}
    for case, files in channels.items():
        if dataset.patterns.images:
            patterns = [name.replace("\\", "/").rpartition("/")[2] for name in dataset.patterns.images]
            scan = scan_by_patterns(case, partial(_picked, images[case]), patterns)
        else:
            kept = [file for file in files.items() if dataset.channels or channel_key(file[0]) in common]
            scan = named_scan(case, kept or list(files.items()))
        if scan and case in labels:
            dataset.cases.append(Case(scan, _labels(labels[case], dataset), case.partition("_")[0]))
        elif scan:
            dataset.add_unlabelled(scan, case.partition("_")[0])
        elif case in labels:
            dataset.problems.append(f"{labels[case][0]} has no image that --images picks. Add it.")
    try:
        dataset.labels = dataset.labels or labels_from_tables([case.label for case in dataset.cases], root)
    except AutosegError as error:
        dataset.problems.append(str(error))


def _role(path: Path) -> str:
    return "_".join(word for word in name_of(path).split("_") if not _CASE_ENTITY.fullmatch(word))


def _is_picked(path: Path, pattern: str) -> bool:
    return any(fnmatchcase(name.casefold(), f"*{pattern.casefold()}") for name in (path.as_posix(), name_of(path)))


def _picked(paths: Sequence[Path], pattern: str) -> list[Path]:
    return [path for path in paths if _is_picked(path, pattern)]


def _channels(paths: Sequence[Path], labels: Sequence[Path]) -> dict[str, Path]:
    """Returns the files by channel. A label that is named after one image belongs to that image alone."""
    suffixes = Counter(_role(path).rpartition("_")[2] for path in paths)
    drawn_on = [path for path in paths if any(name_of(label).startswith(f"{name_of(path)}_") for label in labels)]
    return {
        suffix if suffixes[suffix := _role(path).rpartition("_")[2]] == 1 or drawn_on else _role(path): path
        for path in drawn_on or paths
    }


def _labels(paths: Sequence[Path], dataset: Dataset) -> tuple[LabelFile, ...]:
    organs = [OrganFile(path, found[1]) for path in paths if (found := re.search(r"_label-([^_.]+)", path.name))]
    if len({organ.name for organ in organs}) == len(paths) and not any("_dseg" in path.name for path in paths):
        return tuple(organs)
    if len(paths) > 1:
        dataset.problems.append(
            f"{first_few(list(map(str, paths)), most=3)} are labels of one case. Pick one kind with --label."
        )
    return (paths[0],)
