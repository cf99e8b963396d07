"""A loaded model, with all its settings: from a scan to its finished mask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from autoseg.core.volume import Volume
from autoseg.images.traits import scan_traits
from autoseg.inference.confidence import Confidence
from autoseg.inference.postprocessing import postprocess
from autoseg.inference.predictor import CasePredictor, Prediction, mask_of, probabilities_of
from autoseg.inference.screening import check_modality, doubts
from autoseg.inference.stage import OnProgress
from autoseg.plans.fingerprint import ScanTraits
from autoseg.plans.model import ModelSpec
from autoseg.plans.provenance import Envelope, History
from autoseg.plans.selection import ComponentFilter
from autoseg.storage.workspace import Workspace


@dataclass(frozen=True)
class Segmented:
    mask: np.ndarray
    confidence: float
    probabilities: np.ndarray | None
    entropies: Mapping[str, float] = field(default_factory=dict)  # by label or region


@dataclass(frozen=True)
class Pipeline:
    """The predictors are averaged. `maker` is a digest of all but the scan that decides a mask."""

    predictors: Sequence[CasePredictor]
    postprocessing: Sequence[ComponentFilter]
    maker: str
    space: Workspace | None = None
    envelope: Envelope | None = None  # what its training cases were like, if it has a record
    history: History = field(default_factory=History)  # of all its folds

    @property
    def model(self) -> ModelSpec:
        return self.predictors[0].stage.model

    def screen(self, scan: Volume, *, refuse: bool) -> ScanTraits:
        """Returns a scan's traits. With `refuse`, another modality than the model's is an error."""
        traits = scan_traits(scan)
        if refuse:
            check_modality(scan, traits, self.model.preparation, self.envelope)
        return traits

    def warning(self, traits: ScanTraits, amounts: Mapping[str, float]) -> str:
        """Returns how a scan and its mask's amounts, in ml or pixels, lie far outside the model's training, if so."""
        if not self.envelope:
            return ""
        picture = self.model.preparation.pictures
        pairs = zip(self.model.learnt.targets, amounts.values(), strict=True)
        volumes = {name: amount if picture else 1000 * amount for name, amount in pairs}
        return "; ".join(doubts(self.envelope, traits, volumes, picture=picture))

    def start(self, scan: Volume, on_progress: OnProgress = None) -> list[Prediction]:
        """Begins a prediction. From here the scan's voxels are not needed."""
        # They advance together, so the first tells the progress of all.
        return [predict(scan, None if n else on_progress) for n, predict in enumerate(self.predictors)]

    def finish(self, predictions: Sequence[Prediction], spacing: Sequence[float], *, probabilities: bool) -> Segmented:
        predictions = [prediction.held() for prediction in predictions] if probabilities else predictions
        meters, labels = [Confidence() for _ in predictions], self.model.learnt
        watched = [
            replace(p, logits=m.watch(p.logits, regions=labels.has_regions))
            for p, m in zip(predictions, meters, strict=True)
        ]
        mask = postprocess(mask_of(watched), spacing, self.postprocessing)
        confidence = fmean(meter.value for meter in meters)
        names = labels.targets if labels.has_regions else map(labels.name_of, labels.values)
        entropies = {name: fmean(meter.entropy(index) for meter in meters) for index, name in enumerate(names)}
        return Segmented(mask, confidence, probabilities_of(predictions) if probabilities else None, entropies)
