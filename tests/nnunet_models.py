"""Model folders as nnU-Net v2 leaves them, around its own networks with random weights."""

import json
import subprocess
import zipfile
from pathlib import Path
from pydoc import locate

import nibabel
import numpy as np
import torch
from dynamic_network_architectures.architectures import unet

PEER = Path(__file__).parents[1] / ".peer" / "bin"  # from `make peer`
LABELS = {"background": 0, "shell": 1, "core": 2}


def in_peer(script, *arguments, **options):
    """Runs one of tests/peer/ in nnU-Net's environment, and returns its last line."""
    command = [PEER / "python", Path(__file__).with_name("peer") / f"{script}.py", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout.splitlines()[-1]


def configuration(spacing, patch, *, residual=False, features=(4, 8, 8), schemes=("CTNormalization",), **changes):
    ndim, stages = len(patch), len(features)
    arguments = {
        "n_stages": stages,
        "features_per_stage": list(features),
        "conv_op": f"torch.nn.modules.conv.Conv{ndim}d",
        "kernel_sizes": [[3] * ndim] * stages,
        "strides": [[1] * ndim] + [[2] * ndim] * (stages - 1),
        "n_blocks_per_stage" if residual else "n_conv_per_stage": [2] * stages,
        "n_conv_per_stage_decoder": [1 if residual else 2] * (stages - 1),
        "conv_bias": True,
        "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{ndim}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    result = {
        "preprocessor_name": "DefaultPreprocessor",
        "spacing": list(spacing),
        "patch_size": list(patch),
        "normalization_schemes": list(schemes),
        "use_mask_for_norm": [False] * len(schemes),
        "architecture": {
            "network_class_name": f"{unet.__name__}.{'ResidualEncoderUNet' if residual else 'PlainConvUNet'}",
            "arch_kwargs": arguments,
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        },
    }
    for name, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        result[f"resampling_fn_{name}"] = "resample_data_or_seg_to_shape"
        options = {"is_seg": name == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        result[f"resampling_fn_{name}_kwargs"] = options
    return result | changes


def in_the_older_form(settings):
    settings = dict(settings)
    architecture = settings.pop("architecture")
    arguments = architecture["arch_kwargs"]
    return settings | {
        "UNet_class_name": architecture["network_class_name"].rpartition(".")[2],
        "UNet_base_num_features": arguments["features_per_stage"][0],
        "unet_max_num_features": arguments["features_per_stage"][-1],
        "n_conv_per_stage_encoder": arguments["n_conv_per_stage"],
        "n_conv_per_stage_decoder": arguments["n_conv_per_stage_decoder"],
        "num_pool_per_axis": [2] * len(settings["patch_size"]),
        "pool_op_kernel_sizes": arguments["strides"],
        "conv_kernel_sizes": arguments["kernel_sizes"],
    }


def network_of(settings, inputs, outputs, **changes):
    architecture = settings["architecture"]
    arguments = dict(architecture["arch_kwargs"])
    arguments |= {key: locate(arguments[key]) for key in architecture["_kw_requires_import"] if arguments[key]}
    kind = locate(architecture["network_class_name"])
    network = kind(input_channels=inputs, num_classes=outputs, **arguments | changes)
    for parameter in network.parameters():
        if parameter.ndim > 1:
            torch.nn.init.kaiming_normal_(parameter)
        else:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return network


def write_model(root, name, settings, *, labels=LABELS, order=None, folds=(0,), mirror=(), plans=None, older=False):
    """`order` is that of regions, and `plans` replaces entries of plans.json."""
    folder = Path(root) / f"nnUNetTrainer__nnUNetPlans__{name}"
    folder.mkdir(parents=True)
    channels = len(settings["normalization_schemes"])
    seen = {"mean": 120.0, "std": 90.0, "min": -120.0, "percentile_00_5": -110.0, "percentile_99_5": 310.0}
    plans = {
        "dataset_name": "Dataset001_Test",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": dict.fromkeys(map(str, range(channels)), seen),
        "configurations": {"base": in_the_older_form(settings) if older else settings, name: {"inherits_from": "base"}},
    } | (plans or {})
    plans["transpose_backward"] = np.argsort(plans["transpose_forward"]).tolist()
    description = {
        "channel_names": {str(number): f"channel {number}" for number in range(channels)},
        "labels": labels,
        "file_ending": ".png" if plans["image_reader_writer"] == "NaturalImage2DIO" else ".nii.gz",
    } | ({"regions_class_order": order} if order else {})
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(json.dumps(description))
    guides = max(np.max(values) for values in labels.values()) if "previous_stage" in settings else 0
    for number, fold in enumerate(folds):
        torch.manual_seed(number)
        network = network_of(settings, channels + int(guides), len(order or labels))
        write_checkpoint(folder / f"fold_{fold}" / "checkpoint_final.pth", network, name, mirror)
    return folder


def write_public(root, model, settings=None):
    """Returns stand-ins for a model of TotalSegmentator, a folder for each part, in which background mostly wins."""
    folders, settings = [], settings or configuration([model.spacing_mm] * 3, (24, 24, 24))
    for part in model.parts:
        labels = {name: value for value, name in enumerate(("background", *part.labels))}
        folders.append(write_model(root / part.folder, "3d_fullres", settings, labels=labels, mirror=(0, 1, 2)))
        torch.manual_seed(len(folders))
        network = network_of(settings, 1, len(labels))
        network.decoder.seg_layers[-1].bias.data[0] += 3
        write_checkpoint(folders[-1] / "fold_0/checkpoint_final.pth", network, "3d_fullres", (0, 1, 2))
    return folders


def reoriented(image, code):
    orientations = nibabel.io_orientation(image.affine), nibabel.orientations.axcodes2ornt(code)
    return image.as_reoriented(nibabel.orientations.ornt_transform(*orientations))


def write_checkpoint(path, network, name, mirror=(), **changes):
    path.parent.mkdir(exist_ok=True)
    content = {
        "network_weights": network.state_dict(),
        "logging": {"train_losses": [np.float32(0.5)], "dice_per_class_or_region": [[np.float64(0.1)]]},
        "_best_ema": np.float32(0.1),
        "init_args": {"configuration": name, "fold": 0, "device": torch.device("cuda")},
        "trainer_name": "nnUNetTrainer",
        "inference_allowed_mirroring_axes": tuple(mirror) or None,
    }
    torch.save(content | changes, path)


def edit_pickle(path, old, new):
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    (pickled,) = (name for name in files if name.endswith("data.pkl"))
    assert old in files[pickled]
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content.replace(old, new) if name == pickled else content)
