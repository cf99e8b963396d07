"""The weights that a run ends on, where they are not its last: the mean of its cycles' ends, or its best."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from autoseg.plans.configuration import Recipe
from autoseg.trainers.optimisers import cycles_done


class Keeper:
    """`state` goes into the checkpoint, and is all zeros at the start."""

    def __init__(self, network: nn.Module, recipe: Recipe) -> None:
        self._network, self._recipe = network, recipe
        self.state: dict[str, Tensor] = {}
        if recipe.cycles > 1 or recipe.early_stopping:
            self.state = {f"{name}/kept": torch.zeros_like(tensor) for name, tensor in self._weights().items()}
            self.state |= {name: torch.zeros((), dtype=torch.float64) for name in ("passed", "kept", "best", "stale")}

    def _weights(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._network.state_dict().items() if tensor.is_floating_point()}

    def _keep(self, share: float) -> None:
        for name, tensor in self._weights().items():
            self.state[f"{name}/kept"].lerp_(tensor, share)
        self.state["kept"] += 1

    def after_step(self, done: float, held_out_loss: Callable[[], float]) -> bool:
        """Whether to stop early."""
        stopping, state = self._recipe.early_stopping, self.state
        passed = math.floor(1e-9 + (done * stopping.looks if stopping else cycles_done(self._recipe, done)))
        if not state or passed <= state["passed"]:
            return False
        state["passed"].fill_(passed)
        if not stopping:
            self._keep(1 / (int(state["kept"]) + 1))
        elif (loss := held_out_loss()) < state["best"] or not state["kept"]:
            self._keep(1)
            state["best"].fill_(loss)
            state["stale"].zero_()
        else:
            state["stale"] += 1
        return bool(stopping and state["stale"] >= stopping.patience)

    def finish(self) -> None:
        if self.state and self.state["kept"]:
            for name, tensor in self._weights().items():
                tensor.copy_(self.state[f"{name}/kept"])
