"""What goes into an exported model."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from autoseg.core.files import encode_json
from autoseg.evaluation.overlap import Evaluation
from autoseg.networks.catalogue import exported_parts
from autoseg.networks.onnx import recipe_for, to_onnx
from autoseg.reports.card import model_card
from autoseg.storage.archive import MANIFEST, Manifest, files_of
from autoseg.storage.model import load_network
from autoseg.storage.runs import Chosen
from autoseg.storage.workspace import Run


def archive_contents(chosen: Chosen, scores: Evaluation | None, *, onnx: bool) -> dict[str, bytes | Path]:
    """Returns the archive's files by their names in it."""
    members = {runs[0].configuration: tuple(run.fold for run in runs) for runs in chosen.members}
    manifest = Manifest(members=members, postprocessing=tuple(chosen.postprocessing), fast=chosen.fast)
    contents: dict[str, bytes | Path] = {MANIFEST: encode_json(manifest), "README.md": model_card(chosen, scores)}
    runs = [run for member in chosen.members for run in member]
    stages = list(dict.fromkeys(stage for run in runs for stage in (run.previous(), run) if stage))
    for stage in stages:
        load_network(stage.model(), stage)  # so that no damaged model is handed on
    contents |= {name: path for run in runs for name, path in files_of(run).items()}
    return contents | _as_onnx(stages) if onnx else contents


def _as_onnx(runs: Sequence[Run]) -> dict[str, bytes]:
    contents, networks = {}, defaultdict[str, list[str]](list)
    for run in runs:
        model, folder = run.model(), f"onnx/{run.configuration}"
        network = load_network(model, run)
        for part, inputs in exported_parts(model).items():
            networks[folder].append(name := ".".join(filter(None, (run.folder.name, part, "onnx"))))
            contents[f"{folder}/{name}"] = to_onnx(network.get_submodule(part), inputs, model.configuration.patch_size)
        contents[f"{folder}/recipe.json"] = encode_json(recipe_for(model, networks[folder]))
        if run.region_file.exists():
            contents[f"{folder}/{run.folder.name}.region.json"] = run.region_file.read_bytes()
    return contents
