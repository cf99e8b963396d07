"""CTs of full size, and nnU-Net's Liver network. Each is made once in a folder."""

import json

import nibabel
import numpy as np
import torch

from autoseg.images import resampling
from autoseg.plans.interpolation import Method
from tests.benchmarks.harness import DATA
from tests.nnunet_models import write_model


def upsampled(kind, shape):
    """Liver's whole scan 56, or its labels, as (x, y, z)."""
    data = nibabel.load(DATA / "Task03_Liver" / kind / "liver_56.nii.gz").get_fdata(dtype=np.float32)
    if kind == "labelsTr":
        return resampling.nearest(data.astype(np.uint8), shape)
    read = torch.from_numpy(np.ascontiguousarray(data.T)).__getitem__
    return (
        resampling.resample_image(read, data.shape[::-1], shape[::-1], Method(kernel="linear"), None).short().numpy().T
    )


def ct(root, name, shape, spacing, box=...):
    """A folder with one scan: that part of the upsampled one."""
    path = root / name / "ct_0000.nii.gz"
    if not path.exists():
        path.parent.mkdir()
        nibabel.save(nibabel.Nifti1Image(upsampled("imagesTr", shape)[box], np.diag([*spacing, 1])), path)
    return path.parent


def whole_ct(root):
    return ct(root, "whole", (512, 512, 239), (0.802, 0.802, 2))


def liver_model(root, labels=2, spacing=None):
    """Its published 3d_fullres plan, with random weights, which take as long as trained ones."""
    folder = root / f"labels{labels}" / "nnUNetTrainer__nnUNetPlans__3d_fullres"
    if not folder.exists():
        plans = json.loads((DATA / "nnunet-plans/Dataset003_Liver/plans-nnunet.json").read_text())
        settings = plans.pop("configurations")["3d_fullres"] | ({"spacing": [spacing] * 3} if spacing else {})
        names = {"background": 0} | {f"organ {value}": value for value in range(1, labels + 1)}
        write_model(folder.parent, "3d_fullres", settings, labels=names, mirror=(0, 1, 2), plans=plans)
    return folder
