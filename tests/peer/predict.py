"""In nnU-Net's environment: its masks, for a JSON list of [model, scans, masks, the previous stage's masks]."""

import json
import sys
from pathlib import Path

import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

if __name__ == "__main__":
    for model, scans, masks, previous in json.loads(sys.argv[1]):
        predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
        folds = predictor.auto_detect_available_folds(model, "checkpoint_final.pth") or ["all"]
        predictor.initialize_from_trained_model_folder(model, folds)
        Path(masks).mkdir(exist_ok=True)
        predictor.predict_from_files_sequential(scans, masks, folder_with_segs_from_prev_stage=previous)
