"""A training's checkpoint, and going back to it when the training diverges."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from autoseg.core.errors import AutosegError
from autoseg.core.progress import warn
from autoseg.plans.model import TrainState
from autoseg.runtime.devices import Runtime
from autoseg.storage.model import save_tensors
from autoseg.storage.workspace import Run
from autoseg.trainers.distributed import SINGLE_PROCESS, DistributedContext

_SETBACKS = 4  # without getting past the step that failed


class DivergedError(Exception):
    """Its argument is the step at which the loss or the weights were not finite."""


class Checkpointed(ABC):
    """A network in training. A subclass says which tensors its checkpoint holds, and what they are at the start."""

    def __init__(
        self, network: nn.Module, runtime: Runtime, run: Run | None, dist: DistributedContext = SINGLE_PROCESS
    ) -> None:
        """Takes up the run's checkpoint if there is one, so `_tensors` must be ready."""
        self.network, self.runtime, self.dist, self._run = network, runtime, dist, run
        self._writer = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self.start = self._restore(run) if run and run.checkpoint_file.exists() else TrainState()
        self._scaler = torch.GradScaler(runtime.kind, self.start.loss_scale, enabled=runtime.precision == "fp16")

    @abstractmethod
    def _tensors(self) -> dict[str, Tensor]:
        """Returns all that training changes, as the tensors themselves and not as copies."""

    @abstractmethod
    def _reset(self) -> None:
        """Sets those tensors to what they were before the first step."""

    @property
    def run(self) -> Run:
        assert self._run
        return self._run

    def is_finite(self) -> bool:
        return bool(torch.stack([parameter.detach().sum() for parameter in self.network.parameters()]).isfinite().all())

    def save(self, state: TrainState, *, background: bool = False) -> None:
        """Writes the checkpoint. In the `background` it writes a copy, and `finish_saving` raises what went wrong."""
        self.finish_saving()
        if self._scaler.is_enabled():
            state = state.replace(loss_scale=self._scaler.get_scale())
        queued = self.runtime.kind == "cuda"  # so that the host waits once, and not for each tensor
        tensors = {
            name: tensor.to("cpu", non_blocking=queued, copy=background) for name, tensor in self._tensors().items()
        }
        self.runtime.synchronise()
        write = partial(save_tensors, self.run.checkpoint_file, tensors, {"position": state.model_dump_json()})
        if background:
            self._saving = self._writer.submit(write)
        else:
            write()

    def finish_saving(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def go_back(self) -> TrainState:
        """Restores the last checkpoint, or else the first weights."""
        if self._run and self._run.checkpoint_file.exists():
            return self._restore(self._run)
        self._reset()
        return TrainState()

    def _restore(self, run: Run) -> TrainState:
        try:
            with safe_open(run.checkpoint_file, "pt") as file:
                for name, tensor in self._tensors().items():
                    tensor.copy_(file.get_tensor(name))
        except (SafetensorError, RuntimeError) as error:
            raise run.damaged(error) from error
        return run.train_state()


def with_recovery(trainer: Checkpointed, attempt: Callable[[TrainState], TrainState], remedy: str) -> TrainState:
    """Returns the state in which `attempt` ends. Each time that it diverges, it begins again at the last checkpoint."""
    start, worst, setbacks = trainer.start, 0, 0
    while True:
        try:
            return attempt(start)
        except DivergedError as error:
            rate, start, (step,) = start.rate, trainer.go_back(), error.args
        setbacks = 1 if start.steps > worst else setbacks + 1
        worst, fault = max(worst, step), f"Training diverged at step {step}: the loss or the weights are not finite"
        if setbacks > _SETBACKS:
            raise AutosegError(
                f"{fault}, even at {rate:g} of the learning rate. The last good checkpoint is kept. {remedy}"
            )
        # The first time it may have been the hardware, and the same steps are tried again.
        start = start.replace(rate=rate / 2 if setbacks > 1 else rate)
        if trainer.dist.is_main:
            warn(f"{fault}. Going back to step {start.steps}, at {start.rate:g} of the learning rate.")
