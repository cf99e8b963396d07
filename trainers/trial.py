"""One real step on made-up patches, to see what memory a configuration takes on a GPU."""

import gc

import torch

from autoseg.plans.model import TrainingSpec
from autoseg.runtime.devices import Runtime, is_out_of_memory
from autoseg.trainers.loss import Batch
from autoseg.trainers.trainer import Trainer

_HEADROOM = 0.95  # augmentation and fragmentation need the rest


def take_step(model: TrainingSpec, runtime: Runtime, samples: int) -> None:
    def patches(channels: int) -> torch.Tensor:
        return torch.ones(samples, channels, *model.configuration.patch_size, device=runtime.kind)

    model = model.replace(configuration=model.configuration.replace(batch_size=samples))
    images = patches(model.inputs)
    if model.configuration.is_split:
        images[:, -1, 0] = -1  # so that both compartments run
    Trainer(model, runtime, None).step(Batch(images, patches(model.learnt.outputs), None), 0)


def peak_bytes(model: TrainingSpec, runtime: Runtime, samples: int) -> int | None:
    """Returns the peak memory of a step, or None if that many patches do not fit the card."""
    torch.cuda.set_per_process_memory_fraction(_HEADROOM)
    try:
        for _ in range(2):  # in the first, cuDNN tries its algorithms in all the memory that it can get
            torch.cuda.reset_peak_memory_stats()
            take_step(model, runtime, samples)
        peak = torch.cuda.max_memory_allocated()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        peak = None
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.0)
    return peak
