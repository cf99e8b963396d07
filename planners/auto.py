"""The planner for a time budget: first what a step may cost, then the most that such a step can see."""

import itertools
from dataclasses import dataclass
from math import log, prod

import numpy as np

from autoseg.core.units import GB, format_shape
from autoseg.datasets.channels import channel_key
from autoseg.planners.choice import Choice, Role
from autoseg.planners.fine_tuning import around, spacing_of
from autoseg.planners.forecast import START_SECONDS, Forecaster
from autoseg.planners.geometry import Geometry
from autoseg.planners.presets import FULL_STEPS
from autoseg.planners.recipes import Symmetry, short_recipe
from autoseg.planners.topology import Topology, topology_for
from autoseg.plans.budget import Device
from autoseg.plans.configuration import Configuration, Window
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.network import NetworkName
from autoseg.plans.plan import Init, Length

# Each width, with the work of a step (in GFLOP) from which it pays more than a larger patch does.
_WIDTHS = (
    (0, (8, 24, 48, 96)),
    (18, (16, 32, 64, 128)),
    (200, (24, 48, 96, 192, 256)),
    (800, (32, 64, 128, 256, 320)),
)
_LEAST_LAYERS = {"cpu": 50, "mps": 50, "cuda": 15}  # a step's least time, in the fixed costs of a layer
_BATCH = {2: 4, 3: 2}
_PATCH_VOXELS = {2: (32**2, 512**2), 3: (16**3, 160**3)}
_LEAST_COVER = 0.08  # the share of the median scan that still tells a patch where it is
_THICKNESSES_IN_VIEW = 16  # of the thickest label: a patch this wide is enough, however large the scan
_VALIDATION_SHARE = 0.1
_PASSES_TO_MIRROR = 100  # over the dataset; a shorter run is not limited by its data, and mirroring slows it
_KNOTS_APART = {2: 18, 3: 12}  # voxels
_PASTING = 0.8
_STEPS_TO_DEFORM, _MOST_ELASTIC, _FEW_PATIENTS = 800, 0.7, 15


def steps_for(gflop: float) -> float:
    """Returns how many steps so much work is best cut into. Twice the work buys more steps and larger ones alike."""
    return min(FULL_STEPS, 1000 * (gflop / 12_000) ** 0.45)


@dataclass(frozen=True)
class TimePlanner:
    fingerprint: Fingerprint
    geometry: Geometry
    symmetry: Symmetry
    forecaster: Forecaster
    device: Device
    memory_gb: float
    network: NetworkName
    seconds: float
    role: Role
    init: Init | None = None

    def choose(self, ndim: int) -> Choice:
        training = max(self.seconds * (1 - _VALIDATION_SHARE / 2) - START_SECONDS - self.forecaster.file_seconds, 1)
        step_seconds = training / steps_for(training * self.device.gflops)
        # A step cannot be quicker than its layers' fixed cost, so smaller steps than this would only waste the device.
        step_seconds = max(step_seconds, _LEAST_LAYERS[self.device.kind] * self.device.layer_seconds)
        # Reduced precision works on 16 channels or more at a time, so fewer save nothing.
        widths = _WIDTHS if self.device.precision == "fp32" else _WIDTHS[1:]
        level = max(0, sum(least <= step_seconds * self.device.gflops / self.role.networks for least, _ in widths) - 1)

        def fits(configuration: Configuration) -> bool:
            configuration = self.role.finish(configuration)
            allowed = max(step_seconds, self.forecaster.launch_seconds(configuration))
            if self.forecaster.step_seconds(configuration) > allowed:
                return False
            return self.forecaster.training_bytes(configuration) <= 0.8 * self.memory_gb * GB

        least, most = _PATCH_VOXELS[ndim]
        batch = self.role.batch or _BATCH[ndim]
        sizes = np.geomspace(most, least, 60)
        # Far beyond what one convolution of that width has time for, no patch is worth laying out.
        bound = step_seconds * self.device.gflops * 1e9 / (batch * 3 * 2 * 9 * widths[level][1][0] ** 2)
        bound = max(bound, least) if bound < prod(self.geometry.shape[-ndim:]) else most
        for voxels in sizes[sizes <= 1.001 * bound]:
            chosen = self._configuration(self._spacing(ndim, voxels), voxels, widths[level][1], batch)
            if fits(chosen):
                break
        spacing = np.array(chosen.spacing)
        # Where the whole scan fits with time to spare, the network widens, and then the batch grows.
        for _, features in widths[level + 1 :]:
            if fits(wider := self._configuration(spacing, voxels, features, batch)):
                chosen = wider
        while chosen.batch_size < 4 * batch and fits(larger := chosen.replace(batch_size=chosen.batch_size + batch)):
            chosen = larger
        chosen, hurried = self._fit_validation(self._with_mirroring(chosen), voxels)
        chosen = self._with_pasting(self._with_elastic(chosen))
        return Choice(self.role.finish(chosen), self._reasons(chosen, hurried))

    @property
    def _calibrated(self) -> bool:
        return any(channel.hounsfield or channel_key(channel.name) == "ct" for channel in self.fingerprint.channels)

    def _native(self, ndim: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the dataset's own spacing, and the median scan's extent in millimetres."""
        return self.geometry.spacing[-ndim:], (self.geometry.spacing * self.geometry.shape)[-ndim:]

    def _spacing(self, ndim: int, voxels: float) -> np.ndarray:
        """Returns a spacing, as isotropic as the scans allow, that weighs the thinnest label against the view."""
        native, extent = self._native(ndim)
        if self.role.native:
            return native
        sizes = native.min() * 1.02 ** np.arange(400)
        cover = voxels / self.role.searched / np.prod(extent / np.maximum(native, sizes[:, None]), axis=1)
        ample, least = (sizes[np.argmax(cover >= share)] for share in (self.role.ample_cover, _LEAST_COVER))
        thickest = max((label.thickness_mm for label in self.fingerprint.label_facts), default=np.inf)
        least = min(least, _THICKNESSES_IN_VIEW * thickest / voxels ** (1 / ndim))
        role = self.role
        thickness = role.label.thickness_mm if role.label else np.inf
        size = min(ample, max(thickness / role.voxels_across, min(least, thickness / role.least_across)))
        finest = role.finest_mm * min(1, role.ample_side / voxels ** (1 / ndim))
        return spacing_of(self.init, self._snapped(np.maximum(native, max(size, finest)), native), native)

    @staticmethod
    def _snapped(spacing: np.ndarray, native: np.ndarray) -> np.ndarray:
        """Rounds a spacing, to the scans' own if that is near: slight resampling would blur and save little."""
        return np.where(spacing < 1.2 * native, native, [float(f"{size:.2g}") for size in spacing])

    def _topology(self, spacing: np.ndarray, voxels: float) -> Topology:
        """Returns the topology of a patch that is a cube in millimetres, cut to the median scan."""
        shape = self._native(len(spacing))[1] / spacing
        edges = np.geomspace(spacing.min(), (shape * spacing).max(), 300)
        patches = np.clip(edges[:, None] / spacing, 1, np.maximum(shape, 1))
        patch = patches[np.abs(np.log(patches.prod(axis=1) / voxels)).argmin()]

        def misfit(topology: Topology) -> float:
            """The nearest size wins, or one nearly as near that pools once more, or that follows the scan's shape."""
            size = abs(log(prod(topology.patch) / patch.prod()))
            return size - 0.2 * len(topology.strides) + 0.05 * float(np.std(np.log(topology.patch / shape)))

        unit = np.maximum(topology_for(spacing, patch).total_stride, np.where(patch >= 24, 8, 1))
        sides = zip(np.maximum(np.floor(patch / unit), 1) * unit, np.ceil(patch / unit) * unit, strict=True)
        return min((topology_for(spacing, rounded) for rounded in itertools.product(*sides)), key=misfit)

    def _configuration(
        self, spacing: np.ndarray, voxels: float, features: tuple[int, ...], batch: int
    ) -> Configuration:
        topology = self._topology(spacing, voxels).cut_to(self.role.most_stages)
        blocks = (1, 1, 2) if self.network == "resenc" else (2,)
        network = topology.network(self.network, features, blocks, decoder=1).replace(norm=self.role.norm)
        configuration = Configuration(
            spacing=tuple(spacing.tolist()),
            patch_size=topology.patch,
            batch_size=batch,
            interpolation="area",
            network=network.replace(skips="added") if network.can_add_skips else network,
            recipe=short_recipe(topology, spacing.tolist(), calibrated=self._calibrated),
            window=Window(overlap=self.role.overlap, mirror_axes=()),
        )
        return around(self.init, configuration)

    def _passes(self, configuration: Configuration) -> float:
        forecast = self.forecaster.forecast(self.role.finish(configuration), Length(seconds=self.seconds))
        seen = forecast.steps * configuration.batch_size * prod(configuration.patch_size)
        return seen / (prod(forecast.median_shape) * len(self.fingerprint.cases))

    def _with_mirroring(self, configuration: Configuration) -> Configuration:
        """Adds mirroring to a long run, across the midline only: anatomy is near symmetric that way and no other."""
        if self.symmetry.sided or self.role.views > 1 or self._passes(configuration) < _PASSES_TO_MIRROR:
            return configuration
        axis = self.geometry.axis_order.index(2) - (3 - len(configuration.patch_size))
        axes = (axis,) if axis >= 0 else ()
        window = configuration.window.replace(mirror_axes=axes)
        return configuration.with_augmentation(mirror_axes=axes).replace(window=window)

    def _with_elastic(self, configuration: Configuration) -> Configuration:
        """Deforms more of the patches the fewer the patients, whose shapes a network would learn by heart."""
        steps = self.forecaster.forecast(self.role.finish(configuration), Length(seconds=self.seconds)).steps
        is_flat = configuration.network.ndim == 2 and self.role.views == 1
        if is_flat or self.fingerprint.tubular or steps < _STEPS_TO_DEFORM:
            return configuration
        share = round(_MOST_ELASTIC * min(1, _FEW_PATIENTS / len(self.fingerprint.patients)), 2)
        grid = _KNOTS_APART[configuration.network.ndim]
        return configuration.with_augmentation(elastic=share, elastic_sigma=2, elastic_grid=grid)

    def _with_pasting(self, configuration: Configuration) -> Configuration:
        if configuration.network.ndim == 2 or not self.fingerprint.hosts:
            return configuration
        return configuration.with_augmentation(pasting=_PASTING, hosts=self.fingerprint.hosts)

    def _fit_validation(self, configuration: Configuration, voxels: float) -> tuple[Configuration, bool]:
        """Takes fewer tiles and then a coarser spacing until validation fits, and tells whether it was coarsened."""

        def too_slow() -> bool:
            return self.forecaster.tile_seconds(self.role.finish(configuration)) > _VALIDATION_SHARE * self.seconds

        if too_slow():
            configuration = configuration.replace(window=Window(overlap=0.25, mirror_axes=()))
        native, extent = self._native(len(configuration.spacing))
        hurried = False
        while too_slow() and prod(extent / configuration.spacing) > prod(configuration.patch_size):
            hurried = True
            spacing = self._snapped(np.maximum(native, 1.25 * min(configuration.spacing)), native)
            features = configuration.network.features_per_stage
            configuration = self._configuration(spacing, voxels, features, configuration.batch_size).replace(
                window=configuration.window
            )
        return configuration, hurried

    def _reasons(self, configuration: Configuration, hurried: bool) -> dict[str, str]:
        forecast = self.forecaster.forecast(self.role.finish(configuration), Length(seconds=self.seconds))
        native, _ = self._native(len(configuration.spacing))
        cover = prod(np.minimum(np.divide(configuration.patch_size, forecast.median_shape[-len(native) :]), 1))
        if np.allclose(configuration.spacing, native):
            cause = "the labels are so thin" if self.role.native else "the time allows it"
            spacing = f"{self.geometry.reason}: {cause}"
        else:
            cause = "validation fits in the time" if hurried else "a quick patch sees enough of the scan"
            spacing = f"coarser than the scans' {format_shape(native)}, so that {cause}"
        called = self.fingerprint.labels.called
        if thinnest := self.role.label:
            across = thinnest.thickness_mm / min(configuration.spacing)
            spacing += f"; the label '{called(thinnest.value)}' is {across:.1f} voxels across"
        if configuration.recipe.augmentation.mirror_axes:
            mirroring = "no label has a side, and the run is long enough to need more data"
        else:
            mirroring = self.symmetry.reason if self.symmetry.sided else "a short run learns faster without"
        norm = "; with batch norm, as most patches hold nothing" if self.role.norm == "batch" else ""
        hosts, seen = configuration.recipe.augmentation.hosts, f"{cover:.0%}" if cover >= 0.01 else "under 1%"
        pasted = "".join(f"; '{called(lesion)}' is pasted into '{called(host)}'" for lesion, host in hosts.items())
        return {
            "spacing": spacing,
            "patch": f"the largest that leaves time for {forecast.steps:,} steps; it sees {seen} of a median scan",
            "batch": "many small steps beat few large ones"
            if configuration.batch_size == _BATCH[len(native)]
            else "what a step has time for beside the patch",
            "network": f"as wide as pays at {forecast.step_seconds:.2g} s a step{norm}",
            "recipe": f"Muon, which learns far faster than SGD over a short schedule{pasted}",
            "mirroring": mirroring,
        }
