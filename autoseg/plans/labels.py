"""The user's label values, and how they map to a network's outputs."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from autoseg.core.errors import AutosegError, unknown
from autoseg.core.limits import COLOUR, MAX_LABELS
from autoseg.core.record import Record
from autoseg.core.volume import Box, bounding_box

Value = Annotated[int, Field(ge=0, lt=2 * COLOUR)]


class Labels(Record):
    """`targets` are what the network learns, by name: one value each, or several for a region.

    Inside, a label map holds indices: 0 for background, then `values` in order, then the ignore label.
    """

    targets: dict[str, tuple[Value, ...]]  # each label's or region's values
    # With regions: the value that each one paints, in order, later ones over earlier ones.
    regions_class_order: tuple[Value, ...] | None = None
    ignore: Value | None = None  # the value of voxels that no loss or score counts
    # Binary pictures come as 0/1 and as 0/255. This is whichever of 1 and 255 the label is not.
    alias: Value | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not 0 < len(self.values) <= MAX_LABELS:
            raise ValueError(f"there must be 1 to {MAX_LABELS} labels beside the background")
        if self.ignore == 0 or self.ignore in self.values:
            raise ValueError(f"the ignore label {self.ignore} must be a value of its own")
        if self.regions_class_order is not None:
            if len(self.regions_class_order) != len(self.targets):
                raise ValueError(f"regions_class_order needs a value for each of {len(self.targets)} regions")
        elif any(len(values) != 1 for values in self.targets.values()):
            raise ValueError("regions need a regions_class_order: the value that each one paints in a mask")
        elif len(self.values) != len(self.targets):
            raise ValueError("two labels have the same value")
        return self

    @classmethod
    def from_values(cls, values: Iterable[int]) -> Self:
        return cls(targets={default_name(value): (value,) for value in sorted(values) if value})

    @property
    def values(self) -> tuple[int, ...]:
        return tuple(sorted({value for values in self.targets.values() for value in values} - {0}))

    @property
    def has_regions(self) -> bool:
        return self.regions_class_order is not None

    @property
    def outputs(self) -> int:
        """A sigmoid per region, or a softmax over the background and the labels."""
        return len(self.targets) if self.has_regions else len(self.values) + 1

    @property
    def mask_values(self) -> np.ndarray:
        """What a mask holds for the background, and for each label or region."""
        values = (0, *(self.regions_class_order or self.values))
        return np.array(values, np.min_scalar_type(max(values)))

    @property
    def painted(self) -> dict[str, int]:
        """The value that each label or region has in a mask, by its name."""
        values = self.regions_class_order or [value for (value,) in self.targets.values()]
        return dict(zip(self.targets, values, strict=True))

    def unjudged(self, unknown: Collection[int]) -> tuple[set[int], set[str]]:
        """Returns the values and the regions that cannot be scored where those that paint `unknown` are not annotated.

        A liver that was drawn without its tumours is a right region, but its value does not mean what it should.
        """
        if not (unknown and self.has_regions):
            return set(unknown), set()
        regions = {name for name, value in self.painted.items() if value in unknown}
        inside = {value for name in regions for value in self.targets[name]}
        return {*unknown, *(v for values in self.targets.values() if inside & {*values} for v in values)}, regions

    def name_of(self, value: int) -> str:
        return next((n for n, values in self.targets.items() if values == (value,)), default_name(value))

    def called(self, value: int) -> str:
        """For messages: the name of the label or region that paints the value."""
        return next((name for name, painted in self.painted.items() if painted == value), self.name_of(value))

    def find(self, text: str) -> str:
        """The name of the label or region that a user means: by its name in any case, or by its value."""
        for spell in (str, lambda name: name.lower().replace("_", " ").split()):
            if len(names := [name for name in self.targets if spell(name) == spell(text)]) == 1:
                return names[0]
        for name, values in self.targets.items():
            if list(map(str, values)) == [text.strip()]:
                return name
        raise unknown("label", text, self.targets)

    def only(self, name: str) -> "Labels":
        """One label or region alone, as a plain label of the value that it paints."""
        painted = self.regions_class_order and self.regions_class_order[list(self.targets).index(name)]
        return Labels(targets={name: (painted or max(self.targets[name]),)}, ignore=self.ignore)

    def isolate(self, mask: np.ndarray, name: str) -> np.ndarray:
        """A label map with the values of `only(name)`."""
        alone = self.only(name).mask_values[np.isin(mask, self.targets[name]).view(np.uint8)]
        return alone if self.ignore is None else np.where(mask == self.ignore, mask, alone)

    def without_ignored(self, reference: np.ndarray, prediction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.ignore is None:
            return reference, prediction
        return np.where(ignored := reference == self.ignore, 0, reference), np.where(ignored, 0, prediction)

    def membership(self) -> np.ndarray:
        """(index, region): 1 where a voxel of that index lies in that region. Ignored voxels lie in none."""
        rows = [[value in region for region in self.targets.values()] for value in (0, *self.values, None)]
        return np.array(rows, np.float32)

    def check_declared(self, found: Iterable[int], path: Path) -> None:
        if extra := sorted(set(found) - {0, *self.values, self.ignore, self.alias}):
            raise AutosegError(
                f"{path} holds the label value {', '.join(map(str, extra[:10]))}, which is not declared "
                f"(declared: {', '.join(map(str, self.values))}). "
                "Add it to the labels of dataset.json or remove it from the file, and run `autoseg plan`."
            )

    def to_indices(self, mask: np.ndarray, path: Path) -> np.ndarray:
        self.check_declared(values_in(mask), path)
        indices = {value: index for index, value in enumerate((0, *self.values))}
        for value, index in ((self.ignore, len(indices)), (self.alias, 1)):
            if value is not None:
                indices[value] = index
        table = np.zeros(max(indices) + 1, np.min_scalar_type(len(indices)))
        table[list(indices)] = list(indices.values())
        return table[mask]


def default_name(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else f"label {value}"


def values_in(mask: np.ndarray) -> list[int]:
    """The values other than 0."""
    flat = mask.ravel(order="K")
    # Labels come in long runs, so the voxels that start one are few, and quick to sort.
    starts = np.append(flat[1:][flat[1:] != flat[:-1]], flat[0])
    return [int(value) for value in np.unique(starts) if value]


def boxes_of(mask: np.ndarray) -> dict[int, Box]:
    """The box around each value other than 0."""
    from scipy import ndimage

    outer = bounding_box(mask)
    values = np.array([0, *values_in(part := mask[outer])])
    boxes = filter(None, ndimage.find_objects(np.searchsorted(values, part) if values[-1] > 2**16 else part))
    return {
        value: tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(outer, box, strict=True))
        for value, box in zip(values[1:].tolist(), boxes, strict=True)
    }


def is_binary(values_per_picture: Iterable[Iterable[int]]) -> bool:
    """Whether every picture is 0/1 or 0/255, which are two ways to save the same mask."""
    return all(set(values) - {0} in (set(), {1}, {255}) for values in values_per_picture)
