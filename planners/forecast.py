"""The time, memory and disk that a configuration will take on a device."""

from math import prod

import numpy as np

from autoseg.errors import AutosegError
from autoseg.networks.cost import Cost, cost_of
from autoseg.plans.budget import Device
from autoseg.plans.configuration import Configuration
from autoseg.plans.fingerprint import CaseFacts, Fingerprint
from autoseg.plans.plan import Forecast, Length
from autoseg.plans.preparation import slice_first
from autoseg.plans.tiles import count_tiles
from autoseg.units import format_duration

# Rough estimates for one server core. They decide the plan, and what is refused; a run keeps its time by the clock.
START_SECONDS = 5.0  # loading torch, and ending
_CASE_SECONDS = 0.01
_VOXEL_SECONDS = 12e-9  # reading, normalising and resampling one voxel of one channel or of the labels
_PATCH_WORK = 2500  # augmentation and loss, per voxel and channel or output of a patch
_MUON_WORK = 1500  # per parameter
_RUNTIME_BYTES = 2**29
_LEAST_STEPS = 20


class Forecaster:
    """For one dataset on one device. `validated` is the share of the cases that a fold leaves out."""

    def __init__(self, fingerprint: Fingerprint, axis_order: tuple[int, ...], device: Device, validated: float) -> None:
        self._fingerprint, self._order, self._device, self._validated = (fingerprint, axis_order, device, validated)
        self._inputs, self._outputs = len(fingerprint.channels), fingerprint.labels.outputs
        # A spread of sizes stands for a large dataset, so that trying a configuration stays quick.
        by_size = sorted(fingerprint.cases, key=lambda case: prod(case.shape_after_crop) * prod(case.spacing))
        self._sample = by_size[:: 1 + len(by_size) // 50]
        self._file_seconds = sum(self._reading_seconds(case) for case in fingerprint.cases)

    def _reading_seconds(self, case: CaseFacts) -> float:
        return _CASE_SECONDS + _VOXEL_SECONDS * prod(case.shape) * (self._inputs + 1)

    def _cost(self, configuration: Configuration) -> Cost:
        return cost_of(configuration.network, configuration.patch_size, self._inputs, self._outputs)

    def shape_of(self, case: CaseFacts, configuration: Configuration) -> tuple[int, ...]:
        order = slice_first(case.shape, self._order) if configuration.network.ndim == 2 else self._order
        shape = tuple(case.shape_after_crop[axis] for axis in order)
        return configuration.shape_for(shape, tuple(case.spacing[axis] for axis in order))

    @property
    def file_seconds(self) -> float:
        """What a fold spends on files, whatever the configuration."""
        return self._file_seconds * ((1 - self._validated) / self._device.file_workers + 2 * self._validated)

    def step_seconds(self, configuration: Configuration) -> float:
        cost = self._cost(configuration)
        around = _PATCH_WORK * prod(configuration.patch_size) * (self._inputs + self._outputs)
        work = configuration.batch_size * (3 * cost.work + around)
        work += _MUON_WORK * cost.parameters * (configuration.recipe.optimiser == "muon")
        return work / (self._device.gflops * 1e9) + cost.layers * self._device.layer_seconds

    def tile_seconds(self, configuration: Configuration) -> float:
        """The network's part of validation."""
        tiles = np.mean([count_tiles(self.shape_of(case, configuration), configuration) for case in self._sample])
        tiles *= self._validated * len(self._fingerprint.cases)
        return float(tiles * self._cost(configuration).work / (self._device.gflops * 1e9))

    def training_bytes(self, configuration: Configuration) -> float:
        # Each feature map is kept before and after its norm, and the backward pass holds some gradients more.
        cost = self._cost(configuration)
        value_bytes = 12 if self._device.precision == "fp32" else 6.5
        outputs = 24 * self._outputs * prod(configuration.patch_size)  # targets, and the loss's copies of the logits
        return _RUNTIME_BYTES + configuration.batch_size * (value_bytes * cost.values + outputs) + 16 * cost.parameters

    def forecast(self, configuration: Configuration, length: Length) -> Forecast:
        shapes = [self.shape_of(case, configuration) for case in self._sample]
        voxels = len(self._fingerprint.cases) * np.mean([prod(shape) for shape in shapes])
        files = self._file_seconds + _VOXEL_SECONDS * voxels * (self._inputs + 1)
        preprocessing = files * (1 - self._validated) / self._device.file_workers
        validation = 2 * files * self._validated + self.tile_seconds(configuration)
        step = self.step_seconds(configuration)
        rest = START_SECONDS + preprocessing + validation
        steps = length.steps or max(0, int(((length.seconds or 0) - rest) / step))
        memory = self.training_bytes(configuration)
        if self._device.kind == "cpu":
            largest = max(prod(case.shape) for case in self._fingerprint.cases)
            memory = max(memory, _RUNTIME_BYTES + 12 * largest * self._inputs * self._device.file_workers)
        return Forecast(
            median_shape=tuple(np.median(shapes, axis=0).round().astype(int).tolist()),
            steps=steps,
            step_seconds=round(step, 4),
            preprocessing_seconds=round(preprocessing, 1),
            validation_seconds=round(validation, 1),
            total_seconds=round(rest + steps * step),
            memory_bytes=int(memory),
            cache_bytes=int(voxels * (4 * self._inputs + 1 + 2 * configuration.recipe.soft_labels)),
        )


def least_seconds(forecast: Forecast, uncached: float = 1.0) -> int:
    """The shortest budget that leaves time for a few steps, with that share of the cases still to preprocess."""
    rest = START_SECONDS + uncached * forecast.preprocessing_seconds + forecast.validation_seconds
    seconds = rest + _LEAST_STEPS * forecast.step_seconds
    unit = 60 if seconds > 600 else 1
    return int(np.ceil(seconds / unit) * unit)


def too_short(seconds: float, least: float) -> AutosegError:
    return AutosegError(
        f"--time {format_duration(seconds)} cannot be met on this device: starting, preprocessing, "
        f"a few steps and validation take longer. The least that would do is --time {format_duration(least)}."
    )
