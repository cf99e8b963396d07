"""How arrays are taken to a stage's grid and back."""

from collections.abc import Sequence
from typing import Literal

from pydantic import NonNegativeFloat

from autoseg.core.record import Record
from autoseg.core.volume import ANISOTROPY

Kernel = Literal["nearest", "linear", "cubic", "area"]


class Method(Record):
    """An axis that is over `anisotropy` times as coarse as another is resampled apart, by `thick_kernel`."""

    kernel: Kernel
    thick_kernel: Kernel = "nearest"
    anisotropy: NonNegativeFloat | None = ANISOTROPY

    def thick_axis(self, *spacings: Sequence[float]) -> int | None:
        """Returns the coarsest axis of the first spacing that is anisotropic, unless two axes are as coarse."""
        for spacing in spacings:
            if self.anisotropy is not None and max(spacing) / min(spacing) > self.anisotropy:
                return spacing.index(max(spacing)) if spacing.count(max(spacing)) == 1 else None
        return None


class Interpolation(Record):
    image: Method
    labels: Method
    scores: Method


_AREA, _LINEAR = Method(kernel="area", anisotropy=None), Method(kernel="linear")
NAMED = {
    "cubic": Interpolation(image=Method(kernel="cubic"), labels=_LINEAR, scores=_LINEAR),
    "area": Interpolation(image=_AREA, labels=_AREA, scores=_LINEAR.replace(anisotropy=None)),
}
