import pytest
import torch
import torch.nn.functional as F
from small_models import VARIATIONS, sentences, small_model

from fusedformer.benchmarks.stock import StockTransformer, in_torch_names
from fusedformer.transformer import Packed, Transformer, TransformerConfig
from fusedformer.transformer.config import Recipe
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.model.layers import dropout, sinusoids
from fusedformer.transformer.model.special_tokens import BEGIN, END, UNKNOWN
from fusedformer.transformer.training.trainer import learning_rate


def test_logits_and_gradients_equal_torch_nn(backend):
    model = small_model()
    stock, device = StockTransformer(model), model.embedding.device
    source, labels = Packed.of(sentences(7, 2, 11), device), Packed.of(sentences(4, 9, 1), device)
    target = labels.shifted(BEGIN)
    expected = stock(source.pad(source.tokens), ~source.exists(), target.pad(target.tokens))[
        target.exists()
    ]
    torch.testing.assert_close(model(source, target), expected, rtol=1e-4, atol=1e-4)

    F.cross_entropy(expected, labels.tokens, label_smoothing=0.1).backward()
    (model.loss(source, target, labels.tokens, 0.1) / len(labels.tokens)).backward()
    found = in_torch_names({name: x.grad for name, x in model.named_parameters()})
    torch.testing.assert_close(found, {name: x.grad for name, x in stock.named_parameters()})


def test_pre_norm_equals_torchs_norm_first():
    model = small_model(norm="pre", layers=1)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 48, 0.0, batch_first=True, norm_first=True)
    weights = {
        name.removeprefix("encoder.layers.0."): x
        for name, x in in_torch_names(model.state_dict()).items()
    }
    # Each of our norms follows a block, and so is the one that torch puts before the next.
    for kind in ("weight", "bias"):
        weights |= {
            f"norm1.{kind}": weights[f"encoder_norm.{kind}"],
            f"norm2.{kind}": weights[f"norm1.{kind}"],
        }
    layer.load_state_dict({name: weights[name] for name in layer.state_dict()})
    source, last = Packed.of(sentences(6)), model.encoder[0].feed_forward_norm
    encoded = F.layer_norm(
        layer(model.embed(source.tokens, source.positions, 6)), (32,), last.weight, last.bias
    )
    torch.testing.assert_close(model.encode(source)[0], model.decoder[0].cross.kv.split(encoded))


@pytest.mark.parametrize("changes", VARIATIONS, ids=str)
def test_attention_weights_come_with_the_same_logits(changes):
    model, source, target = (
        small_model(**changes),
        Packed.of(sentences(7, 2)),
        Packed.of(sentences(4, 9)),
    )
    logits, weights = model(source, target, return_attention=True)
    torch.testing.assert_close(logits, model(source, target))
    assert [len(layers) for layers in weights] == [2, 2, 2]
    assert weights.cross[0].shape == (2, model.config.heads, 9, 7)
    torch.testing.assert_close(weights.cross[1].sum(-1)[:, 0], target.exists().float())
    assert not weights.cross[0][1, :, :, 2:].any()
    assert not weights.decoder[0].triu(1).any()


@pytest.mark.parametrize("p", [0.0, 0.1, 0.9])
def test_embedding_dropout_has_its_rate_and_gain(p):
    out = dropout(torch.ones(333, 301), p)
    assert (out == 0).float().mean() == pytest.approx(p, abs=0.005)
    assert out[out != 0].unique() == pytest.approx(1 / (1 - p))


def test_word_dropout_swaps_in_the_unknown_token_only_in_training():
    model = Transformer(TransformerConfig.preset("tiny", dropout=0.0, word_dropout=0.25))
    tokens, positions = torch.full((8000,), 7), torch.zeros(8000, dtype=torch.int64)
    seen = model.embed(tokens, positions, 1)
    own, unknown = (model.eval().embed(x, positions, 1) for x in (tokens, tokens * 0 + UNKNOWN))
    swapped = (seen != own).any(1)
    assert swapped.float().mean() == pytest.approx(0.25, abs=0.02)
    assert torch.equal(seen[swapped], unknown[swapped])


def test_two_passes_that_agree_pay_nothing_for_consistency():
    model = Transformer(TransformerConfig.preset("tiny", vocab_size=50))
    source, labels = Packed.of([[5, 6, 7, END], [8, END]]), Packed.of([[9, END], [10, 11, END]])

    def loss(consistency):
        torch.manual_seed(0)
        return model.loss(source, labels.shifted(BEGIN), labels.tokens, 0.1, consistency)

    assert loss(2.0) > loss(1.0)
    model.eval()
    torch.testing.assert_close(loss(2.0), loss(0.0))


def test_the_papers_sizes_and_formulas():
    with torch.device("meta"):
        counts = [
            sum(x.numel() for x in Transformer(TransformerConfig.preset(name)).parameters())
            for name in ("base", "big")
        ]
    assert counts == [63_082_496, 214_245_376]
    angle = torch.tensor(7 / 10000 ** (4 / 16))
    torch.testing.assert_close(
        sinusoids(8, 16, torch.zeros(1))[7, 4:6], torch.stack((angle.sin(), angle.cos()))
    )
    for step in (1, 4000, 100000):
        assert learning_rate(step, Recipe(), 512) == pytest.approx(
            512**-0.5 * min(step**-0.5, step * 4000**-1.5)
        )


@pytest.mark.parametrize(
    "changes",
    [{"heads": 7}, {"layers": 0}, {"dropout": 1.0}, {"norm": "none"}, {"d_ff": "8"}],
    ids=str,
)
def test_bad_settings_are_named(changes):
    with pytest.raises(InputError, match=next(iter(changes))):
        TransformerConfig(**changes)
