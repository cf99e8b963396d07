"""A network from its plan."""

from torch import nn

from autoseg.networks.backbone import backbone
from autoseg.networks.compartments import Compartments
from autoseg.networks.saliency import SaliencyNetwork
from autoseg.plans.handover import VIEWS
from autoseg.plans.model import TrainingSpec


def build_network(model: TrainingSpec) -> nn.Module:
    if saliency := model.configuration.saliency:
        return SaliencyNetwork(model.configuration.network, model.inputs, shared=saliency.shared)
    build = Compartments if model.configuration.is_split else backbone
    return build(model.configuration.network, model.inputs, model.labels.outputs)


def exported_parts(model: TrainingSpec) -> dict[str, int]:
    """Returns the name and input channels of each submodule that is exported apart. The whole network is named ""."""
    if model.configuration.saliency:  # whose fine networks also take the probabilities
        return {f"{part}.{v}": model.inputs + extra for part, extra in (("coarse", 0), ("fine", 1)) for v in VIEWS}
    return {"": model.inputs}
