"""`autoseg compare`."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.files import encode_json
from autoseg.core.progress import say, warn
from autoseg.evaluation.differences import Comparison, compare_scores, underpowered
from autoseg.reports.comparison import comparisons_as, comparisons_csv, print_comparisons
from autoseg.reports.markup import latex_table, markdown_table
from autoseg.reports.paired_plot import paired_png, paired_svg
from autoseg.storage.outputs import save_result
from autoseg.storage.results import check_replaceable
from autoseg.workflows.arguments import PathLike, to_path
from autoseg.workflows.comparing import scores_of_masks, scores_of_workspaces

_Encoder = Callable[[Sequence[Comparison]], bytes]
_PLOTS: dict[str, _Encoder] = {".png": paired_png, ".svg": paired_svg}


def compare(
    *models: PathLike | Sequence[PathLike],
    references: PathLike | None = None,
    groups: PathLike | None = None,
    dataset_json: PathLike | None = None,
    label: str | None = None,
    json: PathLike | None = None,
    csv: PathLike | None = None,
    markdown: PathLike | None = None,
    latex: PathLike | None = None,
    plot: PathLike | None = None,
) -> list[Comparison]:
    """Compares the Dice of every two models on the cases that all share, and prints a table for each pair.

    A model is a workspace, which gives its out-of-fold scores, or a folder of masks, which needs `references`.
    Give them one by one, or as a list. Each difference is the later model's Dice less the earlier one's.
    `groups` is a CSV of cases and patients. `dataset_json` and `label` are as for `evaluate`.
    """
    given = [str(path) for model in models for path in ([model] if isinstance(model, PathLike) else model)]
    paths = list(map(to_path, given))
    if len(paths) < 2:
        raise AutosegError("Give two or more workspaces, or folders of masks with -r.")
    if missing := [path for path in paths if not path.is_dir()]:
        raise AutosegError(f"{missing[0]} is no folder. Give workspaces, or folders of masks with -r.")
    if references is None and (dataset_json or label):
        raise AutosegError("--dataset-json and --label describe the references of -r. Give -r, or leave them out.")
    files = _files({"json": json, "csv": csv, "markdown": markdown, "latex": latex, "plot": plot})
    patients, description = (None if path is None else to_path(path) for path in (groups, dataset_json))
    if references is None:
        shared = scores_of_workspaces(paths, patients)
    else:
        shared = scores_of_masks(paths, to_path(references), patients, description, label)
    comparisons = [
        compare_scores((a, b), (first, second), shared.cases, shared.labels, shared.patients)
        for (a, first), (b, second) in itertools.combinations(zip(given, shared.scores, strict=True), 2)
    ]
    if empty := next((comparison for comparison in comparisons if not comparison.mean.cases), None):
        raise AutosegError(f"Neither {empty.a} nor {empty.b} nor their references have a label in the shared cases.")
    for path, encode in files.items():  # before any printing, which a closed pipe would end
        say(f"Wrote {save_result(path, encode(comparisons), 'comparison')}.")
    print_comparisons(comparisons)
    for comparison in comparisons:
        if few := underpowered(comparison):
            warn(
                f"Too few patients differ between {comparison.a} and {comparison.b} for an exact p under 0.05, however "
                f"large the difference: {first_few(few)}. With so few, an interval is also too narrow."
            )
    return comparisons


def _files(given: Mapping[str, PathLike | None]) -> dict[Path, _Encoder]:
    """Returns what makes each file that is asked for, once it is known that all can be written."""
    paths = {kind: to_path(path) for kind, path in given.items() if path is not None}
    encoders: dict[str, _Encoder] = {
        "json": lambda found: encode_json({"format_version": 1, "comparisons": [one.to_json() for one in found]}),
        "csv": comparisons_csv,
        "markdown": partial(comparisons_as, markdown_table),
        "latex": partial(comparisons_as, latex_table),
    }
    if plot := paths.get("plot"):
        if plot.suffix.lower() not in _PLOTS:
            raise AutosegError(f"--plot writes PNG or SVG. End {plot} in .png or .svg.")
        encoders["plot"] = _PLOTS[plot.suffix.lower()]
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise AutosegError("Two of the options name the same file. Give each its own.")
    for path in paths.values():
        check_replaceable(path, "comparison")
    return {path: encoders[kind] for kind, path in paths.items()}
