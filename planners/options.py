"""What the user's options, the network and tubular labels change in a configuration."""

from autoseg.core.errors import AutosegError
from autoseg.planners.choice import Choice
from autoseg.plans.configuration import EarlyStopping
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.plan import Options

_UCEPTION_CYCLES = 4
_SKELETON_WEIGHTS = {"sgd": 1.0, "muon": 0.3}  # the paper's, and for short runs what validation chose


def check_options(options: Options, *, flat: bool) -> None:
    if options.early_stopping and (options.cycles or 1) > 1:
        raise AutosegError("--early-stopping and --cycles each choose the final weights. Give one.")
    if flat and (options.compartments is not None or options.slab_correction or options.mask == "brain"):
        raise AutosegError("--compartments, --slab-correction and --mask brain need volumes. Leave them out.")


def with_options(choice: Choice, options: Options, fingerprint: Fingerprint) -> Choice:
    configuration, reasons = choice.configuration, dict(choice.reasons)
    cycles = _UCEPTION_CYCLES if configuration.network.name == "uception" and not options.early_stopping else 1
    stopping, recipe = EarlyStopping() if options.early_stopping else None, configuration.recipe
    recipe = recipe.replace(loss=options.loss or recipe.loss, cycles=options.cycles or cycles, early_stopping=stopping)
    if options.skeleton and not configuration.served_label and (tubular := fingerprint.tubular):
        recipe = recipe.replace(skeleton_labels=tubular, skeleton_weight=_SKELETON_WEIGHTS[recipe.optimiser])
        names = ", ".join(f"'{fingerprint.labels.called(value)}'" for value in tubular)
        reasons["loss"] = f"the recall of the skeleton keeps what is tubular connected: {names}"
    elif options.loss:
        reasons["loss"] = "as given with --loss"
    if recipe.cycles > 1:
        reasons["recipe"] += f"; in {recipe.cycles} cycles, whose last weights are averaged"
    if recipe.early_stopping:
        reasons["recipe"] += "; stopped early by held-out training cases"
    if configuration.is_split:
        level = "the brightest level" if options.compartments == "auto" else f"{options.compartments:.0%} of the height"
        reasons["network"] += f"; one for each side of {level}"
    return Choice(configuration.replace(recipe=recipe), reasons)
