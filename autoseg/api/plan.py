"""`autoseg plan`."""

from collections.abc import Sequence
from dataclasses import replace

from autoseg.core.errors import AutosegError
from autoseg.core.progress import say
from autoseg.planners.planner import make_plan
from autoseg.plans.plan import Plan
from autoseg.workflows.arguments import PathLike, to_path
from autoseg.workflows.planning import publish, survey, workspace_for


def plan(
    dataset: PathLike | None = None,
    *,
    workspace: PathLike | None = None,
    time: str | float | None = None,
    device: str = "auto",
    gpu_memory: str | float | None = None,
    preset: str = "auto",
    network: str | None = None,
    folds: int = 5,
    groups: PathLike | None = None,
    modality: str | Sequence[str] | None = None,
    images: str | Sequence[str] | None = None,
    label: str | None = None,
    init: PathLike | None = None,
    loss: str | None = None,
    cycles: int | None = None,
    early_stopping: bool = False,
    skeleton: bool = True,
    compartments: str | float | None = None,
    bias_correction: bool = False,
    slab_correction: bool = False,
    mask: str | None = None,
    from_fingerprint: PathLike | None = None,
) -> Plan:
    """Reads the dataset, decides how to train on it, and writes the plan and folds into the workspace.

    `time` is the wall clock of one fold, in seconds or as text such as "10m". The workspace is
    `runs/<dataset name>` unless one is given. With `init`, the plan keeps that model's network and fine-tunes it.
    `dataset` is a folder or a CSV manifest. `images` and `label` are patterns that pick files in a case's folder.
    """
    options = {name: value for name, value in locals().items() if name not in ("dataset", "from_fingerprint", "init")}
    if (given := dataset or from_fingerprint) is None or (dataset and from_fingerprint):
        raise AutosegError("Give a dataset's folder, or --from-fingerprint, but not both.")
    pretrained = None
    if init is not None:
        if network is not None:
            raise AutosegError("--init brings its own network. Leave out --network.")
        from autoseg.workflows.pretrained import describe_pretrained, open_pretrained, store_pretrained  # with torch

        pretrained = open_pretrained(to_path(init), workspace_for(to_path(given), workspace))
    found = survey(to_path(given), is_dataset=bool(dataset), **options)
    request = replace(found.request, init=describe_pretrained(pretrained)) if pretrained else found.request
    result = make_plan(found.fingerprint, request)
    if pretrained:
        store_pretrained(found.space, pretrained)
    publish(found, result)
    if result.dataset:
        say(f"Next: autoseg train --fold {0 if found.splits else 'all'}{found.space.option}")
    return result
