"""How each kind of handover is trained."""

from autoseg.plans.configuration import Configuration
from autoseg.trainers.handovers.base import HandoverTraining
from autoseg.trainers.handovers.labels import CoarseLabelsTraining
from autoseg.trainers.handovers.refinement import RefinementTraining
from autoseg.trainers.handovers.region import CandidateRegionTraining
from autoseg.trainers.handovers.saliency import SaliencyTraining

_BY_KIND = {
    "labels": CoarseLabelsTraining,
    "refinement": RefinementTraining,
    "region": CandidateRegionTraining,
    "saliency": SaliencyTraining,
}


def training_for(configuration: Configuration) -> HandoverTraining:
    return (_BY_KIND[configuration.handover.kind] if configuration.handover else HandoverTraining)(configuration)
