"""Another model's weights as a network's start, also with other channels or labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from autoseg.core.files import digest
from autoseg.datasets.channels import channel_key
from autoseg.datasets.names import values_of
from autoseg.networks.backbone import Backbone
from autoseg.plans.labels import Labels, default_name
from autoseg.plans.model import ModelSpec

_HEAD = re.compile(r"(^|\.)seg_layers\.")


@dataclass(frozen=True)
class PretrainedWeights:
    model: ModelSpec
    weights: dict[str, Tensor]
    digest: str


@torch.no_grad()
def transfer(pretrained: PretrainedWeights, model: ModelSpec, network: nn.Module) -> str:
    """Copies the weights into a new network of the same shape, and returns what it did, in words."""
    if model.configuration == pretrained.model.configuration and _has_same_ends(pretrained.model, model):
        network.load_state_dict(pretrained.weights)
        return f"{len(model.learnt.targets)} of {len(model.learnt.targets)} labels keep their outputs"
    if not isinstance(network, Backbone):  # each compartment starts alike
        return [transfer(pretrained, model, part) for part in network.children()][-1]
    rows = _shared_outputs(pretrained.model.learnt, model.learnt)
    old, new = pretrained.model.preparation.channel_names, model.preparation.channel_names
    firsts = network.first_kernels()
    for name, parameter in network.state_dict().items():
        given = pretrained.weights[name]
        if _HEAD.search(name):
            parameter[list(rows)] = given[list(rows.values())].to(parameter)
        elif name in firsts:
            parameter.zero_()[:, : len(new)] = _mixed(given[:, : len(old)], old, new).to(parameter)
        else:
            parameter.copy_(given)
    kept = len(rows) if model.learnt.has_regions else len(rows.keys() - {0})
    return f"{kept} of {len(model.learnt.targets)} labels keep their outputs, and the others start anew"


def _has_same_ends(old: ModelSpec, new: ModelSpec) -> bool:
    """Whether both take the same channels and give the same labels, in the same order."""
    return digest(old.learnt, old.preparation.channel_names) == digest(new.learnt, new.preparation.channel_names)


def _mixed(kernels: Tensor, old: Sequence[str], new: Sequence[str]) -> Tensor:
    """Returns the first kernels for the new channels: matched by name, else by place, else all averaged."""
    before, after = list(map(channel_key, old)), list(map(channel_key, new))
    if len(set(before)) == len(before) and len(set(after)) == len(after) and set(before) & set(after):
        mixing = torch.tensor([[float(first == second) for second in after] for first in before])
    else:
        mixing = torch.eye(len(old)) if len(old) == len(new) else torch.full((len(old), len(new)), 1 / len(new))
    return (kernels.movedim(1, -1) @ mixing).movedim(-1, 1)


def _shared_outputs(old: Labels, new: Labels) -> dict[int, int]:
    """Returns the pretrained output for each output of the same name. Unnamed labels match nothing."""
    if old.has_regions != new.has_regions:
        return {}
    rows = {}
    for (name, values), value in zip(old.targets.items(), values_of(list(old.targets), new), strict=True):
        if (name != default_name(values[0]) or old == new) and value in new.mask_values[1:].tolist():
            rows[_output(new, value)] = _output(old, old.only(name).values[0])
    return rows | {0: 0} if rows and not new.has_regions else rows


def _output(labels: Labels, value: int | None) -> int:
    return labels.mask_values.tolist().index(value) - (1 if labels.has_regions else 0)


@torch.no_grad()
def copy_shared_levels(source: nn.Module, network: nn.Module) -> None:
    """Copies each weight that has the same place and shape in both. One network may have more levels than the other."""
    weights = _by_level(source)
    for name, parameter in _by_level(network).items():
        if name in weights and weights[name].shape == parameter.shape:
            parameter.copy_(weights[name])


def _by_level(network: nn.Module) -> dict[str, Tensor]:
    """Returns the weights by name, with a decoder's levels counted from the finest, as the encoder's are."""

    def from_finest(match: re.Match[str]) -> str:
        return f"{match[1]}.{len(list(network.get_submodule(match[1]).children())) - int(match[2])}"

    return {re.sub(r"^(decoder\.\w+)\.(\d+)", from_finest, name): w for name, w in network.state_dict().items()}
