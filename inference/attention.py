"""Where an attention U-Net looks."""

import numpy as np
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from torch.nn import functional

from autoseg.core.volume import Volume, grow_box
from autoseg.images.correction import correct
from autoseg.images.preprocessing import preprocess
from autoseg.networks.attention import AttentionUNet
from autoseg.storage.model import load_network
from autoseg.storage.workspace import Run


def attention_planes(run: Run, scan: Volume, labels: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]] | None:
    """Returns the slice with the most labels of one tile around them, and each attention map in that slice."""
    model = run.model()
    if not isinstance(network := load_network(model, run), AttentionUNet) or model.configuration.handover:
        return None
    image, frame = preprocess(correct(scan, model.preparation), model.preparation, model.configuration)
    inside, tile = frame.labels_in((labels > 0).view(np.uint8))[0], model.configuration.tile
    level = int(inside.sum(axis=(1, 2)).argmax())
    centre = np.argwhere(inside[level]).mean(axis=0) if inside.any() else np.array(inside.shape[1:]) / 2
    box = grow_box(tuple(slice(int(place), int(place) + 1) for place in (level, *centre)), tile, inside.shape)
    padded, (_, rows, *in_plane) = pad_nd_image(image[(slice(None), *box)], tile, return_slicer=True)
    patch, plane = model.configuration.patch_size, (rows.start + level - box[0].start, *in_plane)
    maps = network.attention_maps(padded.reshape(1, -1, *patch))
    mode = "trilinear" if len(patch) == 3 else "bilinear"
    resized = {name: functional.interpolate(weights, patch, mode=mode).view(tile) for name, weights in maps.items()}
    return padded[0][plane].numpy(), {name: weights[plane].numpy() for name, weights in resized.items()}
