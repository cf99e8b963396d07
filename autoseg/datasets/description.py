"""dataset.json, in the Decathlon's form and in nnU-Net's."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, field_validator, model_validator

from autoseg.core.errors import AutosegError
from autoseg.core.files import read_json, validate
from autoseg.plans.labels import Labels

_ANNOTATIONS = ("annotated_labels", "annotated_slices")


class _AnyCase(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, content: Any) -> Any:
        if isinstance(content, dict):
            return {key.strip().lower(): value for key, value in content.items() if value is not None}
        return content


class _Pair(_AnyCase):
    image: str
    label: str


class _Files(_AnyCase):
    images: list[str] = Field(min_length=1)
    label: str


class Description(_AnyCase):
    """What autoseg needs of dataset.json. The rest, `numTraining` included, plays no part."""

    channel_names: dict[int, str] = Field({}, validation_alias=AliasChoices("channel_names", "modality"))
    labels: dict[str, int | list[int] | str] = {}
    regions_class_order: list[int] | None = None
    single_organs: list[str] = []  # the labels that are one connected component in every patient
    predictions_as_labels: bool = False  # whether autoseg's own unedited masks may be trained on
    # By case, pattern or folder: what it was annotated for, where that is not everything.
    annotated_labels: dict[str, Any] = {}
    annotated_slices: dict[str, Any] = {}
    training: list[_Pair] = []  # the Decathlon's list of files
    dataset: dict[str, _Files] = {}  # nnU-Net's optional list of files

    @field_validator("channel_names", mode="before")
    @classmethod
    def _number_channels(cls, names: Any) -> Any:
        names = [names] if isinstance(names, str) else names
        return dict(enumerate(names)) if isinstance(names, list) else names

    @model_validator(mode="before")
    @classmethod
    def _refuse_near_misses(cls, content: Any) -> Any:
        """Other keys are passed over, but to pass over one of these would teach organs as background."""
        for key, entry in content.items() if isinstance(content, dict) else ():
            word = key.strip().lower()
            near = get_close_matches(word, _ANNOTATIONS, 1, 0.7 if isinstance(entry, dict) else 0.9)
            if near and word not in _ANNOTATIONS and word != "annotated_by":
                raise ValueError(f'"{key}" means nothing to autoseg. Write "annotated_labels" or "annotated_slices"')
        return content

    @field_validator(*_ANNOTATIONS, mode="before")
    @classmethod
    def _for_every_case(cls, stated: Any) -> Any:
        return stated if isinstance(stated, dict) else {"*": stated}

    @property
    def has_annotations(self) -> bool:
        return bool(self.annotated_labels or self.annotated_slices)

    @property
    def channels(self) -> tuple[str, ...]:
        return tuple(name.strip() for _, name in sorted(self.channel_names.items()))


def read_description(path: Path) -> tuple[Description, Labels | None]:
    description = read_json(path, Description)
    labels = _labels(description, path) if description.labels else None
    try:
        for name in description.single_organs:
            if not labels:
                raise AutosegError("there are no labels to name. Add them.")
            labels.find(name)
    except AutosegError as error:
        raise AutosegError(f"{path}, single_organs: {error}") from None
    return description, labels


def _labels(description: Description, path: Path) -> Labels:
    targets: dict[str, tuple[int, ...]] = {}
    ignore = None
    by_value = all(key.strip().isdecimal() and isinstance(v, str) for key, v in description.labels.items())
    for key, entry in description.labels.items():
        name, given = (str(entry).strip(), key) if by_value else (key.strip(), entry)
        try:
            values = tuple(dict.fromkeys(given)) if isinstance(given, list) else (int(given),)
        except ValueError:
            raise AutosegError(f'{path}: the label "{key}": "{entry}" has no value. Write it as "liver": 1.') from None
        if name.lower() == "background" and values != (0,):
            raise AutosegError(f"{path}: the background has the value {given}, but must be 0. Renumber it.")
        if name.lower() == "ignore" and len(values) == 1:
            ignore = values[0]
        elif values != (0,):
            targets[f"{name} ({given})" if name in targets else name] = values
    regions = any(len(values) > 1 for values in targets.values())
    targets = targets if regions else dict(sorted(targets.items(), key=lambda target: target[1]))
    order = description.regions_class_order if regions else None
    return validate({"targets": targets, "regions_class_order": order, "ignore": ignore}, Labels, path)
