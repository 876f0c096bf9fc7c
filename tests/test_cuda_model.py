"""The model's training step on the CUDA kernels."""

import backends
import torch

from fusedformer.transformer import Packed, Transformer, TransformerConfig


def test_a_model_with_bases_head_size_trains_a_step():
    model = Transformer(
        TransformerConfig(
            vocab_size=50, layers=1, d_model=128, d_ff=64, heads=2, attention_dropout=0.1
        )
    )
    source, target = (
        Packed.of([torch.randint(50, (n,)).tolist() for n in lengths])
        for lengths in ((9, 20), (18, 5))
    )

    def step(backend):
        torch.manual_seed(0)
        with backends.activate(backend), torch.autocast("cpu", torch.bfloat16):
            loss = model.loss(source, target, target.tokens, 0.1)
            return loss, torch.cat(
                [x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))]
            )

    (loss, gradient), (expected_loss, expected) = step("cuda-sm_80"), step("reference")
    torch.testing.assert_close(loss, expected_loss, rtol=0.01, atol=0)
    assert (gradient - expected).norm() < 0.03 * expected.norm()
    torch.nn.utils.vector_to_parameters(
        torch.nn.utils.parameters_to_vector(model.parameters()) - 1e-3 * gradient,
        model.parameters(),
    )
    assert step("cuda-sm_80")[0] < loss
