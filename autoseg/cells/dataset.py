"""A folder a class, as images with their classes and slides."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autoseg.cells.images import content_of, find_images, names_of, read_image, slide_of
from autoseg.core.errors import AutosegError
from autoseg.core.parallel import map_cases
from autoseg.core.progress import say, warn
from autoseg.datasets.groups import read_groups
from autoseg.datasets.splits import Split, join_patients, make_splits


@dataclass(frozen=True)
class Cells:
    """`labels` number the `classes`. `slides` hold the names that must stay on one side of a fold."""

    classes: tuple[str, ...]
    names: list[str]
    labels: np.ndarray
    paths: list[Path]
    sides: list[int]  # the longer one of each image
    contents: list[str]
    slides: list[tuple[str, ...]]

    @property
    def slide_numbers(self) -> np.ndarray:
        numbers = {name: number for number, slide in enumerate(self.slides) for name in slide}
        return np.array([numbers[name] for name in self.names])

    def splits(self, folds: int) -> tuple[list[Split], str]:
        """Returns the folds and the reason for them. A class's only slide is always trained on, to be learnt."""
        kinds = {name: [label] for name, label in zip(self.names, self.labels.tolist(), strict=True)}
        kept = set()
        for number, name in enumerate(self.classes):
            if len(slides := [slide for slide in self.slides if any(kinds[cell] == [number] for cell in slide)]) == 1:
                warn(f"One slide alone has '{name}', so it is learnt but cannot be validated.")
                kept.add(slides[0])
        splits, why = make_splits([slide for slide in self.slides if slide not in kept], kinds, folds)
        splits.sort(key=lambda split: -len({kinds[name][0] for name in split.val}))  # fold 0 is the one most train
        always = tuple(name for slide in sorted(kept) for name in slide)
        return [Split(train=split.train + always, val=split.val) for split in splits], why


def read_cells(root: Path, *, binary: bool, groups: Path | None) -> Cells:
    paths = find_images(root)
    if len({path.parent for path in paths}) > 1:  # Herlev unpacks to smear2005/New database pictures/
        root = Path(os.path.commonpath(paths))
    if not root.is_dir() or (loose := next((path for path in paths if path.parent == root), None)):
        raise AutosegError(
            f"{loose if root.is_dir() else root} lies in no class's folder. Give a folder with one for each class."
        )
    kinds = folders = [path.relative_to(root).parts[0] for path in paths]
    if {name.casefold() for name in folders} <= {"train", "training", "val", "valid", "validation", "test"}:
        raise AutosegError(f"{root} is split for training and testing. Give a folder with one for each class.")
    if binary:
        kinds = ["normal" if name.casefold().startswith("normal") else "abnormal" for name in folders]
    if len(classes := tuple(sorted(set(kinds), reverse=binary))) < 2:
        remedy = "Begin the names of the normal classes' folders, and only those, with 'normal'."
        raise AutosegError(f"{root} has one class, '{classes[0]}'. {remedy if binary else 'Add another.'}")

    for name in classes:
        sources = dict.fromkeys(folder for folder, kind in zip(folders, kinds, strict=True) if kind == name)
        say(f"{name}: {kinds.count(name)} images" + (f", from {', '.join(sources)}" if binary else ""))

    def read(path: Path) -> tuple[int, str, bool]:
        rgb = read_image(path)
        return max(rgb.shape[:2]), content_of(rgb), not np.ptp(rgb, (0, 1)).any()

    sides, contents, blanks = zip(*map_cases("Reading the images", read, paths), strict=True)
    names = names_of(paths, root)
    slides = read_groups(groups, names) if groups else _slides_by_name(paths, names, folders)
    # Identical images stay together too, unless they are blank.
    copies = {name: content for name, content, blank in zip(names, contents, blanks, strict=True) if not blank}
    labels = np.array(list(map(classes.index, kinds)))
    return Cells(classes, names, labels, paths, list(sides), list(contents), join_patients(names, slides, copies))


def _slides_by_name(paths: list[Path], names: list[str], folders: list[str]) -> dict[str, str]:
    """Returns the slide of each image whose name tells one. A name such as `cell-001` is only numbered."""
    vague = {name.casefold() for name in (*folders, "", "cell", "image", "img")}
    slides = {name: slide_of(path) for name, path in zip(names, paths, strict=True)}
    slides = {name: slide for name, slide in slides.items() if slide.casefold() not in vague}
    if alone := len(names) - len(slides):
        warn(f"{alone} names tell no slide, so each counts as one. If cells share a slide or patient, give --groups.")
    return slides
