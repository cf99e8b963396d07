"""An exported model's card. It holds no case's name and no path."""

import re
from collections.abc import Sequence
from importlib.metadata import version

from autoseg.core.units import format_shape
from autoseg.storage.runs import validation_of
from autoseg.storage.workspace import Run


def _text(name: str) -> str:
    return re.sub(r"[\\`*_|<>\[\]&]", r"\\\g<0>", " ".join(name.split()))


def model_card(members: Sequence[Sequence[Run]]) -> bytes:
    """Returns the card, as Markdown, of the configurations with those folds."""
    first = members[0][0].model()
    unit = "pixels" if first.preparation.pictures else "mm"
    lines = [
        "# Segmentation model",
        f"\nExported by autoseg {version('autoseg')}. For research: it is no medical device, and is only known",
        "to work on scans like those that it was trained on.",
        "\n    autoseg predict -m model.zip -i scans/ -o masks/",
        f"\nModality, by channel: {', '.join(map(_text, first.preparation.channel_names))}.",
        "\n| label | values in a mask |\n|---|---|",
        *(f"| {_text(name)} | {', '.join(map(str, values))} |" for name, values in first.learnt.targets.items()),
    ]
    for runs in members:
        model = runs[0].model()
        configuration = model.configuration
        lines += [
            f"\n## {runs[0].configuration}",
            f"\nA `{configuration.network.name}` at a spacing of {format_shape(configuration.spacing)} {unit}, "
            f"with a patch of {format_shape(configuration.patch_size)}. "
            f"Fold {', '.join(run.fold for run in runs)}, trained for {model.length} each.",
        ]
        if not runs[0].scores_file.exists():
            lines.append("\nIt was trained on every case, and has no validation scores.")
            continue
        scores = validation_of(runs)
        means = {scores.names[key]: row for key, row in scores.label_means.items()} | scores.region_means
        lines += [
            f"\nMeans over {len(scores.labels)} validation cases, each by its own fold, before any postprocessing:",
            "\n| label | Dice | IoU | precision | recall |\n|---|---|---|---|---|",
        ]
        for label, row in means.items():
            cells = ("-" if value is None else f"{value:.3f}" for value in row.values())
            lines.append(f"| {_text(label)} | {' | '.join(cells)} |")
    return ("\n".join(lines) + "\n").encode()
