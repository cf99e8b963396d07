"""What `export --nnunet` does."""

import shlex
from pathlib import Path

from autoseg.core.errors import AutosegError
from autoseg.core.progress import say, warn
from autoseg.nnunet.export import differences, write_folder
from autoseg.storage.model import load_network
from autoseg.storage.runs import Chosen


def export_for_nnunet(path: Path, chosen: Chosen) -> Path:
    if len(chosen.members) > 1:
        raise AutosegError("nnU-Net's folder holds one configuration, and an ensemble is selected. Give --config.")
    (runs,) = chosen.members
    model = runs[0].model()
    write_folder(path, model, {run.fold: load_network(model, run) for run in runs})
    facts = differences(model)
    if chosen.postprocessing:
        facts.append("It does not apply the selected postprocessing.")
    if facts:
        warn("\n  ".join(["nnU-Net's masks will differ from autoseg's:", *facts]))
    folds = " ".join(run.fold for run in runs)
    say(f"Wrote {path}.")
    say(f"Next: nnUNetv2_predict_from_modelfolder -m {shlex.quote(str(path))} -f {folds} -i SCANS -o MASKS")
    return path
