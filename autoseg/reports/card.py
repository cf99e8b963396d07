"""An exported model's card. It holds no case's name and no path."""

import re
from collections.abc import Sequence
from importlib.metadata import version

from autoseg.core.units import format_shape
from autoseg.evaluation.overlap import Evaluation
from autoseg.plans.model import TrainingSpec


def _text(name: str) -> str:
    return re.sub(r"[\\`*_|<>\[\]&]", r"\\\g<0>", " ".join(name.split()))


def model_card(members: Sequence[tuple[str, TrainingSpec, Sequence[str], Evaluation | None]]) -> bytes:
    """Each member's name, model, folds, and validation scores if it has any."""
    first = members[0][1]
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
    for name, model, folds, scores in members:
        configuration = model.configuration
        lines += [
            f"\n## {name}",
            f"\nA `{configuration.network.name}` at a spacing of {format_shape(configuration.spacing)} {unit}, "
            f"with a patch of {format_shape(configuration.patch_size)}. "
            f"Fold {', '.join(folds)}, trained for {model.length} each.",
        ]
        if scores is None:
            lines.append("\nIt was trained on every case, and has no validation scores.")
            continue
        means = {scores.names[key]: own for key, own in scores.label_means.items()} | scores.region_means
        lines += [
            f"\nMeans over {len(scores.labels)} validation cases, each by its own fold, before any postprocessing:",
            "\n| label | Dice | IoU | precision | recall |\n|---|---|---|---|---|",
        ]
        for label, own in means.items():
            cells = ("-" if value is None else f"{value:.3f}" for value in own.values())
            lines.append(f"| {_text(label)} | {' | '.join(cells)} |")
    return ("\n".join(lines) + "\n").encode()
