"""nnU-Net's dataset_fingerprint.json, as a fingerprint of ours without the facts about labels."""

from pathlib import Path

from pydantic import BaseModel, Field

from autoseg.core.errors import AutosegError
from autoseg.core.files import read_json
from autoseg.datasets.description import read_description
from autoseg.plans.fingerprint import CaseFacts, ChannelFacts, Fingerprint, Shape, Spacing


class _Intensities(BaseModel, allow_inf_nan=False):
    mean: float
    std: float
    median: float
    percentile_00_5: float
    percentile_99_5: float


class _Stored(BaseModel, allow_inf_nan=False):
    spacings: list[Spacing] = Field(min_length=1)
    shapes_after_crop: list[Shape]
    foreground_intensity_properties_per_channel: dict[int, _Intensities]
    median_relative_size_after_cropping: float


def read_nnunet_fingerprint(folder: Path) -> Fingerprint:
    path, description_path = folder / "dataset_fingerprint.json", folder / "dataset.json"
    stored = read_json(path, _Stored)
    description, labels = read_description(description_path)
    if labels is None or not description.channels:
        raise AutosegError(f"{description_path} must give channel_names and labels.")
    intensities = [facts for _, facts in sorted(stored.foreground_intensity_properties_per_channel.items())]
    if len(intensities) != len(description.channels):
        raise AutosegError(f"{path} and {description_path} differ in their channels. Use those of one dataset.")
    if len(stored.spacings) != len(stored.shapes_after_crop):
        raise AutosegError(f"{path} must give as many spacings as shapes_after_crop.")
    return Fingerprint(
        cases=tuple(
            CaseFacts(name=str(n), patient=n, spacing=spacing, shape=shape, shape_after_crop=shape, labels=())
            for n, (spacing, shape) in enumerate(zip(stored.spacings, stored.shapes_after_crop, strict=True))
        ),
        channels=tuple(
            ChannelFacts(name=name, source="from dataset.json", always_negative=False, **dict(facts))
            for name, facts in zip(description.channels, intensities, strict=True)
        ),
        labels=labels,
        label_facts=(),
        pictures=False,
        median_share_after_crop=stored.median_relative_size_after_cropping,
        foreground_outside_crop=False,
    )
