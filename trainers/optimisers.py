"""The optimisers of the two recipes, and their schedule."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from autoseg.networks.backbone import Backbone
from autoseg.plans.configuration import Recipe

_ADAM_RATE = 0.5  # of Muon's learning rate
_FIRST_CYCLE, _LATER_PEAK = 0.6, 0.25


def rate_factor(recipe: Recipe, step: int, done: float) -> float:
    """Returns the share of the full learning rate at a step, with that share of the run done."""
    warmed, (cycle, within) = (step + 1) / (recipe.warmup_steps + 1), divmod(cycles_done(recipe, done), 1)
    if cycle:
        return _LATER_PEAK * (1 - within) if done < 1 else 0.0
    return min(1.0, warmed, ((1 - within) / (1 - recipe.hold)) ** recipe.decay_power)


def cycles_done(recipe: Recipe, done: float) -> float:
    """Returns the cycles done. The first takes most of the run, so the others stay near enough to be averaged."""
    if recipe.cycles == 1:
        return done
    if done < _FIRST_CYCLE:
        return done / _FIRST_CYCLE
    return 1 + (done - _FIRST_CYCLE) / (1 - _FIRST_CYCLE) * (recipe.cycles - 1)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Returns the matrix with all its singular values near 1, by Muon's five Newton-Schulz steps (Jordan et al. 2024).

    A kernel's matrix is far wider than tall, so the steps run on its small Gram matrix and touch the matrix
    itself twice. `torch.optim.Muon` would touch it ten times, in bf16, which many processors emulate.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    gram = matrix @ matrix.T
    product = gram.new_empty(0)
    for step in range(5):
        factor = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        factor.diagonal().add_(3.4445)
        product = factor @ product if step else factor
        if step < 4:
            gram = factor @ gram @ factor
    return product @ matrix


class Optimiser:
    """SGD with Nesterov momentum; or Muon on the hidden kernels, with AdamW on all the rest.

    It calls torch's update functions, not its optimiser classes: making one of those imports torch's compiler,
    which takes seconds out of a short budget. `state` is flat, so a checkpoint stores it as it is.
    """

    def __init__(self, network: nn.Module, recipe: Recipe) -> None:
        self._recipe = recipe
        self._parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self._hidden = []
        for prefix, module in network.named_modules():
            if isinstance(module, Backbone):
                self._hidden += [f"{prefix}.{name}".lstrip(".") for name in module.hidden_kernels()]
        self.param_groups = [{"params": list(self._parameters.values())}]  # where `GradScaler` looks for them
        self.state: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            self.state[f"{name}/momentum"] = torch.zeros_like(parameter)
            if recipe.optimiser == "muon" and name not in self._hidden:
                steps = torch.zeros((), device=parameter.device if parameter.is_cuda else "cpu")
                self.state |= {f"{name}/variance": torch.zeros_like(parameter), f"{name}/steps": steps}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        recipe = self._recipe
        # The output of a level that is not supervised has no gradient, nor has a view whose turn it is not.
        grads = {name: p.grad for name, p in self._parameters.items() if p.grad is not None}
        if recipe.optimiser == "muon":
            for name in filter(grads.__contains__, self._hidden):
                self._muon(self._parameters[name], grads.pop(name), self.state[f"{name}/momentum"], rate)

        def state(kind: str) -> list[Any]:
            return [self.state[f"{name}/{kind}"] for name in grads]

        parameters: list[Tensor] = [self._parameters[name] for name in grads]
        tensors = parameters, list(grads.values()), state("momentum")
        shared: dict[str, Any] = {
            "fused": parameters[0].is_cuda,
            "foreach": not parameters[0].is_cuda,
            "maximize": False,
        }
        if recipe.optimiser == "sgd":
            shared |= {"momentum": recipe.momentum, "dampening": 0, "nesterov": True}
            sgd(*tensors, lr=rate, weight_decay=recipe.weight_decay, **shared)
        else:
            shared |= {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": False}
            adamw(*tensors, state("variance"), [], state("steps"), lr=_ADAM_RATE * rate, weight_decay=0, **shared)

    def _muon(self, kernel: Tensor, grad: Tensor, momentum: Tensor, rate: float) -> None:
        """Nesterov momentum, orthogonalised with the kernel seen as a matrix of (output, all the rest)."""
        momentum.lerp_(grad, 1 - self._recipe.momentum)
        # The order of the columns plays no part, and channels-last has this one without a copy.
        ahead = grad.lerp(momentum, self._recipe.momentum).movedim(1, -1)
        update = orthogonalise(ahead.flatten(1)).reshape(ahead.shape).movedim(-1, 1)
        kernel.mul_(1 - rate * self._recipe.weight_decay).sub_(update, alpha=rate)
