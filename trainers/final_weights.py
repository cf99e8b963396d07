"""The weights that a run ends on, where they are not its last: the mean of its cycles' ends, or its best."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from autoseg.plans.configuration import Recipe
from autoseg.trainers.optimisers import cycles_done


class FinalWeights:
    """Ends on the last weights. `state` goes into the checkpoint, and is all zeros at the start."""

    def __init__(self, network: nn.Module, recipe: Recipe) -> None:
        self._weights = {name: tensor for name, tensor in network.state_dict().items() if tensor.is_floating_point()}
        self._recipe, self.state = recipe, dict[str, Tensor]()
        if recipe.cycles > 1 or recipe.early_stopping:
            self.state = {f"{name}/kept": torch.zeros_like(tensor) for name, tensor in self._weights.items()}
            self.state |= {name: torch.zeros((), dtype=torch.float64) for name in ("passed", "kept", "best", "stale")}

    def after_step(self, done: float, held_out_loss: Callable[[], float]) -> bool:
        """Returns whether to stop early."""
        return False

    def finish(self) -> None:
        if self.state and self.state["kept"]:
            for name, tensor in self._weights.items():
                tensor.copy_(self.state[f"{name}/kept"])

    def _has_passed_a_mark(self, marks: float) -> bool:
        before = int(self.state["passed"])
        return bool(self.state["passed"].fill_(max(before, math.floor(marks + 1e-9))) > before)

    def _keep(self, share: float) -> None:
        for name, tensor in self._weights.items():
            self.state[f"{name}/kept"].lerp_(tensor, share)
        self.state["kept"] += 1


class WeightAverager(FinalWeights):
    def after_step(self, done: float, held_out_loss: Callable[[], float]) -> bool:
        if self._has_passed_a_mark(cycles_done(self._recipe, done)):
            self._keep(1 / (int(self.state["kept"]) + 1))
        return False


class EarlyStopper(FinalWeights):
    def after_step(self, done: float, held_out_loss: Callable[[], float]) -> bool:
        stopping, state = self._recipe.early_stopping, self.state
        if not stopping or not self._has_passed_a_mark(done * stopping.looks):
            return False
        state["stale"] += 1
        if (loss := held_out_loss()) < state["best"] or not state["kept"]:
            self._keep(1)
            state["best"].fill_(loss)
            state["stale"].zero_()
        return bool(state["stale"] >= stopping.patience)


def final_weights_for(network: nn.Module, recipe: Recipe) -> FinalWeights:
    kind = EarlyStopper if recipe.early_stopping else WeightAverager if recipe.cycles > 1 else FinalWeights
    return kind(network, recipe)
