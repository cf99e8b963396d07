"""Fine-tuning a classifier with Adam, for a time or a number of steps."""

import math
import time

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from autoseg.cells.backbones import HEADS, PretrainedWeights, as_batch, build, normalised
from autoseg.cells.model import Classifier
from autoseg.core.errors import AutosegError
from autoseg.core.progress import Progress, say
from autoseg.core.stopping import deferred_stop, next_save_after
from autoseg.plans.model import TrainState
from autoseg.runtime.devices import Runtime
from autoseg.storage.workspace import Run
from autoseg.trainers.checkpoints import Checkpointed, DivergedError, with_recovery
from autoseg.trainers.loop import Clock

BATCH = 16
_RATES = {"resnet50": 1e-3, "vgg16": 3e-5, "alexnet": 3e-5}  # the last two have no batch norm
_HEAD_RATE = 10  # times that
_WARMUP = 0.05
_VIEWS = (), (2,), (3,), (2, 3)  # a cell has no up or left


def _logits(network: nn.Module, images: Tensor, runtime: Runtime) -> Tensor:
    return runtime.run(lambda batch, _: [network(batch)], normalised(images))[0]


@torch.inference_mode()
def probabilities_of(network: nn.Module, images: np.ndarray, runtime: Runtime) -> np.ndarray:
    """Returns the probabilities as (image, class), averaged over mirrorings."""
    network.eval()
    parts = []
    for start in range(0, len(images), BATCH // len(_VIEWS)):
        batch = as_batch(images[start : start + BATCH // len(_VIEWS)], runtime.kind)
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


def first_network(model: Classifier, pretrained: PretrainedWeights) -> nn.Module:
    """Returns the network before its first step. On pretrained weights, its head starts at zero."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(model.seed)
        network = build(model.backbone, len(model.classes))
    if model.start != "random":
        pretrained.load_into(network)
        for parameter in network.get_submodule(HEADS[model.backbone]).parameters():
            nn.init.zeros_(parameter)
        if model.backbone != "resnet50":  # its first dense layer has most weights, and a few cells cannot improve it
            dense = [layer for layer in network.get_submodule("classifier").children() if isinstance(layer, nn.Linear)]
            dense[0].requires_grad_(False)
    return network


class ClassifierTrainer(Checkpointed):
    def __init__(
        self, network: nn.Module, model: Classifier, pretrained: PretrainedWeights, run: Run, runtime: Runtime
    ) -> None:
        """Takes the first network, already on its device, and loads the run's checkpoint if there is one."""
        self.network, self._model, self._pretrained = network, model, pretrained
        self._learnt = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
        rate = _RATES[model.backbone]
        head = {name: name.startswith(f"{HEADS[model.backbone]}.") for name in self._learnt}
        self._rates = rate, rate * _HEAD_RATE
        groups = [{"params": [p for name, p in self._learnt.items() if head[name] == last]} for last in (False, True)]
        self._adam = torch.optim.Adam(groups, foreach=True)
        for parameter in self._learnt.values():
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[parameter] = {"step": torch.zeros(()), **moments}
        super().__init__(network, runtime, run)

    def _tensors(self) -> dict[str, Tensor]:
        learnt = self._learnt.items()
        moments = {f"{name}/{kind}": value for name, p in learnt for kind, value in self._adam.state[p].items()}
        return {name: p.detach() for name, p in learnt} | dict(self.network.named_buffers()) | moments

    def _reset(self) -> None:
        for tensor in self._tensors().values():
            tensor.zero_()
        self.network.load_state_dict(first_network(self._model, self._pretrained).state_dict())

    def fit(self, images: np.ndarray, classes: np.ndarray, clock: Clock) -> TrainState:
        """Trains to the end of the schedule. A run that diverges goes back to its last checkpoint."""
        self.network.train()
        return with_recovery(self, lambda start: self._train_from(start, images, classes, clock), "Try another --seed.")

    def _train_from(self, state: TrainState, images: np.ndarray, classes: np.ndarray, clock: Clock) -> TrainState:
        assert self._model.length
        steps, now = self._model.length.steps, time.monotonic()
        next_save = now + next_save_after(0)
        with Progress(f"Training fold {self.run.fold}", state.done) as progress, deferred_stop() as stop:
            while state.done < 1 and not stop.is_set():
                loss, step = self._step(state, images, classes), state.steps + 1
                done, now = step / steps if steps else clock.advance(state.done, now), time.monotonic()
                state = state.replace(steps=step, done=done, seconds=now - clock.origin)
                saves = now >= next_save or stop.is_set()
                if not math.isfinite(loss) or ((saves or done >= 1) and not self.is_finite()):
                    raise DivergedError(step)
                progress.update(done, f"step {step}, loss {loss:.3f}")
                if saves:
                    self.save(state)
                    next_save = time.monotonic() + next_save_after(time.monotonic() - now)
        if stop.is_set():
            say(f"Stopped and saved at step {self.run.train_state().steps}. The same command resumes.")
            raise KeyboardInterrupt
        return state

    def _step(self, state: TrainState, images: np.ndarray, classes: np.ndarray) -> float:
        """Learns from one batch, and returns its loss."""
        rng, device = np.random.default_rng((self._model.seed, state.steps)), self.runtime.kind
        chosen = draw_batch(rng, classes)
        schedule = min(0.1 + state.done / _WARMUP, 1) * (1 + math.cos(math.pi * state.done)) / 2
        for group, rate in zip(self._adam.param_groups, self._rates, strict=True):
            group["lr"] = rate * state.rate * schedule
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(int(rng.integers(2**62)))  # for dropout
            logits = _logits(self.network, _augment(rng, as_batch(images[chosen], device)), self.runtime)
        loss = functional.cross_entropy(logits, torch.from_numpy(classes[chosen]).to(device))
        self._adam.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.step(self._adam)
        self._scaler.update()
        return loss.item()
