"""Fine-tuning a classifier with Adam, for a time or a number of steps."""

import math
import time

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from autoseg.cells.backbones import HEADS, normalised
from autoseg.cells.model import Classifier
from autoseg.core.errors import AutosegError
from autoseg.core.progress import Progress, say
from autoseg.core.stopping import deferred_stop, next_save_after
from autoseg.plans.model import TrainState
from autoseg.runtime.devices import Runtime
from autoseg.storage.model import save_tensors
from autoseg.storage.workspace import Run

BATCH = 16
_RATES = {"resnet50": 1e-3, "vgg16": 3e-5, "alexnet": 3e-5}  # the last two have no batch norm
_HEAD_RATE = 10  # times that
_WARMUP = 0.05
_VIEWS = (), (2,), (3,), (2, 3)  # a cell has no up or left


def _logits(network: nn.Module, images: Tensor, runtime: Runtime) -> Tensor:
    return runtime.run(lambda batch, _: [network(batch)], normalised(images))[0]


def _as_tensor(images: np.ndarray, runtime: Runtime) -> Tensor:
    return torch.from_numpy(images).to(runtime.kind).movedim(-1, 1) / 255


@torch.inference_mode()
def probabilities_of(network: nn.Module, images: np.ndarray, runtime: Runtime) -> np.ndarray:
    """Returns the probabilities as (image, class), averaged over mirrorings."""
    network.eval()
    parts = []
    for start in range(0, len(images), BATCH // len(_VIEWS)):
        batch = _as_tensor(images[start : start + BATCH // len(_VIEWS)], runtime)
        probabilities = _logits(network, torch.cat([batch.flip(axes) for axes in _VIEWS]), runtime).softmax(1)
        parts.append(probabilities.unflatten(0, (len(_VIEWS), -1)).mean(0).cpu().double().numpy())
    if not np.isfinite(result := np.concatenate(parts)).all():
        raise AutosegError("The network's output is not finite. Train it again.")
    return result / result.sum(axis=1, keepdims=True)


def draw_batch(rng: np.random.Generator, classes: np.ndarray) -> np.ndarray:
    """Draws the numbers of a batch's images. Each class comes as often as any other, however few it has."""
    weights = 1 / np.bincount(classes)[classes]
    return rng.choice(len(classes), BATCH, p=weights / weights.sum())


def _augment(rng: np.random.Generator, images: Tensor) -> Tensor:
    """Applies any rotation, a mirror, and slight changes of size, place and stain."""
    angles, sizes, mirrors = rng.uniform(0, 2 * np.pi, BATCH), rng.uniform(0.9, 1.1, BATCH), rng.choice((-1, 1), BATCH)
    cos, sin, (x, y) = sizes * np.cos(angles), sizes * np.sin(angles), rng.uniform(-0.08, 0.08, (2, BATCH))
    matrices = images.new_tensor(np.array([[cos * mirrors, -sin, x], [sin * mirrors, cos, y]]).transpose(2, 0, 1))
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    gains = images.new_tensor(rng.uniform(0.85, 1.15, (BATCH, 1, 1, 1)) * rng.uniform(0.95, 1.05, (BATCH, 3, 1, 1)))
    return (functional.grid_sample(images, grid, padding_mode="border", align_corners=False) * gains).clamp_(0, 1)


class ClassifierTrainer:
    def __init__(self, network: nn.Module, model: Classifier, run: Run, runtime: Runtime) -> None:
        """Takes a network that is already on its device, and loads the run's checkpoint if there is one."""
        self._network, self._model, self._run, self._runtime = network, model, run, runtime
        self._learnt = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
        rate = _RATES[model.backbone]
        head = {name: name.startswith(f"{HEADS[model.backbone]}.") for name in self._learnt}
        self._rates = rate, rate * _HEAD_RATE
        groups = [{"params": [p for name, p in self._learnt.items() if head[name] == last]} for last in (False, True)]
        self._adam = torch.optim.Adam(groups, foreach=True)
        for parameter in self._learnt.values():
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[parameter] = {"step": torch.zeros(()), **moments}
        self.start = run.train_state()
        if run.checkpoint_file.exists():
            stored = safetensors.torch.load_file(run.checkpoint_file)
            for name, tensor in self._tensors().items():
                tensor.copy_(stored[name])

    def _tensors(self) -> dict[str, Tensor]:
        learnt = self._learnt.items()
        moments = {f"{name}/{kind}": value for name, p in learnt for kind, value in self._adam.state[p].items()}
        return {name: p.detach() for name, p in learnt} | dict(self._network.named_buffers()) | moments

    def fit(self, images: np.ndarray, classes: np.ndarray, *, origin: float, deadline: float) -> TrainState:
        """Trains until the end. Times are `time.monotonic`'s; `origin` is when a run without stops would have begun."""
        model, runtime, step, done = self._model, self._runtime, self.start.steps, self.start.done
        scaler = torch.GradScaler(runtime.kind, enabled=runtime.precision == "fp16")
        begun = time.monotonic()
        next_save, state = begun + next_save_after(0), self.start
        self._network.train()
        with Progress(f"Training fold {self._run.fold}", done) as progress, deferred_stop() as stop:
            while done < 1 and not stop.is_set():
                rng = np.random.default_rng((model.seed, step))
                chosen = draw_batch(rng, classes)
                for group, rate in zip(self._adam.param_groups, self._rates, strict=True):
                    group["lr"] = rate * min(0.1 + done / _WARMUP, 1) * (1 + math.cos(math.pi * done)) / 2
                with torch.random.fork_rng(devices=[]):
                    torch.manual_seed(int(rng.integers(2**62)))  # for dropout
                    logits = _logits(self._network, _augment(rng, _as_tensor(images[chosen], runtime)), runtime)
                loss = functional.cross_entropy(logits, torch.from_numpy(classes[chosen]).to(runtime.kind))
                if not math.isfinite(value := loss.item()):
                    raise AutosegError(f"Training diverged at step {step}: the loss is not finite. Try another --seed.")
                self._adam.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(self._adam)
                scaler.update()
                step, now = step + 1, time.monotonic()
                if model.length.steps:
                    done = step / model.length.steps
                else:
                    done = min(1, self.start.done + (1 - self.start.done) * (now - begun) / max(deadline - begun, 1e-9))
                progress.update(done, f"step {step}, loss {value:.3f}")
                state = TrainState(steps=step, done=done, seconds=now - origin)
                if now >= next_save or stop.is_set():
                    save_tensors(self._run.checkpoint_file, self._tensors(), {"position": state.model_dump_json()})
                    next_save = time.monotonic() + next_save_after(time.monotonic() - now)
        if stop.is_set():
            say(f"Stopped and saved at step {self._run.train_state().steps}. The same command resumes.")
            raise KeyboardInterrupt
        return state
