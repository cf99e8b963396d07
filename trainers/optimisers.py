"""The optimisers of the two recipes, and their schedule."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from autoseg.plans.configuration import Recipe

_ADAM_RATE = 0.5  # of Muon's learning rate


def rate_factor(recipe: Recipe, step: int, done: float) -> float:
    """The share of the full learning rate at a step, with that share of the run done."""
    warmed = (step + 1) / (recipe.warmup_steps + 1)
    return min(1.0, warmed, ((1 - done) / (1 - recipe.hold)) ** recipe.decay_power)


def orthogonalise(matrix: Tensor) -> Tensor:
    """The matrix with all its singular values near 1, by Muon's five Newton-Schulz steps (Jordan et al. 2024).

    A kernel's matrix is far wider than tall, so the steps run on its small Gram matrix and touch the matrix
    itself twice. `torch.optim.Muon` would touch it ten times, in bf16, which many processors emulate.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    gram = matrix @ matrix.T
    product = None
    for step in range(5):
        factor = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        factor.diagonal().add_(3.4445)
        product = factor if product is None else factor @ product
        if step < 4:
            gram = factor @ gram @ factor
    return product @ matrix


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update is orthogonalised, with each kernel seen as (output, all the rest)."""

    def __init__(self, kernels: Iterable[Tensor], lr: float, momentum: float, weight_decay: float) -> None:
        super().__init__(kernels, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for kernel in group["params"]:
                state = self.state[kernel]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(kernel)
                momentum = state["momentum_buffer"].lerp_(kernel.grad, 1 - group["momentum"])
                # The order of the columns plays no part, and channels-last has this one without a copy.
                ahead = kernel.grad.lerp(momentum, group["momentum"]).movedim(1, -1)
                update = orthogonalise(ahead.flatten(1)).reshape(ahead.shape).movedim(-1, 1)
                kernel.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])


def build_optimisers(network: nn.Module, recipe: Recipe) -> list[torch.optim.Optimizer]:
    trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    settings: dict[str, Any] = {
        "lr": recipe.learning_rate,
        "momentum": recipe.momentum,
        "weight_decay": recipe.weight_decay,
    }
    if recipe.optimiser == "sgd":
        return [torch.optim.SGD(trained.values(), nesterov=True, **settings)]
    # Muon suits the hidden kernels. The first kernel, the outputs and the norms go to AdamW.
    kernels = [name for name, parameter in trained.items() if parameter.ndim > 1 and "seg_layers" not in name]
    hidden = [trained.pop(name) for name in kernels[1:]]
    rate = _ADAM_RATE * recipe.learning_rate
    return [
        Muon(hidden, **settings),
        torch.optim.AdamW(trained.values(), rate, betas=(0.9, 0.99), weight_decay=0, foreach=True),
    ]
