"""Self-configuring segmentation of medical images. Each command is a function of the same name."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from autoseg.errors import AutosegError

if TYPE_CHECKING:
    from autoseg.api.check import check
    from autoseg.api.demo import demo
    from autoseg.api.evaluate import evaluate
    from autoseg.api.plan import plan
    from autoseg.api.predict import predict
    from autoseg.api.run import run
    from autoseg.api.select import select
    from autoseg.api.status import status
    from autoseg.api.train import train

__all__ = ["AutosegError", "check", "demo", "evaluate", "plan", "predict", "run", "select", "status", "train"]


def __getattr__(name: str) -> Any:
    # Imported on first use: torch takes seconds to load, and `autoseg --help` must not wait for it.
    if name in __all__:
        return getattr(import_module(f"autoseg.api.{name}"), name)
    raise AttributeError(f"module 'autoseg' has no attribute {name!r}")
