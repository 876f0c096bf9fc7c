"""Adam as in the paper's section 5.3, and Muon (Jordan et al. 2024) for the layers' matrices."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fusedformer.transformer.config import Recipe
from fusedformer.transformer.storage.weights import MUON_STATE, Weights, optimiser_state

_MOMENTUM = 0.95
# Five rounds of this odd polynomial take all but the least singular values near 1.
_POLYNOMIAL, _ROUNDS = (3.4445, -4.775, 2.0315), 5
# The root mean square of Adam's updates, so that one learning rate suits both.
_UPDATE_SIZE = 0.2


def make_adam(parameters: Sequence[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.Adam(parameters, betas=(0.9, 0.98), eps=1e-9, fused=True)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Of a batch of wide matrices, by Newton-Schulz.

    `torch.optim.Muon` takes them one by one in bf16, which most CPUs multiply slowly.
    """
    first, third, fifth = _POLYNOMIAL
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        factor = gram.baddbmm(gram, gram, beta=third, alpha=fifth)
        factor.diagonal(dim1=1, dim2=2).add_(first)
        x = factor @ x
    return x


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


class Optimiser:
    """Its state is named "KIND/PARAMETER", and is empty before the first step."""

    def __init__(self, model: nn.Module, recipe: Recipe, state: Weights) -> None:
        self._model, self._recipe = model, recipe
        self._states: dict[str, Weights] = {}
        self._by_shape: dict[torch.Size, list[tuple[nn.Parameter, Tensor]]] = defaultdict(list)
        others: dict[Tensor, Weights] = {}
        for name, x in model.named_parameters():
            kinds = optimiser_state(recipe, name, x)
            own = {kind: state[f"{kind}/{name}"].to(x.device, copy=True) for kind in kinds if state}
            self._states[name] = own
            if kinds == MUON_STATE:
                momentum = own.setdefault(*kinds, torch.zeros_like(x))
                self._by_shape[_wide(x).shape].append((x, momentum))
            else:
                others[x] = own
        self._adam = make_adam(list(others))
        self._adam.state.update(others)

    def state(self) -> Weights:
        return {
            f"{kind}/{name}": x for name, own in self._states.items() for kind, x in own.items()
        }

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Uses the gradients up."""
        parameters, recipe = list(self._model.parameters()), self._recipe
        if recipe.clip_norm:
            nn.utils.clip_grad_norm_(parameters, recipe.clip_norm, foreach=True)
        if recipe.weight_decay:
            for x in parameters:
                if x.dim() == 2:
                    x.mul_(1 - rate * recipe.weight_decay)
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        for (_, columns), group in self._by_shape.items():
            directions = [_wide(_look_ahead(x.grad, momentum)) for x, momentum in group]
            for (x, _), update in zip(group, orthogonalised(torch.stack(directions)), strict=True):
                _wide(x).sub_(update, alpha=rate * _UPDATE_SIZE * columns**0.5)
        for x in parameters:
            x.grad = None


def _look_ahead(gradient: Tensor | None, momentum: Tensor) -> Tensor:
    """Nesterov's direction. Both tensors are changed."""
    assert gradient is not None
    return gradient.lerp_(momentum.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
