"""`autoseg demo`."""

from autoseg.api.evaluate import evaluate
from autoseg.api.plan import plan
from autoseg.api.predict import predict
from autoseg.api.train import train
from autoseg.core.errors import AutosegError
from autoseg.core.files import write_bytes, write_json
from autoseg.core.progress import say
from autoseg.datasets.phantoms import LABELS, write_phantoms
from autoseg.evaluation.overlap import Evaluation
from autoseg.io.formats import read_mask, read_scan
from autoseg.reports.overlay import View, draw_overlay
from autoseg.workflows.arguments import PathLike, to_path


def demo(folder: PathLike = "demo", *, time: str | float = "60s") -> Evaluation:
    """Plans, trains, predicts and evaluates on generated phantoms, all within `folder`."""
    root = to_path(folder)
    marker = root / ".autoseg-demo"
    if root.exists() and not marker.exists() and (not root.is_dir() or any(root.iterdir())):
        raise AutosegError(f"{root} holds other files. Give the demo a new or empty folder.")
    root.mkdir(parents=True, exist_ok=True)
    marker.touch()
    dataset, scans, references, masks = (root / name for name in ("Phantoms", "scans", "references", "masks"))
    workspace = root / "workspace"
    say(f"Drawing 20 phantoms to train on and 4 to test in {root}.")
    write_phantoms(dataset / "imagesTr", dataset / "labelsTr", range(20))
    write_phantoms(scans, references, range(20, 24))
    write_json(dataset / "dataset.json", {"channel_names": {"0": "CT"}, "labels": LABELS})

    plan(dataset, workspace=workspace, time=time)
    train(0, workspace=workspace)
    first = next(iter(predict(scans, masks, workspace=workspace).values()))
    evaluation = evaluate(masks, references, workspace=workspace)
    overlay = root / "overlay.png"
    view, names = View.of(read_scan([scans / first.name]), read_mask(first).data[0]), {v: n for n, v in LABELS.items()}
    write_bytes(overlay, draw_overlay(view, title=first.name, names=names))
    print(f"Mean Dice on 4 unseen phantoms: {evaluation.mean['dice']:.3f}\nOverlay: {overlay}")
    return evaluation
