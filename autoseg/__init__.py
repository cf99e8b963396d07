"""Self-configuring segmentation of medical images. Each command is a function of the same name."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from autoseg.core.errors import AutosegError

if TYPE_CHECKING:
    from autoseg.api.check import check
    from autoseg.api.classify_cells import classify_cells
    from autoseg.api.demo import demo
    from autoseg.api.download import download
    from autoseg.api.evaluate import evaluate
    from autoseg.api.export import export
    from autoseg.api.mesh import mesh
    from autoseg.api.plan import plan
    from autoseg.api.predict import predict
    from autoseg.api.report import report
    from autoseg.api.run import run
    from autoseg.api.segment_cells import segment_cells
    from autoseg.api.select import select
    from autoseg.api.status import status
    from autoseg.api.train import train
    from autoseg.api.train_cells import train_cells
    from autoseg.api.vessels import vessels
    from autoseg.workflows.predictor import Predictor

__all__ = [
    "AutosegError",
    "Predictor",
    "check",
    "classify_cells",
    "demo",
    "download",
    "evaluate",
    "export",
    "mesh",
    "plan",
    "predict",
    "report",
    "run",
    "segment_cells",
    "select",
    "status",
    "train",
    "train_cells",
    "vessels",
]


def __getattr__(name: str) -> Any:
    # Imported on first use: torch takes seconds to load, and `autoseg --help` must not wait for it.
    if name in __all__:
        return getattr(
            import_module("autoseg.workflows.predictor" if name == "Predictor" else f"autoseg.api.{name}"), name
        )
    raise AttributeError(f"module 'autoseg' has no attribute {name!r}")
