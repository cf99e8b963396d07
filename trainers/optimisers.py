"""The optimisers of the two recipes, and their schedule."""

from collections.abc import Sequence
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


def orthogonalise(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Returns the matrices with all singular values near 1, by Muon's five Newton-Schulz steps (Jordan et al. 2024).

    A kernel's matrix is far wider than tall, so the steps run on its small Gram matrix and touch the matrix
    itself twice. `torch.optim.Muon` would touch it ten times, in bf16, which many processors emulate. Gram matrices
    of one size take their steps together, which spares a GPU most of its launches.
    """
    wide = [matrix if len(matrix) <= matrix.shape[1] else matrix.T for matrix in matrices]
    products: dict[int, Tensor] = {}
    for size in set(map(len, wide)):
        numbers = [number for number, matrix in enumerate(wide) if len(matrix) == size]
        gram = torch.stack([wide[number] @ wide[number].T for number in numbers])
        squared_norms = gram.diagonal(dim1=1, dim2=2).sum(1).add_(1e-24)[:, None, None]
        gram = product = gram.div_(squared_norms)
        for step in range(5):
            factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
            factor.diagonal(dim1=1, dim2=2).add_(3.4445)
            product = factor @ product if step else factor * squared_norms.rsqrt()
            if step < 4:
                gram = factor @ gram @ factor
        products.update(zip(numbers, product, strict=True))
    return [
        products[number] @ matrix if len(matrix) <= matrix.shape[1] else matrix @ products[number].T
        for number, matrix in enumerate(matrices)
    ]


class Optimiser:
    """SGD with Nesterov momentum; or Muon on the hidden kernels, with AdamW on all the rest.

    It calls torch's update functions, not its optimiser classes: making one of those imports torch's compiler,
    which takes seconds out of a short budget. `state` is flat, so a checkpoint stores it as it is.
    """

    found_inf: Tensor | None = None  # set by `GradScaler` for a step: 1 if a gradient overflowed in fp16

    def __init__(self, network: nn.Module, recipe: Recipe) -> None:
        self._recipe = recipe
        self._parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self._hidden = []
        for prefix, module in network.named_modules():
            if isinstance(module, Backbone):
                self._hidden += [f"{prefix}.{name}".lstrip(".") for name in module.hidden_kernels()]
        self.param_groups = [{"params": list(self._parameters.values())}]  # where `GradScaler` looks for them
        # Where the updates are fused, they skip a step by themselves, and the host need not wait to learn of it.
        self._fused = self._step_supports_amp_scaling = next(network.parameters()).is_cuda
        self.state: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            self.state[f"{name}/momentum"] = torch.zeros_like(parameter)
            if recipe.optimiser == "muon" and name not in self._hidden:
                steps = torch.zeros((), device=parameter.device if parameter.is_cuda else "cpu")
                self.state |= {f"{name}/variance": torch.zeros_like(parameter), f"{name}/steps": steps}

    @torch.no_grad()
    def step(self, rate: float | Tensor) -> None:
        recipe = self._recipe
        # The output of a level that is not supervised has no gradient, nor has a view whose turn it is not.
        grads = {name: p.grad for name, p in self._parameters.items() if p.grad is not None}
        if recipe.optimiser == "muon" and (hidden := {name: grads.pop(name) for name in self._hidden if name in grads}):
            self._muon(hidden, rate)

        def state(kind: str) -> list[Any]:
            return [self.state[f"{name}/{kind}"] for name in grads]

        parameters: list[Tensor] = [self._parameters[name] for name in grads]
        tensors = parameters, list(grads.values()), state("momentum")
        shared: dict[str, Any] = {"fused": self._fused, "foreach": not self._fused, "maximize": False}
        shared["found_inf"] = self.found_inf
        if recipe.optimiser == "sgd":
            shared |= {"momentum": recipe.momentum, "dampening": 0, "nesterov": True, "lr": rate}
            sgd(*tensors, weight_decay=recipe.weight_decay, **shared)
        else:
            shared |= {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": False}
            adamw(*tensors, state("variance"), [], state("steps"), lr=_ADAM_RATE * rate, weight_decay=0, **shared)

    def _muon(self, named_grads: dict[str, Tensor], rate: float | Tensor) -> None:
        """Steps by Nesterov momentum, orthogonalised with each kernel seen as a matrix of (output, all the rest)."""
        kernels: list[Tensor] = [self._parameters[name] for name in named_grads]
        grads, momenta = list(named_grads.values()), [self.state[f"{name}/momentum"] for name in named_grads]
        if self.found_inf is not None:  # such a step goes by the momentum alone, and leaves that as it is
            overflowed = self.found_inf > 0
            grads = [torch.where(overflowed, *pair) for pair in zip(momenta, grads, strict=True)]
        torch._foreach_lerp_(momenta, grads, 1 - self._recipe.momentum)
        aheads = torch._foreach_lerp(grads, momenta, self._recipe.momentum)
        # The order of the columns plays no part, so each matrix is a view of its kernel as that lies in memory.
        matrices = [(ahead if ahead.is_contiguous() else ahead.movedim(1, -1)).flatten(1) for ahead in aheads]
        updates = [
            update.as_strided(ahead.shape, ahead.stride())
            for update, ahead in zip(orthogonalise(matrices), aheads, strict=True)
        ]
        torch._foreach_mul_(kernels, 1 - rate * self._recipe.weight_decay)
        torch._foreach_mul_(updates, rate)
        torch._foreach_sub_(kernels, updates)
