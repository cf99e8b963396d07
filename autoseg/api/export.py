"""`autoseg export`."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from autoseg.core.files import encode_json
from autoseg.core.progress import say
from autoseg.networks.onnx import check_installed, recipe_for, to_onnx
from autoseg.plans.handover import VIEWS
from autoseg.reports.card import model_card
from autoseg.storage.archive import MANIFEST, Manifest, files_of, write_archive
from autoseg.storage.model import load_network
from autoseg.storage.runs import validation_of
from autoseg.storage.workspace import Run, find_workspace
from autoseg.workflows.arguments import Folds, PathLike, to_path
from autoseg.workflows.models import choose


def export(
    output: PathLike,
    *,
    workspace: PathLike | None = None,
    config: str | None = None,
    folds: Folds | None = None,
    onnx: bool = False,
) -> Path:
    """Writes the model that `predict` would use as one archive with its card. `onnx` adds its networks as that."""
    path = to_path(output)
    if onnx:
        check_installed()
    chosen = choose(find_workspace(workspace), config, folds, "Exporting")
    runs = [run for member in chosen.members for run in member]
    manifest = Manifest(
        members={own[0].configuration: tuple(run.fold for run in own) for own in chosen.members},
        postprocessing=tuple(chosen.postprocessing),
        fast=chosen.fast,
    )
    card = model_card(
        [
            (name, own[0].model(), names, validation_of(own) if own[0].scores_file.exists() else None)
            for (name, names), own in zip(manifest.members.items(), chosen.members, strict=True)
        ]
    )
    contents: dict[str, bytes | Path] = {MANIFEST: encode_json(manifest), "README.md": card}
    for run in runs:
        contents |= files_of(run)
    stages = list(dict.fromkeys(stage for run in runs for stage in (run.previous(), run) if stage))
    for stage in stages:
        load_network(stage.model(), stage)  # so that no damaged model is handed on
    write_archive(path, contents | (_as_onnx(stages) if onnx else {}))
    say(f"Wrote {path}.\nNext: autoseg predict -m {shlex.quote(str(path))} -i SCANS -o MASKS")
    return path


def _as_onnx(runs: Sequence[Run]) -> dict[str, bytes]:
    contents, networks = {}, defaultdict[str, list[str]](list)
    for run in runs:
        model, folder = run.model(), f"onnx/{run.configuration}"
        network, saliency = load_network(model, run), model.configuration.saliency
        for part in [f"{kind}.{view}" for kind in ("coarse", "fine") for view in VIEWS] if saliency else [""]:
            networks[folder].append(name := ".".join(filter(None, (run.folder.name, part, "onnx"))))
            inputs = model.inputs + part.startswith("fine")
            contents[f"{folder}/{name}"] = to_onnx(network.get_submodule(part), inputs, model.configuration.patch_size)
        contents[f"{folder}/recipe.json"] = encode_json(recipe_for(model, networks[folder]))
        if run.region_file.exists():
            contents[f"{folder}/{run.folder.name}.region.json"] = run.region_file.read_bytes()
    return contents
