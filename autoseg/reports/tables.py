"""Plans, scores and choices as tables, on stdout."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from autoseg.core.units import counted, format_bytes, format_duration, format_shape, plural
from autoseg.evaluation.overlap import Evaluation, Scores
from autoseg.plans.labels import Labels
from autoseg.plans.plan import Plan
from autoseg.plans.selection import Selection

HEADINGS = {
    "dice": "Dice",
    "iou": "IoU",
    "precision": "precision",
    "recall": "recall",
    "hd95": "HD95",
    "assd": "ASSD",
    "nsd": "NSD",
    "cldice": "clDice",
}


def show(content: Table | str) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 150
    with console.capture() as captured:
        console.print(content, soft_wrap=isinstance(content, str))
    # A console that cannot show a case's name shows its escapes.
    console.file.write(captured.get().encode(console.encoding, "backslashreplace").decode(console.encoding))
    console.file.flush()


def new_table(*headings: str) -> Table:
    return Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)


def decisions_of(plan: Plan) -> list[tuple[str, str, str]]:
    """Returns the topic, choice and reason of each decision."""
    chosen, device = plan.configurations[plan.default], plan.budget.device
    network, recipe = chosen.network, chosen.recipe
    values = {
        "modality": ", ".join(plan.preparation.channel_names),
        "labels": ", ".join(f"{n} = {'+'.join(map(str, v))}" for n, v in plan.labels.targets.items()),
        "folds": "splits.json",
        "normalisation": ", ".join(channel.normalisation for channel in plan.preparation.channels),
        "cropping": "to the non-zero box" if plan.preparation.crop_to_nonzero else "none",
        "corrections": ", ".join(plan.preparation.corrections),
        "device": f"{device.kind} ({device.name})",
        "precision": f"{device.precision}, channels-last" if device.channels_last else device.precision,
        "length": str(plan.length),
        "configuration": plan.default,
        "spacing": format_shape(chosen.spacing) + (" pixels" if plan.preparation.pictures else " mm"),
        "patch": format_shape(chosen.patch_size),
        "batch": str(chosen.batch_size),
        "network": f"{network.name}, {'-'.join(map(str, network.features_per_stage))} features",
        "recipe": f"{recipe.optimiser}, learning rate {recipe.learning_rate:g}",
        "loss": f"{recipe.loss} and skeleton recall" if recipe.skeleton_labels else recipe.loss,
        "mirroring": ", ".join(f"axis {axis}" for axis in recipe.augmentation.mirror_axes) or "none",
    }
    reasons = {topic: plan.reasons.get(topic) or plan.reasons.get(f"{plan.default}.{topic}") for topic in values}
    return [(topic, value, reason) for topic, value in values.items() if (reason := reasons[topic])]


def print_plan(plan: Plan) -> None:
    decisions = new_table("decision", "choice", "reason")
    for row in decisions_of(plan):
        decisions.add_row(*row)
    show(decisions)

    expected = new_table(
        "configuration", "stage or label", "spacing", "patch", "batch", "steps", "time a fold", "memory", "cache"
    )
    for name, forecast in plan.forecasts.items():
        configuration = plan.configurations[name]
        expected.add_row(
            f"{name} (default)" if name == plan.default else name,
            f"after {previous}" if (previous := configuration.previous_stage) else configuration.served_label or "",
            format_shape(configuration.spacing),
            format_shape(configuration.patch_size),
            str(configuration.batch_size),
            f"{forecast.steps:,}",
            format_duration(forecast.total_seconds),
            format_bytes(forecast.memory_bytes),
            format_bytes(forecast.cache_bytes),
        )
    show(expected)


def print_scores(evaluation: Evaluation, *, cases: bool) -> None:
    shown = {metric: heading for metric, heading in HEADINGS.items() if evaluation.mean.get(metric) is not None}

    def cells(scores: Scores) -> list[str]:
        return ["-" if scores[metric] is None else f"{scores[metric]:.4f}" for metric in shown]

    def titled(labels: dict[str, Scores], regions: dict[str, Scores]) -> list[tuple[str, Scores]]:
        if regions:
            return [(f"{name} (region)", scores) for name, scores in regions.items()]
        rows = [(key, evaluation.names[key], scores) for key, scores in labels.items()]
        return [(name if name.endswith(f" {key}") else f"{name} ({key})", s) for key, name, s in rows]

    if cases:
        table = new_table("case", "label", *shown.values())
        for case, labels in evaluation.labels.items():
            for title, scores in titled(labels, evaluation.regions[case]):
                if scores["dice"] is not None:
                    table.add_row(case, title, *cells(scores))
        show(table)
    table = new_table(f"over {counted(len(evaluation.labels), 'case')}", *shown.values())
    for title, scores in titled(evaluation.label_means, evaluation.region_means):
        table.add_row(title, *cells(scores))
    table.add_row("mean of regions" if evaluation.has_regions else "mean of labels", *cells(evaluation.mean))
    show(table)


def print_selection(selection: Selection, labels: Labels) -> None:
    table = new_table("candidate", f"Dice on {plural('fold', len(selection.folds))} {', '.join(selection.folds)}")
    for name, dice in sorted(selection.candidates.items(), key=lambda item: -item[1]):
        table.add_row(f"{name} (chosen)" if name == selection.name else name, f"{dice:.4f}")
    show(table)
    show(describe_selection(selection, labels))


def describe_selection(selection: Selection, labels: Labels) -> str:
    rules = "".join(
        f"\n  '{labels.called(rule.value)}': connected components under {format_volume(rule.below_mm3)} are removed"
        + (", except for the largest" if rule.keep_largest else "")
        for rule in selection.postprocessing
    )
    ending = f"with this postprocessing:{rules}" if rules else "with no postprocessing."
    name = f"{selection.name}, with fewer tiles, which lose no Dice" if selection.fast else selection.name
    score = "," if selection.dice is None else f". Its validation Dice is {selection.dice:.4f},"
    return f"Selected: {name}{score} {ending}"


def format_volume(mm3: float) -> str:
    return f"{mm3 / 1000:,.4g} ml" if mm3 >= 1000 else f"{mm3:.4g} mm3"
