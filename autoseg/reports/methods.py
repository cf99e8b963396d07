"""A paper's methods paragraph. It is written from what each fold was trained with, as the plan may be newer."""

from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version

from autoseg.core.units import counted, format_shape
from autoseg.evaluation.overlap import Evaluation
from autoseg.plans.configuration import Augmentation, Configuration, Recipe
from autoseg.plans.handover import CandidateRegion, CoarseLabels, Refinement, Saliency
from autoseg.plans.preparation import Channel, Preparation
from autoseg.plans.selection import Selection
from autoseg.reports.html import Section
from autoseg.reports.papers import PAPERS
from autoseg.reports.tables import format_volume
from autoseg.storage.runs import Chosen
from autoseg.storage.scores import scored_cases
from autoseg.storage.validity import Validity
from autoseg.storage.workspace import Run

_NETWORKS = {
    "unet": "U-Net",
    "resenc": "U-Net with a residual encoder",
    "attention-unet": "U-Net with self-attention and gated skip connections",
    "uception": "U-Net of inception blocks",
    "dual-path": "convolutional network with a second path for context",
    "triplanar": "convolutional network on three orthogonal planes",
}
_NORMALISATIONS = {
    "zscore": "z-scored per image",
    "masked_zscore": "z-scored per image within its non-zero part",
    "rgb": "divided by 255",
    "rescale": "rescaled to between 0 and 1 per image",
    "none": "not normalised",
}
_LOSSES = {"dice-ce": "the sum of the Dice and cross-entropy losses", "ce": "cross-entropy", "dice": "the Dice loss"}


def _listed(items: Iterable[str]) -> str:
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def _span(values: Iterable[str]) -> str:
    """Returns text such as "3 to 5" of sorted values."""
    first, *others = dict.fromkeys(values)
    return f"{first} to {others[-1]}" if others else first


def methods_section(
    validity: Validity, chosen: Chosen, selection: Selection | None, scores: Evaluation | None, test: Evaluation | None
) -> Section:
    """Returns the methods of the model that `predict` uses, with those out-of-fold and test scores."""
    writer = _Writer(validity, chosen)
    text = " ".join([*writer.data(), *writer.models(), *writer.prediction(selection), *writer.validation(scores, test)])
    note = (
        "Check the text against what you did, and add the scans' source, the ethics approval, who drew the labels, "
        f"and the hardware. The plan was made for {validity.plan.budget.device.name}, and this page by autoseg "
        f"{version('autoseg')}."
    )
    return Section("Methods", text, references=[PAPERS[key] for key in writer.cited], note=note)


class _Writer:
    """Yields the paragraph's sentences, and numbers the papers as it cites them."""

    def __init__(self, validity: Validity, chosen: Chosen) -> None:
        self._validity, self._chosen, self._model = validity, chosen, chosen.members[0][0].model()
        self._unit = "pixels" if self._model.preparation.pictures else "mm"
        self._last_recipe: Recipe | None = None
        self.cited: list[str] = []

    def _cite(self, key: str) -> str:
        if key not in self.cited:
            self.cited.append(key)
        return f"[{self.cited.index(key) + 1}]"

    def _cases(self, names: Iterable[str]) -> str:
        """Counts the cases, and their patients where any has several."""
        names, patient_of = set(names), self._validity.fingerprint.patient_of
        patients = len({patient_of.get(name, name) for name in names})
        return counted(len(names), "case") + (f" of {counted(patients, 'patient')}" if patients < len(names) else "")

    def data(self) -> Iterator[str]:
        validity, labels, preparation = self._validity, self._model.learnt, self._model.preparation
        yield (
            f"We segmented {_listed(labels.targets)} with autoseg, a self-configuring pipeline after "
            f"nnU-Net {self._cite('nnunet')}."
        )
        records = [record for runs in self._chosen.members for run in runs if (record := validity.cases_of(run))]
        if used := {name for record in records for name in (*record.train, *record.scored)}:
            sizes = _span(f"{size:,}" for size in sorted(len(record.train) for record in records))
            folds = f", with {sizes} to train on in a fold" if any(record.scored for record in records) else ""
            yield f"The data were {self._cases(used)}{folds}."
        facts = [case for case in validity.fingerprint.cases if case.name in used]
        if count := sum(bool(case.unknown) for case in facts):
            yield f"In {counted(count, 'case')} only some labels were annotated, and only those were taught and scored."
        if count := sum(case.sparse for case in facts):
            yield f"In {counted(count, 'case')} only some slices were annotated, and only those were taught and scored."
        if labels.ignore is not None:
            yield "Voxels that were marked as unannotated counted towards neither the loss nor the scores."
        yield from self._preparation(preparation)

    def _preparation(self, preparation: Preparation) -> Iterator[str]:
        steps = [
            *(["evened out between slabs"] if preparation.slab_correction else []),
            *([f"corrected for the bias field with N4 {self._cite('n4')}"] if preparation.bias_correction else []),
            *([f"masked to the {preparation.mask}"] if preparation.mask else []),
            *(["cropped to their non-zero box"] if preparation.crop_to_nonzero else []),
        ]
        if steps:
            yield f"Images were {_listed(steps)}."
        by_method: dict[str, list[str]] = {}
        for channel in preparation.channels:
            by_method.setdefault(_normalisation(channel), []).append(channel.name)
        for method, names in by_method.items():
            yield f"{_listed(names)} intensities were {method}."

    def models(self) -> Iterator[str]:
        members, told = self._chosen.members, list[Run]()
        for runs, title in zip(members, ("first", "second") if members[1:] else ("",), strict=True):
            name, configuration = f"The {title} model" if title else "The model", runs[0].model().configuration
            if coarse := [previous for run in runs if (previous := run.previous())]:
                yield f"{name} was a cascade of two stages."
                if coarse == told:
                    yield "Its coarse stage was the first model's."
                else:
                    yield from self._stage("Its coarse stage", told := coarse)
                yield from self._stage("Its fine stage", runs)
            else:
                yield from self._stage(name, runs)
            yield from self._handover(configuration)
            # A cascade's budget may or may not have covered its coarse stage.
            if (seconds := runs[0].model().length.seconds) and not coarse:
                yield f"The time budget was {seconds / 60:.4g} min a fold, with preprocessing and validation."

    def _stage(self, name: str, runs: Sequence[Run]) -> Iterator[str]:
        model = runs[0].model()
        configuration, network = model.configuration, model.configuration.network
        widths = ", ".join(map(str, network.features_per_stage))
        yield (
            f"{name} was a {network.ndim}D {_NETWORKS[network.name]} {self._cite(network.name)} with {widths} "
            f"features, on images resampled to {format_shape(configuration.spacing)} {self._unit}."
        )
        if network.skips == "added":
            yield "Its skip connections were added to the upsampled features, not concatenated."
        if network.norm == "batch":
            yield "It used batch normalisation."
        if configuration.is_split:
            yield "One such network served the scan below a level along the body, and another that above it."
        if model.continues:
            before = sorted(run.total_steps() - run.outcome().steps for run in runs)
            yield f"It went on from the weights of earlier rounds, of {_span(f'{n:,}' for n in before)} steps in all."
        elif model.init:
            yield "It was fine-tuned from the weights of another model."
        steps = _span(f"{steps:,}" for steps in sorted(run.outcome().steps for run in runs))
        seeds = _listed(dict.fromkeys(str(run.model().seed) for run in runs))
        yield (
            f"It was trained for {steps} steps{' a fold' if runs[1:] else ''} on batches of "
            f"{configuration.batch_size} patches of {format_shape(configuration.patch_size)} "
            f"{'pixels' if network.ndim == 2 else 'voxels'}, with seed {seeds}."
        )
        recipe, last = configuration.recipe, self._last_recipe
        self._last_recipe = recipe
        if recipe == last:
            yield "Loss, optimiser and augmentation were the same."
            return
        if last and recipe == last.replace(augmentation=recipe.augmentation):
            yield "Loss and optimiser were the same."
        else:
            yield from self._recipe(recipe, deeply=network.has_decoder)
        changes = list(_augmentations(recipe.augmentation))
        yield f"Patches were augmented by {_listed(changes)}." if changes else "Patches were not augmented."

    def _recipe(self, recipe: Recipe, *, deeply: bool) -> Iterator[str]:
        if recipe.look_alikes:
            yield (
                f"Of the patches, {recipe.foreground_share:.0%} were aimed at a label, and most others at background "
                "of a similar intensity."
            )
        loss = _LOSSES[recipe.loss]
        if deeply and recipe.supervised_levels > 1:
            loss += f" at {recipe.supervised_levels} resolutions"
        if recipe.skeleton_labels:
            loss += f", plus the skeleton recall loss {self._cite('skeleton')} times {recipe.skeleton_weight:g}"
        yield f"It minimised {loss}."
        if recipe.lesion_dice and recipe.loss != "ce":
            yield "Each patch with a label had its own Dice, with an equal share of the batch's false positives."
        settings = f"momentum {recipe.momentum:g}, weight decay {recipe.weight_decay:g}"
        if recipe.optimiser == "muon":
            yield (
                f"The optimiser was Muon {self._cite('muon')} ({settings}) for the hidden kernels, and AdamW "
                f"{self._cite('adamw')} for the other weights."
            )
        else:
            yield f"The optimiser was stochastic gradient descent (Nesterov {settings})."
        decay = "linearly" if recipe.decay_power == 1 else f"polynomially with a power of {recipe.decay_power:g}"
        held = f" after {recipe.hold:.0%} of the {'first cycle' if recipe.cycles > 1 else 'run'}" if recipe.hold else ""
        yield f"The learning rate peaked at {recipe.learning_rate:g}, and decayed {decay}{held}."
        if recipe.cycles > 1:
            yield f"The rate ran in {recipe.cycles} cycles, and the weights at their ends were averaged."
        if stopping := recipe.early_stopping:
            yield (
                f"For early stopping, {stopping.held_out:.0%} of the training patients were held out, and the weights "
                "with the least loss on them were kept."
            )

    def _handover(self, configuration: Configuration) -> Iterator[str]:
        match configuration.handover:
            case CoarseLabels():
                yield f"The fine stage took the coarse segmentation as further channels {self._cite('nnunet')}."
            case CandidateRegion():
                yield f"The fine stage worked only within the dilated coarse foreground {self._cite('region')}."
            case Refinement(anchored=organs):
                yield (
                    "The fine stage started from the coarse stage's weights and worked only near its foreground, and "
                    "the probabilities of both were averaged with fixed weights."
                )
                if organs:
                    yield (
                        f"For {_listed(organs)}, the threshold against the background was set in each scan to half the "
                        "Dice expected from the coarse probabilities, and at least 15%."
                    )
            case Saliency():
                yield (
                    "Each of three views had a coarse and a fine such network, joined by a recurrent saliency "
                    f"transformation {self._cite('saliency')}."
                )
                if (saliency := configuration.saliency) and saliency.shared:
                    yield f"They shared their weights, and the mean probability was cut at {saliency.threshold:g}."

    def prediction(self, selection: Selection | None) -> Iterator[str]:
        chosen = self._chosen
        configurations = [runs[0].model().configuration for runs in chosen.members]
        windows = [c.window.hurried(c.patch_size) if chosen.fast else c.window for c in configurations]
        overlap = _span(f"{overlap:.0%}" for overlap in sorted(window.overlap for window in windows))
        averaged = [
            *(["mirrorings"] if any(window.mirror_axes for window in windows) else []),
            *(["the two models"] if chosen.members[1:] else []),
            *(["the folds, for new images"] if any(runs[1:] for runs in chosen.members) else []),
        ]
        yield f"Prediction used a sliding window with an overlap of at least {overlap}" + (
            f", and averaged over {_listed(averaged)}." if averaged else "."
        )
        if any(window.scouted and window.mirror_axes for window in windows):
            yield "Only the tiles in which a first pass could not rule out a label were mirrored."
        rules = [
            f"of {self._model.learnt.called(rule.value)} under {format_volume(rule.below_mm3)}"
            + (" (except the largest)" if rule.keep_largest else "")
            for rule in chosen.postprocessing
        ]
        yield f"Connected components {_listed(rules)} were removed." if rules else "There was no postprocessing."
        if selection:
            count = len(selection.candidates)
            among = f"The model (among {count} candidates), its" if count > 1 else "The"
            yield f"{among} postprocessing and overlap were chosen on validation cases, whose scores they may flatter."

    def validation(self, scores: Evaluation | None, test: Evaluation | None) -> Iterator[str]:
        if scores:
            count, folds = len(self._validity.splits), len({*scored_cases(self._validity, self._chosen).values()})
            design = f"all folds of a {count}-fold cross-validation"
            if count == 1:
                design = "one split into training and validation cases"
            elif folds < count:
                design = f"{counted(folds, 'fold')} of a {count}-fold cross-validation"
            yield (
                f"We validated on {design}, with {self._cases(scores.labels)}. Each case was predicted by a model "
                "that had not been trained on it."
            )
            if len({*self._validity.fingerprint.patient_of.values()}) < len(self._validity.fingerprint.cases):
                yield "No patient had cases on both sides of a fold."
            if any(run.has_unknown_start for runs in self._chosen.members for run in runs):
                yield "Whether the model that it was fine-tuned from had seen these cases is not recorded."
        else:
            yield "The model has no validation scores."
        if test:
            yield f"It was tested on {counted(len(test.labels), 'further case')}, by which autoseg chose nothing."
        if measured := scores or test:
            metrics = "the Dice coefficient"
            if (tolerance := measured.tolerance_mm) is not None:
                metrics += (
                    ", the 95th-percentile Hausdorff distance and the normalised surface Dice "
                    f"{self._cite('nsd')} at {tolerance:g} {self._unit}"
                )
            yield (
                f"We report {metrics}, on the original grids, as means over cases and then over labels, with 95% "
                "bootstrap intervals over patients. A label that was absent from both masks of a case was left out."
            )


def _normalisation(channel: Channel) -> str:
    if channel.normalisation == "ct" and (window := channel.ct):
        return (
            f"clipped to between {window.low:.4g} and {window.high:.4g}, and standardised with a mean of "
            f"{window.mean:.4g} and a deviation of {window.std:.4g}"
        )
    return _NORMALISATIONS[channel.normalisation]


def _augmentations(augmentation: Augmentation) -> Iterator[str]:
    chances = {
        f"rotation (up to {augmentation.rotation_degrees:g} degrees)": augmentation.rotation,
        "scaling ({:g} to {:g})".format(*augmentation.scaling_range): augmentation.scaling,
        "elastic deformation": augmentation.elastic,
        "mirroring": len(augmentation.mirror_axes),
        "pasting lesions into their organ": augmentation.pasting,
        "noise": augmentation.noise,
        "blur": augmentation.blur,
        "simulated low resolution": augmentation.low_resolution,
        "bias fields": augmentation.shading,
        "brightness": augmentation.brightness,
        "contrast": augmentation.contrast,
        "tone curves": augmentation.tone,
        "gamma": augmentation.gamma or augmentation.inverted_gamma,
    }
    return (name for name, chance in chances.items() if chance)
