"""In nnU-Net's environment: plans dataset 1, shrinks the plans, and trains each configuration for two short epochs."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import torch
from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler


def adam(trainer):
    """Its SGD would learn next to nothing in so few steps."""
    optimiser = torch.optim.Adam(trainer.network.parameters())
    return optimiser, PolyLRScheduler(optimiser, 0.01, trainer.num_epochs)


if __name__ == "__main__":
    planning.extract_fingerprints([1], num_processes=1)
    planning.plan_experiments([1])
    (path,) = Path(os.environ["nnUNet_preprocessed"]).glob("*/nnUNetPlans.json")  # noqa: SIM112
    plans, changes = json.loads(path.read_text()), json.loads(sys.argv[1])
    own = plans["configurations"]
    own["3d_lowres"] = dict(own["3d_fullres"], data_identifier="nnUNetPlans_3d_lowres", next_stage="3d_cascade_fullres")
    for name, settings in changes.items():
        own[name] |= settings
    own["3d_cascade_fullres"] = {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"}
    path.write_text(json.dumps(plans))
    planning.preprocess([1], configurations=list(changes), num_processes=[1] * len(changes))
    os.environ.update(nnUNet_n_proc_DA="0")  # augment in this process
    for name in (*changes, "3d_cascade_fullres"):
        trainer = get_trainer_from_args("1", name, "all", device=torch.device("cpu"))
        trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 2, 90, 1
        trainer.configure_optimizers = partial(adam, trainer)
        trainer.run_training()
        if name == "3d_lowres":
            trainer.perform_actual_validation()  # which writes the masks that the cascade trains on
