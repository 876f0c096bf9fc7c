"""Muon takes the layers' matrices, and Adam the rest."""

from copy import deepcopy

import pytest
import torch

from fusedformer.transformer import Transformer, TransformerConfig
from fusedformer.transformer.config import Recipe
from fusedformer.transformer.training.optimiser import Optimiser, make_adam, orthogonalised


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_steps_are_torchs(name):
    torch.manual_seed(0)
    model = Transformer(TransformerConfig(vocab_size=20, layers=1, d_model=16, d_ff=40, heads=2))
    start, twin = deepcopy(model), deepcopy(model)
    matrices = [x for x in twin.parameters() if x.dim() == 2 and x is not twin.embedding]
    matrices *= name == "muon"
    theirs = [make_adam([x for x in twin.parameters() if all(x is not y for y in matrices)])]
    if matrices:
        theirs.append(torch.optim.Muon(matrices, weight_decay=0, adjust_lr_fn="match_rms_adamw"))
    state = {}
    for rate in (0.01, 0.02, 0.005):
        for x, y in zip(model.parameters(), twin.parameters(), strict=True):
            x.grad = torch.randn_like(x)
            y.grad = x.grad.clone()
        ours = Optimiser(model, Recipe(optimiser=name), state)
        ours.step(rate)
        state = ours.state()
        for optimiser in theirs:
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
    for first, x, y in zip(start.parameters(), model.parameters(), twin.parameters(), strict=True):
        # torch's Muon multiplies in bf16.
        assert (x - y).norm() <= (0.05 if matrices else 0) * (y - first).norm()


def test_a_zero_gradient_gives_no_update():
    assert orthogonalised(torch.zeros(1, 2, 3)).count_nonzero() == 0
