"""Training a stage that refines a coarse one: near what that finds, rightly or wrongly."""

from collections.abc import Sequence
from dataclasses import replace

from autoseg.inference.handovers.refinement import coarse_probabilities, roi_of
from autoseg.inference.stage import Stage
from autoseg.plans.handover import Refinement
from autoseg.plans.model import TrainingSpec
from autoseg.storage.workspace import Run
from autoseg.trainers.cache import locations_in
from autoseg.trainers.handovers.base import Pair, each_pair
from autoseg.trainers.handovers.roi import RoiTraining


class RefinementTraining(RoiTraining):
    def prepare(self, coarse: Stage, pairs: Sequence[Pair], model: TrainingSpec, run: Run) -> None:
        rule = self.configuration.handover
        assert isinstance(rule, Refinement)
        coarse = replace(coarse, fast=True)  # its rougher masks only add mistakes to learn from
        for pair, image, fine in each_pair("Running the coarse stage", [p for p in pairs if not p.fine.is_whole]):
            roi = roi_of(coarse, coarse_probabilities(coarse, image), rule, fine.image.shape[1:])
            roi |= (fine.labels[0] > 0) & (fine.labels[0] <= len(model.labels.values))
            pair.fine.save_previous(roi.view("u1"), locations_in(fine.labels, model.labels, roi))
