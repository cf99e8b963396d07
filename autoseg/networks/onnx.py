"""A trained network as ONNX, and the recipe that another program needs around it."""

import contextlib
import io
import logging
import warnings
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from autoseg.core.errors import AutosegError
from autoseg.plans.model import ModelSpec

_STEPS = (
    "Turn the scan to (channel, z, y, x), growing towards superior, anterior and right. A picture is one slice.",
    "preparation's slab_correction, bias_correction and mask are as in autoseg's docs/networks.md.",
    "If preparation.crop_to_nonzero, crop to the box where any channel is not 0. Reorder the axes by its axis_order.",
    "Normalise each channel. ct: clip to low and high, less mean, over std. zscore: less its own mean, over its own "
    "deviation. masked_zscore: the same within the non-zero mask with its holes filled, and 0 outside. "
    "rescale: to 0..1. rgb: over 255.",
    "Resample each axis to round(size * its spacing / spacing) voxels between the same outer edges, by "
    "interpolation.image. area: the mean over each new voxel, or linear where that is smaller. In 2D, slices stay.",
    "With compartments, add a last channel: -1 below that share of the scan's height, and 1 above. For auto, see "
    "docs/networks.md.",
    "Pad with 0, evenly, to at least patch_size. Run tiles of patch_size that are spread evenly and overlap by "
    "window.overlap. Average their logits under a Gaussian of an eighth of the patch, over the mirrorings of "
    "window.mirror_axes, and over the folds' networks.",
    "If resample_probabilities, apply softmax (for regions: sigmoid) first. Resample back by interpolation.scores.",
    "The mask holds mask_values[the largest output]. For regions, it holds mask_values[n + 1] for the last output n "
    "that is above a probability of a half. Undo the reordering, the cropping and the turning.",
)
_SALIENCY_STEPS = (  # in place of the tiles
    "coarse.N and fine.N take slices across axis N. Each channel comes three times: the slice before, the slice, and "
    "the one after, with the outermost repeated. Run a slice as tiles of patch_size under a Gaussian, padded with 0.",
    "Average the three coarse networks' softmax of output 1. Then take the box around all above handover.threshold, "
    "plus handover.margin, and average the fine networks there, with those probabilities as a last channel. Mix in "
    "the coarse probabilities with the weight handover.anchor. Outside the box they are 0.",
    "Repeat that until two rounds agree to a Dice of handover.agreement, or for handover.rounds. autoseg runs a "
    "slice or box whole where it is near patch_size, so its masks differ a little.",
    "Resample back by interpolation.scores. The mask holds mask_values[1] above handover.threshold. Undo the "
    "reordering, the cropping and the turning.",
)


class _Finest(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Tensor:
        return self.network(image)[0]


def check_installed() -> None:
    if not find_spec("onnxscript"):
        raise AutosegError("--onnx needs more packages. In autoseg's folder, run: pip install '.[onnx]'")


def to_onnx(network: nn.Module, inputs: int, patch: tuple[int, ...]) -> bytes:
    """Returns a graph from `image`, (batch, `inputs`, *patch), to `logits`."""
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        program = torch.onnx.export(
            _Finest(network).eval(),
            (torch.zeros(2, inputs, *patch),),
            input_names=["image"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model_proto.SerializeToString()


def recipe_for(model: ModelSpec, networks: list[str]) -> dict[str, Any]:
    configuration = model.configuration
    return {
        "format_version": 1,
        "networks": networks,
        "steps": (*_STEPS[:5], *_SALIENCY_STEPS) if configuration.saliency else _STEPS,
        "preparation": model.preparation,
        "spacing": configuration.spacing,
        "interpolation": configuration.methods,
        "patch_size": configuration.patch_size,
        "window": configuration.window,
        "compartments": configuration.compartments,
        "previous_stage": configuration.previous_stage,
        "handover": configuration.handover,
        "resample_probabilities": configuration.soft_labels,
        "labels": model.learnt,
        "mask_values": model.learnt.mask_values.tolist(),
    }
