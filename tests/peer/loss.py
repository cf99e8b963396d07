"""In nnU-Net's environment: its trainer's loss and gradients, for the weights and batch in each NAME.npz given."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
from batchgeneratorsv2.transforms.utils.deep_supervision_downsampling import DownsampleSegForDSTransform
from batchgeneratorsv2.transforms.utils.seg_to_regions import ConvertSegmentationToRegionsTransform
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager


def differentiate(path):
    arrays = dict(np.load(path))
    given = json.loads(str(arrays.pop("settings")))
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    images, masks, spec = tensors.pop("images"), tensors.pop("masks"), given["network"]
    labels = LabelManager(given["labels"], given["regions_class_order"])
    network = PlainConvUNet(
        *(images.shape[1], len(spec["strides"]), spec["features_per_stage"], torch.nn.Conv3d, spec["kernel_sizes"]),
        *(spec["strides"], spec["blocks_per_stage"], labels.num_segmentation_heads, spec["decoder_convs_per_stage"]),
        conv_bias=True,
        norm_op=torch.nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=torch.nn.LeakyReLU,
        deep_supervision=True,
    ).double()
    assert not network.load_state_dict(tensors, strict=False).unexpected_keys

    trainer = object.__new__(nnUNetTrainer)
    trainer.configuration_manager = SimpleNamespace(
        batch_dice=given["batch_dice"], pool_op_kernel_sizes=spec["strides"]
    )
    trainer.label_manager, trainer.is_ddp, trainer.enable_deep_supervision = labels, False, True
    trainer._do_i_compile = lambda: False
    transforms = [DownsampleSegForDSTransform(trainer._get_deep_supervision_scales())]
    if labels.has_regions:
        regions = labels.foreground_regions + ([labels.ignore_label] if labels.has_ignore_label else [])
        transforms.insert(0, ConvertSegmentationToRegionsTransform(regions))
    samples = [{"segmentation": mask} for mask in masks]
    for transform in transforms:
        samples = [transform(**sample) for sample in samples]
    targets = [torch.stack(level) for level in zip(*(sample["segmentation"] for sample in samples), strict=True)]
    loss = trainer._build_loss()([logits.float() for logits in network(images)], targets)
    loss.backward()
    parameters = network.named_parameters(remove_duplicate=False)
    np.savez(path, loss=loss.item(), **{name: p.grad for name, p in parameters if p.grad is not None})


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        differentiate(argument)
