"""`autoseg export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import autoseg
from autoseg.cli import Ensembled, Trained, Workspace


def export(
    output: Annotated[Path, Option("-o", "--output", metavar="OUT", help="Such as model.zip, or a folder.")],
    workspace: Workspace = None,
    config: Trained = None,
    folds: Ensembled = None,
    onnx: Annotated[bool, Option("--onnx", help="Add the networks as ONNX, with their recipe.")] = False,
    nnunet: Annotated[bool, Option("--nnunet", help="Write a model folder that nnU-Net runs instead.")] = False,
) -> None:
    """Write the model as one archive with its card, for `predict -m`."""
    autoseg.export(**locals())
