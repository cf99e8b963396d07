"""The scan and the labels among the files in one case's folder."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from autoseg.datasets.cases import Patterns
from autoseg.datasets.channels import LABEL_WORDS, roles_of
from autoseg.datasets.scans import Scan, name_of, named_scan
from autoseg.io.formats import SEGMENTS_SUFFIX, LabelFile, OrganFile, format_of, is_read_only, list_images, suffix_of

_NO_PATTERNS = Patterns()
_ORGAN_FOLDERS = re.compile(r"(seg|segmentation|label|mask|organ|structure|annotation|roi)s?", re.IGNORECASE)
_LABEL_WORD = re.compile(rf"^({'|'.join(LABEL_WORDS)})([_. -]+|$)|[_. -]+({'|'.join(LABEL_WORDS)})$", re.IGNORECASE)


def folders_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*/") if not path.name.startswith((".", "__MACOSX")))


def volumes_in(folder: Path) -> list[Path]:
    """Returns a case's files, without DICOM, and without screenshots or another tool's copies beside its volumes."""
    paths = list_images(folder, dicom=False)
    paths = [path for path in paths if format_of(path) != "pictures"] or paths
    return [path for path in paths if not is_read_only(path)] or paths


def matching(folder: Path, pattern: str) -> list[Path]:
    """Returns the images, or folders of DICOM, that a shell pattern names. Case and the suffix do not count."""
    paths = [folder]
    for part in Path(pattern.replace("\\", "/").casefold()).parts:
        paths = [
            path
            for parent in paths
            if parent.is_dir()
            for path in (*list_images(parent), *folders_in(parent))
            if fnmatchcase(path.name.casefold(), part) or fnmatchcase(name_of(path).casefold(), part)
        ]
    return [path for path in paths if path.is_file()] or paths


def organ_files(paths: Sequence[Path], case: str) -> list[OrganFile]:
    """Names each file's organ: `case_liver_mask.nii.gz` holds the liver."""
    names = (re.sub(rf"^{re.escape(case)}([_. -]+|$)", "", name_of(path), flags=re.IGNORECASE) for path in paths)
    return [OrganFile(path, _LABEL_WORD.sub("", name)) for path, name in zip(paths, names, strict=True)]


def labels_in(folder: Path, pattern: str | None) -> list[LabelFile]:
    """Returns the files in a folder that holds one case's labels and not its scan."""
    inner = [sub for sub in folders_in(folder) if _ORGAN_FOLDERS.fullmatch(sub.name)]
    paths = matching(folder, pattern) if pattern else [file for sub in inner or [folder] for file in volumes_in(sub)]
    return [*organ_files(paths, name_of(folder))]


def is_one_map(cases: Sequence[Sequence[LabelFile]], *, picked: bool) -> bool:
    """Whether every case has one file of labels whose name tells no organ, and which is so a map of all labels."""
    names = [file.name for labels in cases for file in labels if isinstance(file, OrganFile)]
    if picked:  # an odd name is a slip, and only several that recur are organs
        return len(names) == len(cases) and sum(count > 1 for count in Counter(filter(None, names)).values()) < 2
    return len(names) == len(cases) and (not any(names) or len(set(names)) == len(names) > 2)


def open_case_folder(folder: Path, patterns: Patterns = _NO_PATTERNS) -> tuple[Scan | None, list[LabelFile]]:
    """Returns the scan, with every file that may be a channel, and the labels."""
    case, paths = name_of(folder), volumes_in(folder)
    files = list(zip(roles_of(list(map(name_of, paths)), case), paths, strict=True)) if paths else []
    words = {path: re.split(r"[_. -]", role.lower())[-1] for role, path in files}
    ranks = {path: LABEL_WORDS.index(word) for path, word in words.items() if word in LABEL_WORDS}
    ranks |= {path: 0 for path in paths if path.name.lower().endswith(SEGMENTS_SUFFIX)}
    # `mask` is the labels only where nothing else is.
    labels: list[LabelFile] = [path for path, rank in ranks.items() if rank == min(ranks.values())]
    if patterns.label:
        labels = [*organ_files(picked := matching(folder, patterns.label), case)]
        ranks |= dict.fromkeys(picked, 0)
    elif files and not labels:
        inner = [file for sub in folders_in(folder) if _ORGAN_FOLDERS.fullmatch(sub.name) for file in volumes_in(sub)]
        labels = [*organ_files(inner, case)]

    def pick(pattern: str) -> list[Path]:
        return [path for path in matching(folder, pattern) if path not in ranks or not re.search(r"[*?]", pattern)]

    if patterns.images:
        return scan_by_patterns(case, pick, patterns.images), labels
    images = [(role, path) for role, path in files if path not in ranks]
    return named_scan(case, images) if images else None, labels


def scan_by_patterns(case: str, pick: Callable[[str], list[Path]], patterns: Sequence[str]) -> Scan | None:
    """Returns the channels in the patterns' order. A pattern that picks one file names its channel."""
    files: dict[Path, str] = {}
    for pattern in patterns:
        paths, last = pick(pattern), Path(pattern.replace("\\", "/"))
        literal = re.sub(r"[*?]|\[.*?\]", "", re.sub(r"\.nii\*$", "", last.name.removesuffix(suffix_of(last))))
        literal = literal.strip("_-. ")
        roles = [literal] if len(paths) == 1 and literal else roles_of(list(map(name_of, paths)), case)
        files |= dict(zip(paths, roles, strict=True))
    return named_scan(case, [(role, path) for path, role in files.items()], ordered=True) if files else None
