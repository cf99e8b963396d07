"""Where an attention U-Net looks."""

import numpy as np
import torch
from torch.nn import functional

from autoseg.core.volume import Volume, grow_box
from autoseg.images.correction import correct
from autoseg.images.preprocessing import preprocess
from autoseg.networks.attention import AttentionUNet
from autoseg.storage.model import load_network
from autoseg.storage.workspace import Run


def attention_planes(run: Run, scan: Volume, labels: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]] | None:
    """On one tile around a scan's labels: its slice with the most of them, and each attention map there."""
    model = run.model()
    if not isinstance(network := load_network(model, run), AttentionUNet) or model.configuration.handover:
        return None
    image, frame = preprocess(correct(scan, model.preparation), model.preparation, model.configuration)
    inside, tile = frame.labels_in((labels > 0).view(np.uint8))[0], model.configuration.tile
    level = int(inside.sum(axis=(1, 2)).argmax())
    centre = np.argwhere(inside[level]).mean(axis=0) if inside.any() else np.array(inside.shape[1:]) / 2
    box = grow_box(tuple(slice(int(place), int(place) + 1) for place in (level, *centre)), tile, inside.shape)
    part = image[(slice(None), *box)]
    padded = torch.zeros(len(image), *tile)
    padded[(slice(None), *map(slice, part.shape[1:]))] = part
    patch, plane = model.configuration.patch_size, (level - box[0].start, *map(slice, part.shape[2:]))
    maps = network.attention_maps(padded.view(1, -1, *patch))
    mode = "trilinear" if len(patch) == 3 else "bilinear"
    planes = {
        name: functional.interpolate(own, patch, mode=mode).view(tile)[plane].numpy() for name, own in maps.items()
    }
    return padded[0][plane].numpy(), planes
