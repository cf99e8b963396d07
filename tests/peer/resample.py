"""In nnU-Net's environment: the seconds that it takes to resample a scan in, and logits out to a mask."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

if __name__ == "__main__":
    model, scan, folder = map(Path, sys.argv[1:])
    plans, description = PlansManager(str(model / "plans.json")), json.loads((model / "dataset.json").read_text())
    configuration = plans.get_configuration("3d_fullres")
    data, properties = plans.image_reader_writer_class().read_images([str(scan)])
    preprocessor, seconds = configuration.preprocessor_class(verbose=False), []
    resample = configuration.resampling_fn_data

    def timed(*arguments):
        started = time.perf_counter()
        result = resample(*arguments)
        seconds.append(time.perf_counter() - started)
        return result

    type(configuration).resampling_fn_data = staticmethod(timed)
    image, _, properties = preprocessor.run_case_npy(data, None, properties, plans, configuration, description)
    np.save(folder / "image.npy", image[0, ::7])
    del data, image
    labels = torch.from_numpy(np.load(folder / "labels.npy"))
    logits = torch.stack([labels == value for value in range(3)]).half().mul_(10)
    started = time.perf_counter()
    mask = convert_predicted_logits_to_segmentation_with_correct_shape(
        logits,
        plans,
        configuration,
        plans.get_label_manager(description),
        properties,
        num_threads_torch=torch.get_num_threads(),
    )
    print(json.dumps([*seconds, time.perf_counter() - started]))
    np.save(folder / "mask.npy", mask)
