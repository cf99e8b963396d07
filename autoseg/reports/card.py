"""An exported model's card. It holds no case's name and no path."""

from importlib.metadata import version

from autoseg.core.units import counted, format_shape
from autoseg.evaluation.overlap import METRICS, Evaluation
from autoseg.reports.markup import markdown_text
from autoseg.storage.runs import Chosen
from autoseg.storage.validity import NO_RECORD


def model_card(chosen: Chosen, scores: Evaluation | None) -> bytes:
    """Returns the card, as Markdown, of a model with those out-of-fold scores."""
    members = chosen.members
    first = members[0][0].model()
    unit = "pixels" if first.preparation.pictures else "mm"
    lines = [
        "# Segmentation model",
        f"\nExported by autoseg {version('autoseg')}. For research: it is no medical device, and is only known",
        "to work on scans like those that it was trained on.",
        "\n    autoseg predict -m model.zip -i scans/ -o masks/",
        f"\nModality, by channel: {', '.join(map(markdown_text, first.preparation.channel_names))}.",
        "\n| label | values in a mask |\n|---|---|",
        *(
            f"| {markdown_text(name)} | {', '.join(map(str, values))} |"
            for name, values in first.learnt.targets.items()
        ),
    ]
    for runs in members:
        model = runs[0].model()
        configuration = model.configuration
        start = ", going on from earlier rounds" if model.continues else ", from another model" if model.init else ""
        lines += [
            f"\n## {runs[0].configuration}",
            f"\nA `{configuration.network.name}` at a spacing of {format_shape(configuration.spacing)} {unit}, "
            f"with a patch of {format_shape(configuration.patch_size)}. "
            f"Fold {', '.join(run.fold for run in runs)}, trained for {model.length} each{start}.",
        ]
    return ("\n".join([*lines, "\n## Validation", *_validation(chosen, scores)]) + "\n").encode()


def _validation(chosen: Chosen, scores: Evaluation | None) -> list[str]:
    if not scores:
        if chosen.members[0][0].fold == "all":
            return ["\nIt was trained on every case, and has no validation scores."]
        return ["\nIt has no validation scores that hold for its dataset as that was when it was exported."]
    lines = [
        f"\nMeans over {counted(len(scores.labels), 'validation case')}, each by the fold that left it out, "
        "as `predict` runs the model: with its ensemble and its postprocessing, if it has any.",
        "\n| label | Dice | IoU | precision | recall |\n|---|---|---|---|---|",
    ]
    for label, row in (*scores.target_means.items(), ("mean", scores.mean)):
        cells = ("-" if row[metric] is None else f"{row[metric]:.3f}" for metric in METRICS)
        lines.append(f"| {markdown_text(label)} | {' | '.join(cells)} |")
    if any(run.has_unknown_start for runs in chosen.members for run in runs):
        lines.append(f"\nIt started from a model that has no record of its cases. {NO_RECORD}")
    return lines
