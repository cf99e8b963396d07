"""nnU-Net's rules: the largest patch that a GPU's memory holds (Isensee et al. 2021 and 2024)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from autoseg.networks.cost import cost_of
from autoseg.planners.choice import CASCADE, LOWRES, Choice
from autoseg.planners.geometry import Geometry
from autoseg.planners.handovers.labels import perturbed_as_nnunet, with_coarse_labels
from autoseg.planners.recipes import Symmetry, full_recipe
from autoseg.planners.topology import Topology, topology_for
from autoseg.plans.configuration import Configuration, Window
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.network import NetworkName

FULL_STEPS = 250_000
_REFERENCE_BATCH = {2: 12, 3: 2}
_FIRST_VOXELS = {2: 2048**2, 3: 256**3}
_LOWRES_COVER = 0.25


@dataclass(frozen=True)
class Allowance:
    """The feature-map values that a memory size holds, at the reference batch."""

    network: NetworkName
    memory_gb: float
    values_3d: float
    values_2d: float
    dataset_share: float  # the most of the dataset that one batch covers

    def scaled(self, memory_gb: float) -> "Allowance":
        ratio = memory_gb / self.memory_gb
        return replace(self, memory_gb=memory_gb, values_3d=self.values_3d * ratio, values_2d=self.values_2d * ratio)


PRESETS = {
    "nnunet": Allowance("unet", 8, 560e6, 85e6, 0.05),
    "resenc-m": Allowance("resenc", 8, 680e6, 135e6, 1),
    "resenc-l": Allowance("resenc", 24, 2100e6, 380e6, 1),
    "resenc-xl": Allowance("resenc", 40, 3600e6, 560e6, 1),
}


def allowance_for_card(memory_gb: float, network: NetworkName | None) -> Allowance:
    """Takes the residual presets, which score higher, from 12 GB up: `resenc-m` needs more than its nominal 8."""
    if network == "unet" or (network is None and memory_gb < 11.5):
        return PRESETS["nnunet"].scaled(memory_gb)
    return replace(PRESETS["resenc-l"].scaled(memory_gb), dataset_share=0.05, network=network or "resenc")


def plan_by_memory(
    fingerprint: Fingerprint, geometry: Geometry, allowance: Allowance, symmetry: Symmetry, *, always_cascade: bool
) -> dict[str, Choice]:
    """Returns nnU-Net's configurations. It has a cascade if that halves the voxels, which `always_cascade` forces."""

    def values_of(topology: Topology) -> int:
        network = topology.full_network(allowance.network)
        # nnU-Net counts an output for every entry under `labels` in dataset.json.
        outputs = len(fingerprint.labels.targets) + (1 if fingerprint.labels.ignore is None else 2)
        return cost_of(network, topology.patch, len(fingerprint.channels), outputs).values

    def limit(ndim: int) -> float:
        return (allowance.values_3d if ndim == 3 else allowance.values_2d) * _REFERENCE_BATCH[ndim]

    def fit(spacing: np.ndarray, shape: np.ndarray) -> Topology:
        ndim = len(spacing)
        least_batch = _REFERENCE_BATCH[ndim] if allowance.network == "resenc" else 2
        cube = np.round(1 / spacing * (_FIRST_VOXELS[ndim] / np.prod(1 / spacing)) ** (1 / ndim))
        topology = topology_for(spacing, np.clip(cube, 1, shape))
        while values_of(topology) * least_batch > limit(ndim):
            topology = _shrunk(topology, spacing, shape)
        return topology

    def choice(spacing: np.ndarray, topology: Topology, voxels: float, why: str, *, batch_dice: bool) -> Choice:
        fitting = round(limit(len(spacing)) / values_of(topology))
        covering = round(voxels * len(fingerprint.cases) * allowance.dataset_share / np.prod(topology.patch))
        recipe = full_recipe(topology, symmetry, batch_dice=batch_dice)
        configuration = Configuration(
            spacing=tuple(spacing.tolist()),
            patch_size=topology.patch,
            batch_size=max(2, min(fitting, covering)),
            interpolation="cubic",
            network=topology.full_network(allowance.network),
            recipe=recipe,
            window=Window(overlap=0.5, mirror_axes=recipe.augmentation.mirror_axes),
        )
        reasons = {
            "spacing": why,
            "patch": f"as much of the median scan as {allowance.memory_gb:.3g} GB of GPU memory hold",
            "batch": f"at most {allowance.dataset_share:.0%} of the dataset, and at least 2"
            if covering < fitting
            else "what the memory left by the patch holds, and at least 2",
            "network": "nnU-Net's shape: it pools until the feature maps are 4 to 7 voxels long"
            if configuration.network.has_decoder
            else "its paper's",
            "recipe": "nnU-Net's, the best published over long schedules",
            "mirroring": symmetry.reason,
        }
        return Choice(configuration, reasons)

    spacing, shape = geometry.spacing, geometry.shape
    voxels = float(np.prod(shape))
    choices = {"2d": choice(spacing[1:], fit(spacing[1:], shape[1:]), voxels, geometry.reason, batch_dice=True)}
    if geometry.is_flat:
        return choices

    fine = coarse = fit(spacing, shape)
    coarse_spacing, coarse_voxels = spacing, voxels
    cascade = None
    while True:
        if cascade is None and np.prod(coarse.patch) / coarse_voxels >= _LOWRES_COVER:
            cascade = voxels / coarse_voxels >= 2
        if cascade is not None and not (always_cascade and voxels / coarse_voxels < 2):
            break
        much_finer = coarse_spacing.max() / coarse_spacing > 2
        coarse_spacing = coarse_spacing * np.where(much_finer | ~much_finer.any(), 1.03, 1)
        coarse_shape = spacing / coarse_spacing * shape
        coarse_voxels = float(np.prod(coarse_shape))
        coarse = fit(coarse_spacing, np.maximum(coarse_shape.round(), 1))
    choices["3d_fullres"] = full = choice(spacing, fine, voxels, geometry.reason, batch_dice=cascade)
    if cascade or always_cascade:
        why = "raised until the patch covers a quarter of the median scan, and the voxels are halved"
        lowres = choice(coarse_spacing, coarse, coarse_voxels, why, batch_dice=False)
        choices[LOWRES] = Choice(lowres.configuration.replace(time_share=0.5), lowres.reasons)
        choices[CASCADE] = Choice(with_coarse_labels(full.configuration, lowres.configuration), full.reasons)
    return choices


def _shrunk(topology: Topology, spacing: np.ndarray, shape: Sequence[float] | np.ndarray) -> Topology:
    """Returns the topology one step smaller along the axis that covers the most of the median shape."""
    patch = np.array(topology.patch)
    # An axis of one voxel has nothing to give. Among equals, the last axis gives way.
    axis = np.argsort(np.where(patch > 1, patch / shape, 0), kind="stable")[-1]
    along = np.arange(len(patch)) == axis
    # A smaller patch may pool less, and then it can shrink by a smaller step.
    step = topology_for(spacing, patch - along * topology.total_stride).total_stride
    return topology_for(spacing, patch - along * step)


def with_nnunet_conventions(choice: Choice) -> Choice:
    """A preset that is asked for by name also follows nnU-Net in the details of training."""
    configuration = perturbed_as_nnunet(choice.configuration)
    return Choice(configuration.replace(recipe=configuration.recipe.replace(conventions="nnunet")), choice.reasons)
