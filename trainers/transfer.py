"""Another model's weights as a network's start, also with other channels or labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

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
    """Into a freshly initialised network of the same shape. Returns what it did, in words."""
    if not isinstance(network, Backbone):  # each compartment starts alike
        return [transfer(pretrained, model, part) for part in network.children()][-1]
    rows = _shared_outputs(pretrained.model.learnt, model.learnt)
    old, new = pretrained.model.preparation.channel_names, model.preparation.channel_names
    firsts = network.first_kernels()
    for name, own in network.state_dict().items():
        given = pretrained.weights[name]
        if _HEAD.search(name):
            own[list(rows)] = given[list(rows.values())].to(own)
        elif name in firsts:
            own.zero_()[:, : len(new)] = _mixed(given[:, : len(old)], old, new).to(own)
        else:
            own.copy_(given)
    kept = len(rows) - (0 in rows and not model.learnt.has_regions)
    return f"{kept} of {len(model.learnt.targets)} labels keep their outputs, and the others start anew"


def _mixed(kernels: Tensor, old: Sequence[str], new: Sequence[str]) -> Tensor:
    """Channels go by name, or else by place. Where neither will do, each new one gets its share of them all."""
    before, after = list(map(channel_key, old)), list(map(channel_key, new))
    if len(set(before)) == len(before) and len(set(after)) == len(after) and set(before) & set(after):
        mixing = torch.tensor([[float(first == second) for second in after] for first in before])
    else:
        mixing = torch.eye(len(old)) if len(old) == len(new) else torch.full((len(old), len(new)), 1 / len(new))
    return (kernels.movedim(1, -1) @ mixing).movedim(-1, 1)


def _shared_outputs(old: Labels, new: Labels) -> dict[int, int]:
    """The donor's output for each output of the same name. A label without a name says nothing of what it is."""
    if old.has_regions != new.has_regions:
        return {}
    rows = {}
    for (name, values), value in zip(old.targets.items(), values_of(list(old.targets), new), strict=True):
        if (name != default_name(values[0]) or old == new) and value in new.mask_values[1:].tolist():
            rows[_output(new, value)] = _output(old, old.only(name).values[0])
    return rows | {0: 0} if rows and not new.has_regions else rows


def _output(labels: Labels, value: int | None) -> int:
    return labels.mask_values.tolist().index(value) - labels.has_regions
