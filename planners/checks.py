"""Reading a whole dataset for all that is wrong with it. `check` and `plan` share this."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import TypeVar

import numpy as np

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.limits import MAX_LABELS
from autoseg.core.parallel import sort_out
from autoseg.core.progress import say, warn
from autoseg.core.units import counted
from autoseg.core.volume import Grid, check_resampled
from autoseg.datasets.cases import Case, Dataset
from autoseg.datasets.channels import channel_key, modality_of
from autoseg.datasets.names import Naming, describe_mapping, targets_of
from autoseg.datasets.slices import PLANES
from autoseg.io.formats import format_of, open_source
from autoseg.io.segments import is_unnamed, read_segments
from autoseg.planners.case_statistics import CaseStatistics, measure_case_statistics
from autoseg.plans.configuration import resampled_shape
from autoseg.plans.labels import Labels, is_binary
from autoseg.plans.preparation import FAT_HU

T = TypeVar("T")
_SAMPLES = 2_000_000  # foreground voxels, over the whole dataset


@dataclass(frozen=True)
class Findings:
    """`statistics` are of the cases that could be read. With no `problems` there are `labels`."""

    statistics: list[CaseStatistics]
    labels: Labels | None
    problems: list[str]


def examine(dataset: Dataset) -> Findings:
    problems = list(dataset.problems)

    def attempt(title: str, work: Callable[[Case], T], cases: Sequence[Case]) -> dict[Case, T]:
        results, failed = sort_out(title, work, cases)
        problems.extend(_naming_case(case, problem) for case, problem in failed.items())
        return results

    all_grids = attempt("Reading the headers", _grids, dataset.cases)
    _order_channels(dataset, all_grids)
    grids = {case: _first_grid(case, found, dataset.channels) for case, found in all_grids.items()}
    namings = attempt("Reading the labels' headers", _namings, dataset.cases)
    known = [grid.spacing for grid in grids.values() if grid]
    usual = tuple(np.percentile(known, 50, axis=0, method="lower").tolist()) if known else ()

    def admit(case: Case) -> None:
        if grid := grids[case]:
            check_resampled(grid, resampled_shape(grid.shape, grid.spacing, usual), 1, case.scan.path)

    cases = list(attempt("Checking the spacings", admit, [case for case in grids if case in namings]))
    named = {case.name: found for case, found in namings.items() if found is not None}
    labels = dataset.labels
    # Beside plain maps, segments with default names such as "label 2" are known by their numbers.
    by_number = len(named) < len(namings) and all(is_unnamed(name) for found in named.values() for name, _ in found)
    if named and not labels and not by_number and (targets := targets_of(named.values())):
        if len(targets) > MAX_LABELS:
            problems.append(f"The labels have {len(targets):,} names. Choose up to {MAX_LABELS:,} in dataset.json.")
            return Findings([], None, problems)
        labels = Labels(targets=targets)
        if plain := [case.name for case in namings if case.name not in named]:
            problems.append(f"{min(named)} has its labels by name and {plain[0]} by value. Give both in dataset.json.")
    if named and labels:
        say("\n  ".join(["The segments' names are mapped to labels:", *describe_mapping(named.values(), labels)]))

    samples = min(_SAMPLES // max(len(cases), 1), 50_000) + 1
    measure = partial(measure_case_statistics, channels=dataset.channels, labels=labels, samples=samples)
    statistics = list(attempt("Reading the dataset", measure, cases).values())
    for note in (*dataset.notes, *_notes(statistics)):
        warn(note)
    if statistics:
        problems += (*_unlike(statistics), *_clashing_palettes(statistics))
        problems += (*_masks_as_channels(dataset, statistics), *_offset_cts(statistics))
        labels = _labels(dataset, labels, statistics, problems)
    if statistics and labels:
        statistics = [_with_stated_labels(stats, labels, problems) for stats in statistics]
        problems += _never_annotated(statistics, labels) if len(statistics) == len(dataset.cases) else ()
        if lines := list(_describe_annotations(statistics, labels)):
            say("\n  ".join(["What is not annotated is neither taught nor scored:", *lines]))
    return Findings(statistics, labels, list(dict.fromkeys(problems)))


def _naming_case(case: Case, problem: str) -> str:
    return problem if case.name in problem else f"{case.name}: {problem}"


def _grids(case: Case) -> list[Grid]:
    """Returns the grid of each of the scan's files, or none for a picture, which has no spacing."""
    return [open_source(source).grid for source in case.scan.sources if format_of(source) != "pictures"]


def _first_grid(case: Case, grids: list[Grid], channels: Sequence[str] | None) -> Grid | None:
    keys = list(map(channel_key, case.scan.channels))
    first = keys.index(channel_key(channels[0])) if channels and channel_key(channels[0]) in keys else 0
    return grids[first] if first < len(grids) else None


def _order_channels(dataset: Dataset, grids: dict[Case, list[Grid]]) -> None:
    """Notes channels on different grids. Unless their order is chosen, the labels' grid leads, or the finest."""
    uneven = [case for case, found in grids.items() if not all(grid.matches(found[0]) for grid in found[1:])]
    if not uneven:
        return
    case, names = uneven[0], uneven[0].scan.channels
    if names and dataset.channels == names and not dataset.channels_are_chosen:
        ranks = {name: (True, grid.voxel_ml) for name, grid in zip(names, grids[case], strict=True)}
        with contextlib.suppress(AutosegError):  # a fault in the labels is listed when they are read
            drawn_on = open_source(case.label).grid
            ranks |= {name: (False, 0) for name, grid in zip(names, grids[case], strict=True) if grid.matches(drawn_on)}
        first = min(names, key=ranks.__getitem__)
        dataset.channels = (first, *(name for name in names if name != first))
    cases = first_few([case.name for case in uneven], most=1)
    dataset.notes.append(f"Channels on another grid than the first are placed on it by world position: {cases}.")


def _namings(case: Case) -> list[Naming] | None:
    if format_of(case.label) == "nifti":
        open_source(case.label, mask=True)  # so that its fault is listed even if its image has one too
    files = [read_segments(path) for path in case.labels]
    return None if files[0] is None else [(segment.name, segment.number) for file in files for segment in file or ()]


def _notes(statistics: Sequence[CaseStatistics]) -> Iterator[str]:
    for note in dict.fromkeys(note for stats in statistics for note in stats.notes):
        yield f"{note}: {first_few([stats.case.name for stats in statistics if note in stats.notes], most=1)}."


def _with_stated_labels(stats: CaseStatistics, labels: Labels, problems: list[str]) -> CaseStatistics:
    try:
        if (case := stats.case).annotation.labels:
            return replace(stats, unknown=case.annotation.unknown(labels, stats.label_stats, case.label))
    except AutosegError as error:
        problems.append(_naming_case(case, str(error)))
    return stats


def _never_annotated(statistics: Sequence[CaseStatistics], labels: Labels) -> Iterator[str]:
    if any(stats.case.annotation.labels for stats in statistics):
        for name, value in labels.painted.items():
            if all(value in stats.unknown for stats in statistics):
                yield (
                    f"No case is annotated for '{name}', so it cannot be learnt. "
                    "Add it to the annotated labels of the cases that are, or remove it from the labels."
                )


def _describe_annotations(statistics: Sequence[CaseStatistics], labels: Labels) -> Iterator[str]:
    lacking = Counter(value for stats in statistics for value in stats.unknown)
    for count, group in groupby(sorted(labels.painted.items(), key=lambda x: lacking[x[1]]), lambda x: lacking[x[1]]):
        if count:
            yield f"{', '.join(name for name, _ in group)}: not annotated in {count} of {len(statistics)} cases"
    for axis, plane in enumerate(PLANES):
        if sparse := [stats.slices.annotated for stats in statistics if stats.slices and stats.slices.axis == axis]:
            kept, total = sum(map(np.count_nonzero, sparse)), sum(map(len, sparse))
            yield f"{counted(len(sparse), 'case')}: annotated on {kept:,} of {total:,} {plane} slices"


def _masks_as_channels(dataset: Dataset, statistics: Sequence[CaseStatistics]) -> Iterator[str]:
    """Another rater's labels in each case's folder would be learnt from as if they were a scan."""
    names = dataset.channels or [f"channel {number:04d}" for number in range(len(statistics[0].samples))]
    in_folders = statistics[0].case.scan.channels and not dataset.channels_are_chosen
    if len(names) > 1 and (in_folders or (dataset.is_listed and not dataset.description.channels)):
        remedy = "Pick the channels with --images" if in_folders else "Remove that column, or list it in dataset.json"
        for number, name in enumerate(names):
            if not modality_of(name) and all(number in stats.mask_like for stats in statistics):
                yield f"The files named {name} hold masks, not scans. {remedy}."


def _offset_cts(statistics: Sequence[CaseStatistics]) -> Iterator[str]:
    offset = [stats.case.name for stats in statistics if stats.lacks_intercept]
    if offset and any(stats.low[0] < FAT_HU and not stats.lacks_intercept for stats in statistics):
        yield (
            f"The values of {first_few(offset)} lie about 1000 above the other cases' Hounsfield units: they lack "
            "their rescale intercept. Convert them again."
        )


def _unlike(statistics: Sequence[CaseStatistics]) -> Iterator[str]:
    kinds = ["picture" if stats.picture else "volume" for stats in statistics]
    for column in (kinds, [stats.modality for stats in statistics]):
        for usual, _ in Counter(filter(None, column)).most_common(1):
            odd = ((stats, kind) for stats, kind in zip(statistics, column, strict=True) if kind not in (None, usual))
            yield from (f"{x.case.name} is a {kind}, but most cases are a {usual}. Use one kind." for x, kind in odd)
    counts = Counter(len(stats.samples) for stats in statistics)
    if not (statistics[0].picture and set(counts) == {1, 3}):
        usual_count = max(counts, key=lambda count: (counts[count], count))
        for stats in statistics:
            if (found := len(stats.samples)) != usual_count:
                fault, remedy = ("lacks", "Add") if found < usual_count else ("has the extra", "Remove")
                channel = f"channel {min(found, usual_count):04d}"
                yield f"{stats.case.name} {fault} {channel}: most cases have {usual_count}. {remedy} it."


def _clashing_palettes(statistics: Sequence[CaseStatistics]) -> Iterator[str]:
    """A palette made anew for each file gives a colour another index wherever a colour is missing."""
    first: dict[int, CaseStatistics] = {}
    for stats in statistics:
        for index, colour in stats.palette.items():
            if (other := first.setdefault(index, stats)).palette[index] != colour:
                yield (
                    f"{stats.case.label} and {other.case.label.name} give the label {index} different colours. "
                    "Save the masks as RGB, or all with one palette."
                )


def _labels(
    dataset: Dataset, labels: Labels | None, statistics: Sequence[CaseStatistics], problems: list[str]
) -> Labels | None:
    found = {value for stats in statistics for value in stats.label_stats} - {labels and labels.ignore}
    if not found and len(statistics) == len(dataset.cases):
        problems.append(f"Every label file of {dataset.root} is empty: there is nothing to learn. Add labelled cases.")
    if len(found) > MAX_LABELS:
        problems.append(f"The label files hold {len(found):,} values. autoseg takes {MAX_LABELS:,}: merge some.")
    if not 0 < len(found) <= MAX_LABELS:
        return labels
    binary = statistics[0].picture and is_binary(stats.label_stats for stats in statistics)
    labels = labels or Labels.from_values([max(found)] if binary else found)
    if binary and labels.values in ((1,), (255,)) and labels.ignore is None:
        labels = labels.replace(alias=256 - labels.values[0])
    for stats in statistics:
        try:
            labels.check_declared(stats.label_stats, stats.case.label)
        except AutosegError as error:
            problems.append(_naming_case(stats.case, str(error)))
    return labels
