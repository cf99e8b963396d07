"""One of autoseg's U-Nets as a model folder of nnU-Net v2."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autoseg.core.errors import AutosegError
from autoseg.core.files import partial_prefix, sweep, write_json
from autoseg.nnunet.plans import NORMALISATIONS
from autoseg.plans.labels import Labels
from autoseg.plans.model import ModelSpec
from autoseg.plans.network import Network
from autoseg.plans.preparation import FAT_HU, CtWindow

_CLASSES = {"unet": "PlainConvUNet", "resenc": "ResidualEncoderUNet"}
_SCHEMES = {kind: name for name, kind in NORMALISATIONS.items()} | {"masked_zscore": "ZScoreNormalization"}
_ORDERS = {"nearest": 0, "linear": 1, "area": 1, "cubic": 3}


def write_folder(path: Path, model: ModelSpec, folds: Mapping[str, nn.Module]) -> None:
    """Writes the folder, which appears only when it is whole."""
    config = model.configuration
    if config.network.name not in _CLASSES or config.handover or not config.is_single_network:
        raise AutosegError("nnU-Net can run only a unet or resenc of one stage. Choose such a --config.")
    if corrections := model.preparation.corrections:
        raise AutosegError(f"nnU-Net lacks this model's corrections ({', '.join(corrections)}). Leave out --nnunet.")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise AutosegError(f"{path} exists. Remove it, or choose another -o.")
    name = "3d_fullres" if config.network.ndim == 3 else "2d"
    path.parent.mkdir(parents=True, exist_ok=True)
    sweep(path.parent)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=partial_prefix()) as scratch:
        folder = Path(scratch, "model")
        write_json(folder / "plans.json", _plans(model, name))
        write_json(folder / "dataset.json", _description(model))
        for fold, network in folds.items():
            (folder / f"fold_{fold}").mkdir()
            checkpoint = {
                "network_weights": _with_aliases(_concatenating(network)),
                "trainer_name": "nnUNetTrainer",
                "init_args": {"configuration": name},
                "inference_allowed_mirroring_axes": config.window.mirror_axes or None,
            }
            torch.save(checkpoint, folder / f"fold_{fold}" / "checkpoint_final.pth")
        if path.exists():
            path.rmdir()
        folder.rename(path)


def differences(model: ModelSpec) -> list[str]:
    """Returns the ways in which nnU-Net's masks from that folder will differ from autoseg's."""
    config, labels = model.configuration, model.labels
    renumbered = [f"{old} becomes {new}" for old, new in _numbers(labels).items() if old != new]
    facts = {
        f"Its label values must be consecutive: {', '.join(renumbered)}.": renumbered,
        "It samples a finer scan where autoseg averages it, so the network sees more noise than in training.": (
            config.methods.image.kernel == "area"
        ),
        "It interpolates logits where autoseg interpolates probabilities, which moves boundaries.": config.soft_labels,
        f"Its tiles overlap by half, unless you give it -step_size {1 - config.window.overlap:g}.": (
            config.window.overlap != 0.5
        ),
        "It crops each scan to the voxels that are not zero.": not model.preparation.crop_to_nonzero,
    }
    return [fact for fact, holds in facts.items() if holds]


def _numbers(labels: Labels) -> dict[int, int]:
    return {value: number for number, value in enumerate(sorted({0, *labels.values, *labels.mask_values.tolist()}))}


def _description(model: ModelSpec) -> dict[str, Any]:
    labels, numbers = model.labels, _numbers(model.labels)
    if labels.regions_class_order:
        targets: dict[str, Any] = {name: [numbers[v] for v in values] for name, values in labels.targets.items()}
        order = {"regions_class_order": [numbers[value] for value in labels.regions_class_order]}
    else:
        targets, order = {labels.name_of(value): numbers[value] for value in labels.values}, {}
    return {
        "channel_names": {str(number): name for number, name in enumerate(model.preparation.channel_names)},
        "labels": {"background": 0, **targets},
        "file_ending": ".png" if model.preparation.pictures else ".nii.gz",
        **order,
    }


def _plans(model: ModelSpec, name: str) -> dict[str, Any]:
    preparation, config = model.preparation, model.configuration
    settings = {
        "data_identifier": f"nnUNetPlans_{name}",
        "preprocessor_name": "DefaultPreprocessor",
        "spacing": config.spacing,
        "patch_size": config.patch_size,
        "normalization_schemes": [_SCHEMES[channel.normalisation] for channel in preparation.channels],
        "use_mask_for_norm": [channel.normalisation == "masked_zscore" for channel in preparation.channels],
        "architecture": _architecture(config.network),
    }
    for kind, (_, method) in zip(("data", "seg", "probabilities"), config.methods, strict=True):
        settings[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        settings[f"resampling_fn_{kind}_kwargs"] = {
            "is_seg": kind == "seg",
            "order": _ORDERS[method.kernel],
            "order_z": _ORDERS[method.thick_kernel],
            "force_separate_z": False if method.anisotropy is None else None,
        }
    intensities: dict[str, Any] = {}
    for number, channel in enumerate(preparation.channels):
        ct = channel.ct or CtWindow(low=0, high=0, mean=0, std=1)  # nnU-Net wants them even where it uses none
        window = {"percentile_00_5": ct.low, "percentile_99_5": ct.high, "mean": ct.mean, "std": ct.std}
        intensities[str(number)] = window | ({"min": min(ct.low, FAT_HU - 1)} if channel.expects_negatives else {})
    return {
        "dataset_name": "Dataset001_autoseg",
        "plans_name": "nnUNetPlans",
        # It turns scans to RAS, which is autoseg's canonical order.
        "image_reader_writer": "NaturalImage2DIO" if preparation.pictures else "NibabelIOWithReorient",
        "transpose_forward": preparation.axis_order,
        "transpose_backward": [preparation.axis_order.index(axis) for axis in range(3)],
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": intensities,
        "configurations": {name: settings},
    }


def _architecture(network: Network) -> dict[str, Any]:
    arguments = {
        "n_stages": len(network.strides),
        "features_per_stage": network.features_per_stage,
        "kernel_sizes": network.kernel_sizes,
        "strides": network.strides,
        "n_blocks_per_stage" if network.name == "resenc" else "n_conv_per_stage": network.blocks_per_stage,
        "n_conv_per_stage_decoder": network.decoder_convs_per_stage,
        "conv_op": f"torch.nn.modules.conv.Conv{network.ndim}d",
        "conv_bias": True,
        "norm_op": f"torch.nn.modules.{network.norm}norm.{network.norm.title()}Norm{network.ndim}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    return {
        "network_class_name": f"dynamic_network_architectures.architectures.unet.{_CLASSES[network.name]}",
        "arch_kwargs": arguments,
        "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
    }


def _concatenating(network: Any) -> dict[str, Tensor]:
    """Returns the weights for nnU-Net's decoder, which cannot add its skips."""
    kernels = enumerate(network.decoder.concatenating_kernels())
    return network.state_dict() | {f"decoder.stages.{stage}.convs.0.conv.weight": kernel for stage, kernel in kernels}


def _with_aliases(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Lists each convolution and norm again under `all_modules`, and the whole encoder under the decoder."""
    named = dict(weights)
    for name, tensor in weights.items():
        named[name.replace(".conv.", ".all_modules.0.").replace(".norm.", ".all_modules.1.")] = tensor
    return named | {f"decoder.{name}": tensor for name, tensor in named.items() if name.startswith("encoder.")}
