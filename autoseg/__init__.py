"""Self-configuring segmentation of medical images. Each command is a function of the same name."""

from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any

from autoseg.core.errors import AutosegError as AutosegError

if TYPE_CHECKING:
    from autoseg.api.accept import accept as accept
    from autoseg.api.check import check as check
    from autoseg.api.classify_cells import classify_cells as classify_cells
    from autoseg.api.compare import compare as compare
    from autoseg.api.demo import demo as demo
    from autoseg.api.doctor import doctor as doctor
    from autoseg.api.download import download as download
    from autoseg.api.evaluate import evaluate as evaluate
    from autoseg.api.export import export as export
    from autoseg.api.mesh import mesh as mesh
    from autoseg.api.models import models as models
    from autoseg.api.plan import plan as plan
    from autoseg.api.predict import predict as predict
    from autoseg.api.report import report as report
    from autoseg.api.run import run as run
    from autoseg.api.segment_cells import segment_cells as segment_cells
    from autoseg.api.select import select as select
    from autoseg.api.status import status as status
    from autoseg.api.suggest import suggest as suggest
    from autoseg.api.train import train as train
    from autoseg.api.train_cells import train_cells as train_cells
    from autoseg.api.vessels import vessels as vessels
    from autoseg.workflows.predictor import Predictor as Predictor

_MODULES = {module.name: f"autoseg.api.{module.name}" for module in iter_modules([f"{__path__[0]}/api"])}
_MODULES["Predictor"] = "autoseg.workflows.predictor"
__all__ = ["AutosegError", *_MODULES]


def __getattr__(name: str) -> Any:
    # Imported on first use: torch takes seconds to load, and `autoseg --help` must not wait for it.
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module 'autoseg' has no attribute {name!r}")
