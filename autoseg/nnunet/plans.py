"""A model folder's plans.json and dataset.json, as what autoseg predicts with."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from autoseg.core.errors import AutosegError
from autoseg.core.files import read_json, validate
from autoseg.core.volume import ANISOTROPY
from autoseg.datasets.description import read_description
from autoseg.nnunet.architecture import Architecture, OlderArchitecture, UnsupportedError
from autoseg.plans.model import ModelSpec
from autoseg.plans.preparation import FAT_HU, Reader

NORMALISATIONS = {
    "CTNormalization": "ct",
    "ZScoreNormalization": "zscore",
    "RGBTo01Normalization": "rgb",
    "RescaleTo01Normalization": "rescale",
    "NoNormalization": "none",
}
_KERNELS = {0: "nearest", 1: "linear", 3: "cubic", "linear": "linear", "nearest-exact": "nearest"}
_INTENSITY_KEYS = "foreground_intensity_properties_per_channel", "foreground_intensity_properties_by_modality"


class _Intensities(BaseModel):
    mean: float
    std: float
    min: float = 0
    percentile_00_5: float
    percentile_99_5: float


class _Plans(BaseModel):
    image_reader_writer: str
    transpose_forward: list[int]
    label_manager: str = "LabelManager"
    configurations: dict[str, dict[str, Any]]
    intensities: dict[int, _Intensities] = Field({}, validation_alias=AliasChoices(*_INTENSITY_KEYS))


class _Options(BaseModel):
    """The options of either resampling function, with their defaults."""

    order: int = 3
    order_z: int = 0
    mode: str = "linear"
    aniso_axis_mode: str = "nearest-exact"
    force_separate_z: bool | None = False
    separate_z_anisotropy_threshold: float = ANISOTROPY


class _Configuration(BaseModel):
    spacing: list[float]
    patch_size: list[int]
    normalization_schemes: list[str]
    use_mask_for_norm: list[bool]
    preprocessor_name: str = "DefaultPreprocessor"
    previous_stage: str | None = None
    architecture: Architecture | None = None
    resampling_fn_data: str
    resampling_fn_data_kwargs: _Options
    resampling_fn_seg: str
    resampling_fn_seg_kwargs: _Options
    resampling_fn_probabilities: str
    resampling_fn_probabilities_kwargs: _Options


def read_plans(folder: Path, name: str, mirror_axes: Sequence[int]) -> ModelSpec:
    """Returns the model that the configuration of that name describes."""
    path = folder / "plans.json"
    plans, (description, labels) = read_json(path, _Plans), read_description(folder / "dataset.json")
    if labels is None or not description.channels:
        raise AutosegError(f"{folder / 'dataset.json'} lacks labels or channel_names. Restore the model's own.")
    settings = _inherit(plans, name, path)
    stage = validate(settings, _Configuration, path)
    if not len(stage.normalization_schemes) == len(stage.use_mask_for_norm) == len(description.channels):
        raise AutosegError(f"{path} and its dataset.json differ in their channels. Restore the model's own.")
    try:
        for kind, given, known in (
            ("image reader", plans.image_reader_writer, get_args(Reader)),
            ("label manager", plans.label_manager, ["LabelManager"]),
            ("preprocessor", stage.preprocessor_name, ["DefaultPreprocessor"]),
            *(("normalisation", scheme, NORMALISATIONS) for scheme in stage.normalization_schemes),
        ):
            if given not in known:
                raise UnsupportedError(f"the {kind} {given}")
        architecture = stage.architecture or validate(settings, OlderArchitecture, path)
        network = architecture.network(len(stage.patch_size))
        interpolation = {
            "image": _method(stage.resampling_fn_data, stage.resampling_fn_data_kwargs, splines=True),
            "labels": _method(
                stage.resampling_fn_seg, stage.resampling_fn_seg_kwargs, splines=not stage.previous_stage
            ),
            "scores": _method(
                stage.resampling_fn_probabilities, stage.resampling_fn_probabilities_kwargs, splines=False
            ),
        }
    except UnsupportedError as error:
        raise AutosegError(f"{path} asks for {error}, which autoseg lacks. Run this model with nnU-Net.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        raise AutosegError(f"{path} cannot be used: the network's {fault['loc'][0]}: {fault['msg']}.") from None
    channels = [_channel(channel, number, stage, plans) for number, channel in enumerate(description.channels)]
    preparation = {
        "channels": channels,
        "pictures": plans.image_reader_writer == "NaturalImage2DIO",
        "crop_to_nonzero": True,
        "axis_order": plans.transpose_forward,
        "reader": plans.image_reader_writer,
    }
    config = {
        "spacing": stage.spacing,
        "patch_size": stage.patch_size,
        "interpolation": interpolation,
        "previous_stage": stage.previous_stage,
        "handover": {"kind": "mask"} if stage.previous_stage else None,
        "network": network,
        "window": {"overlap": 0.5, "mirror_axes": mirror_axes},
    }
    return validate({"labels": labels, "preparation": preparation, "configuration": config}, ModelSpec, path)


def previous_stage_of(folder: Path, name: str) -> str | None:
    plans = read_json(path := folder / "plans.json", _Plans)
    return _inherit(plans, name, path).get("previous_stage") if name in plans.configurations else None


def _inherit(plans: _Plans, name: str, path: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for _ in plans.configurations:
        if name not in plans.configurations:
            raise AutosegError(f"{path} has no configuration '{name}', which the model needs. Restore the model's own.")
        settings = plans.configurations[name] | settings
        if "inherits_from" not in plans.configurations[name]:
            return settings
        name = str(plans.configurations[name]["inherits_from"])
    raise AutosegError(f"{path} has no configuration that '{name}' ends up inheriting from. Restore the model's own.")


def _method(function: str, options: _Options, *, splines: bool) -> dict[str, Any]:
    """Returns the fields of a `Method`. Without `splines` it refuses a cubic one, whose weights can be negative."""
    separate = options.force_separate_z
    given: tuple[int | str, ...]
    if function == "resample_data_or_seg_to_shape":
        given = options.order, options.order_z
    elif function == "resample_torch_fornnunet":
        given = options.mode, options.aniso_axis_mode
        separate = separate if "force_separate_z" in options.model_fields_set else None
    else:
        raise UnsupportedError(f"the resampling {function}")
    if not set(given) <= _KERNELS.keys() or (3 in given and not splines):
        raise UnsupportedError(f"the resampling {function} with {given[0]} and {given[1]}")
    anisotropy = {None: options.separate_z_anisotropy_threshold, True: 0, False: None}[separate]
    return {"kernel": _KERNELS[given[0]], "thick_kernel": _KERNELS[given[1]], "anisotropy": anisotropy}


def _channel(name: str, number: int, stage: _Configuration, plans: _Plans) -> dict[str, Any]:
    normalisation = NORMALISATIONS[stage.normalization_schemes[number]]
    if normalisation == "zscore" and stage.use_mask_for_norm[number]:
        normalisation = "masked_zscore"
    channel: dict[str, Any] = {"name": name, "normalisation": normalisation}
    if normalisation == "ct" and (seen := plans.intensities.get(number)):
        window = {"low": seen.percentile_00_5, "high": seen.percentile_99_5, "mean": seen.mean}
        channel |= {"ct": window | {"std": max(seen.std, 1e-8)}, "expects_negatives": seen.min < FAT_HU}
    return channel
