"""The time, memory and disk that a configuration will take on a device."""

from copy import copy
from math import prod

import numpy as np

from autoseg.core.errors import AutosegError
from autoseg.core.units import format_duration
from autoseg.networks.cost import Cost, cost_of
from autoseg.planners.handovers.costs import load_of, roi_margin_mm, rounds_effort
from autoseg.plans.budget import Device
from autoseg.plans.configuration import Configuration
from autoseg.plans.fingerprint import CaseFacts, Fingerprint
from autoseg.plans.plan import Forecast, Length
from autoseg.plans.preparation import Preparation, slice_first
from autoseg.plans.tiles import count_tiles

# Rough estimates for one server core. They decide the plan, and what is refused; a run keeps its time by the clock.
START_SECONDS = 5.0  # loading torch, and ending
_CASE_SECONDS = 0.01
_N4_SECONDS = 0.4
_VOXEL_SECONDS = 12e-9  # reading, normalising and resampling one voxel of one channel or of the labels
_PATCH_WORK = 2500  # augmentation and loss, per voxel and channel or output of a patch
_MUON_WORK = 1500  # per parameter
_GUIDE_PASSES = 3  # drawing a guide, in such readings of the fine grid
_WINOGRAD = 0.7  # of the time of the plain convolutions, which are what the probe measures
_STEP_LAYERS = 40  # on a GPU, augmentation, loss and optimiser launch about as many kernels as so many layers
_REPLAYED_LAYERS = 12  # and augmentation alone, where the rest of a step is a CUDA graph
_RUNTIME_BYTES = 2**29
_LEAST_STEPS = 20


class Forecaster:
    """Forecasts for one dataset on one device. `validated` is the share of the cases that a fold leaves out."""

    def __init__(self, fingerprint: Fingerprint, preparation: Preparation, device: Device, validated: float) -> None:
        self._fingerprint, self._preparation, self._device = fingerprint, preparation, device
        self._validated, self._order, self._inputs = validated, preparation.axis_order, len(fingerprint.channels)
        self._previous: Configuration | None = None
        # A spread of sizes stands for a large dataset, so that trying a configuration stays quick.
        by_size = sorted(fingerprint.cases, key=lambda case: prod(case.shape_after_crop) * prod(case.spacing))
        self._sample = by_size[:: 1 + len(by_size) // 50]
        self._file_seconds = sum(self._reading_seconds(case) for case in fingerprint.cases)

    def after(self, previous: Configuration | None) -> "Forecaster":
        """Returns the forecaster for a stage that follows that one."""
        other = copy(self)
        other._previous = previous
        return other

    def _reading_seconds(self, case: CaseFacts) -> float:
        passes = self._inputs * (1 + len(self._preparation.corrections)) + 1
        fixed = _CASE_SECONDS + (_N4_SECONDS * self._inputs if self._preparation.bias_correction else 0)
        return fixed + _VOXEL_SECONDS * prod(case.shape) * passes

    def _cost(self, configuration: Configuration) -> Cost:
        return cost_of(configuration.network, configuration.patch_size, *self._channels(configuration))

    def _channels(self, configuration: Configuration) -> tuple[int, int]:
        labels = self._fingerprint.labels
        return configuration.inputs(self._inputs, labels), configuration.learnt(labels).outputs

    def region_share(self, margin_mm: float) -> float:
        """Returns the share of the median scan that near to a label, if each label is a ball of its thickness."""
        scan = np.median([prod(case.shape_after_crop) * prod(case.spacing) for case in self._sample])
        facts = self._fingerprint.label_facts
        near = sum(label.volume_mm3 * (1 + margin_mm / (0.75 * label.thickness_mm)) ** 3 for label in facts)
        return min(float(near / scan), 1) if facts else 1

    def effort(self, configuration: Configuration) -> float:
        """Returns the work of predicting a scan with this stage, relative to one sweep over it."""
        if (margin_mm := roi_margin_mm(configuration, self._previous)) is not None:
            return self.region_share(margin_mm)
        shape = self.shape_of(self._sample[len(self._sample) // 2], configuration)
        return 1 + rounds_effort(configuration, self._fingerprint, shape)

    def shape_of(self, case: CaseFacts, configuration: Configuration) -> tuple[int, ...]:
        order = slice_first(case.shape, self._order) if len(configuration.spacing) == 2 else self._order
        shape = tuple(case.shape_after_crop[axis] for axis in order)
        return configuration.shape_for(shape, tuple(case.spacing[axis] for axis in order))

    @property
    def file_seconds(self) -> float:
        """What a fold spends on files, whatever the configuration."""
        return self._file_seconds * ((1 - self._validated) / self._device.file_workers + 2 * self._validated)

    def _winograd(self, configuration: Configuration) -> bool:
        """Returns whether a step has Winograd's convolutions, on a patch large enough to count on their gain."""
        large = configuration.network.ndim == 3 and prod(configuration.patch_size) >= 24**3
        return large and self._device.kind == "cpu" and self._device.precision == "fp32"

    def step_seconds(self, configuration: Configuration) -> float:
        cost = self._cost(configuration)
        around = _PATCH_WORK * prod(configuration.patch_size) * sum(self._channels(configuration))
        networks, _, patches = load_of(configuration, self._fingerprint)
        work = (
            configuration.batch_size
            * (3 * cost.work * (_WINOGRAD if self._winograd(configuration) else 1) + around)
            * patches
        )
        work += networks * _MUON_WORK * cost.parameters if configuration.recipe.optimiser == "muon" else 0
        computing, launching = work / (self._device.gflops * 1e9), self.launch_seconds(configuration)
        # A GPU computes while the host launches its next kernels.
        return computing + launching if self._device.kind == "cpu" else max(computing, launching)

    def launch_seconds(self, configuration: Configuration) -> float:
        """Returns what a step takes however small its patches are."""
        if self._device.kind == "cuda" and configuration.repeats_its_step:
            return _REPLAYED_LAYERS * self._device.layer_seconds
        layers = load_of(configuration, self._fingerprint)[0] * self._cost(configuration).layers
        return (layers + (0 if self._device.kind == "cpu" else _STEP_LAYERS)) * self._device.layer_seconds

    def _sweep_seconds(self, configuration: Configuration) -> float:
        """Returns the time of one sweep over every case."""
        tiles = np.mean([count_tiles(self.shape_of(case, configuration), configuration) for case in self._sample])
        return float(tiles * len(self._fingerprint.cases) * self._cost(configuration).work / self._device.gflops / 1e9)

    def tile_seconds(self, configuration: Configuration) -> float:
        """Returns the time that this stage's network takes in validation."""
        return self._validated * self.effort(configuration) * self._sweep_seconds(configuration)

    def training_bytes(self, configuration: Configuration) -> float:
        # Each feature map is kept before and after its norm, and the backward pass holds some gradients more.
        cost = self._cost(configuration)
        value_bytes = 12 if self._device.precision == "fp32" else 6.5
        if self._winograd(configuration):
            value_bytes += 6  # Winograd's convolutions keep their transformed inputs too
        # Targets, and the loss's copies of the logits.
        outputs = 24 * self._channels(configuration)[1] * prod(configuration.patch_size)
        running, held, _ = load_of(configuration, self._fingerprint)
        maps = running * configuration.batch_size * (value_bytes * cost.values + outputs)
        return _RUNTIME_BYTES + maps + 16 * held * cost.parameters

    def forecast(self, configuration: Configuration, length: Length) -> Forecast:
        shapes = [self.shape_of(case, configuration) for case in self._sample]
        voxels = len(self._fingerprint.cases) * float(np.mean([prod(shape) for shape in shapes]))
        files = self._file_seconds + _VOXEL_SECONDS * voxels * (self._inputs + 1)
        preprocessing = files * (1 - self._validated) / self._device.file_workers
        validation = 2 * files * self._validated + self.tile_seconds(configuration)
        if self._previous:  # it runs on every case
            coarse = self._sweep_seconds(self._previous) + _VOXEL_SECONDS * voxels * _GUIDE_PASSES
            preprocessing += coarse * (1 - self._validated)
            validation += coarse * self._validated
        step = self.step_seconds(configuration)
        rest = START_SECONDS + preprocessing + validation
        steps = length.steps or max(0, int(((length.seconds or 0) - rest) / step))
        memory = self.training_bytes(configuration)
        if self._device.kind == "cpu":
            largest = max(prod(case.shape) for case in self._fingerprint.cases)
            memory = max(memory, _RUNTIME_BYTES + 12 * largest * self._inputs * self._device.file_workers)
        label_maps = (3 if configuration.recipe.soft_labels else 1) + (1 if self._previous else 0)
        return Forecast(
            median_shape=tuple(np.median(shapes, axis=0).round().astype(int).tolist()),
            steps=steps,
            step_seconds=round(step, 4),
            preprocessing_seconds=round(preprocessing, 1),
            validation_seconds=round(validation, 1),
            total_seconds=round(rest + steps * step),
            memory_bytes=int(memory),
            cache_bytes=int(voxels * (4 * self._inputs + label_maps)),
        )


def least_seconds(forecast: Forecast, uncached: float = 1.0) -> int:
    """Returns the shortest budget with time for a few steps, with that share of the cases still to preprocess."""
    rest = START_SECONDS + uncached * forecast.preprocessing_seconds + forecast.validation_seconds
    return _rounded_up(rest + _LEAST_STEPS * forecast.step_seconds)


def _rounded_up(seconds: float) -> int:
    unit = 60 if seconds > 600 else 1
    return int(np.ceil(seconds / unit) * unit)


def divide(seconds: float, share: float, earlier: Forecast, later: Forecast) -> float:
    """Returns the earlier stage's part of a fold's time: its share, as far as that leaves both what they need."""
    least = least_seconds(earlier), least_seconds(later)
    if seconds < sum(least):
        raise too_short(seconds, sum(least))
    return round(min(max(share * seconds, least[0]), seconds - least[1]), 3)


class TooShortError(AutosegError):
    least: int


def too_short(seconds: float, least: float) -> TooShortError:
    least = _rounded_up(least)
    error = TooShortError(
        f"--time {format_duration(seconds)} cannot be met on this device: starting, preprocessing, "
        f"a few steps and validation take longer. The least that would do is --time {format_duration(least)}."
    )
    error.least = least
    return error
