"""`autoseg export`."""

import shlex
from pathlib import Path

from autoseg.core.errors import AutosegError
from autoseg.core.progress import say
from autoseg.networks.onnx import check_installed
from autoseg.storage.archive import write_archive
from autoseg.storage.validity import Validity
from autoseg.storage.workspace import find_workspace
from autoseg.workflows.arguments import Folds, PathLike, to_path
from autoseg.workflows.cross_validation import cross_validate
from autoseg.workflows.exporting import archive_contents
from autoseg.workflows.models import choose
from autoseg.workflows.nnunet_export import export_for_nnunet


def export(
    output: PathLike,
    *,
    workspace: PathLike | None = None,
    config: str | None = None,
    folds: Folds | None = None,
    onnx: bool = False,
    nnunet: bool = False,
) -> Path:
    """Writes the model that `predict` would use as one archive with its card. `onnx` adds its networks as that.

    `nnunet` writes a model folder of nnU-Net v2 instead.
    """
    path = to_path(output)
    if onnx and nnunet:
        raise AutosegError("--onnx adds to an archive, and --nnunet writes a folder. Give one of them.")
    if onnx:
        check_installed()
    validity = Validity(find_workspace(workspace))
    chosen = choose(validity, config, folds, "Exporting")
    if nnunet:
        return export_for_nnunet(path, chosen)
    write_archive(path, archive_contents(chosen, cross_validate(validity, chosen), onnx=onnx))
    say(f"Wrote {path}.\nNext: autoseg predict -m {shlex.quote(str(path))} -i SCANS -o MASKS")
    return path
